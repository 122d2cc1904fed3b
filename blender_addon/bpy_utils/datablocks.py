"""Datablock keys that survive an undo, and tracking of new datablocks for rollback."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

import bpy
from bpy.types import ID, Mesh, Object, bpy_prop_array

from progrip_core.errors import ProgripError

from .compat import copy_action_slot, filter_supported_object_properties
from .custom_properties import copy_custom_properties, copy_registered_properties, get_custom_property_names

DatablockKey = tuple[str, str | None]  # Name and library path, as `bpy.data` collections accept them.
DatablockT = TypeVar("DatablockT", bound=ID)

TRANSFORM_PROPERTIES = (
    *("parent", "parent_type", "parent_bone", "parent_vertices", "matrix_parent_inverse"),
    *("location", "rotation_mode", "rotation_euler", "rotation_quaternion", "rotation_axis_angle", "scale"),
    *("delta_location", "delta_rotation_euler", "delta_rotation_quaternion", "delta_scale"),
    *("track_axis", "up_axis", "lock_location", "lock_rotation", "lock_rotation_w", "lock_scale"),
    *filter_supported_object_properties("parent_bone_head_tail_factor"),
)
DISPLAY_PROPERTIES = (
    *("hide_viewport", "hide_render", "hide_select", "color", "pass_index", "display_type", "show_in_front"),
    *("visible_camera", "visible_diffuse", "visible_glossy", "visible_transmission", "visible_volume_scatter"),
    *("visible_shadow", "is_holdout", "is_shadow_catcher", "lightgroup"),
    *("hide_probe_volume", "hide_probe_sphere", "hide_probe_plane", "show_wire", "show_all_edges"),
    *filter_supported_object_properties("visible_raycast", "hide_surface_pick"),
    *filter_supported_object_properties(
        *(f"shadow_terminator_{name}_offset" for name in ("normal", "geometry", "shading"))
    ),
)
NESTED_DISPLAY_PROPERTIES = {
    "light_linking": ("receiver_collection", "blocker_collection"),
    "lineart": ("usage", "use_crease_override", "crease_threshold"),
}
NLA_STRIP_PROPERTIES = (
    *("action_frame_start", "action_frame_end", "scale", "repeat", "frame_start_ui"),
    *("blend_type", "extrapolation", "blend_in", "blend_out", "use_reverse", "mute"),
)
DISCARDED_MESH_NAME = ".ProGRIP unused"  # The dot hides it from the user interface.


def get_datablock_key(datablock: ID) -> DatablockKey:
    """Return a key that, unlike a reference, remains valid after an undo."""
    return datablock.name, datablock.library.filepath if datablock.library else None


def get_datablock(datablocks: Any, key: DatablockKey) -> Any:
    """Look up a key in a `bpy.data` collection, and raise ProgripError if it is missing."""
    if (datablock := datablocks.get(key)) is None:
        raise ProgripError(f'"{key[0]}" was deleted or renamed while ProGRIP was running')
    return datablock


def get_local_objects(names: Iterable[str]) -> list[Object]:
    """Look up objects as `get_datablock` does, in one pass. Each lookup by name takes linear time."""
    objects = {obj.name: obj for obj in bpy.data.objects if not obj.library}
    return [objects.get(name) or get_datablock(bpy.data.objects, (name, None)) for name in names]


def copy_properties(source: Any, target: Any, names: tuple[str, ...]) -> bool:
    """Copy the named RNA properties in order, skipping equal values, and return whether any differed."""
    has_changed = False
    for name in names:
        value = getattr(source, name)
        current = getattr(target, name)
        if value != current and _to_comparable(value) != _to_comparable(current):
            setattr(target, name, value)
            has_changed = True
    return has_changed


def _to_comparable(value: Any) -> Any:
    """Convert a property array, which compares by identity, to a tuple."""
    return value[:] if isinstance(value, bpy_prop_array) else value  # pyrefly: ignore[bad-index]


def copy_writable_properties(source: Any, target: Any) -> None:
    """Copy every writable property of an RNA struct, such as a modifier."""
    names = tuple(field.identifier for field in source.bl_rna.properties if not field.is_readonly)
    copy_properties(source, target, names)


def copy_display_settings(source: Object, target: Object) -> bool:
    """Copy the settings that affect how an object is shown and rendered, and return whether any was not equal."""
    changes = [copy_properties(source, target, DISPLAY_PROPERTIES), copy_registered_properties(source, target)]
    for name, fields in NESTED_DISPLAY_PROPERTIES.items():
        changes.append(copy_properties(getattr(source, name), getattr(target, name), fields))
    return any(changes)


class DatablockTracker:
    """The datablocks that one job created, held by session UID because an undo invalidates references."""

    def __init__(self) -> None:
        """Start with no tracked datablocks."""
        self._session_uids: set[int] = set()

    def track_datablock(self, datablock: DatablockT) -> DatablockT:
        """Register a new datablock and return it."""
        self._session_uids.add(datablock.session_uid)
        return datablock

    def is_tracked(self, datablock: ID) -> bool:
        """Return whether the datablock was registered."""
        return datablock.session_uid in self._session_uids

    def create_object(self, name: str, data: Any = None) -> Object:
        """Create a tracked object that is not yet linked to a collection."""
        return self.track_datablock(bpy.data.objects.new(name, data))

    def create_proxy(self, original: Object, name: str, data: Any = None) -> Object:
        """Create an object with the original's transform, parent, constraints, animation and custom properties."""
        proxy = self.create_object(name, data)
        copy_properties(original, proxy, TRANSFORM_PROPERTIES)
        copy_display_settings(original, proxy)
        for constraint in original.constraints:
            proxy.constraints.copy(constraint)
        copy_custom_properties(original, proxy, get_custom_property_names(original))
        if animation_data := original.animation_data:
            copy_animation_data(animation_data, proxy.animation_data_create())
        return proxy

    def remove_datablocks(self) -> None:
        """Delete the tracked datablocks that still exist."""
        if not self._session_uids:
            return
        data = bpy.data
        candidates = (*data.objects, *data.meshes, *data.collections, *data.node_groups, *data.materials, *data.images)
        data.batch_remove([datablock for datablock in candidates if self.is_tracked(datablock)])


