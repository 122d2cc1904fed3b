"""The active result and its statistics, cached as plain values until the scene changes."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import bpy
import numpy as np
from bpy.types import Collection, Context

from ..editing import near_misses
from ..formatting import format_object_counts
from ..instancing import override_nodes
from ..storage import pins, queries, schema, source_view
from .part_colors import Rgb, assign_part_colors
from .widgets import format_length

MIN_REPORTED_FACE_CHANGE = 0.005  # A smaller fraction would print as 0%.


@dataclass(frozen=True)
class ResultSummary:
    """What the panels display about a result.

    Attributes:
        part_rows: Statistics of each part, by mesh name.
        part_labels: The name of each part without its source's, by mesh name.
        part_colors: The color of each part, by mesh name.
        pinned_names: The meshes that Run Again keeps.
        text: One-line description.
        near_miss_labels: Label of each unresolved near miss, by key, in ascending order of error.
        has_appearance_overrides: Whether any instance gets its attributes from an override modifier.
    """

    part_rows: dict[str, queries.PartStatistics]
    part_labels: dict[str, str]
    part_colors: dict[str, Rgb]
    pinned_names: set[str]
    text: str
    near_miss_labels: dict[str, str]
    has_appearance_overrides: bool


# Both caches hold names, because an undo invalidates datablock references.
_active_result_names: dict[tuple[str, str], str] = {}  # By scene name and active object name.
_summaries: dict[str, ResultSummary] = {}  # By result name.


def clear_cache() -> None:
    """Invalidate the cached active results and summaries."""
    _active_result_names.clear()
    _summaries.clear()


def get_active_result(context: Any) -> Any:
    """Return the result collection that owns the active object, or else the scene's last one, or else None."""
    active_object = context.view_layer.objects.active
    cache_key = (context.scene.name, active_object.name if active_object else "")
    if cached_result := bpy.data.collections.get(_active_result_names.get(cache_key, "")):
        return cached_result
    if not (results := get_readable_results(context)):
        return None
    result = queries.find_owning_result(results, active_object) or results[-1]
    _active_result_names[cache_key] = result.name
    return bpy.data.collections.get(result.name)


def get_readable_results(context: Any) -> list[Collection]:
    """Return the scene's results whose schema version this add-on supports."""
    return [
        result
        for result in schema.find_results(context.scene)
        if result[schema.PROPERTY_NAME].get("version") == schema.SCHEMA_VERSION
    ]


def get_result_summary(context: Context, result: Collection) -> ResultSummary:
    """Return the summary of `result`, computing it on a cache miss."""
    if result.name not in _summaries:
        statistics = queries.compute_part_statistics(result)
        labels = _format_part_labels(result, list(statistics))
        _summaries[result.name] = ResultSummary(
            part_rows=statistics,
            part_labels=labels,
            part_colors=assign_part_colors([result]),
            pinned_names={name for name in statistics if pins.get_pin_checksum(result, bpy.data.meshes[name])},
            text=_format_summary_text(context, result, list(statistics.values())),
            near_miss_labels=_format_near_miss_labels(context, result, labels),
            has_appearance_overrides=any(map(override_nodes.has_override_modifier, schema.get_result_objects(result))),
        )
    return _summaries[result.name]


def _format_part_labels(result: Collection, mesh_names: list[str]) -> dict[str, str]:
    """Remove the source's name from the start of each mesh name, unless two parts would then read the same."""
    source_names = {result.name.removesuffix(" parts"), *(each["name"] for each in schema.get_source_entries(result))}

    def remove_source_name(name: str) -> str:
        starts = [match.end() for match in re.finditer(" ", name) if name[: match.start()] in source_names]
        return name[max(starts, default=0) :] or name

    labels = {name: remove_source_name(name) for name in mesh_names}
    counts = Counter(labels.values())
    return {name: label if counts[label] == 1 else name for name, label in labels.items()}


def _format_near_miss_labels(context: Context, result: Collection, part_labels: dict[str, str]) -> dict[str, str]:
    meshes_by_part = near_misses.get_meshes_by_part(result)
    labels = {}
    for key, (near_miss, mesh_data) in near_misses.get_unresolved_near_misses(result).items():
        name = part_labels[mesh_data.name]
        if near_miss.replaced_part is not None:
            name = f"{part_labels[meshes_by_part[near_miss.replaced_part].name]} like {name}"
        labels[key] = f"{name}: {format_length(context, near_miss.error)} off"
    return labels


def _format_summary_text(context: Context, result: Collection, statistics: list[queries.PartStatistics]) -> str:
    if source_view.is_source_shown(result):
        return "Showing the source. The parts are kept in the file"
    instance_count = sum(part.instance_count for part in statistics)
    clauses = [format_object_counts(instance_count, len(statistics))]

    source_face_count = schema.get_result_record(result)["source_faces"]
    if statistics and schema.get_source_objects(result) and source_face_count:
        face_reduction = 1 - sum(part.face_count for part in statistics) / source_face_count
        if abs(face_reduction) >= MIN_REPORTED_FACE_CHANGE:
            clauses.append(f"{abs(face_reduction):.0%} {'fewer' if face_reduction > 0 else 'more'} faces")

    max_error = float(np.fmax.reduce([math.nan, *(part.max_error for part in statistics)]))
    if not math.isnan(max_error):
        distance = format_length(context, max_error)
        clauses.append("nothing moved" if distance.split()[0] == "0" else f"moved at most {distance}")
    return ", ".join(clauses)
