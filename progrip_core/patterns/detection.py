"""Greedy decomposition of each part's instances into nested patterns. See docs/method/patterns.md."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, dot, select_quasirandom_indices
from progrip_core.geometry.mesh import Mesh
from progrip_core.patterns.config import DEFAULT_PATTERN_DETECTION_CONFIG, PatternDetectionConfig
from progrip_core.patterns.fitting import PatternFit, align_ring_orbits, compute_residuals, fit_pattern, trace_orbits
from progrip_core.patterns.instance_set import InstanceSet
from progrip_core.patterns.proposals import Proposal, propose_steps
from progrip_core.program import Part, Pattern, PatternGroup, PatternKind, Program

_OCTAHEDRON_FACES = list(product((0, 3), (1, 4), (2, 5)))
_SHARED_MIRROR_PRIORITY = 4  # Above every other pair, and below every longer pattern.


class _Nesting(NamedTuple):
    patterns: tuple[int, ...]  # Outermost first.
    instances: IntArray  # With one axis for each pattern.


def detect_patterns(
    program: Program,
    meshes: Sequence[Mesh] | None = None,
    config: PatternDetectionConfig = DEFAULT_PATTERN_DETECTION_CONFIG,
) -> Program:
    """Return `program` with the rows, grids, rings and mirror pairs that its poses form.

    Args:
        program: Its present patterns are ignored.
        meshes: The mesh of each part in its frame. By default, an implicit part has the symmetries of its box.
        config: Thresholds.
    """
    if all(len(part.translations) < 2 for part in program.parts):
        return replace(program, patterns=[], pattern_groups=[])
    meshes = meshes or [part.mesh or _make_box_proxy(part) for part in program.parts]
    extents = [
        part.translations + sign * np.abs(part.matrices[:, :3, :3]) @ part.scale
        for part in program.parts
        for sign in (-1, 1)
    ]
    model_size = float(np.ptp(np.concatenate(extents), axis=0).max())
    detector = PatternDetector(program.tolerance, model_size, config)
    groups = []
    for index in np.argsort([-part.scale.max() for part in program.parts], kind="stable").tolist():
        groups += detector.add_part(index, meshes[index], program.parts[index].matrices)
    return replace(program, patterns=detector.patterns, pattern_groups=groups)


class PatternDetector:
    """Finds the patterns of one part after another. Add the largest parts first, since they fix shared patterns."""

    def __init__(
        self, tolerance: float, model_size: float, config: PatternDetectionConfig = DEFAULT_PATTERN_DETECTION_CONFIG
    ) -> None:
        """Start without patterns. `tolerance` is the program's, and both lengths are in model units."""
        self.patterns: list[Pattern] = []
        self._tolerance = max(config.pose_tolerance_factor * tolerance, config.min_relative_tolerance * model_size)
        self._config = config
        self._indices_by_type: dict[tuple[PatternKind, int], list[int]] = defaultdict(list)
        self._first_centers: list[FloatArray] = []  # For each pattern, the mean of its instances at index 0.
        self._steps: list[FloatArray] = []  # For each pattern, the (4, 4) map from an instance to the next.
        self._remaining_budget = 0

    def add_part(self, part_index: int, mesh: Mesh, matrices: FloatArray) -> list[PatternGroup]:
        """Find the patterns of the instances of `mesh` at `matrices` (M, 4, 4), and append new ones to `patterns`."""
        if not 1 < len(matrices) <= self._config.max_instance_count or not mesh.triangle_areas.any():
            return []
        self._remaining_budget = self._config.search_budget
        instances = InstanceSet.from_mesh(mesh, matrices, self._tolerance, self._config)
        return [PatternGroup(part_index, *nesting) for nesting in self._decompose(instances, None) if nesting.patterns]

    def _decompose(self, instances: InstanceSet, outer_kind: PatternKind | None) -> list[_Nesting]:
        """Partition the instances. Each pattern's first instances are decomposed again, which finds nested ones."""
        nestings = []
        remaining = np.arange(len(instances), dtype=np.int64)
        was_seed = np.zeros(len(instances), bool)
        failed_round_count = 0
        while len(remaining) > 1 and self._remaining_budget > 0:
            candidates = np.flatnonzero(~was_seed[remaining])
            if not len(candidates) or failed_round_count == self._config.max_failed_round_count:
                break
            self._remaining_budget -= max(len(remaining), self._config.min_round_cost)
            seeds = candidates[select_quasirandom_indices(len(candidates), self._config.seed_count)]
            subset = instances.select_instances(remaining)
            if not (fit := self._find_best_fit(subset, seeds, outer_kind)):
                was_seed[remaining[seeds]] = True
                failed_round_count += 1
                continue
            failed_round_count = 0
            pattern_index, subset_orbits = self._register_pattern(fit, subset)
            orbits = remaining[subset_orbits]
            for inner in self._decompose(instances.select_instances(orbits[:, 0]), fit.pattern.kind):
                nested_instances = np.moveaxis(orbits[inner.instances], -1, 0)
                nestings.append(_Nesting((pattern_index, *inner.patterns), nested_instances))
            remaining = np.delete(remaining, subset_orbits.ravel())
        return nestings + [_Nesting((), np.array(index)) for index in remaining]

    def _find_best_fit(
        self, instances: InstanceSet, seeds: IntArray, outer_kind: PatternKind | None
    ) -> PatternFit | None:
        best_fit = None
        best_rank = (0, 0)
        traced_keys = set()
        fitted_keys = set()

        def can_win(proposal: Proposal) -> bool:
            kind, _, link_count = proposal
            if not link_count or (kind == "row" and len(instances) == 2 and outer_kind != "row"):
                return False
            # A reflection maps both instances of each pair, and the refinement of a rotation can link more instances.
            max_link_count = {"row": link_count, "ring": len(instances) - 1, "mirror": link_count / 2}[kind]
            wins_ties = best_fit is not None and best_fit.pattern.count > 2
            return max_link_count >= best_rank[0] + wins_ties

        proposals = propose_steps(instances, seeds, self._config)
        for proposal, successors in _generate_successors(instances, proposals, can_win, self._config):
            kind = proposal.kind
            if (link_key := (kind, successors.tobytes())) in traced_keys:
                continue
            traced_keys.add(link_key)
            orbits, is_closed = trace_orbits(instances, kind, successors, self._config)
            key = (kind, is_closed, orbits.shape, orbits.tobytes())
            if not len(orbits) or key in fitted_keys:
                continue
            fitted_keys.add(key)
            # A fit can only drop orbits, so their number bounds its rank.
            max_priority = _get_shape_priority(kind, orbits, len(instances), outer_kind, self._config)
            if kind == "mirror" and self._indices_by_type["mirror", 2]:
                max_priority = _SHARED_MIRROR_PRIORITY
            if not max_priority or (orbits.size - len(orbits), max_priority) <= best_rank:
                continue
            fit = fit_pattern(instances, proposal, orbits, is_closed, self._config)
            priority = self._get_priority(fit, instances, outer_kind) if fit else 0
            if fit and priority and (fit.link_count, priority) > best_rank:
                best_fit = fit
                best_rank = (fit.link_count, priority)
        return best_fit

    def _get_priority(self, fit: PatternFit, instances: InstanceSet, outer_kind: PatternKind | None) -> int:
        """Return the rank of `fit` among those with as many links, or 0 if it may be a coincidence."""
        kind = fit.pattern.kind
        coverage = fit.orbits.size / len(instances)
        if fit.pattern.count > 2 and coverage < self._config.min_triple_coverage:
            points = instances.centers[fit.orbits]
            relative_residuals = compute_residuals(fit.pattern, points) / compute_norms(points[:, 1] - points[:, 0])
            if relative_residuals.max() >= self._config.max_sparse_residual * (fit.pattern.count - 3):
                return 0
        if fit.pattern.count == 3 and coverage < self._config.min_pair_coverage and _skips_instance(fit, instances):
            return 0
        if kind == "mirror" and self._find_shared_pattern(fit, instances) is not None:
            return _SHARED_MIRROR_PRIORITY
        return _get_shape_priority(kind, fit.orbits, len(instances), outer_kind, self._config)

    def _register_pattern(self, fit: PatternFit, instances: InstanceSet) -> tuple[int, IntArray]:
        """Return the index of an equal pattern, which is appended if it is new, and the orbits in its order."""
        index = self._find_shared_pattern(fit, instances)
        if fit.pattern.is_closed:
            reference = instances.centers[fit.orbits.min()] if index is None else self._first_centers[index]
            fit = align_ring_orbits(fit, instances.centers, reference)
        if index is None:
            index = len(self.patterns)
            self.patterns.append(fit.pattern)
            self._indices_by_type[fit.pattern.kind, fit.pattern.count].append(index)
            self._first_centers.append(instances.centers[fit.orbits[:, 0]].mean(0))
            self._steps.append(fit.pattern.compute_matrices(np.ones(1))[0])
        return index, fit.orbits

    def _find_shared_pattern(self, fit: PatternFit, instances: InstanceSet) -> int | None:
        """Return the index of an earlier pattern that the orbits follow too, side by side with its own."""
        indices = self._indices_by_type[fit.pattern.kind, fit.pattern.count][-self._config.max_shared_candidate_count :]
        points = instances.centers[fit.orbits]
        steps = np.array([self._steps[index] for index in indices]).reshape(-1, 4, 4)
        step_errors = np.abs(steps[:, :3] @ np.array([*points[0, 0], 1]) - points[0, 1]).max(1)
        for index in np.array(indices, np.int64)[step_errors <= 2 * instances.link_tolerance].tolist():
            pattern = self.patterns[index]
            first_offsets = (points[:, 0] - self._first_centers[index]) @ pattern.axis
            is_beside = pattern.kind != "row" or abs(first_offsets.mean()) <= pattern.spacing
            if is_beside and compute_residuals(pattern, points).max() <= instances.tolerance:
                return index
        return None


