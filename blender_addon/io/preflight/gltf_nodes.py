"""Changes to a glTF document that carry its visibility, origin and copyright through Blender's importer."""

import numpy as np

from ..georeference import DEFAULT_CONFIG, Y_UP_TO_Z_UP, TransformNode, compute_node_shifts
from ..gltf.document import GltfDocument, JsonObject, get_extension
from ..gltf.nodes import compute_local_matrix
from ..inventory import format_names
from ..visibility import HIDDEN_PROPERTY
from .common import PreflightResult

# Those that the importer evaluates and whose effect the inventory of the scene or the scene itself then has.
_IMPORTED_EXTENSION_PREFIXES = (
    *("KHR_materials_", "KHR_texture_transform", "KHR_lights_punctual", "KHR_mesh_quantization", "KHR_draco_"),
    *("KHR_node_visibility", "KHR_animation_pointer", "KHR_meshopt_", "EXT_meshopt_"),
    *("EXT_mesh_gpu_instancing", "EXT_texture_webp"),
)


def prepare_document(document: GltfDocument, result: PreflightResult) -> bool:
    """Mark hidden nodes and move distant ones, record the rest in `result`, and return whether `document` changed."""
    if copyright_notice := document.root.get("asset", {}).get("copyright"):
        result.scene_properties["copyright"] = str(copyright_notice)
    used_extensions = document.root.get("extensionsUsed", [])
    if unread := [name for name in used_extensions if not name.startswith(_IMPORTED_EXTENSION_PREFIXES)]:
        result.notes.append(f"Not in the output: glTF extensions {format_names(unread)}.")
    nodes = document.get_elements("nodes")
    hidden_nodes = [
        node for node in nodes if (get_extension(node, "KHR_node_visibility") or {}).get("visible") is False
    ]
    for node in hidden_nodes:
        extras = node.get("extras")
        node["extras"] = (extras if isinstance(extras, dict) else {}) | {HIDDEN_PROPERTY: True}
    needs_extension_removed = "KHR_node_visibility" in document.root.get("extensionsRequired", [])
    if needs_extension_removed:
        document.remove_extension_declaration("KHR_node_visibility")
    result.origin = Y_UP_TO_Z_UP @ _recenter_nodes(document)
    return bool(hidden_nodes or needs_extension_removed or result.origin.any())


def _recenter_nodes(document: GltfDocument) -> np.ndarray:
    """Subtract an origin from the translations, which are float64 in JSON, and return it."""
    nodes = document.get_elements("nodes")
    if not any(max(map(abs, _get_translation(node))) >= DEFAULT_CONFIG.min_node_distance for node in nodes):
        return np.zeros(3)
    channels = [channel for animation in document.get_elements("animations") for channel in animation["channels"]]
    animated_indices = {channel["target"].get("node") for channel in channels}
    child_indices = {index for node in nodes for index in node.get("children", [])}
    queue: list[tuple[int, int | None]] = [(index, None) for index in range(len(nodes)) if index not in child_indices]
    hierarchy = []
    for position, (index, parent_position) in enumerate(queue):
        if position >= len(nodes):
            raise ValueError("a node has more than one parent")
        node = nodes[index]
        is_static_group = "children" in node and index not in animated_indices and not {"mesh", "camera"} & node.keys()
        hierarchy.append(TransformNode(parent_position, compute_local_matrix(node), "mesh" in node, is_static_group))
        queue += [(child_index, position) for child_index in node.get("children", [])]
    origin, shifts = compute_node_shifts(hierarchy)

    translated_indices = {
        channel["target"].get("node") for channel in channels if channel["target"]["path"] == "translation"
    }
    if any(queue[position][0] in translated_indices for position in shifts):
        return np.zeros(3)  # Keyframes are float32 and replace the translation. The scene is moved after the import.
    for position, shift in shifts.items():
        node = nodes[queue[position][0]]
        translation = (_get_translation(node) + shift).tolist()
        if "matrix" in node:
            node["matrix"][12:15] = translation
        else:
            node["translation"] = translation
    return origin


def _get_translation(node: JsonObject) -> list[float]:
    return node["matrix"][12:15] if "matrix" in node else node.get("translation", [0, 0, 0])
