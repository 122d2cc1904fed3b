"""Detection of object features that linked parts cannot preserve."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from bpy.types import Object

from ..bpy_utils.compat import get_action_fcurves

TIME_DEPENDENT_MODIFIERS = (
    *("CLOTH", "COLLISION", "DYNAMIC_PAINT", "EXPLODE", "FLUID", "PARTICLE_SYSTEM", "SOFT_BODY"),
    *("BUILD", "MESH_CACHE", "MESH_SEQUENCE_CACHE", "OCEAN", "WAVE"),
)
INHERITABLE_DATA_PATHS = ("location", "rotation_", "scale", "delta_", "constraints[", "[")


def get_validation_error(obj: Object) -> str | None:
    """Return a one-line message if converting this mesh object would lose data, or else None."""
    reason = next(_find_unsupported_features(obj), None)
    return reason and f'"{obj.name}" {reason}'


def _find_unsupported_features(obj: Any) -> Iterator[str]:
    if obj.data.shape_keys:
        yield "has shape keys, which linked parts cannot keep. Apply or remove them first"
    for modifier in obj.modifiers:
        if modifier.type == "ARMATURE" and modifier.object:
            yield f'is skinned to the armature "{modifier.object.name}". Apply or remove that modifier first'
        if modifier.type in TIME_DEPENDENT_MODIFIERS:
            yield f'has the modifier "{modifier.name}", which changes with time. Apply or remove it first'
    for path in (*get_animated_data_paths(obj), *get_animated_data_paths(obj.data)):
        if not path.startswith(INHERITABLE_DATA_PATHS):
            yield f"animates {path}, which linked parts cannot follow. Remove that animation first"
    if obj.parent and obj.parent_type not in ("OBJECT", "BONE"):
        yield f'is parented to the vertices or the deformation of "{obj.parent.name}". Parent it to the object'
    if obj.rigid_body:
        yield "is a rigid body, and would fall apart. Remove its physics first"
    if obj.instance_type in ("VERTS", "FACES"):
        yield "instances its children on its own mesh. Make the instances real first"
    if obj.library or obj.override_library:
        yield "is linked from another file. Make it local first"
    if not np.all(obj.scale):
        yield "has a scale of zero"


def get_animated_data_paths(datablock: Any) -> list[str]:
    """Return the paths of the properties that a driver, the action or an NLA strip animates."""
    if not (animation_data := datablock.animation_data):
        return []
    action_users = [animation_data, *(strip for track in animation_data.nla_tracks for strip in track.strips)]
    action_curves = [curve for user in action_users if user.action for curve in get_action_fcurves(user)]
    return [curve.data_path for curve in (*animation_data.drivers, *action_curves)]
