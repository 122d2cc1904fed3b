"""Matching of components that have the prototype's faces, in any vertex and face order."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from progrip_core.exact.components import Component, MatchedInstance
from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, select_quasirandom_indices
from progrip_core.geometry.labels import group_indices, hash_integers
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.registration import fit_procrustes, propose_anchored_rotations
from progrip_core.geometry.transforms import (
    get_determinant_signs,
    inverse_transform_points,
    make_affine,
    transform_points,
)
from progrip_core.result import SourceCorrespondence

POINTS_PER_BATCH = 1_000_000  # Bounds the memory of a batched Procrustes fit.


@dataclass(frozen=True)
class TopologyMatchConfig:
    """Thresholds of the pose search. Each factor multiplies the component's tolerance."""

    # Rounds of (face centers that screen the rotations, rotations then verified in full); cheap rounds come first.
    screening_rounds: tuple[tuple[int, int], ...] = ((4, 1), (64, 2), (1000, 4))
    max_tree_queries: int = 20_000  # Per round; bounds the time spent on highly symmetric parts.
    radial_factor: float = 3  # Distances from the center also carry the errors of the center and the scale.
    screening_factor: float = 6  # Rotations from anchor points are approximate.
    screening_residual_ratio: float = 4  # A rotation survives within this multiple of the best residual...
    screening_floor_factor: float = 0.1  # ...plus this, since the best residual may be zero.
    refinement_probe_count: int = 64  # Vertices that refine the remaining rotations once the first has failed.
    refined_factor: float = 1.3  # A fit to those vertices alone can be this much worse than the fit to all.
    translation_probe_count: int = 32  # Enough to reject a wrong pose, in which querying all points is slow.
    translation_factor: float = 0.3  # Strict, so that a slight rotation is not taken for a translation.


def match_ordered_vertices(prototype: Component, candidates: list[Component]) -> list[MatchedInstance]:
    """Return the instances among `candidates` that have the prototype's element counts and vertex order."""
    identity_map = np.arange(len(prototype.points))
    correspondences: dict[bytes, SourceCorrespondence | None] = {
        _encode_topology(prototype): prototype.make_identity_correspondence()
    }
    pending = [
        (candidate, _encode_topology(candidate))
        for candidate in candidates
        if np.array_equal(candidate.valences, prototype.valences)
    ]
    instances = []
    for winding in (1, -1):
        for candidate, key in pending:
            if key not in correspondences:
                correspondences[key] = compute_corner_correspondence(
                    prototype.mesh, candidate.mesh, identity_map, winding
                )
        matches = [
            (candidate, correspondence) for candidate, key in pending if (correspondence := correspondences[key])
        ]
        batch_labels = np.arange(len(matches), dtype=np.int64) * len(prototype.points) // POINTS_PER_BATCH
        for batch in group_indices(batch_labels):
            instances += _fit_ordered_batch(prototype, [matches[index] for index in batch], winding)
        pending = [(candidate, key) for candidate, key in pending if not correspondences[key]]
        correspondences = {}
    return instances


def match_unordered_vertices(
    prototype: Component, candidate: Component, config: TopologyMatchConfig
) -> MatchedInstance | None:
    """Search for a pose, preferring matching appearance, then no reflection, then the smallest rotation."""
    if not np.array_equal(np.bincount(prototype.valences), np.bincount(candidate.valences)):
        return None
    scale = candidate.radius / prototype.radius
    radial_tolerance = config.radial_factor * candidate.tolerance
    radial_errors = np.sort(compute_norms(prototype.points)) * scale - np.sort(compute_norms(candidate.points))
    # The second test is a lower bound on the root mean square error of every pose.
    if np.abs(radial_errors).max() > radial_tolerance or np.square(radial_errors).mean() > candidate.tolerance**2:
        return None
    if not prototype.source.has_appearance and (instance := _match_without_rotation(prototype, candidate, config)):
        return instance

    valences = (prototype.valences, candidate.valences)
    rotations = propose_anchored_rotations(prototype.points * scale, candidate.points, radial_tolerance, valences)
    traces = np.trace(rotations, axis1=1, axis2=2).round(3)
    rotations = rotations[np.lexsort([-traces, -get_determinant_signs(rotations)])]
    for round_index, (probe_count, attempt_count) in enumerate(config.screening_rounds):
        rotations = _screen_rotations(prototype, candidate, rotations, probe_count, config)
        if round_index == 1:
            rotations = _screen_refined_rotations(prototype, candidate, rotations, config)
        rotations = _sort_by_appearance(prototype, candidate, rotations, config)
        for rotation in rotations[:attempt_count]:
            if instance := match_from_initial_pose(prototype, candidate, make_affine(rotation * scale, np.zeros(3))):
                return instance
        rotations = rotations[attempt_count:]
    return None


