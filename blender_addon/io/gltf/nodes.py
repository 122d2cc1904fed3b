"""Node transforms in double precision."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine

from ...bpy_utils import transforms
from ..georeference import Y_UP_TO_Z_UP
from .accessors import AccessorReader
from .document import GltfDocument, JsonObject, get_extension
from .pruning import INSTANCING_EXTENSION

BLENDER_TO_GLTF = make_affine(Y_UP_TO_Z_UP.T, np.zeros(3))

_IDENTITY_TRANSFORM = {"translation": [0.0, 0.0, 0.0], "rotation": [0.0, 0.0, 0.0, 1.0], "scale": [1.0, 1.0, 1.0]}
_DECIMALS = 9  # Finer than the float32 vertices that a rotation or scale applies to, and half as long in the JSON.


class SceneNode(NamedTuple):
    """A node of the default scene."""

    node_index: int
    world_matrix: FloatArray  # (4, 4)
    is_visible: bool


def iterate_scene_nodes(document: GltfDocument) -> Iterator[SceneNode]:
    """Yield the nodes of the default scene depth first, or all nodes if the document has no scene."""
    nodes = document.get_elements("nodes")
    if scenes := document.get_elements("scenes"):
        roots = scenes[document.root.get("scene", 0)].get("nodes", [])
    else:
        roots = sorted(set(range(len(nodes))) - {child for node in nodes for child in node.get("children", ())})
    stack = [(node_index, np.eye(4), True) for node_index in reversed(roots)]
    visited = set()
    while stack:
        node_index, parent_matrix, is_visible = stack.pop()
        if node_index in visited:  # Only an invalid document has cycles or repeats a node.
            continue
        visited.add(node_index)
        node = nodes[node_index]
        world_matrix = parent_matrix @ compute_local_matrix(node)
        is_visible = is_visible and (get_extension(node, "KHR_node_visibility") or {}).get("visible", True)
        yield SceneNode(node_index, world_matrix, is_visible)
        stack += [(child, world_matrix, is_visible) for child in reversed(node.get("children", ()))]


def compute_local_matrix(node: JsonObject) -> FloatArray:
    """Return a node's (4, 4) transform."""
    if "matrix" in node:
        return np.array(node["matrix"], np.float64).reshape(4, 4).T
    transform = _IDENTITY_TRANSFORM | node
    x, y, z, w = np.divide(transform["rotation"], np.linalg.norm(transform["rotation"]) or 1).tolist()
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation = np.eye(3) + 2 * w * skew + 2 * skew @ skew
    return make_affine(rotation * transform["scale"], np.array(transform["translation"], np.float64))


def read_instance_matrices(reader: AccessorReader, node: JsonObject) -> list[FloatArray]:
    """Return the (4, 4) local transform of each GPU instance of a node; the identity alone if it has none."""
    attributes = (get_extension(node, INSTANCING_EXTENSION) or {}).get("attributes", {})
    columns = {
        key: reader.read_accessor(attributes[key.upper()]).to_floats().tolist()
        for key in _IDENTITY_TRANSFORM
        if key.upper() in attributes
    }
    rows = zip(*columns.values(), strict=True)
    return [compute_local_matrix(dict(zip(columns, row, strict=True))) for row in rows] or [np.eye(4)]


def convert_matrix_to_gltf(matrix: FloatArray) -> FloatArray:
    """Express a (4, 4) transform of Blender's axes in glTF's axes."""
    return BLENDER_TO_GLTF @ matrix @ BLENDER_TO_GLTF.T


def add_node(document: GltfDocument, node: JsonObject, matrix: FloatArray) -> int:
    """Append a node with an invertible (4, 4) transform, under a second node if that has shear.

    Returns:
        The index of the outermost new node.
    """
    if not transforms.has_shear(matrix):
        return document.add_element("nodes", node | _decompose_matrix(matrix))
    outer, rotation = transforms.split_shear(matrix)
    child = document.add_element("nodes", node | _decompose_matrix(rotation))
    parent = {"name": f"{node.get('name', 'Node')} stretch", "children": [child]}
    return document.add_element("nodes", parent | _decompose_matrix(outer))


def _decompose_matrix(matrix: FloatArray) -> JsonObject:
    """Return the properties of a node with this shear-free transform, without those that have default values."""
    scale = np.linalg.norm(matrix[:3, :3], axis=0)
    if transforms.is_reflection(matrix):
        scale[(matrix.diagonal()[:3] / scale).argmin()] *= -1
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (matrix[:3, :3] / scale).tolist()
    # Row i is the quaternion times four times its component i, so the largest diagonal entry marks a stable row.
    products = np.array(
        [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
    )
    quaternion = products[products.diagonal().argmax()]
    transform = {
        "translation": matrix[:3, 3].tolist(),
        "rotation": ((quaternion / np.linalg.norm(quaternion)).round(_DECIMALS) + 0).tolist(),
        "scale": [float(f"{factor:.{_DECIMALS}g}") for factor in scale],
    }
    return {key: value for key, value in transform.items() if value != _IDENTITY_TRANSFORM[key]}
