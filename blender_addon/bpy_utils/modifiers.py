"""Detection and copying of the modifiers that can stay live on the parts of an object."""

from typing import Any

from bpy.types import Modifier, Object

from .compat import get_socket_value, set_socket_value
from .datablocks import copy_writable_properties

# Rotation-invariant modifiers that act on each connected component independently, with their length properties.
PER_COMPONENT_MODIFIERS = {
    "SUBSURF": (),
    "BEVEL": ("width",),
    "SOLIDIFY": ("thickness", "nonmanifold_merge_threshold"),
    "WIREFRAME": ("thickness",),
    "WEIGHTED_NORMAL": (),
    "EDGE_SPLIT": (),
    "TRIANGULATE": (),
    "SMOOTH": (),
}


def is_per_component_modifier(modifier: Any) -> bool:
    """Return whether the modifier gives the same result on each component as on the whole mesh."""
    if modifier.type == "NODES":
        return bool(modifier.node_group) and modifier.node_group.name.startswith("Smooth by Angle")
    if modifier.type == "SMOOTH":
        return modifier.use_x == modifier.use_y == modifier.use_z
    if modifier.type == "TRIANGULATE":  # A fixed diagonal depends on the corner order.
        return not modifier.quad_method.startswith("FIXED")
    if modifier.type == "BEVEL":  # Parts have their own material slots, and a custom profile cannot be assigned.
        return modifier.material < 0 and modifier.profile_type != "CUSTOM"
    has_material_offset = any(getattr(modifier, name, 0) for name in ("material_offset", "material_offset_rim"))
    return modifier.type in PER_COMPONENT_MODIFIERS and not has_material_offset


def get_trailing_per_component_modifiers(obj: Object) -> list[Modifier]:
    """Return the longest suffix of the stack that has only per-component modifiers."""
    trailing: list[Modifier] = []
    for modifier in reversed(obj.modifiers[:]):
        if not is_per_component_modifier(modifier):
            break
        trailing.insert(0, modifier)
    return trailing


def copy_modifiers(source: Object, target: Object, names: tuple[str, ...], length_scale: float) -> None:
    """Append the named modifiers to the target, with their lengths multiplied by `length_scale`."""
    for name in names:
        original: Any = source.modifiers[name]
        modifier: Any = target.modifiers.new(name, original.type)
        copy_writable_properties(original, modifier)
        if original.type == "NODES":
            for socket in _get_value_inputs(original.node_group):
                set_modifier_input(modifier, socket.name, get_modifier_input(original, socket.name))
        elif not getattr(original, "use_relative_offset", False):
            for field in PER_COMPONENT_MODIFIERS[original.type]:
                setattr(modifier, field, getattr(original, field) * length_scale)


def get_modifier_input(modifier: Any, name: str) -> Any:
    """Return the value of the named input of a Geometry Nodes modifier."""
    return get_socket_value(modifier, _find_socket_identifier(modifier, name))


def set_modifier_input(modifier: Any, name: str, value: Any) -> None:
    """Set the value of the named input of a Geometry Nodes modifier."""
    set_socket_value(modifier, _find_socket_identifier(modifier, name), value)


def _find_socket_identifier(modifier: Any, name: str) -> str:
    return next(socket.identifier for socket in _get_value_inputs(modifier.node_group) if socket.name == name)


def _get_value_inputs(group: Any) -> list[Any]:
    sockets = (item for item in group.interface.items_tree if item.item_type == "SOCKET")
    return [socket for socket in sockets if socket.in_out == "INPUT" and socket.socket_type != "NodeSocketGeometry"]
