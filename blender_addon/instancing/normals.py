"""Shading normals of an instance whose source faces have the opposite winding from the part's."""

import numpy as np

from progrip_core.geometry.arrays import FloatArray, compute_norms, dot

from ..bpy_utils import transforms
from ..bpy_utils.mesh_arrays import MeshArrays
from .instances import LocalInstance

# A face is inverted beyond 120 degrees. A resampled face at a sharp edge can map to one that is perpendicular.
MAX_INVERTED_COSINE = -0.5


def orient_normals(instance: LocalInstance, part_arrays: MeshArrays, normals: FloatArray) -> FloatArray:
    """Negate the normals of the faces whose winding the part reverses.

    The test compares windings, since a custom normal may point behind its own face.

    Args:
        instance: An instance with a correspondence.
        part_arrays: The part's mesh, with C corners.
        normals: (C, 3) normals of the source at those corners, in the part's frame.

    Returns:
        (C, 3) normals on the same side of each face as in the source.
    """
    assert instance.correspondence is not None
    source_mesh = instance.source_mesh
    source_vectors = source_mesh.arrays.face_area_vectors[instance.correspondence.faces] @ instance.pose[:3, :3]
    if transforms.is_reflection(source_mesh.local_to_model):  # Its arrays are wound for model space.
        source_vectors = -source_vectors
    part_vectors = part_arrays.face_area_vectors
    products = dot(source_vectors, part_vectors)
    if products.min() >= 0:
        return normals
    is_inverted = products < MAX_INVERTED_COSINE * compute_norms(source_vectors) * compute_norms(part_vectors)
    return np.where(np.repeat(is_inverted, part_arrays.mesh.face_sizes)[:, None], -normals, normals)
