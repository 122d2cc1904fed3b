"""Surfaces as oriented point clouds, on which the cost of a query does not depend on the tessellation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, dot, normalize_vectors
from progrip_core.geometry.denoising import denoise_oriented_points
from progrip_core.geometry.transforms import make_affine, transform_points

FAR_FIELD_DISTANCE = 0.012  # Beyond this fraction of the size, a sample's normal no longer approximates the gradient.
_MIN_DISTANCE = 1e-9


@dataclass(frozen=True)
class ManhattanConfig:
    """Parameters of the search for a shape's dominant axes."""

    normal_count: int = 2000  # Normals that are scored.
    point_count: int = 8000  # Points from which the principal axes are computed.
    random_start_count: int = 6  # Random initial frames, against local maxima.
    iteration_count: int = 25  # Steps of power iteration.
    world_bonus: float = 1.15  # A round shape scores alike in many frames, so the world axes win a near tie,
    principal_bonus: float = 1.03  # and the principal axes come next.


@dataclass(frozen=True)
class SampleConfig:
    """Parameters of `SurfaceSamples`. Lengths are fractions of the longest side, unless stated in spacings."""

    neighbor_count: int = 8  # Degree of the neighbor graph.
    spatial_neighbor_count: int = 12  # Neighbors by position alone, for denoising and concavity.
    normal_weight: float = 0.005  # Length that a unit difference between normals counts as.
    noise_sample_count: int = 2000  # Points from which the noise is estimated.

    min_baseline_spacings: float = 0.7  # Closer neighbors would turn noise into curvature.
    concavity_gain: float = 1.6  # Maps a right-angled crease to about 1.
    concavity_threshold: float = 0.12  # Removes gentle curvature.
    concavity_noise_quantile: float = 0.3  # This quantile of the concavities lies on flat surface and measures noise.
    concavity_noise_gain: float = 2.5  # Multiple of that noise that is subtracted.
    min_cut_cost: float = 0.04  # Cost of an edge in a crease, which keeps cuts there short.

    grid_resolution: int = 128  # Lookup cells per unit length.
    grid_normal_offset: float = 0.5  # Step along the normal in cells, which selects the side of a thin wall.
    refinement_distance: float = 0.02  # A farther query is an outlier and needs no exact neighbor.
    min_normal_cosine: float = 0.7  # Below this, the sample may be on the wrong side of a wall.
    max_wall_distance: float = 0.008  # A query farther than this from its sample lies on neither side of the wall.
    query_epsilon: float = 0.5  # Relative error allowed in tree queries, for speed.

    surfel_radius_spacings: float = 1.5  # Extent of the surface that one sample represents.
    normal_penalty: float = 0.01  # Residual per unit of cosine below `min_normal_cosine`.


@dataclass(frozen=True)
class VolumeConfig:
    """Parameters of `PointCloudVolume`."""

    distance_neighbor_count: int = 4  # Tangent planes that are blended.
    weight_exponent: int = 4  # A high power of the inverse distance keeps edges sharp.
    query_epsilon: float = 0.6  # Relative error allowed in tree queries, for speed.
    sign_neighbor_count: int = 8  # Tangent planes that vote on containment.


DEFAULT_MANHATTAN_CONFIG = ManhattanConfig()
DEFAULT_SAMPLE_CONFIG = SampleConfig()
DEFAULT_VOLUME_CONFIG = VolumeConfig()


def embed_oriented_points(
    points: FloatArray, normals: FloatArray, config: SampleConfig = DEFAULT_SAMPLE_CONFIG
) -> FloatArray:
    """Return coordinates (..., 6) in which the two sides of a thin wall or of a crease are separated."""
    return np.concatenate([points, config.normal_weight * normals], -1)


def compute_surfel_distances(plane_distances: FloatArray, center_distances: FloatArray, radius: float) -> FloatArray:
    """Approximate unsigned distances to disks of `radius` from the distances to their planes and their centers."""
    return np.maximum(np.abs(plane_distances), center_distances - radius)