def is_preferred_pose(prototype: Component, instance: MatchedInstance) -> bool:
    """Return whether `match_unordered_vertices` cannot improve on `instance`, which preserves the vertex order."""
    if get_determinant_signs(instance.matrix) < 0:
        return False
    if not prototype.source.has_appearance:
        return True
    # Equal sums of unequal hashes indicate a permutation, which another pose may undo.
    pairs = zip(prototype.appearance_hashes, instance.component.appearance_hashes, strict=True)
    return all(np.array_equal(first, second) or first.sum() != second.sum() for first, second in pairs)


def match_from_initial_pose(
    prototype: Component, candidate: Component, initial_pose: FloatArray, orientation: int = 1
) -> MatchedInstance | None:
    """Pair vertices by proximity under an approximate pose, then refit the pose.

    Args:
        prototype: The component to pose.
        candidate: The component to reproduce.
        initial_pose: (4, 4) from the prototype's points to the candidate's.
        orientation: -1 to match an inside-out candidate, otherwise 1.

    Returns:
        The instance, or None if the faces differ or the error exceeds the candidate's tolerance.
    """
    if prototype.element_counts != candidate.element_counts:
        return None
    nearest = prototype.point_tree.query(inverse_transform_points(initial_pose, candidate.points))[1]
    if np.bincount(nearest).max() > 1:
        refined_pose, _ = _refit_pose(prototype, candidate, nearest, initial_pose)
        nearest = prototype.point_tree.query(inverse_transform_points(refined_pose, candidate.points))[1]
    if np.bincount(nearest).max() > 1:
        return None
    winding = orientation * int(get_determinant_signs(initial_pose))
    correspondence = compute_corner_correspondence(prototype.mesh, candidate.mesh, np.argsort(nearest), winding)
    if not correspondence:
        return None
    matrix, error = _refit_pose(prototype, candidate, nearest, initial_pose)
    if error <= candidate.tolerance:
        return MatchedInstance(candidate, matrix, error, correspondence, is_flipped=orientation < 0)
    return None


def compute_corner_correspondence(
    prototype: Mesh, target: Mesh, vertex_map: IntArray, winding: int
) -> SourceCorrespondence | None:
    """Extend a vertex bijection to faces and corners.

    Args:
        prototype: The mesh to map from.
        target: The mesh to map to.
        vertex_map: (V,) target vertex index of each prototype vertex.
        winding: -1 if the target's faces wind in reverse, as those of a mirrored instance do, otherwise 1.

    Returns:
        The target face and corner of each prototype face and corner, or None if the faces differ.
    """
    prototype_keys = _hash_corners(prototype, hash_integers(vertex_map)[prototype.corners], 1)
    target_keys = _hash_corners(target, hash_integers(target.corners), winding)
    prototype_order = np.argsort(prototype_keys, kind="stable")
    target_order = np.argsort(target_keys, kind="stable")
    if not np.array_equal(prototype_keys[prototype_order], target_keys[target_order]):
        return None
    corners = np.empty_like(prototype_order)
    corners[prototype_order] = target_order
    return SourceCorrespondence(target.corner_faces[corners[prototype.face_starts]], corners)


def _fit_ordered_batch(
    prototype: Component, matches: list[tuple[Component, SourceCorrespondence]], determinant_sign: int
) -> list[MatchedInstance]:
    tolerances = np.array([candidate.tolerance for candidate, _ in matches])
    targets = np.stack([candidate.points for candidate, _ in matches])
    matrices, errors = fit_procrustes(prototype.points, targets, determinant_sign, tolerances)
    return [
        MatchedInstance(candidate, matrix, error, correspondence)
        for (candidate, correspondence), matrix, error in zip(matches, matrices, errors, strict=True)
        if error <= candidate.tolerance
    ]


