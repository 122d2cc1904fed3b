"""Matching of components that have the prototype's surface but a different tessellation."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from progrip_core.exact.components import Component, MatchedInstance
from progrip_core.geometry.arrays import (
    FloatArray,
    IntArray,
    compute_norms,
    normalize_vectors,
    select_quasirandom_indices,
)
from progrip_core.geometry.labels import hash_rows, label_connected_components, relabel_consecutive
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery, estimate_hausdorff_distance
from progrip_core.geometry.registration import propose_anchored_rotations, refine_pose_icp
from progrip_core.geometry.topology import encode_edge_keys, find_manifold_edge_pairs
from progrip_core.geometry.transforms import (
    get_determinant_signs,
    inverse_transform_points,
    make_affine,
    transform_points,
)
from progrip_core.result import SourceCorrespondence

AXIS_SIGNS = np.array(list(itertools.product((1, -1), repeat=3)))


@dataclass(frozen=True)
class SurfaceMatchConfig:
    """Thresholds of surface registration."""

    max_attempts: int = 3  # Each one costs a Hausdorff distance and possibly ICP.
    max_anchored_rotations: int = 32  # Bounds the time spent on symmetric parts.
    min_axis_separation: float = 0.05  # Of the radius; principal axes with closer deviations are ambiguous.
    probe_count: int = 6  # Surface samples, and as many vertices, that rank the rotations.
    max_residual_factor: float = 1.5  # Of `max_error`; refinement rarely rescues a larger probe residual.
    tie_factor: float = 0.2  # Of the tolerance; added to twice the best residual to define a tie.
    orientation_weight: float = 8  # Among ties, agreeing normals outweigh all else...
    handedness_weight: float = 2.1  # ...and no reflection outweighs a small rotation.
    negligible_error_factor: float = 0.3  # Of the tolerance; a smaller error needs neither scaling nor ICP.
    max_refinable_factor: float = 2.5  # Of the error bound; ICP is skipped for worse poses.
    improvement_ratio: float = 0.7  # Another pose must reduce the error to this fraction to be worth verifying.
    corner_inset: float = 0.02  # Toward the face center, so that a corner lands on its own side of a UV seam.
    orientation_sample_count: int = 64  # Enough to notice a partly inverted surface.
    opposed_cosine: float = -0.5  # Normals across a sharp edge do not count as opposed.
    max_flux_difference: float = 0.02  # Of the area; allows for the difference between tessellations.


DEFAULT_SURFACE_MATCH_CONFIG = SurfaceMatchConfig()


def register_surfaces(
    prototype: SurfaceQuery,
    target: SurfaceQuery,
    tolerance: float,
    max_error: float,
    config: SurfaceMatchConfig = DEFAULT_SURFACE_MATCH_CONFIG,
) -> tuple[FloatArray, float] | None:
    """Find a similarity transform between two surfaces, without reflection if possible.

    Args:
        prototype: The surface to pose.
        target: The surface to reproduce.
        tolerance: The search stops at the first pose with at most this Hausdorff distance, in the target's units.
        max_error: If no pose meets `tolerance`, the best one up to this distance is returned.
        config: Search thresholds.

    Returns:
        The (4, 4) pose and its Hausdorff distance, or None.
    """
    scale = target.radius / prototype.radius
    rotations = _propose_rotations(prototype, target, max_error, config)
    residuals, preferences = _score_rotations(prototype, target, rotations, config)
    is_unit_scale = abs(scale - 1) * prototype.radius < config.negligible_error_factor * tolerance
    pose_scale = 1.0 if is_unit_scale else scale
    best: tuple[FloatArray, float] | None = None
    for _ in range(config.max_attempts):
        if residuals.min() > (best[1] if best else config.max_residual_factor * max_error):
            break
        is_tied = residuals <= 2 * residuals.min() + config.tie_factor * tolerance
        index = np.where(is_tied, preferences, -np.inf).argmax()
        rotation = rotations[index]
        matrix = make_affine(rotation * pose_scale, target.center - rotation @ prototype.center * pose_scale)
        error_bound = config.improvement_ratio * best[1] if best else max_error

        error, worst_point = estimate_hausdorff_distance(prototype, target, matrix, error_bound, coarse_only=True)
        is_coarse_match = error <= config.negligible_error_factor * tolerance
        if is_coarse_match:
            error, worst_point = estimate_hausdorff_distance(prototype, target, matrix, error_bound)
        if error <= config.max_refinable_factor * error_bound and (error > tolerance or not is_coarse_match):
            matrix = refine_pose_icp(prototype, target, matrix, allow_scaling=pose_scale != 1)
            error, worst_point = estimate_hausdorff_distance(prototype, target, matrix, error_bound)
        if error <= tolerance:
            return matrix, error
        if error <= error_bound:
            best = matrix, error

        # The worst point lies on one of the two surfaces, and screens the remaining rotations.
        if target.find_closest_points(worst_point)[0] < error / 2:
            probes = (worst_point - target.center) @ rotations / scale + prototype.center
            distances = prototype.find_closest_points(probes)[0] * scale
        else:
            offset = inverse_transform_points(matrix, worst_point[None])[0] - prototype.center
            distances = target.find_closest_points(rotations @ offset * scale + target.center)[0]
        residuals = np.where(distances < config.improvement_ratio * error, np.maximum(residuals, distances), np.inf)
        residuals[index] = np.inf
    return best


def project_corners_to_surface(
    prototype: Mesh,
    target: SurfaceQuery,
    matrix: FloatArray,
    config: SurfaceMatchConfig = DEFAULT_SURFACE_MATCH_CONFIG,
) -> SourceCorrespondence:
    """Express each corner of `prototype`, posed by the (4, 4) `matrix`, in barycentric coordinates on `target`."""
    points = transform_points(matrix, prototype.vertices)[prototype.corners]
    inward_vectors = transform_points(matrix, prototype.face_centers)[prototype.corner_faces] - points
    triangles = target.find_closest_points(points + config.corner_inset * inward_vectors)[1]
    weights = target.mesh.compute_barycentric_weights(triangles, points).clip(0)
    weights = (weights / weights.sum(1)[:, None]).astype(np.float32)
    interior_points = transform_points(matrix, _compute_face_interior_points(prototype))
    faces = target.mesh.triangle_faces[target.find_closest_points(interior_points)[1]]
    return SourceCorrespondence(faces, target.mesh.triangle_corners[triangles], weights)


def has_same_orientation(
    prototype: SurfaceQuery, target: SurfaceQuery, matrix: FloatArray, config: SurfaceMatchConfig
) -> bool:
    """Return whether no region of `target` is inside out relative to the posed prototype. Two-sided sheets pass."""
    samples, triangles = prototype.sample_points(config.orientation_sample_count)
    normals = normalize_vectors(prototype.normals[triangles] @ matrix[:3, :3].T)
    target_normals = target.normals[target.find_closest_points(transform_points(matrix, samples))[1]]
    if not ((normals * target_normals).sum(1) < config.opposed_cosine).any():
        return True
    # Where sheets are closer than the error, the closest triangle may be a back face. Integrals are unaffected.
    posed_mesh = replace(prototype.mesh, vertices=transform_points(matrix, prototype.mesh.vertices))
    posed_flux = _compute_flux_moments(posed_mesh, target) * get_determinant_signs(matrix)
    difference = posed_flux - _compute_flux_moments(target.mesh, target)
    return bool(np.abs(difference).max() < config.max_flux_difference * target.area)


def has_opposite_volume(first: Component, second: Component) -> bool:
    """Return whether one clearly faces outward and the other inward, which needs no registration."""
    volume_signs = [
        np.sign(each.surface.signed_volume) * (abs(each.surface.signed_volume) > each.surface.area * each.tolerance)
        for each in (first, second)
    ]
    return bool(volume_signs[0] * volume_signs[1] < 0)


def has_inconsistent_winding(mesh: Mesh) -> bool:
    """Return whether a face is flipped relative to a neighbor, which sampled normals miss if the face is small."""
    pairs = find_manifold_edge_pairs(encode_edge_keys(mesh.corners, mesh.corners[mesh.next_corners]))
    return bool((mesh.corners[pairs[:, 0]] == mesh.corners[pairs[:, 1]]).any())


def can_preserve_appearance(prototype: Component, instance: MatchedInstance, appearances: IntArray) -> bool:
    """Return whether the prototype's faces can carry the (C,) corner `appearances` of a resampled instance.

    No face may cross a seam, no chart may vanish, and every vertex of a non-uniform chart must have a counterpart.
    """
    mesh = instance.component.mesh
    corner_charts = _label_charts(mesh, appearances)[mesh.corner_faces]
    face_charts = corner_charts[mesh.face_starts][instance.correspondence.faces]
    expected_charts = np.repeat(face_charts, prototype.mesh.face_sizes)
    if (corner_charts[instance.correspondence.corners[:, 0]] != expected_charts).any():
        return False
    if len(np.unique(face_charts)) != corner_charts.max() + 1:
        return False
    is_varying = np.bincount(corner_charts, appearances != appearances[mesh.next_corners]) > 0
    required_points = mesh.vertices[np.unique(mesh.corners[is_varying[corner_charts]])]
    distances = prototype.point_tree.query(inverse_transform_points(instance.matrix, required_points))[0]
    scale = compute_norms(instance.matrix[:3, 0])
    return bool((distances * scale <= instance.component.tolerance).all())


def _propose_rotations(
    prototype: SurfaceQuery, target: SurfaceQuery, max_error: float, config: SurfaceMatchConfig
) -> FloatArray:
    """Return (N, 3, 3): the identity, the alignments of principal axes and, if those are ambiguous, of vertices."""
    rotations = np.concatenate([np.eye(3)[None], target.axes * AXIS_SIGNS[:, None] @ prototype.axes.T])
    if np.diff(prototype.standard_deviations).min() < config.min_axis_separation * prototype.radius:
        points = (prototype.mesh.vertices - prototype.center) * (target.radius / prototype.radius)
        target_points = target.mesh.vertices - target.center
        anchored = propose_anchored_rotations(
            points, target_points, 2 * max_error, max_count=config.max_anchored_rotations
        )
        rotations = np.concatenate([rotations, anchored])
    return rotations


def _score_rotations(
    prototype: SurfaceQuery, target: SurfaceQuery, rotations: FloatArray, config: SurfaceMatchConfig
) -> tuple[FloatArray, FloatArray]:
    """Return each rotation's largest probe distance, and a preference that breaks ties."""
    samples, triangles = prototype.sample_points(config.probe_count)
    vertices = prototype.mesh.vertices[select_quasirandom_indices(len(prototype.mesh.vertices), config.probe_count)]
    probes = np.concatenate([samples, vertices]) - prototype.center
    scale = target.radius / prototype.radius
    distances, nearest, _ = target.find_closest_points(probes @ rotations.swapaxes(1, 2) * scale + target.center)
    target_normals = target.normals[nearest[:, : config.probe_count]]
    normal_agreement = np.einsum("kij,nj,kni->k", rotations, prototype.normals[triangles], target_normals)
    preferences = (
        config.orientation_weight * (normal_agreement >= 0)
        + config.handedness_weight * get_determinant_signs(rotations)
        + np.trace(rotations, axis1=1, axis2=2) / 2
    )
    return distances.max(1), preferences