def estimate_manhattan_axes(
    points: FloatArray, normals: FloatArray, config: ManhattanConfig = DEFAULT_MANHATTAN_CONFIG
) -> FloatArray:
    """Find the orthogonal axes with which most normals align, as they do in the network's training shapes.

    Args:
        points: Shuffled surface points, (N, 3).
        normals: Their unit normals, (N, 3).
        config: Search parameters.

    Returns:
        A rotation (3, 3) whose columns maximize the sum of the normals' components to the eighth power.
    """
    normals = normals[: config.normal_count]
    centered = points[: config.point_count] - points.mean(0)
    principal_axes = np.linalg.eigh(centered.T @ centered)[1]
    initial_frames = np.stack([np.eye(3), principal_axes, *Rotation.random(config.random_start_count, 0).as_matrix()])
    frames = initial_frames
    for _ in range(config.iteration_count):
        components = normals @ frames
        cubes = components * components * components
        left, _, right = np.linalg.svd(normals.T @ (cubes * cubes * components))
        frames = left @ right
    candidates = np.concatenate([initial_frames[:2], frames])
    bonuses = [config.world_bonus, config.principal_bonus, *[1] * len(frames)]
    axes = candidates[(((normals @ candidates) ** 8).sum((1, 2)) * bonuses).argmax()]
    return axes * np.sign(np.linalg.det(axes))


