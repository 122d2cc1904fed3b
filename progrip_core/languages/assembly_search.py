"""Writing ShapeAssembly statements for given boxes: for random programs, and for the moves of the polish."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from progrip_core.geometry.arrays import IntArray
from progrip_core.languages.assembly_layout import (
    FACES,
    GRID_CENTER,
    LATERAL_AXES,
    MAX_COPY_COUNT,
    UV_STEP_COUNT,
    Attachment,
    Cuboid,
    Statement,
    Symmetry,
    apply_symmetry,
    get_target_side,
    place_cuboid,
)
from progrip_core.languages.bitmasks import VOXEL_GRID_SHAPE, VOXEL_RESOLUTION
from progrip_core.languages.box_search import MAX_THIN_LENGTH, find_best_box, sample_boxes

# Of a random program.
MAX_SAMPLED_CUBOID_COUNT = 7
MAX_OVERLAP_FRACTION = 0.3  # Of a new cuboid and of all earlier ones.
SQUEEZE_PROBABILITY = 0.2
SECOND_ATTACHMENT_PROBABILITY = 0.3  # For a thin bar.
REFLECTION_PROBABILITY = 0.5  # On each axis along which the cuboid lies in one half.
TRANSLATION_PROBABILITY = 0.2


def create_statement(
    planes: Sequence[Sequence[int]], face: int, target: int, cuboids: Sequence[Cuboid]
) -> Statement | None:
    """Attach the box between `planes` (3, 2), with its `face` moved onto `target`, or return None if it misses."""
    axis, side = divmod(face, 2)
    target_planes = cuboids[target].planes.tolist()
    size = [upper - lower for lower, upper in planes]
    size[axis] = (planes[axis][1 - side] - target_planes[axis][get_target_side(face, target)]) * (1 - 2 * side)
    if size[axis] < 1 or cuboids[target].rotation is not None:
        return None
    coordinates = []
    for lateral_axis in LATERAL_AXES[axis]:
        lower, upper = target_planes[lateral_axis]
        center = sum(planes[lateral_axis]) / 2
        if not lower <= center <= upper:
            return None
        coordinates.append(math.ceil((center - lower) / (upper - lower) * UV_STEP_COUNT - 0.5))
    return Statement(tuple(size), face, Attachment(target, *coordinates))


def sample_statements(bounding_box: Cuboid, rng: np.random.Generator) -> list[Statement]:
    """Draw cuboids that stay in the bounding box and mostly do not overlap."""
    cuboid_count = int(rng.integers(1, MAX_SAMPLED_CUBOID_COUNT + 1))
    bounds = bounding_box.planes
    boxes = sample_boxes(bounds[:, 1] - bounds[:, 0], 4, cuboid_count, rng)
    cuboids = [bounding_box]
    statements: list[Statement] = []
    occupancy = np.zeros(VOXEL_GRID_SHAPE, bool)
    occupied_count = 0
    for planes in boxes.tolist():
        statement = _sample_attachment(planes, cuboids, rng)
        cuboid = place_cuboid(statement, cuboids)
        region = _get_region(cuboid.planes)
        overlap_count = np.count_nonzero(occupancy[region])
        if overlap_count > MAX_OVERLAP_FRACTION * min(occupancy[region].size, occupied_count):
            continue
        if rng.random() < SECOND_ATTACHMENT_PROBABILITY:
            statement = _sample_second_attachment(statement, cuboids, rng)
            cuboid = place_cuboid(statement, cuboids)
        statements.append(statement._replace(symmetry=_sample_symmetry(cuboid.planes, bounds, rng)))
        cuboids.append(cuboid)
        for instance in apply_symmetry(cuboid, statements[-1].symmetry):
            occupancy[_get_region(instance.planes)] = True
        occupied_count = np.count_nonzero(occupancy)
        if len(statements) == cuboid_count:
            break
    return statements


def attach_box(planes: IntArray, cuboids: Sequence[Cuboid], gains: np.ndarray) -> Statement | None:
    """Attach a box (3, 2) where it touches a cuboid, or else move the face whose move keeps the most `gains`."""
    box = planes.tolist()
    size = tuple(upper - lower for lower, upper in box)
    candidates = []
    for target in range(len(cuboids)):
        for face in range(len(FACES)):
            if statement := create_statement(box, face, target, cuboids):
                if statement.size == size:
                    return statement
                axis, side = divmod(face, 2)
                moved = planes.copy()
                moved[axis, side] = cuboids[target].planes[axis, get_target_side(face, target)]
                candidates.append((statement, moved))
    best = max(candidates, key=lambda item: (gains[_get_region(item[1])].sum(), -sum(item[0].size)), default=None)
    return best and best[0]


def fit_statements(
    gains: Tensor,
    cuboids: Sequence[Cuboid],
    initial: Cuboid | None,
    symmetry: Symmetry | None,
    rng: np.random.Generator,
) -> list[Statement]:
    """Return statements after `cuboids` that cover high `gains`: with `symmetry`, and with one other symmetry."""
    other_symmetry = None if symmetry else Symmetry(int(rng.integers(3)))
    statements = []
    for candidate_symmetry in (symmetry, other_symmetry):
        folded_gains = _fold_gains(gains, candidate_symmetry)
        planes = find_best_box(folded_gains, rng, initial.planes if initial else None)
        if statement := attach_box(planes, cuboids, folded_gains.numpy()):
            statements.append(statement._replace(symmetry=candidate_symmetry))
            if candidate_symmetry is None and (translation := _fit_translation(gains.numpy(), planes)):
                statements.append(statement._replace(symmetry=translation))
    return statements


def reattach_statements(
    bounding_box: Cuboid, entries: Sequence[tuple[Statement, Cuboid | None]], gains: np.ndarray
) -> tuple[list[Statement], list[Cuboid]]:
    """Rewrite each statement that no longer gives its cuboid, so that an edit does not move the later cuboids."""
    statements = []
    cuboids = [bounding_box]
    for statement, expected in entries:
        cuboid = place_cuboid(statement, cuboids)
        has_moved = expected and expected.rotation is None and not np.array_equal(cuboid.planes, expected.planes)
        if expected and has_moved and (attached := attach_box(expected.planes, cuboids, gains)):
            statement = attached._replace(symmetry=statement.symmetry)
            cuboid = place_cuboid(statement, cuboids)
        statements.append(statement)
        cuboids.append(cuboid)
    return statements, cuboids


def remove_target(statement: Statement, removed: int) -> Statement:
    """Renumber the targets after the cuboid `removed` is deleted. The bounding box replaces it."""

    def renumber_target(target: int) -> int:
        return 0 if target == removed else target - (target > removed)

    first, second, squeeze_target = statement.attachment, statement.second_attachment, statement.squeeze_target
    return statement._replace(
        attachment=first._replace(target=renumber_target(first.target)),
        second_attachment=second and second._replace(target=renumber_target(second.target)),
        squeeze_target=squeeze_target and renumber_target(squeeze_target),
    )


def _get_region(planes: IntArray) -> tuple[slice, ...]:
    return tuple(slice(max(lower, 0), max(upper, 0)) for lower, upper in planes.tolist())


def _fold_gains(gains: Tensor, symmetry: Symmetry | None) -> Tensor:
    """Add to each voxel the gains of its copies."""
    if symmetry is None:
        return gains
    gains = gains.movedim(symmetry.axis, 0)
    folded = torch.zeros_like(gains)
    if symmetry.copy_count:
        for shift in range(0, min(symmetry.copy_count * symmetry.step + 1, VOXEL_RESOLUTION), symmetry.step):
            folded[: VOXEL_RESOLUTION - shift] += gains[shift:]
    else:
        folded[:GRID_CENTER] = gains[:GRID_CENTER] + gains[GRID_CENTER:].flip(0)
    return folded.movedim(0, symmetry.axis)


def _fit_translation(gains: np.ndarray, planes: IntArray) -> Symmetry | None:
    """Return the translation of a box (3, 2) whose disjoint copies gain the most, if any gains."""
    best_gain, best_symmetry = 0.0, None
    for axis, (lower, upper) in enumerate(planes.tolist()):
        region = list(_get_region(planes))
        region[axis] = slice(lower, None)
        profile = gains[tuple(region)].sum(tuple(LATERAL_AXES[axis]))
        shifted_gains = np.convolve(profile, np.ones(upper - lower), "valid").tolist()
        for step in range(upper - lower + 1, len(shifted_gains)):
            gain = 0.0
            for copy_count, copy_gain in enumerate(shifted_gains[step::step][:MAX_COPY_COUNT], 1):
                gain += copy_gain
                if gain > best_gain:
                    best_gain, best_symmetry = gain, Symmetry(axis, copy_count, step)
    return best_symmetry


def _sample_attachment(planes: list[list[int]], cuboids: Sequence[Cuboid], rng: np.random.Generator) -> Statement:
    """Attach a box to the nearest face, among those of the bounding box and of two random cuboids."""
    targets = dict.fromkeys([0, *rng.integers(len(cuboids), size=2).tolist()])
    candidates = [create_statement(planes, face, target, cuboids) for target in targets for face in range(len(FACES))]
    total_size = sum(upper - lower for lower, upper in planes)
    statement = min(filter(None, candidates), key=lambda candidate: abs(sum(candidate.size) - total_size))
    if rng.random() < SQUEEZE_PROBABILITY:
        target = int(rng.integers(len(cuboids)))
        box = place_cuboid(statement, cuboids).planes.tolist()
        if target and (opposite := create_statement(box, statement.face ^ 1, target, cuboids)):
            return statement._replace(size=opposite.size, squeeze_target=target)
    return statement


def _sample_second_attachment(statement: Statement, cuboids: Sequence[Cuboid], rng: np.random.Generator) -> Statement:
    """Slant a thin bar toward a random point on the opposite face of the bounding box or of a cuboid."""
    if max(statement.size[axis] for axis in LATERAL_AXES[statement.face // 2]) > MAX_THIN_LENGTH:
        return statement
    attachment = Attachment(int(rng.integers(len(cuboids))), *rng.integers(UV_STEP_COUNT + 1, size=2).tolist())
    return statement._replace(second_attachment=attachment, squeeze_target=None)


def _sample_symmetry(planes: IntArray, bounds: IntArray, rng: np.random.Generator) -> Symmetry | None:
    for axis in rng.permutation(3).tolist():
        lower, upper = planes[axis].tolist()
        max_shift = int(bounds[axis, 1]) - upper
        max_copy_count = min(max_shift // (upper - lower + 1), MAX_COPY_COUNT)
        if max_copy_count > 0 and rng.random() < TRANSLATION_PROBABILITY:
            copy_count = int(rng.integers(1, max_copy_count + 1))
            return Symmetry(axis, copy_count, int(rng.integers(upper - lower + 1, max_shift // copy_count + 1)))
        if upper < GRID_CENTER and rng.random() < REFLECTION_PROBABILITY:
            return Symmetry(axis)
    return None
