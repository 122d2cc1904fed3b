"""Transfer of a source mesh's attributes to the mesh of a part, one instance at a time."""

from dataclasses import replace

import numpy as np

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.result import SourceCorrespondence

from . import transforms
from .mesh_arrays import VERTEX_GROUP, ActiveLayerNames, AttributeLayer, MeshArrays

SHARPNESS_ATTRIBUTES = ("sharp_edge", "sharp_face")
BARYCENTRIC_EPSILON = 5e-4  # A weight this close to 1 selects a single corner.


def create_mesh_arrays(mesh: Mesh) -> MeshArrays:
    """Return the mesh with the edges that its faces imply, and no attributes."""
    starts = mesh.corners.astype(np.int64)
    ends = starts[mesh.next_corners]
    vertex_count = len(mesh.vertices)
    corner_keys = np.minimum(starts, ends) * vertex_count + np.maximum(starts, ends)
    edge_keys, corner_edges = np.unique(corner_keys, return_inverse=True)
    edges = np.stack(np.divmod(edge_keys, vertex_count), axis=1)
    material_indices = np.zeros(len(mesh.face_sizes), np.int32)
    return MeshArrays(mesh, edges, corner_edges, material_indices, None, {}, ActiveLayerNames())


def transfer_attributes(
    source: MeshArrays,
    correspondence: SourceCorrespondence,
    target: MeshArrays,
    pose: FloatArray,
    transfer_shading: bool = True,
) -> MeshArrays:
    """Sample the source's attributes and material indices at the elements of the target.

    Floats are interpolated; other types come from the nearest corner.

    Args:
        source: Mesh to sample.
        correspondence: Location on the source of each face and corner of the target.
        target: Mesh that supplies the geometry.
        pose: (4, 4) from the target's coordinates to the source's.
        transfer_shading: Whether to include normals and sharpness.

    Returns:
        The target with the sampled attributes.
    """
    corners = correspondence.corners
    weights = correspondence.weights
    nearest = corners
    if weights is not None:
        nearest_columns = weights.argmax(1)[:, None]
        nearest = np.take_along_axis(corners, nearest_columns, 1)[:, 0]
        is_source_corner = np.count_nonzero(weights, axis=1) == 1  # Copied, so that its values stay exact.

    def sample_corners(
        values: np.ndarray, corner_to_row: IntArray | None = None, target_corners: IntArray | slice = np.s_[:]
    ) -> np.ndarray:
        def read_rows(source_corners: IntArray) -> np.ndarray:
            return values.take(source_corners if corner_to_row is None else corner_to_row[source_corners], 0)

        samples = read_rows(nearest[target_corners])
        if weights is not None and values.dtype.kind == "f":
            is_interpolated = ~is_source_corner[target_corners]
            rows = np.arange(len(corners), dtype=np.int64)[target_corners][is_interpolated]
            samples[is_interpolated] = np.einsum("ck,ckd->cd", weights.take(rows, 0), read_rows(corners.take(rows, 0)))
        return samples

    def sample_layer(layer: AttributeLayer) -> np.ndarray:
        if layer.domain == "CORNER":
            return sample_corners(layer.values)
        if layer.domain == "POINT":
            return sample_corners(layer.values, source.mesh.corners, target.vertex_corners)
        if layer.domain == "FACE":
            return layer.values[correspondence.faces]
        values = np.zeros((len(target.edges), layer.values.shape[1]), layer.values.dtype)
        values[target_edges] = layer.values[source_edges]
        return values

    layers = {
        name: layer for name, layer in source.layers.items() if transfer_shading or name not in SHARPNESS_ATTRIBUTES
    }
    if any(layer.domain == "EDGE" for layer in layers.values()):
        target_edges, source_edges = _match_edges(source, target, nearest, weights)
    layers = {name: layer._replace(values=sample_layer(layer)) for name, layer in layers.items()}
    layers = {name: layer for name, layer in layers.items() if layer.data_type != VERTEX_GROUP or layer.values.any()}
    target = replace(
        target,
        face_material_indices=source.face_material_indices[correspondence.faces],
        layers=layers,
        active_layer_names=source.active_layer_names,
    )
    if not transfer_shading or source.normals is None:
        return target
    normals = normalize_vectors(sample_corners(source.normals) @ pose[:3, :3]).astype(np.float32)
    has_automatic_normals = (
        source.has_automatic_normals
        and is_isomorphic_component(source, correspondence, target.mesh)
        and transforms.is_similarity(pose)
    )
    return replace(target, normals=normals, has_automatic_normals=has_automatic_normals)


