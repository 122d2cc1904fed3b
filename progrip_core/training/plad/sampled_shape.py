"""Shapes represented by oriented surface samples."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.fused.superpoints import Superpoints
from progrip_core.geometry.arrays import FloatArray, IntArray, dot
from progrip_core.geometry.point_cloud import SurfaceSamples, compute_surfel_distances


@dataclass(frozen=True)
class SampledShapeConfig:
    """Thresholds of queries on a sampled shape. Lengths are fractions of its longest side."""

    occlusion_distance: float = 0.004  # A point is hidden if another surface is this close along its normal.
    occlusion_neighbor_count: int = 5
    max_opposing_cosine: float = -0.9  # Between the normals of two surfaces that face each other.
    max_query_distance: float = 0.04  # No score needs a larger distance, and the bound speeds up the query.
    spacing_point_count: int = 300  # Enough for a stable median.


DEFAULT_SAMPLED_SHAPE_CONFIG = SampledShapeConfig()


@dataclass(frozen=True, eq=False)
class SampledShape:
    """Shuffled, uniform samples of the exterior of a shape whose longest side is about 1."""

    points: FloatArray  # (P, 3)
    normals: FloatArray  # (P, 3)
    instance_labels: IntArray | None = None  # (P,) instance index of each point, if known.
    instance_parts: IntArray | None = None  # (I,) part index of each instance, if known.
    config: SampledShapeConfig = DEFAULT_SAMPLED_SHAPE_CONFIG

    @property
    def link_count(self) -> int:
        """The number of instances minus the number of parts."""
        return 0 if self.instance_parts is None else len(self.instance_parts) - len(set(self.instance_parts))

    def rotate(self, rotation: FloatArray) -> "SampledShape":
        """Return the shape with its points and normals right-multiplied by the orthogonal `rotation` (3, 3)."""
        return replace(self, points=self.points @ rotation, normals=self.normals @ rotation)

    @cached_property
    def tree(self) -> cKDTree:
        """A k-d tree of the points."""
        return cKDTree(self.points, balanced_tree=False)

    @cached_property
    def superpoints(self) -> Superpoints:
        """The oversegmentation that the search uses."""
        return Superpoints(SurfaceSamples(self.points, self.normals))

    @cached_property
    def spacing(self) -> float:
        """The median distance from a point to its second nearest neighbor."""
        distances, _ = self.tree.query(self.points[: self.config.spacing_point_count], [3])
        return float(np.median(distances))

    def compute_signed_distances(self, queries: FloatArray) -> FloatArray:
        """Return distances (Q,) from `queries` (Q, 3): negative inside, infinite beyond `max_query_distance`."""
        max_distance = self.config.max_query_distance + self.spacing
        point_distances, nearest = self.tree.query(queries, distance_upper_bound=max_distance)
        nearest = nearest.clip(max=len(self.points) - 1)
        plane_distances = dot(queries - self.points[nearest], self.normals[nearest])
        distances = compute_surfel_distances(plane_distances, point_distances, self.spacing)
        return np.where((plane_distances < 0) & np.isfinite(distances), -distances, distances)


def create_fused_shape(
    points: FloatArray, normals: FloatArray, config: SampledShapeConfig = DEFAULT_SAMPLED_SHAPE_CONFIG
) -> SampledShape:
    """Remove the samples (P, 3) that face each other across a narrow gap, so that adjacent components are fused."""
    probes = points + config.occlusion_distance * normals
    _, neighbors = cKDTree(points, balanced_tree=False).query(probes, config.occlusion_neighbor_count)
    gaps = dot(points[neighbors] - points[:, None], normals[:, None] - normals[neighbors]) / 2
    is_opposing = dot(normals[neighbors], normals[:, None]) < config.max_opposing_cosine
    is_visible = ~(is_opposing & (gaps > 0) & (gaps < config.occlusion_distance)).any(1)
    return SampledShape(points[is_visible], normals[is_visible], config=config)
