"""Registration: Procrustes analysis, pose proposals and iterative closest point (ICP)."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from progrip_core.geometry.arrays import (
    TINY,
    BoolArray,
    FloatArray,
    IntArray,
    compute_norms,
    cross,
    dot,
    select_quasirandom_indices,
)
from progrip_core.geometry.labels import count_label_occurrences, hash_rows
from progrip_core.geometry.point_cloud import OrientedPoints, SurfaceSamples
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import (
    compute_frame_rotations,
    make_affine,
    make_orthonormal_frame,
    make_pivot_transforms,
    transform_points,
)

_MIN_SCALE = 1e-12
_MIN_DAMPING = 1e-6  # Keeps the normal equations regular when all weights are zero.


@dataclass(frozen=True)
class RegistrationConfig:
    """Thresholds of registration. Lengths on surface samples are fractions of the longest side."""

    snap_angle: float = 1e-4  # Radians. A rotation this close to an axis permutation is rounded to it.

    max_anchor_matches: int = 600  # Enough for every symmetry of a cylinder with 128 sides.
    radius_bin_count: int = 200  # Radii in one bin count as equal when choosing distinctive anchors.
    max_misfit_ratio: float = 10  # Proposals that fit this much worse than the best are dropped,
    misfit_margin: float = 0.05  # unless the excess is within this fraction of the tolerance.

    mesh_sample_count: int = 40  # Surface samples in mesh ICP, and the maximum number of vertices beside them.
    mesh_damping: float = 1e-6  # Suppresses only the directions that the surface leaves unconstrained.
    convergence_step: float = 1e-3  # In radii. Convergence is quadratic, so a smaller step is the last.

    robust_damping: float = 0.002  # Keeps a bar from sliding along its length unless its ends require it.
    min_radius: float = 0.01  # Lower bound on the length that converts rotations to displacements.
    exact_neighbor_width: float = 0.005  # A kernel this narrow needs exact nearest neighbors.
    normal_exponent: int = 4  # Power of the cosine between normals, which rejects matches on other faces.
    point_distance_weight: float = 0.05  # Weight of the squared point-to-point distance in the kernel.


DEFAULT_REGISTRATION_CONFIG = RegistrationConfig()


def fit_procrustes(
    source: FloatArray,
    targets: FloatArray,
    determinant_signs: IntArray | int,
    tolerances: FloatArray | float,
    allow_scaling: bool = True,
    config: RegistrationConfig = DEFAULT_REGISTRATION_CONFIG,
) -> tuple[FloatArray, FloatArray]:
    """Fit least-squares poses between corresponding points.

    Args:
        source: Points, (V, 3).
        targets: Corresponding points for each pose, (N, V, 3).
        determinant_signs: -1 for a mirrored pose and otherwise 1, scalar or (N,).
        tolerances: Accepted point error, scalar or (N,).
        allow_scaling: Whether a pose that would exceed its tolerance gets a uniform scale.
        config: Thresholds.

    Returns:
        Poses (N, 4, 4), and the maximum point error of each (N,).
    """
    source_center = source.mean(0)
    target_centers = targets.mean(1)
    source = source - source_center
    targets = targets - target_centers[:, None]
    linear, singular_values = _solve_kabsch(targets.swapaxes(1, 2) @ source, determinant_signs)
    errors = _compute_max_errors(linear, source, targets)

    if allow_scaling and (scaled := np.flatnonzero(errors > tolerances)).size:
        scales = singular_values[scaled].sum(1) / max((source**2).sum(), TINY)
        linear[scaled] *= scales.clip(_MIN_SCALE)[:, None, None]
        errors[scaled] = _compute_max_errors(linear[scaled], source, targets[scaled])

    rounded = np.rint(linear)
    is_snapped = np.abs(linear - rounded).max((1, 2)) < config.snap_angle
    if is_snapped.any():
        rounded_errors = _compute_max_errors(rounded, source, targets)
        is_snapped &= (rounded_errors <= tolerances) & (np.abs(rounded).sum((1, 2)) == 3)
        linear[is_snapped] = rounded[is_snapped]
        errors[is_snapped] = rounded_errors[is_snapped]
    return make_affine(linear, target_centers - linear @ source_center), errors


def fit_weighted_procrustes(
    source: FloatArray, targets: FloatArray, determinant_signs: IntArray, weights: FloatArray
) -> FloatArray:
    """Fit rigid poses (N, 4, 4) as `fit_procrustes` does, with a weight (N, V) for each correspondence."""
    weights = weights / weights.sum(1, keepdims=True)
    source_centers = weights @ source
    target_centers = np.einsum("nv,nvd->nd", weights, targets)
    weighted_targets = (targets - target_centers[:, None]) * weights[..., None]
    covariances = weighted_targets.swapaxes(1, 2) @ (source - source_centers[:, None])
    linear = _solve_kabsch(covariances, determinant_signs)[0]
    return make_affine(linear, target_centers - np.einsum("nij,nj->ni", linear, source_centers))


def propose_anchored_rotations(
    source: FloatArray,
    target: FloatArray,
    tolerance: float,
    point_labels: tuple[IntArray, IntArray] | None = None,
    max_count: int = DEFAULT_REGISTRATION_CONFIG.max_anchor_matches,
    config: RegistrationConfig = DEFAULT_REGISTRATION_CONFIG,
) -> FloatArray:
    """Propose orthogonal matrices that map two anchor points of the source onto points of the target.

    The anchors are extreme points, which every tessellation of a shape has. With labels, rare points are preferred.

    Args:
        source: Centered points, (V, 3).
        target: Centered points, (W, 3).
        tolerance: Accepted difference in the anchors' radii and in their distance.
        point_labels: Labels of the source's and the target's points. Only points with equal labels match.
        max_count: Maximum number of anchor matches. Each gives one proper and one improper matrix.
        config: Thresholds.

    Returns:
        Orthogonal matrices, (K, 3, 3).
    """
    source_radii = compute_norms(source)
    target_radii = compute_norms(target)
    rarity = 1.0
    if point_labels is not None:
        radius_bins = np.rint(source_radii / source_radii.max() * config.radius_bin_count)
        rarity = count_label_occurrences(hash_rows(point_labels[0], radius_bins)) ** -0.5
    first_anchor = int((source_radii * rarity).argmax())
    second_anchor = int((compute_norms(cross(source, source[first_anchor])) * rarity).argmax())

    def match_anchor(anchor: int, match_count: int) -> tuple[FloatArray, FloatArray]:
        radius_misfits = np.abs(target_radii - source_radii[anchor])
        is_match = radius_misfits <= tolerance
        if point_labels is not None:
            is_match &= point_labels[1] == point_labels[0][anchor]
        matches = np.flatnonzero(is_match)
        matches = matches[np.argsort(radius_misfits[matches])[:match_count]]
        return target[matches], radius_misfits[matches]

    first_matches, first_misfits = match_anchor(first_anchor, max_count // 2)
    second_matches, second_misfits = match_anchor(second_anchor, config.max_anchor_matches)
    anchor_distance = compute_norms(source[first_anchor] - source[second_anchor])
    distance_misfits = np.abs(compute_norms(first_matches[:, None] - second_matches) - anchor_distance)
    rows, columns = np.nonzero(distance_misfits <= tolerance)
    misfits = distance_misfits[rows, columns] + first_misfits[rows] + second_misfits[columns]
    max_misfit = config.max_misfit_ratio * misfits.min(initial=tolerance) + config.misfit_margin * tolerance
    best = np.argsort(misfits)[:max_count]
    best = best[misfits[best] <= max_misfit]

    source_frame = make_orthonormal_frame(source[first_anchor], source[second_anchor])
    target_frames = make_orthonormal_frame(first_matches[rows[best]], second_matches[columns[best]])
    rotations = compute_frame_rotations(source_frame, target_frames)
    return rotations[compute_norms(rotations).min(1) > 0.5]  # Collinear anchors give rows of zeros.


def find_correspondences(
    samples: SurfaceSamples, probe: OrientedPoints, poses: FloatArray, exact: bool = False
) -> tuple[IntArray, FloatArray, BoolArray]:
    """Match the P points of `probe` to `samples` under each of the poses (H, 4, 4).

    Returns:
        The nearest sample, the residual and the occlusion flag of `SurfaceSamples.compute_residuals`, each (H, P).
    """
    points, normals = probe.apply_poses(poses)
    nearest = samples.find_nearest_by_grid(points, normals, exact)
    residuals, is_occluded = samples.compute_residuals(points, normals, nearest)
    return nearest, residuals, is_occluded


def solve_point_to_plane_step(
    points: FloatArray,
    normals: FloatArray,
    plane_distances: FloatArray,
    weights: FloatArray,
    pivots: FloatArray,
    radius: float,
    damping: float,
    allow_scaling: bool = False,
) -> tuple[FloatArray, FloatArray]:
    """Solve one damped Gauss-Newton step of point-to-plane ICP for each of H poses.

    Args:
        points: Current positions, (H, P, 3).
        normals: Normals of the target planes, (H, P, 3).
        plane_distances: Signed distance from each point to its plane along the normal, (H, P).
        weights: Weight of each point, (H, P).
        pivots: Centers of rotation and scaling, (H, 3).
        radius: Typical distance from the pivot. It gives all parameters the unit of length.
        damping: Levenberg damping per unit of total weight.
        allow_scaling: Whether to solve for a uniform scale too.

    Returns:
        Transforms (H, 4, 4) to apply after the current poses, and the largest parameter of each step as a length (H,).
    """
    offsets = points - pivots[:, None]
    columns = [cross(offsets, normals) / radius, normals]
    if allow_scaling:
        columns.append(dot(offsets, normals)[..., None] / radius)
    jacobians = np.concatenate(columns, -1)
    weighted_transposes = (jacobians * weights[..., None]).swapaxes(1, 2)
    regularizers = (damping * weights.sum(1) + _MIN_DAMPING)[:, None, None] * np.eye(jacobians.shape[-1])
    hessians = weighted_transposes @ jacobians + regularizers
    steps = np.linalg.solve(hessians, weighted_transposes @ plane_distances[..., None])[..., 0]

    linear = Rotation.from_rotvec(steps[:, :3] / radius).as_matrix()
    if allow_scaling:
        linear *= np.exp(steps[:, 6] / radius)[:, None, None]
    return make_pivot_transforms(linear, pivots, pivots + steps[:, 3:6]), np.abs(steps).max(1)


def refine_poses_robust_icp(
    samples: SurfaceSamples,
    probe: OrientedPoints,
    poses: FloatArray,
    kernel_widths: tuple[float, ...],
    point_weights: FloatArray | float = 1.0,
    config: RegistrationConfig = DEFAULT_REGISTRATION_CONFIG,
) -> FloatArray:
    """Refine many rigid poses of one template on a point cloud, by ICP with Geman-McClure weights.

    Args:
        samples: Target surface.
        probe: Template of P points, in the frame of `samples`.
        poses: Initial poses, (H, 4, 4).
        kernel_widths: One ICP step for each. A point whose residual exceeds the width has little weight.
        point_weights: Prior weights that broadcast to (H, P).
        config: Thresholds.

    Returns:
        Refined poses, (H, 4, 4).
    """
    radius = max(float(probe.points.std(0).max()), config.min_radius)
    for width in kernel_widths:
        points, normals = probe.apply_poses(poses)
        nearest = samples.find_nearest_by_grid(points, normals, exact=width <= config.exact_neighbor_width)
        offsets = samples.points.take(nearest, 0) - points
        sample_normals = samples.normals.take(nearest, 0)
        mean_normals = (sample_normals + normals) / 2
        plane_distances = dot(offsets, mean_normals)
        cosines = dot(sample_normals, normals).clip(0)
        squared_residuals = plane_distances**2 + config.point_distance_weight * dot(offsets, offsets)
        weights = point_weights * cosines**config.normal_exponent / (1 + squared_residuals / width**2) ** 2
        updates, _ = solve_point_to_plane_step(
            points, mean_normals, plane_distances, weights, points.mean(1), radius, config.robust_damping
        )
        poses = updates @ poses
    return poses


def refine_pose_icp(
    source: SurfaceQuery,
    target: SurfaceQuery,
    matrix: FloatArray,
    allow_scaling: bool,
    iteration_count: int = 3,
    config: RegistrationConfig = DEFAULT_REGISTRATION_CONFIG,
) -> FloatArray:
    """Refine the pose `matrix` (4, 4) of one mesh on another, by unweighted ICP with exact closest points."""
    vertices = source.mesh.vertices
    surface_points = source.sample_points(config.mesh_sample_count)[0]
    vertex_points = vertices[select_quasirandom_indices(len(vertices), config.mesh_sample_count)]
    source_points = np.concatenate([surface_points, vertex_points])[None]
    weights = np.ones(source_points.shape[:2])
    pivots = target.center[None]
    for _ in range(iteration_count):
        points = transform_points(matrix, source_points)
        _, triangles, closest_points = target.find_closest_points(points)
        normals = target.normals[triangles]
        plane_distances = dot(closest_points - points, normals)
        updates, step_sizes = solve_point_to_plane_step(
            points, normals, plane_distances, weights, pivots, target.radius, config.mesh_damping, allow_scaling
        )
        matrix = updates[0] @ matrix
        if step_sizes[0] < config.convergence_step * target.radius:
            break
    return matrix


def deduplicate_poses(poses: FloatArray, probe: OrientedPoints, min_distance: float) -> FloatArray:
    """Drop each of the poses (H, 4, 4) that puts six points of `probe` within `min_distance` of an earlier pose's."""
    coordinates = transform_points(poses, np.resize(probe.points, (6, 3))).reshape(-1, 18)
    is_close = cdist(coordinates, coordinates, "chebyshev") < min_distance
    return poses[~np.tril(is_close, -1).any(1)]


def _solve_kabsch(covariances: FloatArray, determinant_signs: IntArray | int) -> tuple[FloatArray, FloatArray]:
    """Return the best orthogonal matrices (N, 3, 3) with these determinants, and the signed singular values (N, 3)."""
    left, singular_values, right = np.linalg.svd(covariances)
    signs = determinant_signs * np.sign(np.linalg.det(left @ right))
    left[:, :, 2] *= signs[:, None]
    singular_values[:, 2] *= signs
    return left @ right, singular_values


def _compute_max_errors(linear: FloatArray, source: FloatArray, targets: FloatArray) -> FloatArray:
    return compute_norms(source @ linear.swapaxes(1, 2) - targets).max(1)
