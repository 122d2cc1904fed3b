"""Partition, close, link: from a fused mesh and its proposed parts to whole, closed, linked segments."""

from copy import copy
from dataclasses import dataclass, field

import numpy as np

from progrip_core.fused.alignment import improve_pose
from progrip_core.fused.closing import ClosedPartition, ClosingConfig
from progrip_core.fused.collars import CollarConfig, attach_collars
from progrip_core.fused.cutting import CuttingConfig, LabelField, merge_flush_segments, partition_mesh
from progrip_core.fused.linking import LinkedPart, Linker, LinkingConfig, order_prototypes
from progrip_core.fused.membranes import MembraneBuilder, MembraneConfig
from progrip_core.fused.part_selection import label_samples_by_instance
from progrip_core.fused.predictions import PartInstances
from progrip_core.fused.reconciliation import Family, Reconciler, ReconciliationConfig, select_closed_families
from progrip_core.fused.segments import Segment
from progrip_core.fused.verification import Comparison, LinkTest
from progrip_core.geometry.arrays import BoolArray, IntArray
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.labels import group_indices, label_vertex_components
from progrip_core.geometry.point_cloud import SurfaceSamples


@dataclass(frozen=True)
class DecompositionConfig:
    """The configuration of each step."""

    min_component_area: float = 0.001  # Of the total. A smaller separate component is debris.
    cutting: CuttingConfig = field(default_factory=CuttingConfig)
    membranes: MembraneConfig = field(default_factory=MembraneConfig)
    closing: ClosingConfig = field(default_factory=ClosingConfig)
    reconciliation: ReconciliationConfig = field(default_factory=ReconciliationConfig)
    linking: LinkingConfig = field(default_factory=LinkingConfig)
    collars: CollarConfig = field(default_factory=CollarConfig)


