"""Per-instance attributes on a shared mesh: hidden layers, and a Geometry Nodes modifier that restores them."""

import ast
import hashlib
import re
from functools import cache
from typing import Any, NamedTuple

import bpy
from bpy.types import NodeTree, Object

from ..bpy_utils.compat import has_set_mesh_normal_node
from ..bpy_utils.datablocks import DatablockTracker
from ..bpy_utils.mesh_arrays import (
    COLOR_DATA_TYPES,
    VERTEX_GROUP,
    AttributeLayer,
    read_attribute_values,
    write_attribute_layer,
)
from ..bpy_utils.modifiers import get_modifier_input, set_modifier_input
from ..bpy_utils.node_builder import NodeTreeBuilder
from ..storage.schema import OVERRIDE_GROUP_PROPERTY

OVERRIDE_MODIFIER_NAME = "ProGRIP Look"
OVERRIDE_ATTRIBUTE_PREFIX = ".look"  # The dot hides an attribute from the user interface and from exporters.
NORMAL_OVERRIDE_NAME = "custom_normal"  # Stored as offsets from the mesh's normals, so that they follow edits.
DISPLACEMENT_OVERRIDE_NAME = "position"  # Offsets from the mesh's vertices. Only older results have them.
HIDDEN_NAME_PATTERN = re.compile(rf"{re.escape(OVERRIDE_ATTRIBUTE_PREFIX)}(\d+)\.")
ALPHA_SUFFIX = ".alpha"
MAX_SUFFIX_BYTES = 40  # Keeps attribute names within Blender's limit of 63 bytes.

AttributeOverride = dict[str, AttributeLayer]  # The layers in which an instance differs from its mesh.

# The storage type of each data type, chosen so that Blender lists and exports none as a UV map or a color.
STORAGE_DATA_TYPES = {
    **{data_type: data_type for data_type in ("FLOAT", "INT", "BOOLEAN", "FLOAT_VECTOR", "QUATERNION", "FLOAT4X4")},
    **dict.fromkeys(("FLOAT2", *COLOR_DATA_TYPES), "FLOAT_VECTOR"),
    "INT8": "INT",
    VERTEX_GROUP: "FLOAT",
}


class OverrideReference(NamedTuple):
    """The override that an object's modifier restores."""

    override_index: int
    layer_types: str  # The node group's OVERRIDE_GROUP_PROPERTY.


def is_overridable(name: str, layer: AttributeLayer) -> bool:
    """Return whether Geometry Nodes can restore this layer."""
    if name == NORMAL_OVERRIDE_NAME:
        return has_set_mesh_normal_node()
    return layer.data_type in STORAGE_DATA_TYPES and not name.startswith(".")


def store_override(
    data: bpy.types.Mesh, override_index: int, override: AttributeOverride, tracker: DatablockTracker
) -> NodeTree:
    """Store an override in the mesh as hidden attributes, and return the node group that restores it."""
    for name, (domain, data_type, values) in override.items():
        stored_name = _make_hidden_name(override_index, name)
        if data_type in COLOR_DATA_TYPES:
            write_attribute_layer(data, stored_name + ALPHA_SUFFIX, AttributeLayer(domain, "FLOAT", values[:, 3:]))
        if STORAGE_DATA_TYPES[data_type] == "FLOAT_VECTOR":
            values = values[:, [0, 1, min(2, values.shape[1] - 1)]]
        write_attribute_layer(data, stored_name, AttributeLayer(domain, STORAGE_DATA_TYPES[data_type], values))
    layer_types = {name: override[name][:2] for name in sorted(override)}
    return _find_override_group(layer_types) or tracker.track_datablock(_create_override_group(layer_types))


def add_override_modifier(obj: Object, group: NodeTree, override_index: int) -> None:
    """Add the modifier that restores the override with this index."""
    modifier: Any = obj.modifiers.new(OVERRIDE_MODIFIER_NAME, "NODES")
    modifier.node_group = group
    modifier.show_expanded = False
    set_modifier_input(modifier, "Look", override_index)


def has_override_modifier(obj: Object) -> bool:
    """Return whether the object has per-instance attributes."""
    return OVERRIDE_MODIFIER_NAME in obj.modifiers


def read_override_reference(obj: Object) -> OverrideReference | None:
    """Return the object's override, or None if it has no working modifier."""
    modifier: Any = obj.modifiers.get(OVERRIDE_MODIFIER_NAME)
    group = getattr(modifier, "node_group", None)
    if not group or OVERRIDE_GROUP_PROPERTY not in group:
        return None
    return OverrideReference(get_modifier_input(modifier, "Look"), group[OVERRIDE_GROUP_PROPERTY])


def rename_override_layers(data: Any, new_names: dict[str, str]) -> None:
    """Point the overrides of a mesh at attributes that were renamed, given as new names by old name."""
    matches = filter(None, map(HIDDEN_NAME_PATTERN.match, data.attributes.keys()))
    for index in {int(match[1]) for match in matches}:
        for old_name, new_name in new_names.items():
            for suffix in ("", ALPHA_SUFFIX):
                if attribute := data.attributes.get(_make_hidden_name(index, old_name) + suffix):
                    attribute.name = _make_hidden_name(index, new_name) + suffix
    for obj in bpy.data.objects:
        if obj.data == data and (reference := read_override_reference(obj)):
            old_types = _parse_layer_types(reference.layer_types)
            layer_types = dict(sorted((new_names.get(name, name), types) for name, types in old_types.items()))
            if layer_types != old_types:
                modifier: Any = obj.modifiers[OVERRIDE_MODIFIER_NAME]
                modifier.node_group = _find_override_group(layer_types) or _create_override_group(layer_types)
                set_modifier_input(modifier, "Look", reference.override_index)


