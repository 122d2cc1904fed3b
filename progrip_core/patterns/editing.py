"""Changes to a pattern's parameters, and its description for reports."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, normalize_vectors
from progrip_core.geometry.transforms import transform_points
from progrip_core.program import Pattern, Program

MIN_COUNT = 2  # One instance has no span to keep.
MAX_COUNT = 10_000

KeptQuantity = Literal["span", "spacing"]


def change_pattern(
    pattern: Pattern,
    count: int | None = None,
    keep: KeptQuantity = "span",
    spacing: float | None = None,
    axis: FloatArray | None = None,
) -> Pattern:
    """Return the pattern with other parameters. Its first instance stays where it is.

    Args:
        pattern: A row or a ring, or a mirror pair if only `axis` is given.
        count: The new number of instances.
        keep: What a new count leaves unchanged. The span of a closed ring is the full turn.
        spacing: The new distance, or angle in radians. It overrides `keep`.
        axis: The new direction (3,), of any length.

    Raises:
        ProgripError: A value is out of range, or a ring would exceed a full turn.
    """
    count = pattern.count if count is None else count
    if axis is not None and not (np.isfinite(axis).all() and np.any(axis)):
        raise ProgripError(f"axis must be a finite, nonzero vector, got {np.asarray(axis).tolist()}")
    unit_axis = pattern.axis if axis is None else normalize_vectors(np.asarray(axis, np.float64))
    if pattern.kind == "mirror":
        if count != pattern.count or spacing is not None:
            raise ProgripError("A mirror pair has no count or spacing to change")
        return replace(pattern, axis=unit_axis)
    if not MIN_COUNT <= count <= max(MAX_COUNT, pattern.count):
        raise ProgripError(f"count must be from {MIN_COUNT} to {MAX_COUNT:,}, got {count}")
    if spacing is None:
        span_ratio = pattern.count / count if pattern.is_closed else (pattern.count - 1) / (count - 1)
        spacing = pattern.spacing * (span_ratio if keep == "span" else 1)
    if not 0 < spacing < math.inf:
        raise ProgripError(f"The spacing or angle must be positive, got {spacing}")

    changed = replace(pattern, count=count, spacing=spacing, axis=unit_axis)
    if pattern.kind == "row":
        first_position = pattern.origin - (pattern.count - 1) / 2 * pattern.spacing * pattern.axis
        return replace(changed, origin=first_position + (count - 1) / 2 * spacing * unit_axis)
    if (count - 1) * spacing >= math.tau or replace(changed, count=count - 1).is_closed:
        raise ProgripError(f"{count} copies {math.degrees(spacing):.4g}° apart exceed a full turn. Keep the span")
    return changed


def transform_pattern(pattern: Pattern, matrix: FloatArray) -> Pattern:
    """Return the pattern that its instances follow after the similarity `matrix` (4, 4)."""
    axis = matrix[:3, :3] @ pattern.axis
    spacing = pattern.spacing * (float(np.linalg.norm(axis)) if pattern.kind == "row" else 1)
    handedness = np.sign(np.linalg.det(matrix[:3, :3])) if pattern.kind == "ring" else 1
    origin = transform_points(matrix, pattern.origin[None])[0]
    return replace(pattern, axis=handedness * normalize_vectors(axis), origin=origin, spacing=spacing)


def describe_patterns(program: Program) -> list[dict[str, Any]]:
    """Return one JSON-compatible entry for each pattern, as in report.json."""
    part_names: list[set[str]] = [set() for _ in program.patterns]
    outer_indices: list[set[int]] = [set() for _ in program.patterns]
    for group in program.pattern_groups:
        for depth, index in enumerate(group.patterns):
            part_names[index].add(program.parts[group.part].name)
            outer_indices[index].update(group.patterns[:depth])
    return [
        {
            "kind": pattern.kind,
            "count": pattern.count,
            **{"row": {"spacing": pattern.spacing}, "ring": {"angle": pattern.spacing}, "mirror": {}}[pattern.kind],
            "axis": pattern.axis.tolist(),
            "origin": pattern.origin.tolist(),
            "parts": sorted(names),
            "within": sorted(outer),
        }
        for pattern, names, outer in zip(program.patterns, part_names, outer_indices, strict=True)
    ]
