"""The points at which the link test compares a segment, and what it needs to know about the surface there."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.fused.segments import Segment
from progrip_core.geometry.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_norms,
    dot,
    normalize_vectors,
    select_quasirandom_indices,
)
from progrip_core.geometry.labels import hash_rows
from progrip_core.geometry.point_cloud import OrientedPoints
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.sampling import sample_surface
from progrip_core.geometry.transforms import transform_points


@dataclass(frozen=True)
class ProbeConfig:
    """Lengths are fractions of the model's longest side."""

    probe_spacing: float = 0.011  # Besides the vertices, so that a large triangle cannot span a hole unnoticed.
    min_probe_count: int = 128  # So that a tiny segment still has a coarse first look.
    subsample_count: int = 600
    min_clustered_probe_count: int = 20_000  # A segment with more probes is measured by cells.
    cluster_size: float = 0.003  # No feature that the test can tell from noise fits in such a cell.
    exact_distance: float = 0.005  # A probe that could be further away than this is always measured itself.
    detail_scale_per_radius: float = 20.0  # A small object in a large scene has small features.
    border_width: float = 0.012  # Within this of a cut only the distance is tested, since fillets differ there.
    min_smooth_cosine: float = 0.94  # Between a triangle's normal and a vertex's, where the surface is smooth.
    aliasing_factor: float = 1.2  # A remesher cuts a corner off by up to this times its cell and the normals' spread.
    cell_size_quantile: float = 0.4  # Of the triangles' sizes.
    max_aliasing: float = 0.007  # On a coarser mesh, large triangles are more likely to be exact than aliased.
    max_hole_size: float = 0.06  # An instance's smaller holes are a scanner's, and count as closed.


class Projection(NamedTuple):
    """Q points with their closest points on a surface."""

    points: FloatArray  # (Q, 3)
    distances: FloatArray  # (Q,)
    triangles: IntArray  # (Q,)
    closest_points: FloatArray  # (Q, 3)


