"""Preservation of per-instance attributes through two of Blender's edits that ignore modifiers.

The override modifier refers to its attributes by name, and Join reads only the shared mesh. Blender has no hook for
either edit, so both are detected by comparing the scene with its state at the previous depsgraph update.
"""

from typing import Any, NamedTuple

import bpy
import numpy as np
from bpy.app.handlers import persistent

from progrip_core.geometry.arrays import IntArray

from ..storage import schema
from . import override_nodes
from .override_nodes import OverrideReference

DOMAINS = ("POINT", "EDGE", "FACE", "CORNER")

AttributeTypes = dict[str, tuple[str, str]]  # The domain and data type of each attribute, by name.


class _JoinInput(NamedTuple):
    session_uid: int
    element_counts: IntArray  # (4,) in the order of DOMAINS.
    override: OverrideReference | None


_attribute_types: dict[int, AttributeTypes] = {}  # By the session UID of a part's mesh.
_join_inputs: list[_JoinInput] = []  # The selection in the order of Join, if any of it has an override.


@persistent
def reset_tracking(*_: Any) -> None:
    """Record the state after a file load, an undo or a redo."""
    _join_inputs.clear()
    _attribute_types.clear()
    for data in filter(schema.has_record, bpy.data.meshes):
        _attribute_types[data.session_uid] = _read_attribute_types(data)


@persistent
def track_edits(_: Any, depsgraph: Any) -> None:
    """Adapt the overrides to a join or to renamed attributes, if this update has one."""
    objects = depsgraph.view_layer.objects
    if objects.active and _is_join_result(objects.active):
        _restore_joined_attributes(objects.active)
    _join_inputs[:] = _read_join_inputs(objects)
    if depsgraph.id_type_updated("MESH"):
        for update in depsgraph.updates:
            if isinstance(update.id, bpy.types.Mesh) and schema.has_record(update.id.original):
                _follow_renames(update.id.original)


def _follow_renames(data: Any) -> None:
    current = _read_attribute_types(data)
    previous = _attribute_types.get(data.session_uid, current)
    _attribute_types[data.session_uid] = current
    removed = [name for name in previous if name not in current]
    added = [name for name in current if name not in previous]
    if removed and [previous[name] for name in removed] == [current[name] for name in added]:
        override_nodes.rename_override_layers(data, dict(zip(removed, added, strict=True)))


def _read_attribute_types(data: Any) -> AttributeTypes:
    return {item.name: (item.domain, item.data_type) for item in data.attributes if not item.name.startswith(".")}


def _read_join_inputs(objects: Any) -> list[_JoinInput]:
    active = objects.active
    if not active or active.type != "MESH" or active.mode != "OBJECT":
        return []
    inputs = [active, *(obj for obj in objects.selected if obj != active and obj.type == "MESH")]
    if len(inputs) < 2 or not any(map(override_nodes.has_override_modifier, inputs)):
        return []
    return [
        _JoinInput(obj.session_uid, _count_elements(obj.data), override_nodes.read_override_reference(obj))
        for obj in inputs
    ]


def _count_elements(data: Any) -> IntArray:
    return np.array([len(data.vertices), len(data.edges), len(data.polygons), len(data.loops)], np.int64)


def _is_join_result(obj: Any) -> bool:
    if not _join_inputs or obj.session_uid != _join_inputs[0].session_uid:
        return False
    if not np.array_equal(_count_elements(obj.data), sum(item.element_counts for item in _join_inputs)):
        return False
    return {item.session_uid for item in _join_inputs[1:]}.isdisjoint(each.session_uid for each in bpy.data.objects)


def _restore_joined_attributes(obj: Any) -> None:
    if obj.data.users > 1:  # The instances that were not joined still need the hidden attributes.
        obj.data = obj.data.copy()
    ends = np.cumsum([item.element_counts for item in _join_inputs], axis=0)
    element_ranges = [
        (item.override, dict(zip(DOMAINS, map(slice, end - item.element_counts, end), strict=True)))
        for item, end in zip(_join_inputs, ends, strict=True)
        if item.override
    ]
    override_nodes.apply_overrides(obj, element_ranges)