class SurfaceSamples:
    """Denoised oriented points in a normalized frame: on the shape's dominant axes, centered, with longest side 1.

    Attributes:
        size: Longest side in model units.
        to_model: Transform from the normalized frame to the model's, (4, 4).
        points: Positions, (N, 3).
        normals: Unit normals, (N, 3).
        is_near_boundary: Whether each sample is next to a hole, (N,).
        tree: k-d tree over `embed_oriented_points`.
        neighbors: Nearest other samples in that embedding, (N, K).
        spacing: Median distance to the fourth neighbor.
        noise: Median distance of the first neighbor from the tangent plane.
    """

    def __init__(
        self,
        points: FloatArray,
        normals: FloatArray,
        is_near_boundary: BoolArray | None = None,
        config: SampleConfig = DEFAULT_SAMPLE_CONFIG,
    ) -> None:
        """Normalize, denoise and index shuffled points (N, 3) in model units with unit normals (N, 3)."""
        self._config = config
        axes = estimate_manhattan_axes(points, normals)
        points = points @ axes
        lower = points.min(0)
        upper = points.max(0)
        self.size = float((upper - lower).max())
        self.to_model = make_affine(axes * self.size, axes @ (lower + upper) / 2)
        points = ((points - (lower + upper) / 2) / self.size).astype(np.float32)
        normals = (normals @ axes).astype(np.float32)

        spatial_tree = cKDTree(points, balanced_tree=False)
        self._spatial_neighbors = spatial_tree.query(points, config.spatial_neighbor_count + 1, workers=-1)[1]
        self.points, self.normals = denoise_oriented_points(points, normals, self._spatial_neighbors)
        self.is_near_boundary = np.zeros(len(points), bool) if is_near_boundary is None else is_near_boundary

        self._embedding = embed_oriented_points(self.points, self.normals, config)  # The tree holds a float64 copy.
        self.tree = cKDTree(self._embedding, balanced_tree=False)
        self.neighbors = self.tree.query(self.tree.data, config.neighbor_count + 1, workers=-1)[1][:, 1:]
        self.spacing = float(np.median(compute_norms(self.points[self.neighbors[:, 3]] - self.points)))
        subset = slice(config.noise_sample_count)
        offsets = self.points[self.neighbors[subset, 0]] - self.points[subset]
        self.noise = float(np.median(np.abs(dot(offsets, self.normals[subset]))))

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.points)

    @cached_property
    def concavity(self) -> FloatArray:
        """Concavity of each sample, (N,): 0 on a flat or convex surface, and 1 in a crease."""
        config = self._config
        neighbors = self._spatial_neighbors[:, 1:]
        offsets = self.points.take(neighbors, 0) - self.points[:, None]
        normal_differences = self.normals[:, None] - self.normals.take(neighbors, 0)
        baselines = np.maximum(compute_norms(offsets), config.min_baseline_spacings * self.spacing)
        # In a crease, each of two points lies above the other's tangent plane, and their normals converge.
        pair_concavities = np.minimum(dot(offsets, normal_differences) / baselines, compute_norms(normal_differences))
        concavities = config.concavity_gain * np.sort(pair_concavities, axis=1)[:, -3:].mean(1)
        noise = max(np.quantile(concavities, config.concavity_noise_quantile), 0)
        return np.clip(concavities - config.concavity_threshold - config.concavity_noise_gain * noise, 0, 1)

    @cached_property
    def cut_costs(self) -> csr_array:
        """Symmetric cost of separating two neighbors, (N, N): about 1 on a flat surface, and near 0 in a crease."""
        rows = np.repeat(np.arange(len(self)), self._config.neighbor_count)
        columns = self.neighbors.ravel()
        costs = self._config.min_cut_cost + (1 - (self.concavity[rows] + self.concavity[columns]) / 2) ** 3
        graph = csr_array((costs.astype(np.float32), (rows, columns)), shape=(len(self),) * 2)
        return graph.maximum(graph.T).tocsr()

    def find_nearest(self, points: FloatArray, normals: FloatArray) -> IntArray:
        """Return the approximately nearest sample (...,) to each oriented point (..., 3), using the k-d tree."""
        queries = embed_oriented_points(points, normals, self._config)
        return self.tree.query(queries, eps=self._config.query_epsilon)[1]

    def find_nearest_by_grid(self, points: FloatArray, normals: FloatArray, exact: bool) -> IntArray:
        """Look up a sample within one grid cell of the nearest, much faster than `find_nearest`.

        Args:
            points: Query positions, (..., 3).
            normals: Their unit normals, (..., 3).
            exact: Whether to refine the queries near the surface, which finds the nearest sample for most of them.

        Returns:
            Sample indices, (...,).
        """
        config = self._config
        grid, origin = self._lookup_grid
        cells = ((points - origin) * config.grid_resolution + config.grid_normal_offset * normals).astype(np.int32)
        nearest = grid.take(np.ravel_multi_index(tuple(np.moveaxis(cells, -1, 0)), grid.shape, mode="clip"))
        if exact:
            is_close = compute_norms(points - self.points.take(nearest, 0)) < config.refinement_distance
            nearest[is_close] = self._refine_nearest(points[is_close], normals[is_close], nearest[is_close])
        return nearest

    def compute_residuals(
        self, points: FloatArray, normals: FloatArray, nearest: IntArray
    ) -> tuple[FloatArray, BoolArray]:
        """Compare oriented points (..., 3) with their `nearest` samples (...,).

        Returns:
            The distance to the surface, raised where the normals disagree, and whether each point may be occluded
            because it is inside the surface or next to a hole. Both are (...,).
        """
        config = self._config
        offsets = points - self.points.take(nearest, 0)
        sample_normals = self.normals.take(nearest, 0)
        # Along the mean of the two normals, curvature between the samples causes no error.
        plane_distances = dot(offsets, sample_normals + normals) / 2
        surfel_radius = config.surfel_radius_spacings * self.spacing
        distances = compute_surfel_distances(plane_distances, compute_norms(offsets), surfel_radius)
        normal_penalties = config.normal_penalty * (config.min_normal_cosine - dot(sample_normals, normals))
        is_occluded = (dot(offsets, sample_normals) < 0) | self.is_near_boundary.take(nearest)
        return np.maximum(distances, normal_penalties), is_occluded

    def dilate_indices(self, indices: IntArray, step_count: int) -> IntArray:
        """Return the ascending indices of the samples within `step_count` graph edges of `indices`."""
        is_visited = np.zeros(len(self), bool)
        is_visited[indices] = True
        frontier = indices
        for _ in range(step_count):
            neighbors = self.neighbors[frontier].ravel()
            frontier = np.unique(neighbors[~is_visited[neighbors]])
            is_visited[frontier] = True
        return np.flatnonzero(is_visited)

    @cached_property
    def _lookup_grid(self) -> tuple[IntArray, FloatArray]:
        """A sample index for each cell, and the origin of the grid, which has a margin of two cells."""
        resolution = self._config.grid_resolution
        origin = self.points.min(0) - 2 / resolution
        cells = ((self.points - origin) * resolution).astype(np.int32)
        return build_nearest_point_grid(cells, cells.max(0) + 3), origin

    def _refine_nearest(self, points: FloatArray, normals: FloatArray, initial: IntArray) -> IntArray:
        """Take the best of each initial sample and its neighbors, and query the tree where that is implausible."""
        config = self._config
        candidates = np.column_stack([initial, self.neighbors.take(initial, 0)])
        differences = self._embedding.take(candidates, 0) - embed_oriented_points(points, normals, config)[:, None]
        nearest = candidates[np.arange(len(candidates)), dot(differences, differences).argmin(1)]

        offsets = points - self.points.take(nearest, 0)
        sample_normals = self.normals.take(nearest, 0)
        squared_distances = dot(offsets, offsets)
        is_on_wall = squared_distances < (config.max_wall_distance + self.spacing / 2) ** 2
        is_wrong_side = is_on_wall & (dot(sample_normals, normals) < config.min_normal_cosine)
        squared_tangential_distances = squared_distances - dot(offsets, sample_normals) ** 2
        is_unconverged = (nearest != initial) & (squared_tangential_distances > self.spacing**2)
        needs_query = is_wrong_side | is_unconverged
        nearest[needs_query] = self.find_nearest(points[needs_query], normals[needs_query])
        return nearest


