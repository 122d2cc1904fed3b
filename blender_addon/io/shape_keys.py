"""Application of modifiers to a mesh with shape keys, since exporters keep only one of the two."""

from typing import Any

import numpy as np

from ..bpy_utils.datablocks import DatablockTracker, copy_animation_data, copy_properties
from ..bpy_utils.mesh_arrays import read_attribute_values
from ..bpy_utils.view_layer import create_visible_duplicates


def has_shape_keys_and_modifiers(obj: Any) -> bool:
    """Return whether a local mesh object has relative shape keys, and a modifier other than an armature."""
    keys = obj.data.shape_keys
    return bool(keys and keys.use_relative and not obj.library and _get_applied_modifiers(obj))


def bake_shape_keys(context: Any, obj: Any, tracker: DatablockTracker) -> Any | None:
    """Return a copy of `obj` whose modifiers, except armatures, are applied to each shape key.

    Returns:
        The unlinked copy, or None if the keys give different vertex counts.
    """
    keys = obj.data.shape_keys
    shapes = []
    with create_visible_duplicates(context, [obj]) as duplicates:
        duplicate: Any = duplicates[obj]
        duplicate.show_only_shape_key = True
        for modifier in duplicate.modifiers:
            modifier.show_viewport &= modifier.type != "ARMATURE"
        for index in reversed(range(len(keys.key_blocks))):  # ends with the basis
            duplicate.active_shape_key_index = index
            evaluated = duplicate.evaluated_get(context.evaluated_depsgraph_get())
            if not evaluated.data.vertices:
                return None
            shapes.insert(0, read_attribute_values(evaluated.data.attributes["position"]))
        if len({len(shape) for shape in shapes}) > 1:
            return None
        depsgraph = context.evaluated_depsgraph_get()
        evaluated = duplicate.evaluated_get(depsgraph)
        meshes = context.blend_data.meshes
        mesh = tracker.track_datablock(
            meshes.new_from_object(evaluated, preserve_all_data_layers=True, depsgraph=depsgraph)
        )

    baked = tracker.track_datablock(obj.copy())
    baked.data = mesh
    for modifier in _get_applied_modifiers(baked):
        baked.modifiers.remove(modifier)
    for key, shape in zip(keys.key_blocks, shapes, strict=True):
        baked_key = baked.shape_key_add(name=key.name, from_mix=False)
        baked_key.data.foreach_set("co", np.ravel(shape))
        copy_properties(key, baked_key, ("slider_min", "slider_max", "value", "mute"))
    for key, baked_key in zip(keys.key_blocks, mesh.shape_keys.key_blocks, strict=True):
        baked_key.relative_key = mesh.shape_keys.key_blocks[key.relative_key.name]
    if keys.animation_data:
        copy_animation_data(keys.animation_data, mesh.shape_keys.animation_data_create())
    return baked


def _get_applied_modifiers(obj: Any) -> list[Any]:
    return [modifier for modifier in obj.modifiers if modifier.type != "ARMATURE"]