class ProbedSegment:
    """A segment with the oriented points at which it is compared: its vertices, and samples between them."""

    def __init__(self, segment: Segment, size: float, config: ProbeConfig) -> None:
        """`size` is the model's longest side."""
        self.segment = segment
        self.size = size
        self.config = config

    @cached_property
    def detail_scale(self) -> float:
        """The length that the border width and the features are fractions of. It shrinks with a small part."""
        return min(self.size, self.config.detail_scale_per_radius * self.segment.query.radius)

    @cached_property
    def sample_count(self) -> int:
        """The number of leading probes that are spread evenly over the area."""
        spacing = self.config.probe_spacing * self.size
        return max(int(self.segment.surface_area / spacing**2), self.config.min_probe_count)

    @cached_property
    def probes(self) -> OrientedPoints:
        """Shuffled samples on the input's own triangles, and then their vertices."""
        surface = self.segment.surface
        mesh = surface.mesh
        points, triangles = sample_surface(mesh, self.sample_count)
        normals = normalize_vectors(mesh.triangle_area_vectors[triangles])
        count = len(self.segment.vertex_indices)
        return OrientedPoints(
            np.vstack([points, surface.vertices[:count]]),
            np.vstack([normals, surface.compute_vertex_normals()[:count]]),
        )

    @cached_property
    def subsampled(self) -> "ProbedSegment":
        """The same segment with few probes, for comparing poses."""
        result = ProbedSegment(self.segment, self.size, self.config)
        result.probes = self.probes[select_quasirandom_indices(len(self.probes.points), self.config.subsample_count)]
        result.rim_tree = self.rim_tree
        return result

    @cached_property
    def rough_fraction(self) -> float:
        """The fraction of the area whose triangles tilt away from the normals of most of their vertices."""
        surface = self.segment.surface
        triangles = select_quasirandom_indices(len(surface.triangles), 2000)
        vectors = surface.mesh.triangle_area_vectors[triangles]
        areas = compute_norms(vectors)
        projected_areas = dot(self.probes.normals[self.sample_count + surface.triangles[triangles]], vectors[:, None])
        return float(areas @ (np.median(projected_areas, axis=1) < self.config.min_smooth_cosine * areas) / areas.sum())

    @cached_property
    def is_border(self) -> BoolArray:
        """(Q,) whether a probe lies near a cut."""
        return self.select_border_probes(self.probes.points, self)

    @cached_property
    def clusters(self) -> tuple[IntArray, IntArray]:
        """One probe of each small cell, and (Q,) the cell of each probe. On a coarse mesh each probe is a cell."""
        points = self.probes.points
        if len(points) < self.config.min_clustered_probe_count:
            return np.arange(len(points)), np.arange(len(points))
        cells = np.floor(points / (self.config.cluster_size * self.size)).astype(np.int64)
        return np.unique(hash_rows(*cells.T), return_index=True, return_inverse=True)[1:]

    def project(self, target: SurfaceQuery, pose: FloatArray) -> Projection:
        """Return the closest points on `target` to the posed probes.

        A probe takes the displacement of its cell unless it could be the worst point, so the maximum is exact.
        """
        points = transform_points(pose, self.probes.points)
        centers, cells = self.clusters
        distances, triangles, closest_points = (column[cells] for column in target.find_closest_points(points[centers]))
        offsets = points - points[centers[cells]]
        slack = compute_norms(offsets)
        closest_points += offsets
        doubtful = np.flatnonzero(
            (slack > 0) & (distances + slack > min(distances.max(), self.config.exact_distance * self.size))
        )
        if len(doubtful):
            distances[doubtful], triangles[doubtful], closest_points[doubtful] = target.find_closest_points(
                points[doubtful]
            )
        return Projection(points, distances, triangles, closest_points)

    @cached_property
    def rim_tree(self) -> cKDTree:
        """Points along the cuts."""
        starts, ends = self.segment.mesh.vertices[self.segment.rim_edges]
        return cKDTree(np.linspace(starts, ends, 3, endpoint=False).reshape(-1, 3))

    @cached_property
    def open_edge_count(self) -> int:
        """The number of edges at the input's own holes."""
        return int(self.segment.mesh.compute_boundary_mask().sum())

    @cached_property
    def filled_query(self) -> SurfaceQuery:
        """The closed surface, with its small holes filled too."""
        if not self.open_edge_count:
            return self.segment.query
        filled = self.segment.mesh.fill_holes()
        corners = filled.vertices[filled.triangles]
        is_kept = compute_norms(corners[:, 2] - corners[:, 0]) < self.config.max_hole_size * self.size / 2
        is_kept[: len(self.segment.mesh.triangles)] = True
        return SurfaceQuery(filled.select_triangles(is_kept)[0].mesh)

    @cached_property
    def _vertex_aliasing(self) -> FloatArray:
        """(V,) the remesher's cell size, times the sine of the spread of the normals at each vertex."""
        surface = self.segment.surface
        vectors = surface.mesh.triangle_area_vectors
        incidence = surface.build_incidence_matrix()
        counts = (incidence @ np.ones(len(vectors))).clip(1)
        spreads = np.sqrt((1 - (compute_norms(incidence @ normalize_vectors(vectors)) / counts) ** 2).clip(0))
        # Decimation enlarges the triangles on flat surface, but the smaller ones still show the cell.
        sizes = np.sqrt(2 * compute_norms(vectors))
        return spreads * np.quantile(sizes, self.config.cell_size_quantile)

    def get_aliasing(self, triangles: IntArray) -> FloatArray:
        """Return how far these triangles may lie from the true surface, in model units. It is 0 for a cap."""
        surface = self.segment.surface
        estimates = self._vertex_aliasing[surface.triangles.take(triangles, 0, mode="clip")].max(1)
        limit = self.config.max_aliasing * self.size
        return (triangles < len(surface.triangles)) * np.minimum(self.config.aliasing_factor * estimates, limit)

    def is_near_rim(self, points: FloatArray, width: float) -> BoolArray:
        """Return whether each of the (Q, 3) points lies within `width`, a fraction of the detail scale, of a cut."""
        return np.isfinite(self.rim_tree.query(points, distance_upper_bound=width * self.detail_scale)[0])

    def select_border_probes(self, posed_points: FloatArray, target: "ProbedSegment") -> BoolArray:
        """Return which of this segment's probes, at these (Q, 3) positions, are within the border width of `target`."""
        centers, cells = self.clusters
        return target.is_near_rim(posed_points[centers], self.config.border_width)[cells]