def apply_overrides(obj: Any, element_ranges: list[tuple[OverrideReference, dict[str, slice]]]) -> None:
    """Write overrides into the attributes of a joined mesh, and remove the hidden attributes and the modifier.

    Normals and vertex groups keep the values of the shared mesh.

    Args:
        obj: The result of Blender's Join.
        element_ranges: The override of each joined instance, and the range of its elements in each domain.
    """
    attributes = obj.data.attributes

    @cache
    def read_values(name: str) -> Any:
        return read_attribute_values(attributes[name])

    layers = {}
    for (index, layer_types), ranges in element_ranges:
        for name, (domain, data_type) in _parse_layer_types(layer_types).items():
            hidden_name = _make_hidden_name(index, name)
            is_offset = name in (NORMAL_OVERRIDE_NAME, DISPLACEMENT_OVERRIDE_NAME)
            if is_offset or data_type == VERTEX_GROUP or name not in attributes or hidden_name not in attributes:
                continue
            layers[name] = AttributeLayer(domain, data_type, read_values(name))
            values = read_values(name)[ranges[domain]]
            stored = read_values(hidden_name)[ranges[domain], : values.shape[1]]
            values[:, : stored.shape[1]] = stored
            if data_type in COLOR_DATA_TYPES:
                values[:, 3:] = read_values(hidden_name + ALPHA_SUFFIX)[ranges[domain]]
    for name, layer in layers.items():
        write_attribute_layer(obj.data, name, layer)
    for name in filter(HIDDEN_NAME_PATTERN.match, attributes.keys()):
        attributes.remove(attributes[name])
    if has_override_modifier(obj):
        obj.modifiers.remove(obj.modifiers[OVERRIDE_MODIFIER_NAME])
    obj.data.update()


@cache
def _parse_layer_types(text: str) -> dict[str, tuple[str, str]]:
    return ast.literal_eval(text)


def _find_override_group(layer_types: dict[str, Any]) -> NodeTree | None:
    groups = (group for group in bpy.data.node_groups if group.get(OVERRIDE_GROUP_PROPERTY) == repr(layer_types))
    return next(groups, None)


def _make_hidden_name(override_index: int, name: str) -> str:
    return f"{OVERRIDE_ATTRIBUTE_PREFIX}{override_index}{_make_name_suffix(name)}"


def _make_name_suffix(name: str) -> str:
    """Return the name, or its hash if it is too long, after a dot."""
    return "." + (name if len(name.encode()) <= MAX_SUFFIX_BYTES else hashlib.sha1(name.encode()).hexdigest())


def _create_override_group(layer_types: dict[str, Any]) -> NodeTree:
    builder = NodeTreeBuilder(OVERRIDE_MODIFIER_NAME, {"Look": "NodeSocketInt"})
    builder.tree[OVERRIDE_GROUP_PROPERTY] = repr(layer_types)
    index_text = builder.add_node("FunctionNodeValueToString", {"Value": builder.inputs["Look"]})[0]

    def add_attribute_reader(suffix: str, data_type: str) -> Any:
        name = builder.add_node(
            "FunctionNodeReplaceString", {0: f"{OVERRIDE_ATTRIBUTE_PREFIX}\t{suffix}", 1: "\t", 2: index_text}
        )[0]
        return builder.add_node("GeometryNodeInputNamedAttribute", {"Name": name}, data_type=data_type)

    geometry = builder.inputs["Geometry"]
    for name, (domain, data_type) in layer_types.items():
        stored = add_attribute_reader(_make_name_suffix(name), STORAGE_DATA_TYPES[data_type])
        value = stored["Attribute"]
        if name == NORMAL_OVERRIDE_NAME:
            summed = builder.add_node(
                "ShaderNodeVectorMath", {0: builder.add_node("GeometryNodeInputNormal", {})[0], 1: value}
            )
            normal = builder.add_node("ShaderNodeVectorMath", {0: summed[0]}, operation="NORMALIZE")[0]
            inputs = {"Mesh": geometry, "Custom Normal": normal}
            geometry = builder.add_node("GeometryNodeSetMeshNormal", inputs, mode="FREE", domain="CORNER")[0]
        elif name == DISPLACEMENT_OVERRIDE_NAME:  # Sorted after the normals, which it would otherwise change.
            geometry = builder.add_node("GeometryNodeSetPosition", {"Geometry": geometry, "Offset": value})[0]
        else:
            if data_type in COLOR_DATA_TYPES:
                channels = dict(enumerate(builder.add_node("ShaderNodeSeparateXYZ", {0: value})))
                alpha = add_attribute_reader(_make_name_suffix(name) + ALPHA_SUFFIX, "FLOAT")["Attribute"]
                value = builder.add_node("FunctionNodeCombineColor", {**channels, "Alpha": alpha})[0]
            inputs = {"Geometry": geometry, "Selection": stored["Exists"], "Name": name, "Value": value}
            node_data_type = "FLOAT" if data_type == VERTEX_GROUP else data_type
            geometry = builder.add_node(
                "GeometryNodeStoreNamedAttribute", inputs, data_type=node_data_type, domain=domain
            )[0]
    return builder.connect_output(geometry)
