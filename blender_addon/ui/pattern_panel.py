"""The Patterns panel."""

import math
from dataclasses import dataclass
from typing import Any

import bpy
import numpy as np
from bpy.types import Collection

from progrip_core.geometry.arrays import FloatArray
from progrip_core.patterns.editing import MAX_COUNT, MIN_COUNT
from progrip_core.program import Pattern

from ..editing.patterns import read_pattern_states
from ..instancing.pattern_nodes import has_pattern_modifier
from ..storage import source_view
from . import summary
from .panels import ResultPanel
from .widgets import draw_wrapped_label

MAX_PATTERN_COUNT = 4  # Boxes in the panel. Selecting a copy brings its patterns to the top.
MAX_NAME_COUNT = 3
ALIGNED_AXIS_COSINE = 0.9999
LENGTH_PRECISION = 4
KIND_ICONS = {"Row": "MOD_ARRAY", "Grid": "MESH_GRID", "Ring": "MESH_CIRCLE", "Mirror": "MOD_MIRROR"}
KEEP_PROPERTY_OPTIONS: dict[str, Any] = {
    "name": "Keep",
    "description": "What stays the same when the count changes",
    "items": [
        ("span", "Span", "The first and the last copy stay where they are, and a full ring stays full"),
        ("spacing", "Spacing", "Neighbors keep their distance, so the pattern grows or shrinks"),
    ],
}


@dataclass(frozen=True)
class PatternSummary:
    """What the panel displays about a pattern."""

    index: int
    pattern: Pattern
    label: str  # A key of KIND_ICONS.
    part_names: list[str]
    object_names: frozenset[str]


_summaries: dict[str, list[PatternSummary]] = {}  # By result name.


def clear_cache() -> None:
    """Invalidate the cached summaries."""
    _summaries.clear()


def get_pattern_summaries(result: Collection) -> list[PatternSummary]:
    """Return the result's rows and rings, then its mirror pairs, computing them on a cache miss."""
    if result.name in _summaries:
        return _summaries[result.name]
    labels = summary.get_result_summary(bpy.context, result).part_labels
    summaries = []
    for state in read_pattern_states(result):
        members: dict[int, list[Any]] = {}
        for obj, indices in state.indices.items():
            for index in indices:
                members.setdefault(index, []).append(obj)
        for index, objects in sorted(members.items()):
            pattern = state.patterns[index]
            row_counts = (sum(state.patterns[other].kind == "row" for other in state.indices[obj]) for obj in objects)
            label = "Grid" if pattern.kind == "row" and min(row_counts) > 1 else pattern.kind.title()
            part_names = sorted({labels.get(obj.data.name, obj.data.name) for obj in objects})
            summaries.append(PatternSummary(index, pattern, label, part_names, frozenset(obj.name for obj in objects)))
    _summaries[result.name] = sorted(summaries, key=lambda entry: entry.pattern.kind == "mirror")
    return _summaries[result.name]


class PROGRIP_PT_patterns(ResultPanel):
    """The rows, grids, rings and mirror pairs of the active result."""

    bl_idname = "PROGRIP_PT_patterns"
    bl_label = "Patterns"

    def draw(self, context: Any) -> None:
        """Draw one box for each pattern, starting with those of the active object."""
        layout: Any = self.layout
        result = summary.get_active_result(context)
        active_object = context.active_object
        active_name = active_object.name if active_object else ""
        summaries = [] if source_view.is_source_shown(result) else get_pattern_summaries(result)
        if active_object and has_pattern_modifier(active_object):
            draw_wrapped_label(context, layout, "This pattern's inputs are in the Modifiers tab", "MODIFIER")
        if any(entry.pattern.kind != "mirror" for entry in summaries):
            row = layout.row(align=True)
            row.label(text="Keep")
            row.prop(context.scene, "progrip_pattern_keep", expand=True)
        for entry in sorted(summaries, key=lambda entry: active_name not in entry.object_names)[:MAX_PATTERN_COUNT]:
            _draw_pattern(context, layout.box(), entry)
        if (hidden_count := len(summaries) - MAX_PATTERN_COUNT) > 0:
            draw_wrapped_label(context, layout, f"{hidden_count:,} more. Select a copy to see its patterns")
        layout.operator("progrip.find_patterns", icon="VIEWZOOM")


def _draw_pattern(context: Any, layout: Any, entry: PatternSummary) -> None:
    pattern = entry.pattern

    def add_edit_button(parent: Any, **appearance: Any) -> Any:
        properties = parent.operator("progrip.edit_pattern", **appearance)
        properties.pattern = entry.index
        return properties

    names = ", ".join(entry.part_names[:MAX_NAME_COUNT]) + (", …" if len(entry.part_names) > MAX_NAME_COUNT else "")
    layout.label(text=f"{entry.label}: {names}", icon=KIND_ICONS[entry.label], translate=False)
    column = layout.column(align=True)
    if pattern.kind != "mirror":
        row = column.row(align=True)
        for step, text, icon in ((-1, "", "REMOVE"), (0, f"Count: {pattern.count:,}", "NONE"), (1, "", "ADD")):
            cell = row.row(align=True)
            cell.enabled = MIN_COUNT <= pattern.count + step <= MAX_COUNT
            properties = add_edit_button(cell, text=text, icon=icon)
            if step:
                properties.count = pattern.count + step
        add_edit_button(column, text=_format_spacing(context, pattern))
    add_edit_button(column, text=f"Axis: {_format_axis(pattern.axis)}")
    layout.operator("progrip.make_procedural", icon="GEOMETRY_NODES").pattern = entry.index


def _format_spacing(context: Any, pattern: Pattern) -> str:
    if pattern.kind == "ring":
        return f"Angle: {math.degrees(pattern.spacing):.4g}°"
    units = context.scene.unit_settings
    if units.system == "NONE":
        return f"Spacing: {pattern.spacing:.4g}"
    meters = pattern.spacing * units.scale_length
    return f"Spacing: {bpy.utils.units.to_string(units.system, 'LENGTH', meters, precision=LENGTH_PRECISION)}"


def _format_axis(axis: FloatArray) -> str:
    dimension = int(np.abs(axis).argmax())
    if abs(axis[dimension]) > ALIGNED_AXIS_COSINE:
        return ("-" if axis[dimension] < 0 else "") + "XYZ"[dimension]
    return ", ".join(f"{value:z.2f}" for value in axis.tolist())
