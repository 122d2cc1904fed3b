"""Voxel remeshing of a model's outer surface, as a mesh or directly as oriented points."""

from dataclasses import dataclass
from itertools import product

import fast_simplification
import numpy as np
from scipy import ndimage
from skimage.measure import marching_cubes
from trimesh import Trimesh

from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, dot, normalize_vectors
from train.mesh_queries import find_closest_points, find_nearest_faces, get_longest_extent, sample_surface_points

# Lengths are in voxels.
GRID_RESOLUTION = 200  # along the model's longest side
SURFACE_OFFSET = 0.8  # above 0.5, so that the offset surface has no gaps
GRID_MARGIN = 4
BAND_WIDTH = 5  # of the cube around each surface voxel in which distances are exact
MAX_TRIANGLE_COUNT = 50_000
MAX_VOXELIZATION_SAMPLE_COUNT = 6_000_000


def compute_offset_field(mesh: Trimesh, offset: float, samples_per_area: float) -> FloatArray:
    """Compute the signed distance to the outer offset surface of a mesh, in a narrow band.

    Args:
        mesh: In voxel coordinates, at least GRID_MARGIN from the origin on each axis.
        offset: Distance of the zero level from the triangles.
        samples_per_area: Density of the random points that locate the band.

    Returns:
        A float32 grid that is 2 outside the band, and -1 in whatever the exterior cannot reach.
    """
    is_surface = np.zeros(np.ceil(mesh.bounds[1]).astype(np.int64) + GRID_MARGIN + 1, bool)
    sample_count = min(int(samples_per_area * mesh.area), MAX_VOXELIZATION_SAMPLE_COUNT)
    for points in (mesh.vertices, sample_surface_points(mesh, sample_count, 0)[0]):
        is_surface[tuple(np.rint(points).astype(np.int64).T)] = True
    is_in_band = ndimage.maximum_filter(is_surface, BAND_WIDTH)
    field = np.full(is_in_band.shape, 2, np.float32)
    field[is_in_band] = find_nearest_faces(np.argwhere(is_in_band), mesh)[0] - offset
    regions, _ = ndimage.label(field > 0)
    field[(regions > 0) & (regions != regions[0, 0, 0])] = -1
    return field


def remesh_outer_surface(mesh: Trimesh, rotation: FloatArray, resolution: int = GRID_RESOLUTION) -> Trimesh:
    """Mesh the outer offset surface. The (3, 3) `rotation` of the grid gives each instance other triangles."""
    voxel_size = get_longest_extent(mesh) / resolution
    grid_vertices = mesh.vertices @ rotation.T / voxel_size
    origin = grid_vertices.min(0) - GRID_MARGIN
    field = compute_offset_field(Trimesh(grid_vertices - origin, mesh.faces, process=False), SURFACE_OFFSET, 8)
    vertices, faces, *_ = marching_cubes(field, 0, allow_degenerate=False)
    if len(faces) > MAX_TRIANGLE_COUNT:
        vertices, faces = fast_simplification.simplify(vertices, faces, target_count=MAX_TRIANGLE_COUNT, agg=4)
    surface = Trimesh((vertices + origin) * voxel_size @ rotation, faces, process=False)
    return surface if surface.volume >= 0 else Trimesh(surface.vertices, surface.faces[:, ::-1], process=False)


@dataclass(frozen=True)
class RemeshingConfig:
    """The style of a sampled surface. Lengths are in voxels."""

    resolution: float = GRID_RESOLUTION  # Voxels per unit length.
    offset: float = SURFACE_OFFSET  # Distance of the surface from the triangles.
    blur_sigma: float = 0.0  # Gaussian smoothing of the field, which fillets creases.
    is_sharp: bool = False  # Project the points back onto the triangles, as a Boolean union would leave them.
    max_distance: float = 2.1  # Distances are clamped here, which sets the width of fillets.
    blur_dilation: float = 0.25  # Per unit of `blur_sigma`; keeps thin parts from eroding away.
    max_projection_step: float = 0.6  # Keeps a Newton step from crossing to another sheet of the surface.
    max_residual: float = 0.12  # A point that ends farther from the zero level is rejected.
    min_gradient: float = 0.05  # A point in a flatter region has no reliable normal, and is rejected.
    min_face_cosine: float = 0.3  # A sharp point whose face is more oblique lies on an edge, and keeps its normal.