def is_at_source_corner(weights: FloatArray) -> BoolArray:
    """Return (C,) whether each row of barycentric weights (C, 3) selects a single source corner."""
    return np.abs(weights.max(1) - 1) < BARYCENTRIC_EPSILON


def is_isomorphic_component(source: MeshArrays, correspondence: SourceCorrespondence, mesh: Mesh) -> bool:
    """Return whether the correspondence maps the mesh onto whole source components of the same topology."""
    if correspondence.weights is not None:
        return False
    source_vertices = source.mesh.corners[correspondence.corners]
    vertex_map = np.zeros(len(mesh.vertices), np.int64)
    vertex_map[mesh.corners] = source_vertices
    keeps_winding = source.mesh.next_corners[correspondence.corners] == correspondence.corners[mesh.next_corners]
    return (
        np.array_equal(source.mesh.face_sizes[correspondence.faces], mesh.face_sizes)
        and keeps_winding.min() == keeps_winding.max()  # Either all faces are flipped, or none.
        and np.array_equal(vertex_map[mesh.corners], source_vertices)
        and np.array_equal(source.vertex_face_counts[source_vertices], np.bincount(mesh.corners)[mesh.corners])
    )


def extract_faces(source: MeshArrays, faces: IntArray) -> MeshArrays:
    """Return the submesh of these face indices (F,), with its attributes."""
    correspondence = SourceCorrespondence(faces, source.mesh.get_face_corners(faces))
    return transfer_attributes(source, correspondence, create_mesh_arrays(source.mesh.select_faces(faces)), np.eye(4))


def extract_loose_geometry(source: MeshArrays) -> MeshArrays | None:
    """Return the edges and vertices that belong to no face, or None if there are none."""
    edge_mask = source.is_loose_edge
    vertex_mask = source.vertex_face_counts == 0
    vertex_mask[source.edges[edge_mask]] = True
    if not vertex_mask.any():
        return None
    masks = {"POINT": vertex_mask, "EDGE": edge_mask}
    layers = {
        name: layer.select_rows(masks[layer.domain]) for name, layer in source.layers.items() if layer.domain in masks
    }
    empty = np.zeros(0, np.int64)
    mesh = Mesh(source.mesh.vertices[vertex_mask], empty, empty)
    edges = (np.cumsum(vertex_mask, dtype=np.int64) - 1)[source.edges[edge_mask]]
    return MeshArrays(mesh, edges, empty, empty, None, layers, source.active_layer_names)


def transform_mesh_arrays(arrays: MeshArrays, matrix: FloatArray) -> MeshArrays:
    """Apply a (4, 4) matrix to vertices and normals. A reflection also reverses the winding."""
    mesh = replace(arrays.mesh, vertices=transform_points(matrix, arrays.mesh.vertices))
    normals = None if arrays.normals is None else normalize_vectors(arrays.normals @ np.linalg.inv(matrix[:3, :3]))
    has_automatic_normals = arrays.has_automatic_normals and (normals is None or transforms.is_similarity(matrix))
    transformed = replace(arrays, mesh=mesh, normals=normals, has_automatic_normals=has_automatic_normals)
    return transformed.flip_faces() if transforms.is_reflection(matrix) else transformed


def _match_edges(
    source: MeshArrays, target: MeshArrays, nearest_corners: IntArray, weights: FloatArray | None
) -> tuple[IntArray, IntArray]:
    """Return the indices of the target edges that are source edges in either direction, and of those source edges."""
    starts = nearest_corners
    ends = nearest_corners[target.mesh.next_corners]
    is_forward = source.mesh.next_corners[starts] == ends
    is_matched = is_forward | (source.mesh.next_corners[ends] == starts)
    if weights is not None:
        is_exact = is_at_source_corner(weights)
        is_matched &= is_exact & is_exact[target.mesh.next_corners]
    return target.corner_edges[is_matched], source.corner_edges[np.where(is_forward, starts, ends)[is_matched]]