def _compute_face_interior_points(mesh: Mesh) -> FloatArray:
    """Return the (F, 3) centroid of each face's largest triangle, which lies inside even a concave face."""
    order = np.lexsort([mesh.triangle_areas, mesh.triangle_faces])
    largest_triangles = order[np.cumsum(mesh.face_sizes - 2) - 1]
    return mesh.vertices[mesh.triangles[largest_triangles]].mean(1)


def _compute_flux_moments(mesh: Mesh, reference: SurfaceQuery) -> FloatArray:
    """Return the (4, 3) surface integrals of x, y, z and 1 times the normal, in the reference's normalized frame."""
    offsets = (mesh.vertices[mesh.triangles].mean(1) - reference.center) / reference.radius
    return np.column_stack([offsets, np.ones(len(offsets))]).T @ mesh.triangle_area_vectors


def _label_charts(mesh: Mesh, appearances: IntArray) -> IntArray:
    """Return (F,) labels of the regions within which the (C,) corner `appearances` are continuous."""
    split_vertices = relabel_consecutive(hash_rows(mesh.corners, appearances))
    pairs = find_manifold_edge_pairs(encode_edge_keys(split_vertices, split_vertices[mesh.next_corners]))
    return label_connected_components(len(mesh.face_sizes), *mesh.corner_faces[pairs].T)
