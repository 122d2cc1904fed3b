"""Candidate steps of a pattern: translations, rotations and reflections that map some instances onto others."""

from typing import NamedTuple

import numpy as np

from progrip_core.geometry.arrays import (
    TINY,
    BoolArray,
    FloatArray,
    IntArray,
    compute_norms,
    cross,
    dot,
    normalize_vectors,
)
from progrip_core.geometry.transforms import make_affine, make_reflections, make_rotations, transform_points
from progrip_core.patterns.config import PatternDetectionConfig
from progrip_core.patterns.instance_set import InstanceSet
from progrip_core.program import PatternKind

_MIN_RING_SINE = 0.02  # Two steps that are closer to parallel define no stable circle.
_MAX_RING_ORDER = 360


class Proposal(NamedTuple):
    """A candidate step of a pattern."""

    kind: PatternKind
    step: FloatArray  # (4, 4) isometry
    link_count: float  # The estimated number of instances that it maps onto another.


def propose_steps(instances: InstanceSet, seeds: IntArray, config: PatternDetectionConfig) -> list[Proposal]:
    """Return the best rows, then rings, then mirrors that the neighbors of `seeds` (S,) suggest."""
    if len(instances) == 2:
        return _propose_pair_steps(instances)
    seed_centers = instances.centers[seeds]
    distances = compute_norms(instances.centers - seed_centers[:, None])
    orders = np.argsort(distances, axis=1, kind="stable")
    # A seed's neighbors follow the instances that coincide with it, and there may be fewer than `neighbor_count`.
    ranks = (distances <= instances.link_tolerance).sum(1)[:, None] + np.arange(config.neighbor_count)
    is_neighbor = ranks < len(instances)
    neighbors = orders[np.arange(len(seeds))[:, None], np.minimum(ranks, len(instances) - 1)]
    offsets = instances.centers[neighbors] - seed_centers[:, None]

    step_seeds = np.nonzero(is_neighbor)[0]
    steps = offsets[is_neighbor]
    ring_seeds, first, second = np.nonzero(is_neighbor[:, None] & ~np.tri(config.neighbor_count, dtype=bool))
    is_ring, rotations = _propose_local_rotations(
        seed_centers[ring_seeds], offsets[ring_seeds, first], offsets[ring_seeds, second], instances.link_tolerance
    )
    global_rotations, global_reflections = _propose_global_symmetries(instances.centers)
    reflections = make_reflections(normalize_vectors(steps), seed_centers[step_seeds] + steps / 2)
    candidates: dict[PatternKind, FloatArray] = {
        "row": make_affine(np.broadcast_to(np.eye(3), (len(steps), 3, 3)), steps),
        "ring": np.concatenate([global_rotations, rotations]),
        "mirror": np.concatenate([global_reflections, reflections]),
    }

    # Each candidate is screened on the instances around its seed, and a global one around the first seed.
    global_ring_seeds = np.zeros(len(global_rotations), np.int64)
    global_mirror_seeds = np.zeros(len(global_reflections), np.int64)
    all_seeds = np.concatenate([step_seeds, global_ring_seeds, ring_seeds[is_ring], global_mirror_seeds, step_seeds])
    samples = orders[all_seeds, : config.screening_count]
    all_matrices = np.concatenate(list(candidates.values()))
    nearest = instances.find_nearest_centers(transform_points(all_matrices, instances.centers[samples]))
    link_counts = ((nearest >= 0) & (nearest != samples)).mean(1) * len(instances)

    proposals = []
    for kind, matrices in candidates.items():
        kind_counts, link_counts = link_counts[: len(matrices)], link_counts[len(matrices) :]
        best_indices = np.argsort(-kind_counts, kind="stable")[: config.max_evaluated_count].tolist()
        proposals += [Proposal(kind, matrices[index], float(kind_counts[index])) for index in best_indices]
    return proposals


def _propose_pair_steps(instances: InstanceSet) -> list[Proposal]:
    """Return the translation and the reflection between two instances. Most parts have no more."""
    first, second = instances.centers
    step = second - first
    distance = compute_norms(step)
    rows = [Proposal("row", make_affine(np.eye(3), step), 1)] if distance > instances.link_tolerance else []
    mirrors = [Proposal("mirror", make_reflections(step / distance, first + step / 2), 2)] if distance else []
    return rows + mirrors


def _propose_local_rotations(
    centers: FloatArray, first: FloatArray, second: FloatArray, tolerance: float
) -> tuple[BoolArray, FloatArray]:
    """Find the rotations that take a neighbor to a center, and the center to an equally distant neighbor.

    Args:
        centers: Positions of instances, (N, 3).
        first: The offset from each center to one neighbor, (N, 3).
        second: The offset to another neighbor, (N, 3).
        tolerance: Largest difference between the lengths of the two offsets.

    Returns:
        Which triples (N,) have such a rotation, and these K rotations (K, 4, 4).
    """
    normals = cross(second, first)
    first_lengths = compute_norms(first)
    second_lengths = compute_norms(second)
    sines = compute_norms(normals) / np.maximum(first_lengths * second_lengths, TINY)
    is_valid = (np.abs(first_lengths - second_lengths) <= tolerance) & (sines > _MIN_RING_SINE)
    first, second, normals = first[is_valid], second[is_valid], normals[is_valid]
    circumcenters = cross(dot(second, second)[:, None] * first - dot(first, first)[:, None] * second, normals)
    circumcenters /= 2 * dot(normals, normals)[:, None]
    angles = np.arctan2(compute_norms(normals), -dot(first, second))
    return is_valid, make_rotations(normalize_vectors(normals), centers[is_valid] + circumcenters, angles)


def _propose_global_symmetries(centers: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return rotations and reflections of all `centers`. They fix the mean and preserve the principal axes."""
    mean = centers.mean(0)
    axes = np.linalg.eigh((centers - mean).T @ (centers - mean))[1].T
    orders = np.arange(min(len(centers), _MAX_RING_ORDER), 2, -1)
    angles = 2 * np.pi / orders[len(centers) % orders == 0]
    rotations = make_rotations(np.tile(axes, (len(angles), 1)), mean, np.repeat(angles, len(axes)))
    return rotations, make_reflections(axes, mean)
