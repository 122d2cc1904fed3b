"""Preservation of Generated and Object texture coordinates, which change when a mesh is split into parts.

The source's coordinates become attributes, and the parts use copies of the materials that read those attributes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import bpy
import numpy as np

from ..bpy_utils.datablocks import DatablockKey, DatablockTracker, get_datablock, get_datablock_key
from ..bpy_utils.mesh_arrays import AttributeLayer, MeshArrays
from .material_slots import MaterialKeys

COORDINATE_ATTRIBUTE_NAMES = {"Generated": "source_generated", "Object": "source_position"}
ORIGINAL_MATERIAL_PROPERTY = "progrip_copy_of"  # On a copied material: the name of its original.
ATTRIBUTE_NODE_OFFSET = 200  # From the node that it feeds, in node editor units.
# These textures use Generated coordinates while their Vector input is unlinked.
PROCEDURAL_TEXTURE_TYPES = tuple(
    f"TEX_{name}" for name in ("BRICK", "CHECKER", "GABOR", "GRADIENT", "MAGIC", "NOISE", "VORONOI", "WAVE")
)


def find_used_coordinates(material: DatablockKey | None) -> set[str]:
    """Return the keys of COORDINATE_ATTRIBUTE_NAMES that a material reads."""
    return _find_tree_coordinates(get_datablock(bpy.data.materials, material).node_tree) if material else set()


def add_coordinate_layers(arrays: MeshArrays, data: Any, coordinate_types: frozenset[str]) -> MeshArrays:
    """Add a (V, 3) float32 layer for each coordinate type. `data` is the mesh that defines the texture space."""
    if not coordinate_types:
        return arrays
    points = arrays.mesh.vertices
    center = np.array(data.texspace_location)
    half_extents = np.array(data.texspace_size)
    values = {"Generated": (points - center) / (2 * half_extents) + 0.5, "Object": points}
    layers = {
        COORDINATE_ATTRIBUTE_NAMES[name]: AttributeLayer("POINT", "FLOAT_VECTOR", values[name].astype(np.float32))
        for name in sorted(coordinate_types)
    }
    return replace(arrays, layers=arrays.layers | layers)


class MaterialRemapper:
    """Replaces materials that read Generated or Object coordinates with copies that read attributes."""

    def __init__(self, tracker: DatablockTracker) -> None:
        """Register the copied materials and node groups with `tracker`."""
        self._tracker = tracker
        self._remapped_keys: dict[DatablockKey | None, DatablockKey | None] = {}

    def __call__(self, materials: MaterialKeys) -> MaterialKeys:
        """Return the replacement of each material, which is created on first use."""
        for material in materials:
            if material not in self._remapped_keys:
                needs_copy = find_used_coordinates(material)
                self._remapped_keys[material] = self._copy_material(material) if material and needs_copy else material
        return tuple(self._remapped_keys[material] for material in materials)

    @property
    def notes(self) -> list[str]:
        """A message for the user about each copied material."""
        return [
            f'"{old[0]}" is mapped by position, so the parts use a copy of it that keeps it in place: "{new[0]}".'
            for old, new in self._remapped_keys.items()
            if old and new and old != new
        ]

    def _copy_material(self, original: DatablockKey) -> DatablockKey:
        material = self._tracker.track_datablock(get_datablock(bpy.data.materials, original).copy())
        material.name = f"{original[0]} on parts"
        material[ORIGINAL_MATERIAL_PROPERTY] = original[0]
        self._link_attribute_nodes(material.node_tree)
        return get_datablock_key(material)

    def _link_attribute_nodes(self, tree: Any) -> None:
        for name, socket in list(_find_coordinate_inputs(tree)):
            node = tree.nodes.new("ShaderNodeAttribute")
            node.attribute_name = COORDINATE_ATTRIBUTE_NAMES[name]
            node.location = (
                socket.node.location.x - ATTRIBUTE_NODE_OFFSET,
                socket.node.location.y - ATTRIBUTE_NODE_OFFSET,
            )
            tree.links.new(node.outputs["Vector"], socket)
        for node in tree.nodes:
            if node.type == "GROUP" and _find_tree_coordinates(node.node_tree):
                node.node_tree = self._tracker.track_datablock(node.node_tree.copy())
                self._link_attribute_nodes(node.node_tree)


def replace_unused_original_materials() -> None:
    """Delete each original material that has no users, and give its name to its copy."""
    for material in [material for material in bpy.data.materials if material.get(ORIGINAL_MATERIAL_PROPERTY)]:
        original = bpy.data.materials.get(material[ORIGINAL_MATERIAL_PROPERTY])
        if original and not original.users:
            bpy.data.materials.remove(original)
            material.name = material.pop(ORIGINAL_MATERIAL_PROPERTY)


def _find_tree_coordinates(tree: Any) -> set[str]:
    if not tree:
        return set()
    nested = (_find_tree_coordinates(node.node_tree) for node in tree.nodes if node.type == "GROUP")
    return {name for name, _ in _find_coordinate_inputs(tree)}.union(*nested)


def _find_coordinate_inputs(tree: Any) -> Iterator[tuple[str, Any]]:
    """Yield the coordinate type and socket of each input that receives the object's own coordinates."""
    for link in tree.links:
        node, name = link.from_node, link.from_socket.identifier
        if node.type == "TEX_COORD" and (name == "Generated" or (name == "Object" and not node.object)):
            yield name, link.to_socket
    for node in tree.nodes:
        if node.type in PROCEDURAL_TEXTURE_TYPES and any(output.is_linked for output in node.outputs):
            for socket in node.inputs:
                if socket.name == "Vector" and socket.enabled and not socket.is_linked:
                    yield "Generated", socket