def build_nearest_point_grid(cells: IntArray, grid_shape: IntArray) -> IntArray:
    """Given the cells (N, 3) of points, return an int32 grid with the index of a point in the nearest occupied cell."""
    grid = np.full(grid_shape, -1, np.int32)
    grid[tuple(cells.T)] = np.arange(len(cells))
    return grid[tuple(ndimage.distance_transform_edt(grid < 0, return_distances=False, return_indices=True))]


class PointCloudVolume:
    """The solid that an oriented point cloud bounds."""

    def __init__(self, points: FloatArray, normals: FloatArray, config: VolumeConfig = DEFAULT_VOLUME_CONFIG) -> None:
        """Index points (N, 3) with outward unit normals (N, 3), on a shape whose longest side is about 1."""
        self.points = points
        self.normals = normals
        self.tree = cKDTree(points, balanced_tree=False, compact_nodes=False)
        self._config = config

    def compute_signed_distances(self, queries: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Evaluate the signed distance field at queries (Q, 3).

        Returns:
            The blended distance to the nearest tangent planes (Q,), which is negative inside and extends across
            holes; the distance to the nearest point (Q,); and the unit direction away from the surface (Q, 3).
        """
        config = self._config
        distances, neighbors = self._find_neighbors(queries, config.distance_neighbor_count, config.query_epsilon)
        distances = distances.clip(_MIN_DISTANCE)
        offsets = queries[:, None] - self.points.take(neighbors, 0)
        normals = self.normals.take(neighbors, 0)
        weights = (distances[:, :1] / distances) ** config.weight_exponent
        signed_distances = (weights * dot(offsets, normals)).sum(1) / weights.sum(1)
        directions = np.where(distances[:, :1] > FAR_FIELD_DISTANCE, normalize_vectors(offsets[:, 0]), normals[:, 0])
        return signed_distances, distances[:, 0], directions

    def contains(self, queries: FloatArray) -> BoolArray:
        """Test which of (Q, 3) queries are inside."""
        neighbors = self._find_neighbors(queries, self._config.sign_neighbor_count, epsilon=0)[1]
        return dot(queries[:, None] - self.points[neighbors], self.normals[neighbors]).sum(1) < 0

    def _find_neighbors(self, queries: FloatArray, count: int, epsilon: float) -> tuple[FloatArray, IntArray]:
        return self.tree.query(queries, range(1, 1 + min(count, self.tree.n)), eps=epsilon, workers=-1)


@dataclass(frozen=True)
class OrientedPoints:
    """Samples of a surface patch."""

    points: FloatArray  # (P, 3)
    normals: FloatArray  # (P, 3)

    def __getitem__(self, index: IntArray | BoolArray | slice) -> "OrientedPoints":
        """Select a subset of the samples."""
        return OrientedPoints(self.points[index], self.normals[index])

    def apply_poses(self, poses: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the points and the normals, each (..., P, 3), under rigid poses (..., 4, 4) cast to float32."""
        poses = poses.astype(np.float32)
        return transform_points(poses, self.points), self.normals @ poses[..., :3, :3].swapaxes(-1, -2)
