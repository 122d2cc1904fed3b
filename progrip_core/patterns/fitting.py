"""The orbits of a candidate step, and the pattern that fits them best."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, cross, normalize_vectors
from progrip_core.geometry.transforms import transform_points
from progrip_core.patterns.config import PatternDetectionConfig
from progrip_core.patterns.instance_set import GENERIC_DIRECTION, InstanceSet
from progrip_core.patterns.proposals import Proposal
from progrip_core.program import Pattern, PatternKind

_MIN_RING_COUNT = 3
_NO_ORBITS = np.zeros((0, 0), np.int64)


class PatternFit(NamedTuple):
    """A pattern, and the K sequences of instances that follow it."""

    pattern: Pattern
    orbits: IntArray  # (K, count)

    @property
    def link_count(self) -> int:
        """The number of poses that the pattern makes redundant."""
        return self.orbits.size - len(self.orbits)


def trace_orbits(
    instances: InstanceSet, kind: PatternKind, successors: IntArray, config: PatternDetectionConfig
) -> tuple[IntArray, bool]:
    """Follow the `successors` (M,) under a step. Return K >= 0 orbits (K, count), and whether they are cycles."""
    for _ in range(config.refinement_count if kind == "ring" else 0):
        sources = np.flatnonzero(successors >= 0)
        if len(sources) < _MIN_RING_COUNT:
            return _NO_ORBITS, False
        ring = _fit_rotation(instances.centers[sources], instances.centers[successors[sources]])
        successors = instances.find_successors(ring.compute_matrices(np.ones(1)))[0]
        if (successors >= 0).sum() <= len(sources):
            break
    return _select_orbits(successors, kind, config)


def fit_pattern(
    instances: InstanceSet, proposal: Proposal, orbits: IntArray, is_closed: bool, config: PatternDetectionConfig
) -> PatternFit | None:
    """Fit a pattern to the K > 0 `orbits` (K, count) of `proposal`. Return None if no orbit is regular."""
    kind = proposal.kind
    points = instances.centers[orbits]
    if kind == "row":
        fit = PatternFit(_fit_row(points), orbits)
    elif kind == "ring":
        fit = PatternFit(_fit_ring(points, is_closed), orbits)
    else:
        fit = _fit_mirror(points, orbits, proposal.step)
    if kind == "ring" and fit.pattern.spacing * (fit.pattern.count - 1) < config.min_arc_angle:
        return None
    if fit.pattern.axis @ GENERIC_DIRECTION < 0:
        fit = PatternFit(replace(fit.pattern, axis=-fit.pattern.axis), fit.orbits[:, ::-1])
    is_regular = compute_residuals(fit.pattern, instances.centers[fit.orbits]) <= instances.tolerance
    return fit._replace(orbits=fit.orbits[is_regular]) if is_regular.any() else None


def compute_residuals(pattern: Pattern, points: FloatArray) -> FloatArray:
    """Return the largest distance (K,) of each orbit of `points` (K, count, 3) from positions that follow `pattern`."""
    first_points = transform_points(pattern.compute_matrices(-np.arange(pattern.count)), points.swapaxes(0, 1))
    return compute_norms(first_points - first_points.mean(0)).max(0)


def align_ring_orbits(fit: PatternFit, centers: FloatArray, reference: FloatArray) -> PatternFit:
    """Start all orbits of a closed ring in one sector, the nearest to the point `reference`.

    The sectors are separated at the widest angular gap, so that a nested pattern lies within one of them.
    """
    pattern, orbits = fit
    x_axis = reference - pattern.origin
    x_axis = normalize_vectors(x_axis - x_axis @ pattern.axis * pattern.axis)
    offsets = centers[orbits[:, 0]] - pattern.origin
    positions = np.arctan2(offsets @ cross(pattern.axis, x_axis), offsets @ x_axis) / pattern.spacing
    phases = np.sort(positions % 1)
    gaps = np.diff(phases, append=phases[0] + 1)
    sector_center = (phases[gaps.argmax()] + gaps.max() / 2) % 1 - 0.5
    shifts = np.rint(positions - sector_center).astype(np.int64)
    columns = (np.arange(pattern.count) - shifts[:, None]) % pattern.count
    return PatternFit(pattern, np.take_along_axis(orbits, columns, axis=1))


def _select_orbits(successors: IntArray, kind: PatternKind, config: PatternDetectionConfig) -> tuple[IntArray, bool]:
    """Split the links into paths and cycles. Return those (K, count) of the best length, and if they are cycles."""
    next_indices = successors.tolist()
    sources = np.flatnonzero(successors >= 0).tolist()
    path_starts = sorted(set(sources).difference(next_indices))
    orbits: dict[tuple[int, bool], list[list[int]]] = defaultdict(list)
    visited = {-1}
    for start in path_starts + sources:
        orbit = []
        index = start
        while index not in visited:
            visited.add(index)
            orbit.append(index)
            index = next_indices[index]
        is_closed = index == start
        min_ring_count = _MIN_RING_COUNT if is_closed else config.min_arc_count
        is_valid = {"row": not is_closed, "ring": len(orbit) >= min_ring_count, "mirror": len(orbit) == 2}[kind]
        if orbit and is_valid:
            orbits[len(orbit), is_closed].append(orbit)
    if not orbits:
        return _NO_ORBITS, False
    count, is_closed = max(orbits, key=lambda key: ((key[0] - 1) * len(orbits[key]), key))
    return np.array(orbits[count, is_closed], np.int64), is_closed


def _fit_row(points: FloatArray) -> Pattern:
    count = points.shape[1]
    positions = np.arange(count) - (count - 1) / 2
    step = positions @ points.mean(0) / (positions @ positions)
    return Pattern("row", count, normalize_vectors(step), points.mean((0, 1)), float(compute_norms(step)))


def _fit_ring(points: FloatArray, is_closed: bool) -> Pattern:
    count = points.shape[1]
    if not is_closed:
        return replace(_fit_rotation(points[:, :-1].reshape(-1, 3), points[:, 1:].reshape(-1, 3)), count=count)
    offsets = points - points.mean(1, keepdims=True)
    axis = normalize_vectors(cross(offsets, np.roll(offsets, -1, axis=1)).sum((0, 1)))
    return Pattern("ring", count, axis, points.mean((0, 1)), 2 * np.pi / count)


def _fit_rotation(sources: FloatArray, targets: FloatArray) -> Pattern:
    """Fit the rotation about a line that maps `sources` (N, 3) to `targets`, with the Kabsch algorithm."""
    source_mean = sources.mean(0)
    target_mean = targets.mean(0)
    left, _, right = np.linalg.svd((targets - target_mean).T @ (sources - source_mean))
    rotation = left * [1, 1, np.linalg.det(left @ right)] @ right
    sine_axis = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]] / 2
    angle = float(np.arctan2(compute_norms(sine_axis), (np.trace(rotation) - 1) / 2))
    offset = np.linalg.lstsq(np.eye(3) - rotation, target_mean - source_mean, rcond=1e-6)[0]
    return Pattern("ring", 2, normalize_vectors(sine_axis), source_mean + offset, angle)


def _fit_mirror(points: FloatArray, orbits: IntArray, step: FloatArray) -> PatternFit:
    """Fit a plane to pairs of `points` (K, 2, 3), and start each orbit on its negative side."""
    normal = np.linalg.eigh(step[:3, :3])[1][:, 0]
    differences = points[:, 1] - points[:, 0]
    signs = np.sign(differences @ normal)
    pattern = Pattern("mirror", 2, normalize_vectors(signs @ differences), points.mean((0, 1)), 0.0)
    return PatternFit(pattern, np.where(signs[:, None] > 0, orbits, orbits[:, ::-1]))
