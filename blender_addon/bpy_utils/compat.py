"""Differences between the supported Blender versions."""

from typing import Any

import bpy
from bpy.types import Object


def filter_supported_object_properties(*names: str) -> tuple[str, ...]:
    """Return the names that are properties of `Object` in this version."""
    return tuple(name for name in names if name in Object.bl_rna.properties)


def has_set_mesh_normal_node() -> bool:
    """Return whether Geometry Nodes can set custom normals (Blender 4.5 and later)."""
    return hasattr(bpy.types, "GeometryNodeSetMeshNormal")


def has_usd_unit_conversion() -> bool:
    """Return whether the USD importer applies a stage's metersPerUnit (Blender 4.4 and later)."""
    return bpy.app.version >= (4, 4)


def has_native_fbx_importer() -> bool:
    """Return whether `wm.fbx_import` exists, which also reads ASCII FBX (Blender 4.5 and later)."""
    return bpy.app.version >= (4, 5)


def get_strip_type() -> type:
    """Return the type of a sequencer strip, which is `Sequence` before Blender 4.4."""
    return getattr(bpy.types, "Strip" if bpy.app.version >= (4, 4) else "Sequence")


def get_action_fcurves(action_user: Any) -> list[Any]:
    """Return the F-curves of an `AnimData` or `NlaStrip`. Actions are layered from Blender 4.4."""
    if not hasattr(action_user, "action_slot"):
        return list(action_user.action.fcurves)
    bags = (bag for layer in action_user.action.layers for strip in layer.strips for bag in strip.channelbags)
    return [curve for bag in bags if bag.slot == action_user.action_slot for curve in bag.fcurves]


def copy_action_slot(source: Any, target: Any) -> None:
    """Copy the action slot of an `AnimData` or `NlaStrip` (Blender 4.4 and later)."""
    if slot := getattr(source, "action_slot", None):
        target.action_slot = slot


def get_parent_bone_factor(obj: Object) -> float:
    """Return the object's position along its parent bone. Older versions always use the tail, 1."""
    return getattr(obj, "parent_bone_head_tail_factor", 1.0)


def get_socket_value(modifier: Any, identifier: str) -> Any:
    """Return an input of a Geometry Nodes modifier. Inputs are custom properties before Blender 5.2."""
    if bpy.app.version >= (5, 2):
        return getattr(modifier.properties.inputs, identifier).value
    return modifier[identifier]


def set_socket_value(modifier: Any, identifier: str, value: Any) -> None:
    """Set an input of a Geometry Nodes modifier."""
    if bpy.app.version >= (5, 2):
        getattr(modifier.properties.inputs, identifier).value = value
    else:
        modifier[identifier] = value


def uses_shader_nodes(material: Any) -> bool:
    """Return whether a material renders with its node tree, which is optional before Blender 5.0."""
    return bool(material.node_tree) and (bpy.app.version >= (5, 0) or material.use_nodes)


def enable_shader_nodes(material: Any) -> Any:
    """Make a material render with its node tree, and return the tree."""
    if bpy.app.version < (5, 0):
        material.use_nodes = True
    return material.node_tree


def get_normal_map_convention(node: Any) -> str:
    """Return OPENGL or DIRECTX for a Normal Map node. Older versions support only OPENGL."""
    return getattr(node, "convention", "OPENGL")


def get_registered_properties(datablock: Any, create: bool = False) -> Any:
    """Return the mapping that stores the properties of add-ons. Before Blender 5.0, it holds custom properties too."""
    if bpy.app.version < (5, 0):
        return datablock
    group = datablock.bl_system_properties_get(do_create=create)
    return {} if group is None else group


def is_deprecated_property(field: Any) -> bool:
    """Return whether an RNA property is deprecated, which Blender declares from 5.0."""
    return getattr(field, "is_deprecated", False)


def expose_bundled_modules() -> None:
    """Make the libraries that Blender bundles importable. Before Blender 4.4, they already are."""
    if bpy.app.version >= (4, 4):
        bpy.utils.expose_bundled_modules()
