"""Classification of the references to an object by what they read from it."""

from typing import Any

from bpy.types import (
    ID,
    BooleanModifier,
    Constraint,
    DriverTarget,
    Modifier,
    NodesModifier,
    Object,
    ObjectLightLinking,
    Scene,
)

from ..bpy_utils.datablocks import DISPLAY_PROPERTIES
from ..bpy_utils.references import Reference
from .validation import INHERITABLE_DATA_PATHS

# Pointer properties through which Blender reads only a transform, by name and by the type that has them.
TRANSFORM_POINTER_NAMES = (
    *("focus_object", "space_object", "offset_object", "mirror_object", "origin", "object_from", "object_to"),
    *("texture_coords_object", "mask_tex_map_object", "texture_map_object", "start_position_object", "camera"),
)
TRANSFORM_READER_TYPES = (
    *("HookModifier", "CastModifier", "ScrewModifier", "NormalEditModifier", "UVProjector", "ShaderNodeTexCoord"),
    *("ParticleSettingsTextureSlot", "GreasePencilLayer", "GPencilLayer", "GreasePencilHookModifier"),
)
GEOMETRY_CONSTRAINT_TYPES = ("SHRINKWRAP", "GEOMETRY_ATTRIBUTE", "FOLLOW_TRACK")
PROXY_DATA_PATHS = (*INHERITABLE_DATA_PATHS, *DISPLAY_PROPERTIES, "matrix_")


def accepts_proxy(reference: Reference) -> bool:
    """Return whether a reference to an object reads only what its proxy has too: transform and custom properties."""
    owner = reference.owner
    if reference.property_group is not None:
        return not isinstance(owner, NodesModifier)  # Its inputs are custom properties before Blender 5.2.
    if reference.name in TRANSFORM_POINTER_NAMES or owner.bl_rna.identifier in TRANSFORM_READER_TYPES:
        return True
    if isinstance(owner, DriverTarget):
        return not owner.data_path or owner.data_path.startswith(PROXY_DATA_PATHS)
    if isinstance(owner, Constraint):  # On a mesh, a subtarget is a vertex group.
        return owner.type not in GEOMETRY_CONSTRAINT_TYPES and not getattr(owner, "subtarget", "")
    return False


def accepts_parts(reference: Reference) -> bool:
    """Return whether a reference to a collection has the same effect after the objects in it are split."""
    if reference.property_group is not None:
        return isinstance(reference.owner, ID)
    return isinstance(reference.owner, (Object, ObjectLightLinking)) or isinstance(reference.owner.id_data, Scene)


def accepts_subcollection(reference: Reference) -> bool:
    """Return whether a reference to a collection has the same effect after its objects move to a child collection."""
    return accepts_parts(reference) or isinstance(reference.owner, BooleanModifier)


def describe_user(reference: Reference) -> str:
    """Return a noun phrase for the holder of a reference."""
    owner: Any = reference.owner
    user_name = f'"{owner.id_data.name}"'
    if isinstance(owner, DriverTarget):
        return f"a driver of {user_name}"
    if isinstance(owner, (Modifier, Constraint)):
        return f'the {"modifier" if isinstance(owner, Modifier) else "constraint"} "{owner.name}" of {user_name}'
    return user_name
