"""A part's sampled surface during decomposition, and its concavity. Lengths are fractions of the model size."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, normalize_vectors
from progrip_core.geometry.labels import group_indices
from progrip_core.geometry.transforms import transform_points

POINT_FIELDS = ("points", "normals", "predicted_labels")


@dataclass(frozen=True)
class SegmentConfig:
    """Sample counts and thresholds of segment measurements."""

    # Concavity costs the product of these two counts.
    probe_count: int = 256
    visibility_sample_count: int = 384
    max_sample_count: int = 3000  # Enough to position a cut and to detect contact.
    min_concave_slope: float = 0.3  # Gentler slopes are surface curvature, not a joint.
    slope_damping_distance: float = 0.02  # Slopes between closer points are mostly noise.
    saturation_area: float = 0.003  # A point that faces this much area counts as almost fully concave.
    contact_distance: float = 0.025  # Exceeds the spacing of the samples.
    spacing_probe_count: int = 50  # Enough for the median sample spacing.
    # A smaller island on one side of a cut is an artifact of the cut.
    min_island_fraction: float = 0.1
    min_point_count: int = 20


@dataclass(frozen=True, eq=False)
class Segment:
    """Samples of a part's first instance, in model space. Every prefix of them covers the surface uniformly."""

    points: FloatArray  # (N, 3)
    normals: FloatArray  # (N, 3)
    predicted_labels: IntArray  # (N,) from the network's segmentation.
    area: float  # Of one instance, as a fraction of the model's area.
    poses: FloatArray  # (M, 4, 4) from the first instance to each instance.
    source_parts: tuple[int, ...]  # Indices of the parts that contributed samples.
    merge_group: int = 0  # Segments of different groups never merge.
    is_fixed: bool = False  # The segment may neither be split nor absorb others.
    is_exact: bool = False  # The instances are exact duplicates in the source.
    cut_cost: float = 0.0  # The segment's portion of the cost of the cuts that produced it.
    config: SegmentConfig = SegmentConfig()

    def __getitem__(self, mask: BoolArray) -> "Segment":
        """Select the samples of the (N,) `mask`."""
        fields = {name: getattr(self, name)[mask] for name in POINT_FIELDS}
        return replace(self, **fields, area=self.area * float(mask.mean()))

    def __add__(self, other: "Segment") -> "Segment":
        """Interleave the samples of `other` in proportion to area, keeping this segment's poses."""
        segments = (self, other)
        order = np.argsort(np.concatenate([np.arange(len(segment.points)) / segment.area for segment in segments]))
        fields = {name: np.concatenate([getattr(self, name), getattr(other, name)])[order] for name in POINT_FIELDS}
        return replace(self, **fields, area=self.area + other.area, source_parts=self.source_parts + other.source_parts)

    @property
    def probes(self) -> FloatArray:
        """(P, 3) the points at which concavity is evaluated."""
        return self.points[: self.config.probe_count]

    @property
    def probe_normals(self) -> FloatArray:
        """(P, 3) the normals at `probes`."""
        return self.normals[: self.config.probe_count]

    def apply_pose(self, pose: FloatArray) -> "Segment":
        """Transform the points and normals by the (4, 4) `pose`."""
        normals = normalize_vectors(self.normals @ pose[:3, :3].T)
        return replace(self, points=transform_points(pose, self.points), normals=normals)

    def compute_visibility(self, other: "Segment") -> FloatArray:
        """Return (S, P) the area of each sample of `other`, times its slope above each probe's tangent plane."""
        config = self.config
        samples = other.points[: config.visibility_sample_count]
        plane_distances = samples @ self.probe_normals.T - (self.probes * self.probe_normals).sum(1)
        slopes = plane_distances / (cdist(samples, self.probes) + config.slope_damping_distance)
        return ((slopes - config.min_concave_slope).clip(0) * other.area / len(samples)).astype(np.float32)

    @cached_property
    def self_visibility(self) -> FloatArray:
        """(S, P) the segment's visibility from its own probes."""
        return self.compute_visibility(self)

    @cached_property
    def concave_area(self) -> float:
        """The area that faces other regions of this segment; 0 for a convex solid."""
        return self.area * float(np.tanh(self.self_visibility.sum(0) / self.config.saturation_area).mean())

    def compute_merge_concavity(self, other: "Segment") -> float:
        """Return the concave area that merging with `other` would add."""
        concave_areas = []
        for first, second in ((self, other), (other, self)):
            visible_areas = first.self_visibility.sum(0) + first.compute_visibility(second).sum(0)
            concave_areas.append(np.tanh(visible_areas / self.config.saturation_area).mean() * first.area)
        return float(sum(concave_areas)) - self.concave_area - other.concave_area

    @cached_property
    def tree(self) -> cKDTree:
        """A k-d tree of a uniform subset of the points."""
        return cKDTree(self.points[: self.config.max_sample_count], balanced_tree=False)

    @cached_property
    def dominant_label(self) -> int:
        """The most frequent predicted label."""
        return int(np.bincount(self.predicted_labels).argmax())

    def is_adjacent_to(self, host: "Segment") -> bool:
        """Return whether `host` belongs to the same merge group and is within the contact distance."""
        max_distance = self.config.contact_distance
        box_gap = np.maximum(self.probes.min(0) - host.tree.maxes, host.tree.mins - self.probes.max(0)).max()
        if self.merge_group != host.merge_group or box_gap > max_distance:
            return False
        return bool(host.tree.query(self.probes, distance_upper_bound=max_distance)[0].min() < max_distance)

    def split_by_label(self, labels: IntArray) -> list["Segment"]:
        """Return a segment for each of the (N,) `labels`, or none if fewer than two labels survive.

        Small islands and points labeled -1 take the label of the nearest other point.
        """
        config = self.config
        spacing = float(np.median(self.tree.query(self.points[: config.spacing_probe_count], [4])[0]))
        cell_size = max(config.contact_distance / 2, spacing)
        is_unlabeled = labels < 0
        for indices in group_indices(labels):
            min_island_size = max(config.min_island_fraction * len(indices), config.min_point_count)
            is_unlabeled[indices] |= _compute_island_sizes(self.points[indices], cell_size) < min_island_size
        references = np.flatnonzero(~is_unlabeled)[: config.max_sample_count]
        surviving_labels = np.unique(labels[references])
        if len(surviving_labels) < 2:
            return []
        is_unlabeled |= ~np.isin(labels, surviving_labels)
        nearest = cKDTree(self.points[references]).query(self.points[is_unlabeled])[1]
        labels = labels.copy()
        labels[is_unlabeled] = labels[references][nearest]
        return [self[labels == label] for label in surviving_labels]


def _compute_island_sizes(points: FloatArray, cell_size: float) -> IntArray:
    """Return (N,) the number of points in each point's 26-connected component of occupied grid cells."""
    cells = ((points - points.min(0)) / cell_size).astype(np.int64)
    grid = np.zeros(cells.max(0) + 1, bool)
    grid[tuple(cells.T)] = True
    islands = ndimage.label(grid, np.ones((3, 3, 3)))[0][tuple(cells.T)]
    return np.bincount(islands)[islands]
