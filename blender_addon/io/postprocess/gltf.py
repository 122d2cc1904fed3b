"""Visibility and the origin in an exported glTF file, and its inventory."""

from pathlib import Path
from typing import Any

from ...storage.schema import PROPERTY_NAME
from ..file_additions import ROOT_NODE_NAME, FileAdditions
from ..georeference import Y_UP_TO_Z_UP
from ..gltf.document import GltfDocument, JsonObject, get_extension, read_document
from ..inventory import Feature, Inventory

VISIBILITY_EXTENSION = "KHR_node_visibility"
_LIGHTS_EXTENSION = "KHR_lights_punctual"


def complete_gltf(document: GltfDocument, additions: FileAdditions, scene: Any) -> None:
    """Make the additions to a document that was exported from `scene`, and remove the add-on's settings."""
    root = document.root
    (gltf_scene,) = root["scenes"]
    extras = gltf_scene.get("extras", {})
    for key in [key for key in extras if key.startswith(PROPERTY_NAME)]:
        del extras[key]
    if additions.hidden_objects and "nodes" in gltf_scene:
        objects = {obj.name: obj for obj in scene.objects}
        for index in gltf_scene["nodes"]:
            _hide_nodes(root["nodes"], index, None, objects, additions.hidden_objects)
        root.setdefault("extensionsUsed", []).append(VISIBILITY_EXTENSION)
    if additions.origin.any() and "nodes" in gltf_scene:
        translation = (Y_UP_TO_Z_UP.T @ additions.origin).tolist()
        root_node = {"name": ROOT_NODE_NAME, "translation": translation, "children": gltf_scene["nodes"]}
        gltf_scene["nodes"] = [document.add_element("nodes", root_node)]


def read_gltf_inventory(path: Path) -> Inventory:
    """List the features in a glTF file."""
    document = read_document(path)
    get_elements = document.get_elements
    lights = (get_extension(document.root, _LIGHTS_EXTENSION) or {}).get("lights", [])
    nodes = get_elements("nodes")
    inventory = Inventory()
    for feature, elements in (
        (Feature.OBJECT, nodes),
        (Feature.GEOMETRY, [node for node in nodes if "mesh" in node or "children" in node]),
        (Feature.CAMERA, get_elements("cameras")),
        (Feature.LIGHT, lights),
        (Feature.MATERIAL, get_elements("materials")),
        (Feature.TEXTURE, get_elements("images")),
        (Feature.ANIMATION, get_elements("animations")),
    ):
        inventory.add_names(feature, (element.get("name", "") for element in elements))
    for element in (
        *nodes,
        *lights,
        *(e for name in ("scenes", "meshes", "materials", "cameras") for e in get_elements(name)),
    ):
        inventory.add_names(Feature.CUSTOM_PROPERTY, element.get("extras", {}))
        inventory.add_names(Feature.SHAPE_KEY, element.get("extras", {}).get("targetNames", []))
    if len(get_elements("animations")) == 1:  # Simultaneous actions are merged under a new name.
        inventory.unnamed_features.add(Feature.ACTIVE_ANIMATION)
    attribute_names = {name for primitive in document.iterate_primitives() for name in primitive["attributes"]}
    inventory.add_names(Feature.ATTRIBUTE, attribute_names)
    # UV maps and colors have indices instead of names.
    inventory.unnamed_features |= {
        feature
        for feature, name in ((Feature.UV_MAP, "TEXCOORD_0"), (Feature.COLOR_ATTRIBUTE, "COLOR_0"))
        if name in attribute_names
    }
    return inventory


def _hide_nodes(nodes: list[JsonObject], index: int, parent: Any, objects: dict[str, Any], hidden: set[Any]) -> None:
    """Hide the content of hidden objects in a subtree. Unlike in Blender, hiding a node hides its children.

    Args:
        nodes: All nodes, to which this may append.
        index: The subtree's root.
        parent: The object of the nearest ancestor that is one. Other nodes are bones and collection instances.
        objects: The exported objects by name.
        hidden: The objects to hide.
    """
    node = nodes[index]
    obj = objects.get(node.get("name", ""))
    is_object = obj is not None and obj.parent == parent
    owner = obj if is_object else parent
    for child_index in node.get("children", []):
        _hide_nodes(nodes, child_index, owner, objects, hidden)
    is_hidden = owner in hidden or (obj is not None and (obj.hide_render or obj.hide_viewport))
    if not is_hidden or not ("mesh" in node or get_extension(node, _LIGHTS_EXTENSION)):
        return
    if "children" in node and "weights" not in node:
        content = {key: node.pop(key) for key in ("mesh", "skin", "extensions") if key in node}
        node["children"].append(len(nodes))
        nodes.append({"name": f"{node['name']} content", **content})
        node = nodes[-1]
    node.setdefault("extensions", {})[VISIBILITY_EXTENSION] = {"visible": False}
