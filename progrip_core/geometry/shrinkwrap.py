"""Surface reconstruction from unoriented points: morphological closing with a ball, then shrink-wrapping."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.spatial import cKDTree
from scipy.special import softmax
from skimage.measure import marching_cubes

from progrip_core.geometry.arrays import BoolArray, FloatArray, dot, normalize_vectors
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.point_cloud import build_nearest_point_grid


@dataclass(frozen=True)
class ShrinkwrapConfig:
    """Parameters of the reconstruction. Lengths are in ball radii, unless stated otherwise."""

    radius_quantile: float = 0.9  # The ball must span the gaps in all but the sparsest regions.
    max_resolution: int = 160  # Cells along the longest side, which bounds memory.
    max_cells_per_radius: float = 6  # A finer grid adds no detail.
    min_cells: float = 1.5  # Lower bound on the radius and the padding, in cells, so that the grid resolves them.
    margin_cells: int = 3  # Keeps the exterior connected around the points.
    fallback_radius: float = 1.4  # The ball that is used if the first one leaks into the interior.
    cavity_radius: float = 1.6  # A cavity this large that only the first ball reaches indicates a leak.
    padding: float = 0.45  # Keeps a sheet closed on the grid, and is removed afterward.
    blur_cells: float = 0.8  # Standard deviation that removes voxel steps from the field.

    projection_neighbor_count: int = 6  # Points onto which each vertex is projected.
    distance_bandwidth: float = 0.5  # Their weight falls off with distance at this scale,
    depth_bandwidth: float = 0.15  # and with depth at this one, so that the outermost point dominates.
    smoothing_steps: int = 2  # Laplacian steps on normals and on projection depths.
    clearance: float = 0.0015  # Distance kept from the points, as a fraction of the mesh's size.

    attraction_radius: float = 0.7  # A deeper point belongs to the interior and does not attract the surface.
    attraction_iterations: int = 8  # Rounds of relaxation and attraction.
    attracted_vertex_count: int = 4  # Vertices that each point attracts.
    attraction_smoothing_steps: int = 5  # Spreads the attraction to vertices without a point.
    attraction_damping_divisor: float = 10  # The mean support over this is added to each vertex's support.
    relaxation: float = 0.4  # Laplacian step that keeps the triangles regular.


DEFAULT_SHRINKWRAP_CONFIG = ShrinkwrapConfig()


def shrinkwrap_points(points: FloatArray, config: ShrinkwrapConfig = DEFAULT_SHRINKWRAP_CONFIG) -> Mesh:
    """Reconstruct a closed triangle mesh around distinct points (N, 3)."""
    tree = cKDTree(points)
    # The largest gap among N uniform random points is about the size of a disk that holds log N of them.
    distances, neighbors = tree.query(points, round(np.log(len(points))) + 3)
    radius = np.quantile(distances[:, -1][neighbors].mean(1), config.radius_quantile)
    cell_size = max(np.ptp(points, axis=0).max() / config.max_resolution, radius / config.max_cells_per_radius)
    radius = max(radius, config.min_cells * cell_size)
    padding = max(config.padding * radius, config.min_cells * cell_size)
    origin = points.min(0) - (config.cavity_radius * radius + config.margin_cells * cell_size)

    depths = cell_size * _compute_closing_depths((points - origin) / cell_size, radius / cell_size, config)
    vertices, triangles = marching_cubes(depths, -padding, gradient_direction="ascent", allow_degenerate=False)[:2]
    return _shrink_to_points(Mesh.from_faces(vertices * cell_size + origin, triangles), tree, radius, padding, config)


def compute_smoothed_normals(mesh: Mesh, step_count: int) -> FloatArray:
    """Return the unit vertex normals (V, 3) of a closed mesh after `step_count` steps of Laplacian smoothing."""
    normals = ClippableMesh.from_mesh(mesh).compute_vertex_normals()
    return normalize_vectors(_smooth_vertex_values(mesh, normals, step_count))


def _compute_closing_depths(points: FloatArray, radius: float, config: ShrinkwrapConfig) -> FloatArray:
    """Return a grid of depths below the surface that a ball sweeps from outside. All lengths are in cells."""
    grid_shape = (points.max(0) + points.min(0)).astype(np.int64) + 2
    nearest = build_nearest_point_grid(points.round().astype(np.int64), grid_shape)
    grid_axes = np.indices(nearest.shape, np.float32, sparse=True)
    point_axes = points.T.astype(np.float32)
    clearances = np.sqrt(
        sum((grid_axis - point_axis[nearest]) ** 2 for grid_axis, point_axis in zip(grid_axes, point_axes, strict=True))
    )

    def find_reachable_cells(ball_radius: float) -> BoolArray:
        regions = ndimage.label(clearances > ball_radius)[0]
        return regions == regions[0, 0, 0]

    is_reachable = find_reachable_cells(radius)
    is_reachable_by_fallback = find_reachable_cells(config.fallback_radius * radius)
    if (is_reachable & ~is_reachable_by_fallback & (clearances > config.cavity_radius * radius)).any():
        is_reachable = is_reachable_by_fallback
    distances, ball_centers = ndimage.distance_transform_edt(~is_reachable, return_indices=True)
    depths = distances - clearances[tuple(ball_centers)]
    return ndimage.gaussian_filter(depths.astype(np.float32), config.blur_cells)


def _shrink_to_points(mesh: Mesh, tree: cKDTree, radius: float, padding: float, config: ShrinkwrapConfig) -> Mesh:
    """Project the vertices onto the points, then let the points pull the surface into gaps too narrow for the ball."""
    points = tree.data
    clearance = config.clearance * mesh.size
    normals = compute_smoothed_normals(mesh, config.smoothing_steps)
    distances, neighbors = tree.query(mesh.vertices - padding * normals, config.projection_neighbor_count)
    depths = dot(mesh.vertices[:, None] - points[neighbors], normals[:, None])
    logits = -((distances / (config.distance_bandwidth * radius)) ** 2) - depths / (config.depth_bandwidth * radius)
    vertex_depths = _smooth_vertex_values(mesh, dot(softmax(logits, 1), depths)[:, None], config.smoothing_steps)
    vertices = mesh.vertices - (vertex_depths - clearance) * normals

    points = points[cKDTree(vertices, balanced_tree=False).query(points)[0] < config.attraction_radius * radius]
    for _ in range(config.attraction_iterations):
        vertices = vertices + config.relaxation * (_smooth_vertex_values(mesh, vertices, 1) - vertices)
        normals = compute_smoothed_normals(Mesh.from_faces(vertices, mesh.triangles), config.smoothing_steps)
        attracted = cKDTree(vertices, balanced_tree=False).query(points, config.attracted_vertex_count)[1]
        offsets = dot(points[:, None] - vertices[attracted], normals[attracted]) + clearance
        offset_sums = np.bincount(attracted.ravel(), offsets.ravel(), len(vertices))
        support = np.bincount(attracted.ravel(), minlength=len(vertices))
        totals = np.column_stack([offset_sums, support])
        offset_sums, support = _smooth_vertex_values(mesh, totals, config.attraction_smoothing_steps).T
        displacements = offset_sums / (support + support.mean() / config.attraction_damping_divisor)
        vertices = vertices + displacements[:, None] * normals
    return Mesh.from_faces(vertices, mesh.triangles)


def _smooth_vertex_values(mesh: Mesh, values: FloatArray, step_count: int) -> FloatArray:
    """Replace each row of `values` (V, K) by the mean over the adjacent vertices, `step_count` times."""
    starts = mesh.triangles.ravel()
    ends = np.roll(mesh.triangles, 1, 1).ravel()
    averaging = coo_array((1 / np.bincount(starts)[starts], (starts, ends)), shape=(len(values),) * 2)
    for _ in range(step_count):
        values = averaging @ values
    return values
