"""Shading and marking of caps: the triangles at the end of a part's mesh that close its cuts."""

from dataclasses import replace

import numpy as np

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, cross, dot, normalize_vectors

from ..bpy_utils.mesh_arrays import AttributeLayer, MeshArrays
from ..storage.schema import CAP_ATTRIBUTE_NAME
from .config import InstancingConfig


def get_cap_mask(arrays: MeshArrays) -> BoolArray:
    """Return (F,) whether each face is marked as a cap."""
    layer = arrays.layers.get(CAP_ATTRIBUTE_NAME)
    return layer.values[:, 0] if layer else np.zeros(len(arrays.mesh.face_sizes), bool)


def add_cap_attributes(arrays: MeshArrays, cap_face_count: int, config: InstancingConfig) -> MeshArrays:
    """Mark the last `cap_face_count` faces, and shade them apart from the surface, whose normals do not change."""
    face_count = len(arrays.mesh.face_sizes)
    is_cap = np.arange(face_count)[:, None] >= face_count - cap_face_count
    is_cap |= get_cap_mask(arrays)[:, None]  # The source may itself be a part with caps.
    layers = arrays.layers | {CAP_ATTRIBUTE_NAME: AttributeLayer("FACE", "BOOLEAN", is_cap)}
    if arrays.normals is None:  # Every face is flat.
        return replace(arrays, layers=layers)

    first_corner = len(arrays.mesh.corners) - 3 * cap_face_count
    is_rim = np.zeros((len(arrays.edges), 1), bool)
    is_rim[arrays.corner_edges[:first_corner]] = True
    is_rim[:, 0] &= np.bincount(arrays.corner_edges[first_corner:], minlength=len(is_rim)) > 0
    is_sharp = is_rim | layers["sharp_edge"].values if "sharp_edge" in layers else is_rim
    layers["sharp_edge"] = AttributeLayer("EDGE", "BOOLEAN", is_sharp)
    triangles = arrays.mesh.corners[first_corner:].reshape(-1, 3)
    cap_normals = _compute_cap_normals(arrays.mesh.vertices, triangles, config.max_cap_normal_angle)
    normals = np.concatenate([arrays.normals[:first_corner], cap_normals], dtype=np.float32)
    return replace(arrays, layers=layers, normals=normals, has_automatic_normals=False)


def _compute_cap_normals(vertices: FloatArray, triangles: IntArray, max_angle: float) -> FloatArray:
    """Return (3T, 3) the mean normal of the caps at each corner, or its face's if they differ by over `max_angle`."""
    first, second, third = vertices[triangles.T]
    area_vectors = cross(second - first, third - first).repeat(3, 0)
    corners = triangles.ravel()
    smooth = normalize_vectors(np.stack([np.bincount(corners, axis)[corners] for axis in area_vectors.T], 1))
    flat = normalize_vectors(area_vectors)
    return np.where(dot(smooth, flat)[:, None] > np.cos(max_angle), smooth, flat)
