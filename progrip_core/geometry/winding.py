"""Orientation and generalized winding numbers of meshes that may have holes and flipped or duplicate faces.

A patch is a set of triangles that manifold edges connect. A sheet is a patch that encloses no volume.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import igl
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.transform import Rotation

from progrip_core.geometry.arrays import TINY, BoolArray, FloatArray, IntArray, dot, factorize_keys, normalize_vectors
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.labels import hash_integers, label_connected_components
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.sampling import sample_by_cumulative_area
from progrip_core.geometry.topology import encode_triangle_edge_keys, find_manifold_edge_pairs
from progrip_core.geometry.transforms import transform_points

# The face and corner directions of a cube, rotated so that no ray is parallel to axis-aligned geometry.
_CUBE_CORNERS = np.mgrid[-1:2:2, -1:2:2, -1:2:2].reshape(3, 8).T
_RAY_DIRECTIONS = Rotation.from_rotvec([0.2, 0.1, 0.3]).apply(
    normalize_vectors(np.vstack([np.eye(3), -np.eye(3), _CUBE_CORNERS]))
)


@dataclass(frozen=True)
class WindingConfig:
    """Thresholds for orienting patches and for containment."""

    ray_count: int = 2000  # Rays that are distributed over the patches by area.
    min_rays_per_patch: int = 4  # Orients small patches too.
    max_rays_per_patch: int = 100  # More do not change the vote.
    min_expected_rays: float = 0.05  # Smaller patches get no rays, so that many loose faces cost no more time.
    ray_jitter: float = 0.9  # Random vector added to the unit normal; below 1, the ray stays on its side.
    ray_offset: float = 1e-5  # Distance of a ray's origin from its face, as a fraction of the mesh's size.
    min_escape_ratio: float = 1.5  # A patch faces the side from which this many times more rays escape.

    exposed_escape_fraction: float = 0.3  # A patch may be a sheet if this many rays escape from both of its sides.
    integer_tolerance: float = 0.12  # A winding number this close to an integer is unambiguous.
    min_enclosing_fraction: float = 0.15  # An exposed patch with an interior behind less of its area is a sheet.
    inside_threshold: float = 0.45  # Just below the winding number at the center of a hole, which is 0.5.
    backface_hits_per_escape: int = 2  # A point behind a hole sees at least this many back faces per escaping ray.
    hole_cosine: float = 0.7  # A point whose offset from a boundary is less parallel to the normal is over the hole.


DEFAULT_WINDING_CONFIG = WindingConfig()


class _PatchRays(NamedTuple):
    """Pairs of opposite rays from random points on each of P patches."""

    patches: IntArray  # (R,) patch of each ray
    points: FloatArray  # (R, 3) on the surface
    offsets: FloatArray  # (R, 3) small steps along the front rays
    front_escape_fractions: FloatArray  # (P,)
    back_escape_fractions: FloatArray  # (P,)


class _Orientation(NamedTuple):
    """The result of orienting a mesh."""

    is_inward: BoolArray  # (T,)
    unique_triangles: IntArray  # (U,) one of each set of triangles with the same vertices
    triangle_patches: IntArray  # (U,)
    probe_points: FloatArray  # (N, 3) just behind the patches that are exposed on both sides
    probe_patches: IntArray  # (N,)


class WindingVolume:
    """The solid that a welded mesh bounds.

    Attributes:
        mesh: The same faces, tessellated so that every triangle faces outward.
        surface: Distance queries on the input. Its normals keep the input's orientation.
    """

    def __init__(self, welded: Mesh, config: WindingConfig = DEFAULT_WINDING_CONFIG) -> None:
        """Orient the triangles of a welded mesh."""
        self._config = config
        self.surface = SurfaceQuery(welded)
        self._orientation = _orient_triangles(self.surface, config)
        self.mesh = welded
        if self._orientation.is_inward.any():
            corners = welded.triangle_corners
            tessellation = np.where(self._orientation.is_inward[:, None], corners[:, ::-1], corners)
            self.mesh = replace(welded, tessellation=tessellation)

    @cached_property
    def is_boundary_vertex(self) -> BoolArray:
        """Whether each vertex lies on the boundary of a hole, (V,)."""
        boundary_vertices = self.mesh.triangles[ClippableMesh.from_mesh(self.mesh).compute_boundary_mask()]
        return np.bincount(boundary_vertices, minlength=len(self.mesh.vertices)) > 0

    @cached_property
    def winding_number(self) -> Callable[[FloatArray], FloatArray]:
        """The function from points (N, 3) to winding numbers (N,). It jumps by 1 at a wall and is smooth over a hole.

        Sheets are excluded, because the concave side of a bent sheet would otherwise count as interior.
        """
        config = self._config
        _, triangles, triangle_patches, probe_points, probe_patches = self._orientation
        winding_function = self._build_winding_function(triangles)
        winding_numbers = winding_function(probe_points)
        is_enclosed = np.abs(winding_numbers - winding_numbers.round().clip(1)) < config.integer_tolerance
        patch_count = triangle_patches.max() + 1
        enclosed_counts = np.bincount(probe_patches, is_enclosed, patch_count)
        is_sheet = enclosed_counts < config.min_enclosing_fraction * np.bincount(probe_patches, minlength=patch_count)
        if not is_sheet.any():
            return winding_function
        return self._build_winding_function(triangles[~is_sheet[triangle_patches]])

    def compute_signed_distances(self, points: FloatArray) -> FloatArray:
        """Return the distances (...,) of points (..., 3) to the surface: negative inside, and 0 over a hole."""
        distances, triangles, closest_points = self.surface.find_closest_points(points)
        corners = self.mesh.triangles[triangles]
        plane_distances = dot(points - closest_points, self._vertex_normals[corners].mean(-2))
        is_tangential = np.abs(plane_distances) < self._config.hole_cosine * distances
        is_over_hole = self.is_boundary_vertex[corners].any(-1) & is_tangential
        return np.where(is_over_hole, 0, np.copysign(distances, plane_distances))

    def has_backing_surface(self, triangles: IntArray) -> BoolArray:
        """Test which of (N,) triangles have another surface behind them, unlike a sheet, and do not border a hole."""
        corners = self.mesh.triangles[triangles]
        directions = -normalize_vectors(self.mesh.triangle_area_vectors[triangles])
        origins = self.mesh.vertices[corners].mean(1) + self._config.ray_offset * self.mesh.size * directions
        return (self.is_boundary_vertex[corners].sum(1) < 2) & (self.surface.cast_rays(origins, directions) >= 0)

    def contains(self, points: FloatArray) -> BoolArray:
        """Test which of (N, 3) points are inside, by their winding numbers."""
        return self.winding_number(points) > self._config.inside_threshold

    def contains_by_ray_casting(self, points: FloatArray) -> BoolArray:
        """Test as `contains` does, but cast rays where open components make the winding number ambiguous.

        Such a point is inside if no ray escapes, or if the winding number agrees and most rays hit back faces.
        """
        config = self._config
        winding_numbers = self.winding_number(points)
        is_inside = winding_numbers > config.inside_threshold
        is_ambiguous = np.abs(winding_numbers) > config.integer_tolerance
        is_ambiguous &= winding_numbers < 1 - config.integer_tolerance
        undecided = np.flatnonzero(is_ambiguous)
        escape_counts = np.zeros(len(points), np.int64)
        backface_counts = np.zeros(len(points), np.int64)
        for remaining_count, direction in reversed(list(enumerate(_RAY_DIRECTIONS))):
            hits = self.surface.cast_rays(points[undecided], np.tile(direction, (len(undecided), 1)))
            is_backface = (hits >= 0) & (self.mesh.triangle_area_vectors[hits] @ direction > 0)
            escape_counts[undecided] += hits < 0
            backface_counts[undecided] += is_backface & is_inside[undecided]
            max_backface_counts = backface_counts[undecided] + remaining_count * is_inside[undecided]
            undecided = undecided[config.backface_hits_per_escape * escape_counts[undecided] <= max_backface_counts]
        return np.where(is_ambiguous, config.backface_hits_per_escape * escape_counts <= backface_counts, is_inside)

    @cached_property
    def _vertex_normals(self) -> FloatArray:
        return ClippableMesh.from_mesh(self.mesh).compute_vertex_normals()

    def _build_winding_function(self, triangles: IntArray) -> Callable[[FloatArray], FloatArray]:
        if not len(triangles):
            return lambda points: np.zeros(len(points))
        # libigl's tree is float32, so the mesh is moved to the origin and scaled to unit size.
        to_unit = np.column_stack([np.eye(3), -self.mesh.vertices[0]]) / self.mesh.size
        tree = igl.FastWindingNumberBVH()
        tree.init(transform_points(to_unit, self.mesh.vertices), self.mesh.triangles[triangles].astype(np.int64))

        def compute_winding_numbers(points: FloatArray) -> FloatArray:
            return np.asarray(tree.winding_number(transform_points(to_unit, points))) if len(points) else np.zeros(0)

        return compute_winding_numbers


def has_reversed_winding(triangle_corners: IntArray) -> BoolArray:
    """Test which triangles, given as corner indices (T, 3), are wound opposite to their faces. Returns (T, 1)."""
    return (triangle_corners > np.roll(triangle_corners, -1, 1)).sum(1, keepdims=True) == 2


def _orient_triangles(surface: SurfaceQuery, config: WindingConfig) -> _Orientation:
    """Wind each patch consistently, and let it face the side from which more rays escape."""
    mesh = surface.mesh
    _, first_indices, inverse = np.unique(hash_integers(mesh.triangles).sum(1), return_index=True, return_inverse=True)
    # The mesh's own order is kept, in which adjacent triangles are close in memory.
    unique_triangles, unique_indices = factorize_keys(first_indices[inverse])
    areas = mesh.triangle_areas[unique_triangles]
    patches, signs = _label_patches(mesh.triangles[unique_triangles])
    majority_signs = np.where(np.bincount(patches, signs * areas) < 0, -1, 1)
    normals = mesh.triangle_area_vectors[unique_triangles] * (signs * majority_signs[patches])[:, None]

    rays = _cast_patch_rays(surface, unique_triangles, normals, patches, config)
    front = rays.front_escape_fractions
    back = rays.back_escape_fractions
    default_side = 1 if np.bincount(patches, areas) @ (front - back) >= 0 else -1  # For sheets and enclosed patches.
    ratio = config.min_escape_ratio
    sides = np.select([front > ratio * back, back > ratio * front], [1, -1], default_side)

    outward_normals = (normals * sides[patches, None])[unique_indices]
    is_probe = (np.minimum(front, back) > config.exposed_escape_fraction)[rays.patches]
    return _Orientation(
        is_inward=dot(mesh.triangle_area_vectors, outward_normals) < 0,
        unique_triangles=unique_triangles,
        triangle_patches=patches,
        probe_points=(rays.points - sides[rays.patches, None] * rays.offsets)[is_probe],
        probe_patches=rays.patches[is_probe],
    )


def _label_patches(triangles: IntArray) -> tuple[IntArray, IntArray]:
    """Return each triangle's patch (T,), and signs (T,) that are -1 where a flip makes the patch consistent."""
    starts = triangles.ravel()
    halfedge_pairs = find_manifold_edge_pairs(encode_triangle_edge_keys(triangles).ravel())
    is_consistent = starts[halfedge_pairs[:, 0]] != starts[halfedge_pairs[:, 1]]
    regions = label_connected_components(len(triangles), *(halfedge_pairs[is_consistent] // 3).T)

    # The winding flips at each border between regions, so the parity of the path length gives the sign.
    region_count = regions.max() + 1
    borders = regions[halfedge_pairs[~is_consistent] // 3].T.astype(np.int32)
    region_patches = label_connected_components(region_count, *borders)
    graph = coo_array((np.ones(borders.shape[1]), borders), (region_count, region_count))
    roots = np.unique(region_patches, return_index=True)[1]
    path_lengths = dijkstra(graph, directed=False, indices=roots, unweighted=True, min_only=True)
    return region_patches[regions], np.where(path_lengths % 2, -1, 1)[regions]


def _cast_patch_rays(
    surface: SurfaceQuery, triangles: IntArray, normals: FloatArray, patches: IntArray, config: WindingConfig
) -> _PatchRays:
    """Cast rays from both sides of `triangles` (U,), which have these normals (U, 3) and patches (U,)."""
    mesh = surface.mesh
    rng = np.random.default_rng(0)
    area_fractions = mesh.triangle_areas[triangles] / max(surface.area, TINY)
    patch_fractions = np.bincount(patches, area_fractions)
    ray_counts = np.clip(config.ray_count * patch_fractions, config.min_rays_per_patch, config.max_rays_per_patch)
    ray_counts = ray_counts.astype(np.int64) * (patch_fractions > config.min_expected_rays / config.ray_count)
    ray_patches = np.repeat(np.arange(len(ray_counts)), ray_counts)

    # With the triangles sorted by patch, each patch is one interval of the cumulative area.
    order = np.argsort(patches, kind="stable")
    positions = np.cumsum(patch_fractions)[ray_patches] - patch_fractions[ray_patches] * rng.random(len(ray_patches))
    weights = rng.dirichlet(np.ones(3), len(ray_patches))
    points, indices = sample_by_cumulative_area(
        mesh.vertices, mesh.triangles.take(triangles[order], 0), np.cumsum(area_fractions[order]), positions, weights
    )
    jitter = config.ray_jitter * normalize_vectors(rng.normal(size=points.shape))
    directions = normalize_vectors(normalize_vectors(normals[order[indices]]) + jitter)
    offsets = config.ray_offset * mesh.size * directions

    def compute_escape_fractions(side: int) -> FloatArray:
        has_escaped = surface.cast_rays(points + side * offsets, side * directions) < 0
        return np.bincount(ray_patches, has_escaped, len(ray_counts)) / ray_counts.clip(1)

    return _PatchRays(ray_patches, points, offsets, compute_escape_fractions(1), compute_escape_fractions(-1))
