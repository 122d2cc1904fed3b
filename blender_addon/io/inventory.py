"""The named features of a scene or a file, and the comparison that finds those which a conversion has lost."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import PureWindowsPath
from typing import Any

import bpy

from ..bpy_utils.datablocks import get_base_name
from ..bpy_utils.point_instancing import get_instanced_collections
from ..materials.texture_coordinates import COORDINATE_ATTRIBUTE_NAMES
from ..storage.schema import PROPERTY_NAME
from .animation import get_actions, get_active_data_paths, get_animation_data, get_unassigned_actions
from .images import get_image_path

_MAX_LISTED_NAMES = 8
_BUILT_IN_ATTRIBUTES = {"position", "material_index", "sharp_edge", "sharp_face", "custom_normal", "uv_seam"}
_GEOMETRY_TYPES = {"CURVE", "CURVES", "FONT", "GPENCIL", "GREASEPENCIL", "META", "POINTCLOUD", "SURFACE", "VOLUME"}
_SETTINGS_TYPES = {"LATTICE", "LIGHT_PROBE", "SPEAKER"}
_IMAGE_NODE_TYPES = {"TEX_IMAGE", "TEX_COORD"}
_BLENDER_PROPERTIES = ("cycles", "gltf", "glTF", PROPERTY_NAME)


class Feature(StrEnum):
    """A category of named things. The value is its plural for messages."""

    OBJECT = "objects"
    GEOMETRY = "curves, text, volumes and point clouds"
    BLENDER_OBJECT = "lattices, light probes and speakers"
    CAMERA = "cameras"
    LIGHT = "lights"
    MATERIAL = "materials"
    PROCEDURAL_TEXTURE = "procedural textures of the materials"
    TEXTURE = "textures"
    UV_MAP = "UV maps"
    COLOR_ATTRIBUTE = "color attributes"
    ATTRIBUTE = "attributes"
    VERTEX_GROUP = "vertex groups"
    SHAPE_KEY = "shape keys"
    CUSTOM_PROPERTY = "custom properties"
    ANIMATION = "animations"
    ACTIVE_ANIMATION = "active animations"
    ANIMATED_SETTINGS = "animated settings of"
    COLLECTION = "collections"
    SCENE = "other scenes"


@dataclass
class Inventory:
    """Names by feature."""

    names: dict[Feature, set[str]] = field(default_factory=lambda: defaultdict(set))
    unnamed_features: set[Feature] = field(default_factory=set)  # present, but stored without their names

    def add_names(self, feature: Feature, names: Iterable[str]) -> None:
        """Record that things of these names are present."""
        self.names[feature].update(names)


def read_scene_inventory(scene: Any) -> Inventory:
    """List the features of a scene. Mesh objects are left out, since a conversion replaces them."""
    inventory = Inventory()
    objects = list(scene.objects)
    for obj in objects:
        if obj.type in _GEOMETRY_TYPES and not get_instanced_collections(obj):
            inventory.add_names(Feature.GEOMETRY, [obj.name])
        elif obj.type in _SETTINGS_TYPES:
            inventory.add_names(Feature.BLENDER_OBJECT, [obj.name])
        elif obj.type in ("CAMERA", "LIGHT"):
            inventory.add_names(Feature[obj.type], [obj.data.name])
        elif obj.type != "MESH":
            inventory.add_names(Feature.OBJECT, [obj.name])
    datablocks = {obj.data: obj for obj in objects if obj.data}
    for data, obj in datablocks.items():
        if obj.type == "MESH":
            _add_mesh_features(inventory, data, obj)
    bone_names = {bone.name for armature in bpy.data.armatures for bone in armature.bones}
    inventory.names[Feature.VERTEX_GROUP] -= bone_names  # Those are stored as skin weights.

    materials = {slot.material for obj in objects for slot in obj.material_slots if slot.material}
    for material in materials:
        _add_material_features(inventory, material)
    for datablock in (scene, *objects, *datablocks, *materials):
        names = (name for name in datablock.keys() if name not in datablock.bl_rna.properties)  # noqa: SIM118
        inventory.add_names(
            Feature.CUSTOM_PROPERTY, (name for name in names if not name.startswith(_BLENDER_PROPERTIES))
        )
    _add_animation_features(inventory, objects, [*datablocks, *materials])
    inventory.add_names(Feature.COLLECTION, (collection.name for collection in scene.collection.children_recursive))
    inventory.add_names(Feature.SCENE, (other.name for other in bpy.data.scenes if other != scene))
    return inventory


def describe_losses(source: Inventory, output: Inventory) -> list[str]:
    """Return one note for each feature of which `output` lacks names that `source` has."""
    missing = {
        feature: _find_missing_names(feature, source.names[feature], output.names[feature])
        for feature in Feature
        if feature not in output.unnamed_features
    }
    # The active animations are a subset of all animations, which a format with a single timeline keeps.
    missing.pop(Feature.ACTIVE_ANIMATION, None)
    if Feature.ACTIVE_ANIMATION in output.unnamed_features:
        missing[Feature.ANIMATION] -= source.names[Feature.ACTIVE_ANIMATION]
    return [f"Not in the output: {feature} {format_names(names)}." for feature, names in missing.items() if names]


def format_names(names: Iterable[str]) -> str:
    """Return the first few names in quotes, and the number of the others."""
    sorted_names = sorted(names)
    listed = ", ".join(f'"{name}"' for name in sorted_names[:_MAX_LISTED_NAMES])
    other_count = len(sorted_names) - _MAX_LISTED_NAMES
    return f"{listed} and {other_count:,} more" if other_count > 0 else listed


def _find_missing_names(feature: Feature, expected: set[str], actual: set[str]) -> set[str]:
    actual_keys = set(map(_normalize_name, actual))
    missing = {name for name in expected if _normalize_name(name) not in actual_keys}
    if feature is Feature.TEXTURE:  # Exporters change the extension, and join the names of images that they combine.
        stems = {name: _normalize_name(PureWindowsPath(name).stem) for name in missing}
        return {name for name, stem in stems.items() if not any(stem in key for key in actual_keys)}
    return missing


def _normalize_name(name: str) -> str:
    """Remove what exporters change: Blender's numeric suffix, case, and everything except ASCII letters and digits."""
    return re.sub(r"[._]\d{3}$|[^a-z0-9]", "", name.lower())