def _refit_pose(
    prototype: Component, candidate: Component, nearest: IntArray, initial_pose: FloatArray
) -> tuple[FloatArray, float]:
    """Return the pose and its error, given the `nearest` prototype point of each candidate point."""
    sign = get_determinant_signs(initial_pose)
    matrices, errors = fit_procrustes(prototype.points[nearest], candidate.points[None], sign, candidate.tolerance)
    return matrices[0], errors[0]


def _match_without_rotation(
    prototype: Component, candidate: Component, config: TopologyMatchConfig
) -> MatchedInstance | None:
    """Fast path for the common instance that is only translated and scaled."""
    scale = candidate.radius / prototype.radius
    probes = candidate.points[select_quasirandom_indices(len(candidate.points), config.translation_probe_count)]
    max_distance = config.translation_factor * candidate.tolerance / scale
    distances = prototype.point_tree.query(probes / scale, distance_upper_bound=max_distance)[0]
    if not np.isfinite(distances).all():
        return None
    return match_from_initial_pose(prototype, candidate, make_affine(np.eye(3) * scale, np.zeros(3)))


def _hash_corners(mesh: Mesh, vertex_hashes: NDArray[np.uint64], winding: int) -> NDArray[np.uint64]:
    """Combine the (C,) hash of each corner's vertex with a hash of the directed edges of its face."""
    starts, ends = (vertex_hashes, vertex_hashes[mesh.next_corners])[::winding]
    edge_hashes = hash_integers(starts * np.uint64(3) + ends)
    return np.repeat(np.add.reduceat(edge_hashes, mesh.face_starts), mesh.face_sizes) + vertex_hashes


def _encode_topology(component: Component) -> bytes:
    return component.corner_points.tobytes() + component.source.mesh.face_sizes[component.faces].tobytes()


def _screen_rotations(
    prototype: Component, candidate: Component, rotations: FloatArray, probe_count: int, config: TopologyMatchConfig
) -> FloatArray:
    """Keep the (N, 3, 3) rotations that align `probe_count` face centers about as well as the best one does."""
    if not len(rotations):
        return rotations
    inverse_scale = prototype.radius / candidate.radius
    probe_count = min(probe_count, config.max_tree_queries // len(rotations))
    probes = candidate.mesh.face_centers[select_quasirandom_indices(len(candidate.faces), probe_count)] * inverse_scale
    max_distance = config.screening_factor * candidate.tolerance * inverse_scale
    residuals = prototype.face_tree.query(probes @ rotations, distance_upper_bound=max_distance)[0].max(1)
    floor = config.screening_floor_factor * candidate.tolerance * inverse_scale
    return rotations[np.isfinite(residuals) & (residuals <= config.screening_residual_ratio * residuals.min() + floor)]


def _screen_refined_rotations(
    prototype: Component, candidate: Component, rotations: FloatArray, config: TopologyMatchConfig
) -> FloatArray:
    """Keep the (N, 3, 3) rotations that fit some vertices after one step of ICP.

    A slightly stretched instance passes the coarse screening in every symmetric pose. This rejects those in one batch.
    """
    if not len(rotations):
        return rotations
    inverse_scale = prototype.radius / candidate.radius
    indices = select_quasirandom_indices(len(candidate.points), config.refinement_probe_count)
    probes = candidate.points[indices] * inverse_scale
    nearest_points = prototype.points[prototype.point_tree.query(probes @ rotations)[1]]
    poses, _ = fit_procrustes(probes, nearest_points, get_determinant_signs(rotations), 0.0)
    residuals = prototype.point_tree.query(transform_points(poses, probes))[0].max(1)
    return rotations[residuals <= config.refined_factor * candidate.tolerance * inverse_scale]


def _sort_by_appearance(
    prototype: Component, candidate: Component, rotations: FloatArray, config: TopologyMatchConfig
) -> FloatArray:
    """Sort rotations stably by the number of points of equal appearance, then of equal materials."""
    if len(rotations) < 2:
        return rotations
    hashes = prototype.appearance_hashes
    if not hashes.any() or not np.isin(candidate.appearance_hashes, hashes[hashes > 0]).any():
        return rotations
    probe_indices = select_quasirandom_indices(len(candidate.points), config.max_tree_queries // len(rotations))
    probes = candidate.points[probe_indices] @ rotations * (prototype.radius / candidate.radius)
    nearest = prototype.point_tree.query(probes)[1]
    match_counts = (hashes[:, nearest] == candidate.appearance_hashes[:, None, probe_indices]).sum(2)
    return rotations[np.lexsort(-match_counts[::-1])]