def copy_animation_data(source: Any, target: Any) -> None:
    """Copy the action, drivers and NLA tracks of one `AnimData` to another."""
    target.action = source.action
    copy_action_slot(source, target)
    copy_properties(source, target, ("action_blend_type", "action_extrapolation", "action_influence", "use_nla"))
    for driver in source.drivers:
        target.drivers.from_existing(src_driver=driver)
    for track in source.nla_tracks:
        new_track = target.nla_tracks.new()
        copy_properties(track, new_track, ("name", "mute"))
        for strip in track.strips:
            if strip.action:
                new_strip = new_track.strips.new(strip.name, int(strip.frame_start), strip.action)
                copy_action_slot(strip, new_strip)
                copy_properties(strip, new_strip, NLA_STRIP_PROPERTIES)


def discard_mesh(data: Any) -> None:
    """Clear a mesh that an object has stopped using. Without users, it is not saved.

    Deleting it would let an undo read the object into the mesh's freed address, which crashes Blender.
    """
    data.clear_geometry()
    data.materials.clear()
    data.id_properties_ensure().clear()
    data.name = DISCARDED_MESH_NAME


def rename_mesh_and_users(data: Mesh, name: str) -> None:
    """Rename a mesh and the local objects that use it."""
    data.name = name
    users = [obj for obj in bpy.data.objects if obj.data == data and not obj.library]
    for obj in users:  # Temporary names prevent collisions among the users.
        obj.name = f"ProGRIP {obj.session_uid}"
    for obj in users:
        obj.name = name


def get_base_name(datablock: Any) -> str:
    """Return the name without the numeric suffix that Blender adds for uniqueness."""
    return re.sub(r"\.\d{3,}$", "", datablock.name)