def _add_mesh_features(inventory: Inventory, mesh: Any, obj: Any) -> None:
    uv_names = mesh.uv_layers.keys()
    color_names = mesh.color_attributes.keys()
    known_names = {*_BUILT_IN_ATTRIBUTES, *COORDINATE_ATTRIBUTE_NAMES.values(), *uv_names, *color_names}
    other_names = set(mesh.attributes.keys()) - known_names
    inventory.add_names(Feature.UV_MAP, uv_names)
    inventory.add_names(Feature.COLOR_ATTRIBUTE, color_names)
    inventory.add_names(Feature.ATTRIBUTE, (name for name in other_names if not name.startswith(".")))
    inventory.add_names(Feature.VERTEX_GROUP, obj.vertex_groups.keys())
    if mesh.shape_keys:
        inventory.add_names(Feature.SHAPE_KEY, mesh.shape_keys.key_blocks.keys()[1:])


def _add_material_features(inventory: Inventory, material: Any) -> None:
    inventory.add_names(Feature.MATERIAL, [get_base_name(material)])
    for node in _iterate_linked_nodes(material.node_tree):
        if node.type == "TEX_IMAGE" and node.image and (node.image.packed_file or _has_file(node.image)):
            inventory.add_names(Feature.TEXTURE, [PureWindowsPath(node.image.filepath).name or node.image.name])
        elif node.type.startswith("TEX_") and node.type not in _IMAGE_NODE_TYPES:
            inventory.add_names(Feature.PROCEDURAL_TEXTURE, [get_base_name(material)])


def _has_file(image: Any) -> bool:
    return image.source == "FILE" and get_image_path(image).is_file()


def _iterate_linked_nodes(tree: Any) -> Iterator[Any]:
    """Yield the nodes of a tree and of its groups that have a linked output."""
    for node in {link.from_node for link in tree.links} if tree else ():
        yield node
        if node.type == "GROUP":
            yield from _iterate_linked_nodes(node.node_tree)


def _add_animation_features(inventory: Inventory, objects: list[Any], datablocks: list[Any]) -> None:
    inventory.add_names(Feature.ANIMATION, (action.name for action in get_unassigned_actions()))
    for data in get_animation_data(objects):
        inventory.add_names(Feature.ANIMATION, (action.name for action in get_actions(data)))
        inventory.add_names(Feature.ACTIVE_ANIMATION, [data.action.name] if data.action else [])
    for obj in objects:
        has_cache = any(modifier.type == "MESH_SEQUENCE_CACHE" for modifier in obj.modifiers)
        if has_cache or any(path.startswith(("hide_", "color", "modifiers[")) for path in get_active_data_paths(obj)):
            inventory.add_names(Feature.ANIMATED_SETTINGS, [obj.name])
    for datablock in datablocks:
        if get_active_data_paths(datablock) or get_active_data_paths(getattr(datablock, "node_tree", None)):
            inventory.add_names(Feature.ANIMATED_SETTINGS, [datablock.name])
