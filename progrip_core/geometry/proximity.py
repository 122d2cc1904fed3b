"""Tessellation-independent properties of a surface: moments, closest points, ray casts and Hausdorff distance."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import igl
import numpy as np
from scipy.spatial import KDTree

from progrip_core.geometry.arrays import (
    TINY,
    BoolArray,
    FloatArray,
    IntArray,
    apply_blockwise,
    compute_norms,
    cross,
    normalize_vectors,
    select_quasirandom_indices,
)
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.sampling import sample_by_cumulative_area
from progrip_core.geometry.topology import decode_edge_keys, encode_edge_keys, encode_triangle_edge_keys
from progrip_core.geometry.transforms import inverse_transform_points, transform_points

COARSE_SAMPLE_COUNT = 32  # Vertices that suffice to reject most wrong poses.

_INTERIOR_BARYCENTRIC_WEIGHTS = np.array([[4, 1, 1], [1, 4, 1], [2, 2, 2], [1, 1, 4], [1, 2, 3]]) / 6
_RAY_LENGTH_SCALE = 1e6  # libigl misses a triangle if its area times the ray's length is below 1e-6.


@dataclass(frozen=True)
class HausdorffConfig:
    """Selection of the points at which the Hausdorff distance is evaluated."""

    coincidence_tolerance: float = 2e-5  # In radii. An edge between vertices that coincide needs no measurement.
    refined_edge_count: int = 12  # Edges with the most distant midpoints, which are sampled densely.
    samples_per_edge: int = 17  # Includes both ends and the midpoint.
    sharp_normal_sum: float = 1.8  # Two unit normals with a shorter sum differ by more than 52 degrees.
    probe_extension: float = 0.3  # Distance of a probe beyond an edge, relative to the distance of the centroid.
    # In edge lengths: about the radii of holes with 8 to 64 sides, which a long triangle's probe would overshoot.
    hole_radii: tuple[float, ...] = (1.2, 3, 8)


DEFAULT_HAUSDORFF_CONFIG = HausdorffConfig()


class SurfaceQuery:
    """A mesh with its area moments and lazily built spatial indices.

    Attributes:
        area: Total area.
        center: Area-weighted centroid, (3,).
        axes: Principal axes as columns, in ascending order of variance, (3, 3).
        standard_deviations: Standard deviation of the surface along each axis, (3,).
        radius: Root-mean-square distance from the centroid.
    """

    def __init__(self, mesh: Mesh) -> None:
        """Integrate the first and second moments exactly over the triangles."""
        self.mesh = mesh
        self.area = float(mesh.triangle_areas.sum())
        area_fractions = mesh.triangle_areas / max(self.area, TINY)
        vertex_weights = np.bincount(mesh.triangles.ravel(), area_fractions.repeat(3), len(mesh.vertices))
        self.center = vertex_weights @ mesh.vertices / 3
        centered = mesh.vertices - self.center
        corner_sums = apply_blockwise(lambda triangles: centered.take(triangles.T, 0).sum(0), mesh.triangles)
        covariance = (centered.T * vertex_weights @ centered + corner_sums.T * area_fractions @ corner_sums) / 12
        variances, self.axes = np.linalg.eigh(covariance)
        self.standard_deviations = np.sqrt(variances.clip(0))
        self.radius = max(float(compute_norms(self.standard_deviations)), TINY)

    @cached_property
    def descriptor(self) -> FloatArray:
        """Similarity-invariant features, scaled to comparable ranges, (5,)."""
        max_radius = compute_norms(self.mesh.vertices - self.center).max()
        return np.array([*self.standard_deviations, max_radius / 2, self.area / self.radius / 20]) / self.radius

    @cached_property
    def normals(self) -> FloatArray:
        """Unit triangle normals, (T, 3)."""
        return normalize_vectors(self.mesh.triangle_area_vectors)

    @cached_property
    def signed_volume(self) -> float:
        """Enclosed volume, which is negative if the normals point inward."""
        first_corners = (self.mesh.vertices - self.center).take(self.mesh.triangles[:, 0], 0)
        return float(np.vdot(first_corners, self.mesh.triangle_area_vectors) / 3)

    @cached_property
    def edges(self) -> IntArray:
        """Vertex indices of the unique edges of the triangles, (E, 2)."""
        return decode_edge_keys(self._factorized_edges[0], axis=1)

    @property
    def euler_characteristic(self) -> int:
        """V - E + T."""
        return len(self.mesh.vertices) - len(self.edges) + len(self.mesh.triangles)

    @cached_property
    def point_tree(self) -> KDTree:
        """A k-d tree over the vertices."""
        return KDTree(self.mesh.vertices)

    def get_triangle_vertices(self, triangles: IntArray) -> FloatArray:
        """Return the corner positions (N, 3, 3) of triangles (N,)."""
        return self.mesh.vertices.take(self.mesh.triangles.take(triangles, 0), 0)

    def has_edges(self, vertex_pairs: IntArray) -> BoolArray:
        """Test which of (N, 2) vertex pairs are edges."""
        edge_keys = self._factorized_edges[0]
        query_keys = encode_edge_keys(*vertex_pairs.T)
        return edge_keys.take(np.searchsorted(edge_keys, query_keys), mode="clip") == query_keys

    def get_boundary_probes(
        self, include_sharp_edges: bool, config: HausdorffConfig = DEFAULT_HAUSDORFF_CONFIG
    ) -> FloatArray:
        """Return points (N, 3) beyond each boundary edge, or also each sharp edge, in its triangle's plane."""
        edge_indices = self._factorized_edges[1]
        is_probed = np.bincount(edge_indices) == 1
        if include_sharp_edges:
            normal_sums = np.stack([np.bincount(edge_indices, np.repeat(axis, 3)) for axis in self.normals.T], axis=1)
            is_probed |= compute_norms(normal_sums) < config.sharp_normal_sum
        triangles, starts = np.divmod(np.flatnonzero(is_probed[edge_indices]), 3)
        corners = self.get_triangle_vertices(triangles)
        rows = np.arange(len(triangles))
        midpoints = (corners[rows, starts] + corners[rows, (starts + 1) % 3]) / 2
        probes = [midpoints + config.probe_extension * (midpoints - corners.mean(1))]
        if include_sharp_edges:
            outward = cross(2 * (midpoints - corners[rows, starts]), self.normals[triangles])
            probes += [midpoints + radius * outward for radius in config.hole_radii]
        return np.concatenate(probes)

    def find_closest_points(self, points: FloatArray) -> tuple[FloatArray, IntArray, FloatArray]:
        """For points (..., 3), return the distances (...,), the closest triangles (...,) and the closest points."""
        tree, vertices, triangles = self._aabb_tree
        queries = np.ascontiguousarray(points.reshape(-1, 3))
        outputs = tree.squared_distance(vertices, triangles, queries)
        squared_distances, closest_triangles, closest_points = map(np.asarray, outputs)
        return (
            np.sqrt(squared_distances).reshape(points.shape[:-1]),
            closest_triangles.reshape(points.shape[:-1]),
            closest_points.reshape(points.shape),
        )

    def cast_rays(self, origins: FloatArray, directions: FloatArray) -> IntArray:
        """Return the first triangle (N,) that each ray hits, or -1, for origins and unit directions (N, 3)."""
        if not len(origins):
            return np.zeros(0, np.int64)
        tree, vertices, triangles = self._aabb_tree
        scaled_directions = directions * _RAY_LENGTH_SCALE / self.radius**2
        return np.asarray(tree.intersect_ray_first(vertices, triangles, origins, scaled_directions)[0])

    def sample_points(self, count: int) -> tuple[FloatArray, IntArray]:
        """Return stratified samples (N, 3) that avoid the edges, and their triangles (N,), without random numbers."""
        mesh = self.mesh
        indices = np.arange(count)
        weights = _INTERIOR_BARYCENTRIC_WEIGHTS[indices % len(_INTERIOR_BARYCENTRIC_WEIGHTS)]
        positions = (indices + 0.5) / count * self.area
        return sample_by_cumulative_area(
            mesh.vertices, mesh.triangles, np.cumsum(mesh.triangle_areas), positions, weights
        )

    @cached_property
    def _factorized_edges(self) -> tuple[IntArray, IntArray]:
        """The sorted unique edge keys (E,), and the edge index of each half-edge (3T,)."""
        return np.unique(encode_triangle_edge_keys(self.mesh.triangles).ravel(), return_inverse=True)

    @cached_property
    def _aabb_tree(self) -> tuple[igl.AABB, FloatArray, IntArray]:
        vertices = np.ascontiguousarray(self.mesh.vertices)
        triangles = np.ascontiguousarray(self.mesh.triangles, np.int64)
        tree = igl.AABB()
        tree.init(vertices, triangles)
        return tree, vertices, triangles


