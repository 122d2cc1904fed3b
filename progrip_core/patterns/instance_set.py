"""The instances of one part, described so that the part's own symmetries do not affect any comparison."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from progrip_core.geometry.arrays import (
    FloatArray,
    IntArray,
    apply_blockwise,
    compute_norms,
    concatenate_ranges,
    normalize_vectors,
    select_quasirandom_indices,
)
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.patterns.config import PatternDetectionConfig

GENERIC_DIRECTION = normalize_vectors(np.array([1, 0.6180339887, 0.2718281828]))  # Orthogonal to no usual axis.
_SLAB_NORMAL = normalize_vectors(np.array([-0.5772156649, 0.7071067812, 0.5156]))  # Nearly orthogonal to that.
_ADJACENT_SLAB_SHIFTS = np.array([[-0.5], [0.5]])
_MIN_SLAB_WIDTH = 1e-30
_MAX_HULL_VERTEX_COUNT = 5000
_MAX_MEASURED_NEIGHBOR_COUNT = 16


@dataclass(frozen=True, eq=False)
class InstanceSet:
    """M instances, each as its centroid and the support function of its convex hull.

    Poses that differ by a symmetry of the part have the same centroid and the same support function.
    """

    centers: FloatArray  # (M, 3)
    linear_maps: FloatArray  # (M, 3, 3)
    hull_points: FloatArray  # (H, 3) relative to the centroid, in the part's frame
    directions: FloatArray  # (D, 3) at which the support function is sampled
    tolerance: float  # of a position, in model units
    link_tolerance: float  # of a step between two instances
    shape_tolerance: float  # of the support function

    @classmethod
    def from_mesh(
        cls, mesh: Mesh, matrices: FloatArray, tolerance: float, config: PatternDetectionConfig
    ) -> "InstanceSet":
        """Describe the instances of `mesh`, which has a positive area, at `matrices` (M, 4, 4)."""
        centroid = (
            mesh.triangle_areas @ mesh.vertices.take(mesh.triangles.T, 0).sum(0) / (3 * mesh.triangle_areas.sum())
        )
        points = mesh.vertices[select_quasirandom_indices(len(mesh.vertices), _MAX_HULL_VERTEX_COUNT)] - centroid
        hull_points = points[np.unique((_make_sphere_directions(config.hull_direction_count) @ points.T).argmax(1))]
        centers = transform_points(matrices, centroid[None])[:, 0]
        linear_maps = matrices[:, :3, :3]
        radius = compute_norms(hull_points @ linear_maps[0].T).max()
        shape_tolerance = config.link_tolerance_factor * min(tolerance, config.max_neighbor_fraction * radius)
        shape_tolerance += config.relative_shape_tolerance * radius

        probes = centers[select_quasirandom_indices(len(centers), _MAX_MEASURED_NEIGHBOR_COUNT)]
        neighbor_distances = np.partition(compute_norms(probes[:, None] - centers), 1, axis=1)[:, 1]
        tolerance = min(tolerance, config.max_neighbor_fraction * float(np.median(neighbor_distances)))
        directions = _make_sphere_directions(config.support_direction_count)
        link_tolerance = config.link_tolerance_factor * tolerance
        return cls(centers, linear_maps, hull_points, directions, tolerance, link_tolerance, shape_tolerance)

    def __len__(self) -> int:
        """Return M."""
        return len(self.centers)

    def select_instances(self, indices: IntArray) -> "InstanceSet":
        """Return the subset `indices`, with the same tolerances."""
        return replace(self, centers=self.centers[indices], linear_maps=self.linear_maps[indices])

    def find_nearest_centers(self, points: FloatArray) -> IntArray:
        """Return the instance within the link tolerance of each point (..., 3), or -1."""
        queries = points.reshape(-1, 3)
        order, keys = self._sorted_keys
        # The sphere around a point overlaps two slabs, and one range of keys in each.
        query_keys = self._compute_keys(queries, _ADJACENT_SLAB_SHIFTS).ravel()
        starts = np.searchsorted(keys, query_keys - 1j * self.link_tolerance)
        counts = np.searchsorted(keys, query_keys + 1j * self.link_tolerance) - starts
        query_indices = np.repeat(np.arange(2 * len(queries)) % len(queries), counts)
        candidates = order[concatenate_ranges(starts, counts)]
        distances = compute_norms(queries[query_indices] - self.centers[candidates])
        hits = np.flatnonzero(distances <= self.link_tolerance)
        hits = hits[np.argsort(-distances[hits])]  # The last assignment to an index wins.
        nearest = np.full(len(queries), -1, np.int64)
        nearest[query_indices[hits]] = candidates[hits]
        return nearest.reshape(points.shape[:-1])

    def find_successors(self, matrices: FloatArray) -> IntArray:
        """Return the other instance (K, M) onto which each isometry (K, 4, 4) maps each, or -1. No row repeats one."""
        nearest = self.find_nearest_centers(transform_points(matrices, self.centers))
        rows, sources = np.nonzero((nearest >= 0) & (nearest != np.arange(len(self))))
        targets = nearest[rows, sources]
        supports = self._compute_supports(matrices[rows, :3, :3] @ self.linear_maps[sources])
        links = np.flatnonzero(np.abs(supports - self._supports[targets]).max(1) <= self.shape_tolerance)
        links = links[np.unique((rows * len(self) + targets)[links], return_index=True)[1]]
        successors = np.full(nearest.shape, -1, np.int64)
        successors[rows[links], sources[links]] = targets[links]
        return successors

    @cached_property
    def _sorted_keys(self) -> tuple[IntArray, np.ndarray]:
        keys = self._compute_keys(self.centers, 0)
        order = np.argsort(keys)
        return order, keys[order]

    def _compute_keys(self, points: FloatArray, slab_shift: float | FloatArray) -> np.ndarray:
        """Return each point's slab and its position along it as a complex number (..., N), which sorts likewise."""
        slab_width = max(2 * self.link_tolerance, _MIN_SLAB_WIDTH)
        return np.floor(points @ _SLAB_NORMAL / slab_width + slab_shift) + 1j * (points @ GENERIC_DIRECTION)

    @cached_property
    def _supports(self) -> FloatArray:
        return self._compute_supports(self.linear_maps)

    def _compute_supports(self, linear_maps: FloatArray) -> FloatArray:
        """Return the support function (N, D) of the hull under each of `linear_maps` (N, 3, 3)."""
        local_directions = (self.directions @ linear_maps).reshape(-1, 3)
        supports = apply_blockwise(lambda block: (self.hull_points @ block.T).max(0), local_directions)
        return supports.reshape(len(linear_maps), len(self.directions))


@cache
def _make_sphere_directions(count: int) -> FloatArray:
    """Return a Fibonacci lattice (count, 3) on the unit sphere."""
    heights = 1 - (2 * np.arange(count) + 1) / count
    angles = np.arange(count) * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles), heights], axis=1)
