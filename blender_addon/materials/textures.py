"""Discovery of the image textures that a material samples through the render UV map."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import bpy
import numpy as np
from mathutils import Matrix

from progrip_core.geometry.arrays import FloatArray

from ..bpy_utils.compat import get_normal_map_convention, uses_shader_nodes

NodePath = tuple[Any, ...]  # The enclosing group nodes, outermost first, then the node itself.
# Structs in a node that do not affect the shading of a still image's texture.
IGNORED_NODE_STRUCTS = ("image_user", "texture_mapping", "color_mapping")
MATERIAL_SETTINGS = ("use_backface_culling", "surface_render_method", "displacement_method", "pass_index")


class _UnbakeableError(Exception):
    """A node other than a plain image texture depends on the UVs."""


@dataclass(frozen=True, eq=False)
class ImageTexture:
    """An Image Texture node whose coordinates are an affine function of the render UV map."""

    path: NodePath  # To an Image Texture node
    mapping: FloatArray  # (4, 4) from the UV map to the image
    downstream_inputs: tuple[str, ...]  # The inputs along the path from the node to the material output.

    @property
    def node(self) -> Any:
        """The Image Texture node."""
        return self.path[-1]

    @property
    def pixels_per_uv_unit(self) -> float:
        """The texel density along one unit of the UV map."""
        return float(np.sqrt(np.prod(self.node.image.size) * abs(np.linalg.det(self.mapping[:2, :2]))))

    @property
    def is_normal_map(self) -> bool:
        """Whether the image feeds a tangent-space Normal Map node."""
        return self.downstream_inputs[:1] == ("TANGENT",)

    @property
    def normal_channel_signs(self) -> tuple[int, int]:
        """The signs that relate a normal map's red and green channels to the U and V directions."""
        return 1, -1 if "DIRECTX" in self.downstream_inputs else 1


def find_bakeable_textures(material: Any, uv_map: str) -> list[ImageTexture]:
    """Return the textures that sample `uv_map`, or an empty list if baking cannot replace every use of it."""
    if not (material and uv_map and uses_shader_nodes(material)):
        return []
    try:
        paths = _walk_nodes(material.node_tree, ())
        return [texture for path in paths for texture in _find_textures_from_node(path, uv_map)]
    except _UnbakeableError:
        return []


def find_texture_roles(material: Any, uv_map: str) -> dict[object, ImageTexture]:
    """Return a material's bakeable textures by role: their downstream inputs, pixel format and ordinal."""
    roles: dict[object, ImageTexture] = {}
    counts: Counter[object] = Counter()
    for texture in find_bakeable_textures(material, uv_map):
        image = texture.node.image
        signature = texture.downstream_inputs, image.colorspace_settings.name, image.is_float
        roles[signature, counts[signature]] = texture
        counts[signature] += 1
    return roles


def reads_uv_map(material: Any, uv_map: str) -> bool:
    """Return whether the coordinates in the render UV map, named `uv_map`, can affect a material."""
    if not (material and uses_shader_nodes(material)):
        return False
    nodes = (path[-1] for path in _walk_nodes(material.node_tree, ()))
    return any(
        _has_implicit_uv_input(node) or any(output.is_linked for output in _get_uv_outputs(node, uv_map))
        for node in nodes
    )


def compute_material_signature(material: Any, uv_map: str) -> object:
    """Return a hashable value that is equal for textured materials that differ only in their bakeable images."""
    roles = {texture.node: role for role, texture in find_texture_roles(material, uv_map).items()}
    if not roles or material.animation_data or material.node_tree.animation_data:
        return material

    def describe_node(node: Any) -> object:
        settings = [
            getattr(node, field.identifier)
            for field in node.bl_rna.properties
            if field.identifier not in (*bpy.types.Node.bl_rna.properties.keys(), *IGNORED_NODE_STRUCTS)
            and not (field.identifier == "image" and node in roles)
        ]
        values = [getattr(socket, "default_value", None) for socket in (*node.inputs, *node.outputs)]
        return node.name, node.bl_idname, node.mute, roles.get(node), tuple(map(_freeze_value, settings + values))

    tree = material.node_tree
    links = [(link.from_socket.path_from_id(), link.to_socket.path_from_id(), link.is_muted) for link in tree.links]
    material_settings = tuple(getattr(material, name) for name in MATERIAL_SETTINGS)
    return frozenset(map(describe_node, tree.nodes)), frozenset(links), material_settings


def _freeze_value(value: Any) -> object:
    """Convert arrays to tuples. Structs, such as a color ramp, stay as they are and compare by identity."""
    return value if isinstance(value, str) or not hasattr(value, "__len__") else tuple(value)