def compute_hausdorff_distance(source: SurfaceQuery, target: SurfaceQuery, matrix: FloatArray) -> float:
    """Return the result of `estimate_hausdorff_distance` without an early exit."""
    return estimate_hausdorff_distance(source, target, matrix, np.inf)[0]


def estimate_hausdorff_distance(
    source: SurfaceQuery,
    target: SurfaceQuery,
    matrix: FloatArray,
    early_exit_distance: float,
    coarse_only: bool = False,
    config: HausdorffConfig = DEFAULT_HAUSDORFF_CONFIG,
) -> tuple[float, FloatArray]:
    """Estimate the symmetric Hausdorff distance from below, in batches of increasing cost.

    Args:
        source: Surface that is transformed.
        target: Fixed surface.
        matrix: Similarity transform from the source's space to the target's, (4, 4).
        early_exit_distance: The search stops after the first batch that exceeds this distance.
        coarse_only: Whether to stop after the first batch, which has a few vertices.
        config: Selection of the points.

    Returns:
        The largest distance found and its location (3,), both in the target's space.
    """
    scale = float(compute_norms(matrix[:3, 0]))
    forward_batches = _generate_distance_batches(source, target, matrix, config)
    backward_batches = _generate_distance_batches(target, source, np.linalg.inv(matrix), config)
    max_distance = 0.0
    location = target.center
    for forward, (backward_distances, backward_points) in zip(forward_batches, backward_batches, strict=True):
        backward = (backward_distances * scale, transform_points(matrix, backward_points))
        for distances, points in (forward, backward):
            if len(distances) and distances.max() > max_distance:
                max_distance = float(distances.max())
                location = points[distances.argmax()]
        if max_distance > early_exit_distance or coarse_only:
            break
    return max_distance, location