class Decomposer:
    """Assigns each triangle of a mesh to exactly one segment, and each segment to a part.

    Call `link_components` if desired, then `cut_parts`, and then one of `link_parts`, `link_without_test` and
    `add_unlinked_segments`.

    Attributes:
        linker: Holds the parts.
        debris: The separate components that are too small to be parts.
    """

    def __init__(self, test: LinkTest, samples: SurfaceSamples, min_extent: float, config: DecompositionConfig) -> None:
        """Set the debris aside.

        Args:
            test: Its `volume` is the mesh to decompose.
            samples: On that mesh.
            min_extent: The shortest part that is linked, in model units.
            config: Thresholds.
        """
        self.test = test
        self.samples = samples
        self.config = config
        self.linker = Linker(test, config.linking, min_extent)
        self._mesh = mesh = ClippableMesh.from_mesh(test.volume.mesh).remove_degenerate_triangles()
        self._components = label_vertex_components(len(mesh.vertices), mesh.triangles)[mesh.triangles[:, 0]]
        areas = np.bincount(self._components, test.volume.mesh.triangle_areas[mesh.source_triangles])
        is_debris = areas < config.min_component_area * areas.sum()
        is_soup = areas[is_debris].sum() > areas.sum() / 2  # It has no large component, and is partitioned as it is.
        self._is_free = ~is_debris[self._components] | is_soup
        self.debris = Segment.from_triangles(mesh, np.flatnonzero(~self._is_free))
        self._families: list[Family] = []

    def link_components(self) -> None:
        """Link separate components whole, such as the four chairs of one scan, so that they are not cut."""
        free = np.flatnonzero(self._is_free)
        groups = group_indices(self._components[free])
        if not 1 < len(groups) <= 1 / self.config.min_component_area:
            return
        linker = Linker(self.test, self.config.linking, self.linker.min_extent)
        for group in groups:
            linker.add_single(Segment.from_triangles(self._mesh, free[group]))
        linker.match_parts()
        repeated = [part for part in linker.parts if len(part.segments) > 1]
        self.linker.parts += repeated
        vertices = [each.segment.vertex_indices for part in repeated for each in part.segments]
        self._is_free &= ~np.isin(self._mesh.triangles[:, 0], np.concatenate([free[:0], *vertices]), kind="table")

    def has_free_triangles(self) -> bool:
        """Return whether anything is left to cut."""
        return bool(self._is_free.any())

    def is_free(self, source_triangles: IntArray) -> BoolArray:
        """Return whether each of these triangles of the input is neither debris nor in a linked component."""
        return np.isin(source_triangles, self._mesh.source_triangles[self._is_free], kind="table")

    def cut_parts(self, parts: list[PartInstances]) -> None:
        """Partition the free triangles along the samples of the parts' instances."""
        counts = [len(part.regions) for part in parts]
        is_linked = np.append(False, np.repeat(np.greater(counts, 1), counts).astype(bool))
        self._field = LabelField(self.samples, label_samples_by_instance(self.samples, parts), self.config.cutting)
        mesh = self._mesh if self._is_free.all() else self._mesh.select_triangles(self._is_free)[0]
        partition = partition_mesh(mesh, self._field, is_linked)
        builder = MembraneBuilder(self.test.volume, self.samples, self.config.membranes)
        self._closed = ClosedPartition(
            partition, is_linked, builder, self.config.closing, self.config.cutting, self.linker.remove_segment
        )

        to_model = self.samples.to_model
        areas = np.bincount(partition.labels, partition.areas, len(is_linked))
        for part, first_label in zip(parts, np.cumsum([1, *counts]), strict=False):
            order = np.argsort(-areas[first_label : first_label + len(part.poses)], kind="stable")
            self._families.append(Family(first_label + order, to_model @ part.poses[order] @ np.linalg.inv(to_model)))

    def link_parts(self, match_others: bool) -> None:
        """Apply the link test to the proposed instances. With `match_others`, also pair look-alike segments."""
        closed = self._closed
        self._families = [self._align_family(family) for family in select_closed_families(closed, self._families)]
        Reconciler(closed, self._families, self.test, self.config.reconciliation).reconcile_joints(self.config.cutting)
        for labels, poses in select_closed_families(closed, self._families):
            self.linker.add_family([closed.segments[label] for label in labels.tolist()], poses)
        self._update_linked_labels()
        self.add_unlinked_segments()
        if match_others:
            self.linker.match_parts()
        attach_collars(self.linker, closed, self.config.collars)

    def _get_linked_segments(self) -> set[Segment]:
        return {each.segment for part in self.linker.parts if len(part.segments) > 1 for each in part.segments}

    def _update_linked_labels(self) -> None:
        closed = self._closed
        linked = self._get_linked_segments()
        closed.is_linked[:] = [closed.segments.get(label) in linked for label in range(len(closed.is_linked))]

    def _align_family(self, family: Family) -> Family:
        """Return the family with each pose checked against the closed segments."""
        segments = [self.test.get_probed(self._closed.segments[label]) for label in family.labels.tolist()]
        first, *others = order_prototypes(segments)
        poses = family.poses @ np.linalg.inv(family.poses[first])
        config = self.config.linking.alignment
        for index in others:
            poses[index] = improve_pose(segments[first], segments[index], poses[index], self.test, config)
        return Family(family.labels, poses)

    def link_without_test(self) -> None:
        """Link the proposed instances as they are, with unmeasured errors. This shows the network's own program."""
        for labels, poses in select_closed_families(self._closed, self._families):
            segments = [self.test.get_probed(self._closed.segments[label]) for label in labels.tolist()]
            comparisons = [Comparison(np.nan if index else 0.0, 0.0, True) for index in range(len(poses))]
            self.linker.parts.append(LinkedPart(segments, list(poses @ np.linalg.inv(poses[0])), comparisons))
        self.add_unlinked_segments()

    def add_unlinked_segments(self) -> None:
        """Close the segments that are in no part, and make each of their connected components a part of its own."""
        closed = self._closed
        merged = copy(closed.partition)
        merge_flush_segments(merged, self._field, closed.is_linked)
        closed.update(merged)
        self._update_linked_labels()
        segments = closed.close_all_segments()
        self.linker.parts = [part for part in self.linker.parts if len(part.segments) > 1]
        linked = self._get_linked_segments()
        for segment in segments:
            if segment not in linked:
                for component in segment.split_components():
                    self.linker.add_single(component)