DEFAULT_REMESHING_CONFIG = RemeshingConfig()


def sample_remeshed_surface(
    triangles: FloatArray,
    point_count: int,
    rng: np.random.Generator,
    config: RemeshingConfig = DEFAULT_REMESHING_CONFIG,
) -> tuple[FloatArray, FloatArray, IntArray]:
    """Sample the outer surface of a triangle soup.

    Args:
        triangles: (T, 3, 3) coordinates of a model whose longest side is about 1.
        point_count: Points to draw, of which a few are rejected.
        rng: Source of randomness.
        config: The style of the surface.

    Returns:
        Shuffled (N, 3) float32 points, their (N, 3) outward unit normals, and the (N,) nearest triangle of each.
    """
    origin = triangles.min((0, 1)) * config.resolution - GRID_MARGIN - 1 - rng.random(3)
    vertices = triangles.reshape(-1, 3) * config.resolution - origin
    mesh = Trimesh(vertices, np.arange(len(vertices)).reshape(-1, 3), process=False)
    field = compute_offset_field(mesh, config.offset, 1).clip(max=config.max_distance - config.offset)
    if config.blur_sigma:
        field = ndimage.gaussian_filter(field, config.blur_sigma, radius=2)
        field -= config.blur_dilation * config.blur_sigma

    points = rng.choice(_find_zero_crossings(field), point_count) + rng.uniform(-0.5, 0.5, (point_count, 3))
    points, normals = _project_to_zero_level(field, points, config)
    _, faces, closest_points = find_closest_points(points, mesh)
    if config.is_sharp:
        face_normals = mesh.face_normals[faces]
        cosines = dot(face_normals, normals)[:, None]
        points = closest_points + 0.1 * normals  # the two sides of a single sheet stay apart
        normals = np.where(np.abs(cosines) > config.min_face_cosine, face_normals * np.sign(cosines), normals)
    return ((points + origin) / config.resolution).astype(np.float32), normals.astype(np.float32), faces


def _find_zero_crossings(field: FloatArray) -> FloatArray:
    """Return the (N, 3) points at which grid edges cross the zero level."""
    values = field.ravel()
    is_outside = values > 0
    crossings = []
    # The margin is outside, so no crossing wraps around the end of a row.
    for axis, stride in enumerate((field.shape[1] * field.shape[2], field.shape[2], 1)):
        starts = np.flatnonzero(is_outside[:-stride] != is_outside[stride:])
        points = np.stack(np.unravel_index(starts, field.shape), 1).astype(float)
        points[:, axis] += values[starts] / (values[starts] - values[starts + stride])
        crossings.append(points)
    return np.concatenate(crossings)


def _interpolate_field(field: FloatArray, points: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the (N,) trilinear values and (N, 3) gradients at (N, 3) points."""
    cells = points.astype(np.int64).clip(0, np.array(field.shape) - 2)
    fractions = points - cells
    values = np.zeros(len(points))
    gradients = np.zeros_like(points)
    for corner in np.array(list(product((0, 1), repeat=3))):
        corner_values = field[tuple((cells + corner).T)]
        weights = np.where(corner, fractions, 1 - fractions)
        other_weights = weights[:, [1, 2, 0]] * weights[:, [2, 0, 1]]
        values += corner_values * weights[:, 0] * other_weights[:, 0]
        gradients += corner_values[:, None] * (2 * corner - 1) * other_weights
    return values, gradients


def _project_to_zero_level(
    field: FloatArray, points: FloatArray, config: RemeshingConfig
) -> tuple[FloatArray, FloatArray]:
    """Take two Newton steps, and return the points that converged with their unit normals."""
    for _ in range(2):
        values, gradients = _interpolate_field(field, points)
        steps = (values / (compute_norms(gradients) + 1e-6)).clip(
            -config.max_projection_step, config.max_projection_step
        )
        points = points - steps[:, None] * normalize_vectors(gradients)
    values, gradients = _interpolate_field(field, points)
    has_converged = (np.abs(values) <= config.max_residual) & (compute_norms(gradients) >= config.min_gradient)
    return points[has_converged], normalize_vectors(gradients[has_converged])
