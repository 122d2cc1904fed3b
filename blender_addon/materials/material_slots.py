"""Reading and assigning material slots."""

from collections.abc import Iterable
from typing import Any

import bpy
import numpy as np
from bpy.types import Object

from progrip_core.geometry.arrays import IntArray

from ..bpy_utils.datablocks import DatablockKey, get_datablock, get_datablock_key

MaterialKeys = tuple[DatablockKey | None, ...]  # One per slot, and at least one.


def get_material(key: DatablockKey | None) -> Any:
    """Return the material with this key, or None for an empty slot."""
    return key and get_datablock(bpy.data.materials, key)


def get_object_material_keys(obj: Object) -> MaterialKeys:
    """Return the key of the material in each of the object's slots."""
    return get_material_keys(slot.material for slot in obj.material_slots)


def split_material_slots(face_slots: IntArray, face_materials: list[IntArray]) -> tuple[IntArray, IntArray]:
    """Split a mesh's slots until every instance has a single material in each.

    Args:
        face_slots: (F,) slot index of each face.
        face_materials: For each instance, (F,) material index of each face.

    Returns:
        The new slot indices (F,), and the index of one face in each new slot (S,).
    """
    _, faces, slots = np.unique(face_slots, return_index=True, return_inverse=True)
    for materials in face_materials:
        if (materials != materials[faces][slots]).any():
            keys = slots.astype(np.int64) * (materials.max() + 1) + materials
            _, faces, slots = np.unique(keys, return_index=True, return_inverse=True)
    return slots, faces


def assign_materials(obj: Any, materials: MaterialKeys) -> None:
    """Link materials to the object in the slots where they differ from the mesh's."""
    if not obj.material_slots and any(materials):
        obj.data.materials.append(None)
    for slot, key in zip(obj.material_slots, materials, strict=False):
        if slot.material != (material := get_material(key)):
            slot.link = "OBJECT"
            slot.material = material


def get_material_keys(materials: Iterable[Any]) -> MaterialKeys:
    """Return the keys of materials, which may be evaluated or None."""
    return tuple(material and get_datablock_key(material.original) for material in materials) or (None,)


def index_face_materials(
    materials: MaterialKeys, face_slots: IntArray, material_indices: dict[DatablockKey | None, int]
) -> IntArray:
    """Return (F,) int64 material indices for slot indices (F,). New materials are added to `material_indices`."""
    slot_materials = np.array(
        [material_indices.setdefault(material, len(material_indices)) for material in materials], np.int64
    )
    return slot_materials.take(face_slots, mode="clip")
