"""Mesh connectivity: edge keys, vertex welding and connected components."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.spatial import KDTree

from progrip_core.geometry.arrays import BLOCK_SIZE, CYCLIC_NEXT, BoolArray, IntArray, compute_norms
from progrip_core.geometry.labels import (
    count_label_occurrences,
    hash_rows,
    label_connected_components,
    label_vertex_components,
    relabel_consecutive,
)
from progrip_core.geometry.mesh import Mesh


@dataclass(frozen=True)
class WeldConfig:
    """Thresholds for closing gaps between boundary vertices."""

    seam_gap: float = 1e-6  # Fraction of the mesh's size that float32 rounding leaves between the sides of a seam.
    max_edge_fraction: float = 0.1  # A gap wider than this fraction of an incident edge is real geometry.
    soup_vertex_fraction: float = 0.9  # If more boundary vertices have a single corner, the mesh is a polygon soup.
    neighbor_count: int = 8  # Candidates for each vertex; larger clusters merge transitively.


DEFAULT_WELD_CONFIG = WeldConfig()


def encode_edge_keys(starts: IntArray, ends: IntArray) -> IntArray:
    """Pack the two vertex indices of each undirected edge, of any integer dtype, into one int64 key."""
    keys = np.minimum(starts, ends, dtype=np.int64)
    keys <<= 32
    keys |= np.maximum(starts, ends, dtype=np.int64)
    return keys


def encode_triangle_edge_keys(triangles: IntArray) -> IntArray:
    """Return the key of the edge from each corner of the triangles (T, 3) to the next, (T, 3)."""
    return encode_edge_keys(triangles, triangles.take(CYCLIC_NEXT, 1))


def decode_edge_keys(keys: IntArray, axis: int = 0) -> IntArray:
    """Unpack keys (E,) into the smaller and the larger vertex index, stacked along `axis`."""
    return np.stack([keys >> 32, keys & 0xFFFFFFFF], axis=axis)


def find_manifold_edge_pairs(keys: IntArray) -> IntArray:
    """Return the two indices of each edge key that occurs exactly twice, (E, 2)."""
    return _find_runs(*sort_edge_keys(keys), length=2)


def find_boundary_edges(keys: IntArray) -> IntArray:
    """Return the indices of the edge keys that occur exactly once."""
    return _find_runs(*sort_edge_keys(keys), length=1)[:, 0]


def is_watertight(triangles: IntArray) -> bool:
    """Test whether every edge of the triangles (T, 3) is shared by exactly two."""
    return bool((count_label_occurrences(encode_triangle_edge_keys(triangles).ravel()) == 2).all())


def weld_vertices(
    mesh: Mesh, face_objects: IntArray, tolerance: float, config: WeldConfig = DEFAULT_WELD_CONFIG
) -> Mesh:
    """Merge the coincident vertices of each object.

    Args:
        mesh: Mesh whose vertices may be split along seams or for every face.
        face_objects: Object index of each face, (F,).
        tolerance: Largest gap to close in a polygon soup, in model units. Elsewhere only rounding errors are closed.
        config: Thresholds.

    Returns:
        The same vertex array and faces, with each corner referring to the first vertex of its cluster.
    """
    vertex_objects = np.full(len(mesh.vertices), -1, np.int64)
    vertex_objects[mesh.corners] = np.repeat(face_objects, mesh.face_sizes)
    bits = (mesh.vertices + 0.0).view(np.uint64)  # Adding zero converts -0.0 to 0.0.
    position_hashes = hash_rows(vertex_objects, *(bits ^ (bits >> np.uint64(32))).T)
    corners = _find_first_occurrences(position_hashes)[mesh.corners]

    pairs = _find_seam_vertex_pairs(mesh, corners, tolerance, config)
    pairs = pairs[vertex_objects[pairs[:, 0]] == vertex_objects[pairs[:, 1]]]
    if len(pairs):
        corners = _find_first_occurrences(label_connected_components(len(mesh.vertices), *pairs.T))[corners]
    return Mesh(mesh.vertices, corners, mesh.face_sizes, mesh.tessellation)


def label_face_components(welded: Mesh, face_objects: IntArray) -> IntArray:
    """Return non-consecutive int64 labels (F,) that are equal for the vertex-connected faces of one object."""
    vertex_labels = label_vertex_components(len(welded.vertices), welded.triangles)
    return vertex_labels[welded.corners[welded.face_starts]] + face_objects.astype(np.int64) * len(vertex_labels)


def label_manifold_shells(mesh: Mesh, welded: Mesh, faces: IntArray) -> IntArray:
    """Label the components of `faces` that are connected by manifold edges, which separates solids that only touch.

    Args:
        mesh: Original mesh, whose connectivity takes precedence.
        welded: The same mesh after `weld_vertices`, which connects the boundary edges of the original.
        faces: Face indices, (N,).

    Returns:
        Labels, (N,).
    """
    starts = mesh.get_face_corners(faces)
    ends = mesh.next_corners[starts]
    halfedge_faces = np.repeat(np.arange(len(faces), dtype=np.int32), mesh.face_sizes[faces])
    order, equals_next = sort_edge_keys(encode_edge_keys(mesh.corners[starts], mesh.corners[ends]))
    boundary = _find_runs(order, equals_next, length=1)[:, 0]
    interior_pairs = _find_runs(order, equals_next, length=2)
    welded_keys = encode_edge_keys(welded.corners[starts[boundary]], welded.corners[ends[boundary]])
    seam_pairs = boundary[find_manifold_edge_pairs(welded_keys)]
    return label_connected_components(len(faces), *halfedge_faces[np.concatenate([interior_pairs, seam_pairs])].T)


def sort_edge_keys(keys: IntArray) -> tuple[IntArray, BoolArray]:
    """Return the permutation that sorts keys (N,), and whether each sorted key equals the next (N - 1,)."""
    if len(keys) <= BLOCK_SIZE:
        order = np.argsort(keys)
    else:
        # Conversion to CSR is a linear-time counting sort by the smaller vertex. It leaves a few edges in each row,
        # which are then sorted by the larger vertex, with the original indices as the data.
        smaller = (keys >> 32).astype(np.int32)
        larger = keys.astype(np.int32)
        rows = coo_array((larger, (smaller, np.arange(len(keys), dtype=np.int32)))).tocsr()
        rows = csr_array((rows.indices, rows.data, rows.indptr))
        rows.sort_indices()
        order = rows.data
    sorted_keys = keys[order]
    return order, sorted_keys[1:] == sorted_keys[:-1]


def _find_runs(order: IntArray, equals_next: BoolArray, length: int) -> IntArray:
    """Return the indices (N, length) of each key that occurs exactly `length` times."""
    run_bounds = np.flatnonzero(np.concatenate([[len(order) > 0], ~equals_next, [True]]))
    run_starts = run_bounds[:-1][np.diff(run_bounds) == length]
    return order[run_starts[:, None] + np.arange(length)]


def _find_first_occurrences(keys: IntArray) -> IntArray:
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _find_seam_vertex_pairs(mesh: Mesh, corners: IntArray, tolerance: float, config: WeldConfig) -> IntArray:
    """Return the pairs (N, 2) of boundary vertices that are close enough to be merged."""
    keys = encode_edge_keys(corners, corners[mesh.next_corners])
    edges = decode_edge_keys(keys[find_boundary_edges(keys)], axis=1)
    edges = edges[edges[:, 0] != edges[:, 1]]
    if not len(edges):
        return edges
    boundary_vertices = np.unique(edges)
    is_unshared = np.bincount(corners)[boundary_vertices] == 1
    is_soup = is_unshared.sum() > config.soup_vertex_fraction * len(boundary_vertices)
    max_gaps = np.where(is_unshared & is_soup, tolerance, config.seam_gap * mesh.size)
    edge_lengths = compute_norms(np.diff(mesh.vertices[edges], axis=1)[:, 0])
    np.minimum.at(max_gaps, relabel_consecutive(edges.ravel()), config.max_edge_fraction * np.repeat(edge_lengths, 2))

    points = mesh.vertices[boundary_vertices]
    distances, neighbors = KDTree(points).query(points, config.neighbor_count, distance_upper_bound=max_gaps.max())
    is_close = distances <= np.minimum(max_gaps[:, None], max_gaps.take(neighbors, mode="clip"))
    rows, columns = np.nonzero(is_close & (neighbors != np.arange(len(points))[:, None]))
    return boundary_vertices[np.stack([rows, neighbors[rows, columns]], axis=1)]
