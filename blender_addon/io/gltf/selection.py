"""Selection of the nodes whose meshes can be replaced by parts without loss."""

import re
from typing import Any

import numpy as np

from .accessors import has_triangles
from .compression import DRACO_EXTENSION
from .document import MESHOPT_EXTENSIONS, GltfDocument, JsonObject, get_extension
from .nodes import SceneNode, iterate_scene_nodes
from .pruning import INSTANCING_EXTENSION, VARIANTS_EXTENSION

_GEOMETRY_PROPERTY = re.compile(
    "accessor|attribute|buffer|edge|face|ind(ex|ice)|primitive|triangle|vert", re.IGNORECASE
)


def select_convertible_nodes(document: GltfDocument) -> tuple[list[SceneNode], list[str]]:
    """Return the nodes of the default scene to search for parts, and why each unchanged node with triangles is so."""
    selected = []
    reasons = []
    for scene_node in iterate_scene_nodes(document):
        node = document.root["nodes"][scene_node.node_index]
        if "mesh" not in node or not any(map(has_triangles, document.root["meshes"][node["mesh"]]["primitives"])):
            continue
        name = get_node_name(document, scene_node.node_index)
        if reason := _find_unsupported_feature(document, scene_node):
            reasons.append(f'"{name}" {reason}')
        else:
            selected.append(scene_node)
            if get_extension(node, INSTANCING_EXTENSION) is not None:  # Its parts go to the program, not to the file.
                reasons.append(f'"{name}" is already instanced, by {INSTANCING_EXTENSION}')
    return selected, reasons


def get_node_name(document: GltfDocument, node_index: int) -> str:
    """Return the name of a node that has a mesh, or else that of its mesh."""
    node = document.root["nodes"][node_index]
    return node.get("name") or document.root["meshes"][node["mesh"]].get("name") or f"Mesh_{node['mesh']}"


def _find_unsupported_feature(document: GltfDocument, scene_node: SceneNode) -> str | None:
    node = document.root["nodes"][scene_node.node_index]
    mesh = document.root["meshes"][node["mesh"]]
    if not scene_node.is_visible:
        return "is hidden"
    if "skin" in node:
        return "is skinned to an armature"
    if any("targets" in primitive for primitive in mesh["primitives"]):
        return "has shape keys (morph targets), which linked parts cannot keep"
    if not np.linalg.det(scene_node.world_matrix):
        return "has a scale of zero"
    for element in (mesh, *mesh["primitives"]):
        for name, extension in element.get("extensions", {}).items():
            if not _is_independent_of_vertex_order(name, extension):
                return f"has the extension {name}, which may refer to its vertices"
    for primitive in mesh["primitives"]:
        for accessor_index in primitive["attributes"].values():
            accessor = document.root["accessors"][accessor_index]
            view = document.root["bufferViews"][accessor["bufferView"]] if "bufferView" in accessor else {}
            names = {*accessor.get("extensions", ()), *view.get("extensions", ())} - set(MESHOPT_EXTENSIONS)
            if required_names := names.intersection(document.get_elements("extensionsRequired")):
                return f"needs the extension {min(required_names)} to be read"
    return None


def _is_independent_of_vertex_order(name: str, extension: JsonObject) -> bool:
    if name == "EXT_mesh_features":  # Without an attribute or a texture, a feature ID is the vertex index.
        return all("attribute" in ids or "texture" in ids for ids in extension["featureIds"])
    if name in (DRACO_EXTENSION, VARIANTS_EXTENSION, "KHR_xmp_json_ld"):
        return True
    return not _may_refer_to_vertices(extension)


def _may_refer_to_vertices(value: Any, key: str = "") -> bool:
    """Return whether a JSON value holds a list of integers, or an integer with the name of a geometry reference."""
    if isinstance(value, dict):
        return any(_may_refer_to_vertices(child, f"{key}/{child_key}") for child_key, child in value.items())
    if isinstance(value, list):
        return any(type(child) is int or _may_refer_to_vertices(child, key) for child in value)
    return type(value) is int and bool(_GEOMETRY_PROPERTY.search(key))
