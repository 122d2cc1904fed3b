"""Two-sided faces: a face and its reverse on the same vertices, of which Blender's validation would keep only one."""

from typing import Any

import bmesh
import bpy
import numpy as np

from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.mesh import Mesh

from ..bpy_utils.mesh_arrays import (
    AttributeLayer,
    read_attribute_values,
    read_corner_normals,
    read_property_array,
    write_attribute_layer,
    write_corner_normals,
)

NORMALS_ATTRIBUTE = "progrip_imported_normal"
NO_FACES = np.zeros(0, np.int64)


def validate_keeping_back_faces(data: bpy.types.Mesh) -> None:
    """Give each back face its own vertices, and then drop the faces that are duplicates or degenerate."""
    duplicates, back_faces = _find_duplicate_faces(data)
    keeps_normals = len(duplicates) > 0 and data.has_custom_normals  # Their encoding depends on the topology.
    if keeps_normals:
        write_attribute_layer(
            data, NORMALS_ATTRIBUTE, AttributeLayer("CORNER", "FLOAT_VECTOR", read_corner_normals(data))
        )
    if len(back_faces):
        editable: Any = bmesh.new()
        editable.from_mesh(data)
        bmesh.ops.split(editable, geom=list(map(list(editable.faces).__getitem__, back_faces)), use_only_faces=True)
        editable.to_mesh(data)
        editable.free()
    data.validate(clean_customdata=False)
    if keeps_normals:
        normals = read_attribute_values(data.attributes[NORMALS_ATTRIBUTE])
        data.attributes.remove(data.attributes[NORMALS_ATTRIBUTE])
        write_corner_normals(data, normals)


def _find_duplicate_faces(data: bpy.types.Mesh) -> tuple[IntArray, IntArray]:
    """Return the faces that have the vertices of an earlier one, and those of them that have another winding."""
    if not data.polygons:
        return NO_FACES, NO_FACES
    corners = read_attribute_values(data.attributes[".corner_vert"])[:, 0]
    face_sizes = read_property_array(data.polygons, "loop_total", 1, np.int32).ravel()
    if face_sizes.min() < 3 or not 0 <= corners.min() <= corners.max() < len(data.vertices):
        return NO_FACES, NO_FACES  # Only validation can repair such a mesh.
    mesh = Mesh(np.zeros((0, 3)), corners, face_sizes)
    starts, ends = np.random.default_rng(0).integers(2**63, size=(2, len(data.vertices)), dtype=np.uint64)[:, corners]
    vertex_hashes = np.add.reduceat(starts, mesh.face_starts)
    edge_hashes = np.add.reduceat(starts * ends[mesh.next_corners], mesh.face_starts)
    _, first_faces, groups = np.unique(vertex_hashes, return_index=True, return_inverse=True)
    originals = first_faces[groups]
    return np.flatnonzero(originals != np.arange(len(groups))), np.flatnonzero(edge_hashes != edge_hashes[originals])