def _has_implicit_uv_input(node: Any) -> bool:
    return node.type == "TEX_IMAGE" and not node.inputs["Vector"].is_linked


def _get_uv_outputs(node: Any, uv_map: str) -> list[Any]:
    if node.type == "TEX_COORD" or (node.type == "UVMAP" and node.uv_map in ("", uv_map)):
        return [node.outputs["UV"]]
    return list(node.outputs) if node.type == "ATTRIBUTE" and node.attribute_name == uv_map else []


def _walk_nodes(tree: Any, groups: NodePath) -> Iterator[NodePath]:
    for node in tree.nodes:
        yield (*groups, node)
        if node.type == "GROUP" and node.node_tree:
            yield from _walk_nodes(node.node_tree, (*groups, node))


def _find_textures_from_node(path: NodePath, uv_map: str) -> Iterator[ImageTexture]:
    if _has_implicit_uv_input(path[-1]):
        yield from _describe_texture(path, np.eye(4))
    for output in _get_uv_outputs(path[-1], uv_map):
        yield from _find_downstream_textures(path[:-1], output, np.eye(4))


def _find_downstream_textures(groups: NodePath, output: Any, mapping: FloatArray) -> Iterator[ImageTexture]:
    for path, _ in _find_consumers(groups, output):
        node = path[-1]
        if node.type == "TEX_IMAGE":
            yield from _describe_texture(path, mapping)
        elif _is_constant_mapping(node):
            yield from _find_downstream_textures(path[:-1], node.outputs[0], _compute_mapping_matrix(node) @ mapping)
        elif any(socket.is_linked for socket in node.outputs) or not node.outputs:
            raise _UnbakeableError


def _is_constant_mapping(node: Any) -> bool:
    if node.type != "MAPPING" or node.vector_type == "NORMAL":
        return False
    return not any(socket.is_linked for socket in node.inputs[1:])


def _find_consumers(groups: NodePath, output: Any) -> Iterator[tuple[NodePath, Any]]:
    """Yield the inputs that an output reaches through reroutes, muted nodes and group boundaries."""
    for link in (link for link in output.links if not link.is_muted):
        node = link.to_node
        socket = link.to_socket
        if node.type == "REROUTE":
            next_outputs = [(groups, node.outputs[0])]
        elif node.mute:
            next_outputs = [
                (groups, bypass.to_socket) for bypass in node.internal_links if bypass.from_socket == socket
            ]
        elif node.type == "GROUP":
            group_inputs = (group_input for group_input in node.node_tree.nodes if group_input.type == "GROUP_INPUT")
            next_outputs = [
                ((*groups, node), group_input.outputs[node.inputs[:].index(socket)]) for group_input in group_inputs
            ]
        elif node.type == "GROUP_OUTPUT":
            next_outputs = [(groups[:-1], groups[-1].outputs[node.inputs[:].index(socket)])]
        else:
            next_outputs = []
            yield (*groups, node), socket
        for next_groups, next_output in next_outputs:
            yield from _find_consumers(next_groups, next_output)


def _compute_mapping_matrix(node: Any) -> FloatArray:
    location, rotation, scale = (socket.default_value for socket in node.inputs[1:])
    matrix = Matrix.LocRotScale(None if node.vector_type == "VECTOR" else location, rotation, scale)
    return np.array(matrix.inverted_safe() if node.vector_type == "TEXTURE" else matrix)


def _describe_texture(path: NodePath, mapping: FloatArray) -> Iterator[ImageTexture]:
    node = path[-1]
    if not node.image:
        return
    downstream_inputs = tuple(_trace_downstream_inputs(path))
    # A normal map is rotated with the UVs, which is correct only if it feeds the Normal Map node directly.
    if (
        node.image.source not in ("FILE", "GENERATED")
        or node.projection != "FLAT"
        or "TANGENT" in downstream_inputs[1:]
    ):
        raise _UnbakeableError
    if all(node.image.size):  # The size is zero if the file is missing.
        yield ImageTexture(path, mapping, downstream_inputs)


def _trace_downstream_inputs(path: NodePath) -> Iterator[str]:
    visited = set()
    while path not in visited:  # Links can form a cycle.
        visited.add(path)
        consumers = (consumer for output in path[-1].outputs for consumer in _find_consumers(path[:-1], output))
        for next_path, socket in consumers:
            path = next_path
            node = path[-1]
            yield node.space if node.type == "NORMAL_MAP" else f"{node.type} {socket.identifier}"
            if node.type == "NORMAL_MAP" and get_normal_map_convention(node) == "DIRECTX":
                yield "DIRECTX"
            break
