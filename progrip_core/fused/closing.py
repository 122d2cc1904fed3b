"""The closed segments of a partition, kept up to date while its borders move."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.fused.cutting import CuttingConfig, absorb_islands
from progrip_core.fused.membranes import MembraneBuilder
from progrip_core.fused.partition import Partition
from progrip_core.fused.segments import Segment, close_segments
from progrip_core.fused.voids import fill_voids
from progrip_core.geometry.arrays import BoolArray, IntArray


@dataclass(frozen=True)
class ClosingConfig:
    """What makes a closed segment a proper solid. Lengths are fractions of the model's longest side."""

    min_thickness: float = 0.008  # A segment is a sliver if it is thinner than this on average,
    sliver_cap_fraction: float = 0.9  # with caps of at least this fraction of its own area.
    unlinked_min_thickness: float = 0.012  # The same two for an unlinked one, since a single pad is no use as a part.
    unlinked_sliver_cap_fraction: float = 0.8
    min_void_thickness: float = 0.002  # Filling a thinner void would only add fins to a part.


class ClosedPartition:
    """Closes each segment when it is first needed, and again only after it has changed.

    Attributes:
        partition: The current labels. Change them only through `update`.
        is_linked: For each label, whether it is meant to be an instance of a repeated part.
        builder: Spans the cuts.
        segments: The segments that are closed, by label.
    """

    def __init__(
        self,
        partition: Partition,
        is_linked: BoolArray,
        builder: MembraneBuilder,
        config: ClosingConfig,
        cutting: CuttingConfig,
        on_discard: Callable[[Segment], None],
    ) -> None:
        """`on_discard` is called with each closed segment that a change makes obsolete."""
        self.partition = partition
        self.is_linked = is_linked
        self.segments: dict[int, Segment] = {}
        self.builder = builder
        self._cutting = cutting
        self._config = config
        self._on_discard = on_discard

    def update(self, partition: Partition) -> None:
        """Go on with a later state of the partition."""
        for label in partition.find_changed_labels(self.partition).tolist():
            if label in self.segments:
                self._on_discard(self.segments.pop(label))
        self.partition = partition

    def close_linked_segments(self) -> None:
        """Close the segments that are meant to be linked. One that gives no proper solid is no longer meant to be."""
        while demoted := [
            label
            for label in self._close_missing(self.is_linked)
            if self._is_defective(self.segments[label], is_linked=True)
        ]:
            self.is_linked[demoted] = False
            for label in demoted:
                del self.segments[label]
            partition = copy(self.partition)
            absorb_islands(partition, self.is_linked, self._cutting)
            self.update(partition)

    def close_all_segments(self) -> list[Segment]:
        """Return proper solids that cover the partition. Linked segments stay as they are wherever that is possible.

        An unlinked segment that its own membranes do not close properly takes those of its neighbors instead. If that
        does not help either, one of its cuts is undone.
        """
        min_void_thickness = self._config.min_void_thickness * self.builder.samples.size
        while True:
            self._close_missing(np.ones_like(self.is_linked))
            labels = list(self.segments)
            is_linked = self.is_linked[labels]
            segments = list(self.segments.values())
            segments = fill_voids(segments, is_linked, self._select_defective(segments, is_linked), min_void_thickness)
            defective = np.flatnonzero(self._select_defective(segments, is_linked))
            if not self._merge_with_neighbors({labels[index]: segments[index] for index in defective}):
                return segments

    def _close_missing(self, is_needed: BoolArray) -> list[int]:
        """Close the segments of the labels in this mask that are not closed yet, and return those labels."""
        missing = np.setdiff1d(np.flatnonzero(is_needed), list(self.segments))
        segments = close_segments(self.partition, missing, self.builder)
        self.segments |= segments
        return list(segments)

    def _is_defective(self, segment: Segment, is_linked: bool) -> bool:
        config = self._config
        thickness = config.min_thickness if is_linked else config.unlinked_min_thickness
        cap_fraction = config.sliver_cap_fraction if is_linked else config.unlinked_sliver_cap_fraction
        is_sliver = segment.is_sliver(thickness * self.builder.samples.size, cap_fraction)
        return is_sliver or len(segment.protruding_triangles) > 0

    def _select_defective(self, segments: list[Segment], is_linked: BoolArray) -> BoolArray:
        return ~is_linked & [self._is_defective(each, is_linked=False) for each in segments]

    def _merge_with_neighbors(self, segments: dict[int, Segment]) -> bool:
        """Merge each of these segments, by label, with one neighbor. Return whether any label changed."""
        partition = self.partition
        parents = np.arange(len(self.is_linked))
        is_merged = np.zeros_like(self.is_linked)  # A merge may mend the neighbor too, so it is examined again first.
        for label, segment in sorted(segments.items(), key=lambda item: item[1].surface_area):
            if is_merged[label] or not len(neighbors := self._rank_neighbors(label, segment)):
                continue
            neighbor = neighbors[0]
            if self.is_linked[neighbor] and not self._is_defective(segment, is_linked=True):
                continue  # A pad is a proper solid, so it is no reason to give up a link.
            parents[parents == label] = parents[neighbor]
            is_merged[[label, neighbor]] = True
            if self.is_linked[neighbor]:
                self.is_linked[neighbor] = False
                break  # Now that it is unlinked, it can take the next defect in place of another linked segment.
        merged = copy(partition)
        merged.labels = parents[partition.labels]
        self.update(merged)
        return bool(is_merged.any())

    def _rank_neighbors(self, label: int, segment: Segment) -> IntArray:
        """Return the labels beside a segment's defect: unlinked ones first, and then by the length of the border."""
        partition = self.partition
        pairs = partition.find_border_pairs(partition.labels == label)
        if len(segment.protruding_triangles) and len(pairs):
            starts, ends = partition.get_endpoints(partition.half_edge_pairs[0, pairs])
            midpoints = (partition.mesh.vertices[starts] + partition.mesh.vertices[ends]) / 2
            corners = segment.mesh.vertices[np.unique(segment.mesh.triangles[segment.protruding_triangles])]
            pairs = pairs[cKDTree(midpoints).query(corners)[1]]
        sides = partition.labels[partition.neighbors[:, pairs]].sum(0) - label
        lengths = np.bincount(sides, partition.compute_edge_lengths(pairs))
        neighbors = np.unique(sides)
        return neighbors[np.lexsort((-lengths[neighbors], self.is_linked[neighbors]))]