def _generate_distance_batches(
    source: SurfaceQuery, target: SurfaceQuery, matrix: FloatArray, config: HausdorffConfig
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield distances to `target` (N,) and the points (N, 3) of the transformed `source` at which they occur."""

    def measure_distances(source_points: FloatArray) -> tuple[FloatArray, FloatArray]:
        points = transform_points(matrix, source_points.reshape(-1, 3))
        return target.find_closest_points(points)[0] if len(points) else np.zeros(0), points

    vertices = source.mesh.vertices
    distances, points = measure_distances(vertices[select_quasirandom_indices(len(vertices), COARSE_SAMPLE_COUNT)])
    yield distances, points

    # A vertex or an edge whose counterpart is within the largest distance so far cannot raise that distance.
    tolerance = config.coincidence_tolerance * target.radius
    bound = distances.max(initial=tolerance)
    gaps, matches = target.point_tree.query(transform_points(matrix, vertices), distance_upper_bound=2 * bound)
    distances, points = measure_distances(vertices[gaps > bound])
    yield distances, points

    is_near = gaps <= distances.max(initial=bound)
    unmatched_edges = source.edges[~(is_near[source.edges].all(1) & target.has_edges(matches[source.edges]))]
    midpoint_distances, midpoints = measure_distances(vertices[unmatched_edges].mean(1))
    yield midpoint_distances, midpoints

    # Where two surfaces diverge between shared vertices, the maximum lies where their edges cross.
    farthest = np.argsort(midpoint_distances)[-config.refined_edge_count :]
    refined_edges = unmatched_edges[farthest[midpoint_distances[farthest] > tolerance]]
    parameters = np.linspace(0, 1, config.samples_per_edge)
    yield measure_distances(np.stack([parameters, 1 - parameters], axis=1) @ vertices[refined_edges])

    # A hole in `target` can fall between all these points, so probe just beyond the edges at which it could begin.
    probes = target.get_boundary_probes(source.euler_characteristic != target.euler_characteristic, config)
    if len(probes):
        probes = source.find_closest_points(inverse_transform_points(matrix, probes))[2]
    yield measure_distances(probes)