def _generate_successors(
    instances: InstanceSet,
    proposals: list[Proposal],
    can_win: Callable[[Proposal], bool],
    config: PatternDetectionConfig,
) -> Iterator[tuple[Proposal, IntArray]]:
    """Yield each proposal that still passes `can_win` with its successors (M,), which are computed in batches."""
    batch_size = max(1, config.batch_instance_count // len(instances))
    pending = filter(can_win, proposals)
    while batch := list(islice(pending, batch_size)):
        successors = instances.find_successors(np.array([proposal.step for proposal in batch]))
        yield from (pair for pair in zip(batch, successors, strict=True) if can_win(pair[0]))


def _get_shape_priority(
    kind: PatternKind,
    orbits: IntArray,
    instance_count: int,
    outer_kind: PatternKind | None,
    config: PatternDetectionConfig,
) -> int:
    """Return the priority that follows from the shape (K, count) of `orbits`, without their positions."""
    if orbits.shape[1] > 2:
        return 6 if kind == "row" else 5
    is_single_pair = len(orbits) == 1
    if orbits.size / instance_count < (1 if is_single_pair else config.min_pair_coverage):
        return 0
    if kind == "mirror":
        return 2
    if outer_kind == "row":  # The second dimension of a grid.
        return 3
    return 0 if is_single_pair else 1


def _skips_instance(fit: PatternFit, instances: InstanceSet) -> bool:
    """Return whether an instance outside the pattern lies between two neighbors in its first orbit."""
    points = instances.centers[fit.orbits[0]]
    others = np.delete(instances.centers, fit.orbits.ravel(), axis=0)[:, None]
    return bool((dot(points[:-1] - others, points[1:] - others) < 0).any())


def _make_box_proxy(part: Part) -> Mesh:
    """Return the octahedron inscribed in the part's box, which has the same symmetries."""
    return Mesh.from_faces(np.concatenate([np.diag(part.scale), -np.diag(part.scale)]), _OCTAHEDRON_FACES)
