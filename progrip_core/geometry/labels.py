"""Hashing, grouping and connected components of integer labels."""

import igl
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from progrip_core.geometry.arrays import IntArray, factorize_keys

_MAX_SMALL_GRAPH_EDGES = 1000  # Up to here, constructing SciPy's matrices takes longer than libigl's whole search.


def hash_integers(values: IntArray) -> IntArray:
    """Hash each integer to a uint64. The sum of such hashes is an order-independent hash of a multiset."""
    bits = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(31)
    bits *= np.uint64(0xD6E8FEB86659FD93)
    return bits ^ (bits >> np.uint64(29))


def hash_rows(*columns: IntArray) -> IntArray:
    """Hash each row of these integer columns to a uint64."""
    hashes = hash_integers(columns[0])
    for column in columns[1:]:
        hashes = hash_integers(hashes + column.astype(np.uint64))
    return hashes


def relabel_consecutive(keys: IntArray) -> IntArray:
    """Replace each key by its rank among the unique keys."""
    return factorize_keys(keys)[1]


def count_label_occurrences(keys: IntArray) -> IntArray:
    """Return, for each of (N,) keys, the number of entries that equal it."""
    labels = relabel_consecutive(keys)
    return np.bincount(labels)[labels]


def label_connected_components(node_count: int, starts: IntArray, ends: IntArray) -> IntArray:
    """Return each node's int64 component label in the undirected graph with edges from (E,) starts to (E,) ends."""
    if node_count and len(starts) <= _MAX_SMALL_GRAPH_EDGES and node_count <= 2 * _MAX_SMALL_GRAPH_EDGES:
        degenerate_triangles = np.full((len(starts) + 1, 3), node_count - 1, np.int64)  # The last row sets the count.
        degenerate_triangles[:-1] = np.column_stack([starts, ends, ends])
        return np.asarray(igl.vertex_components(degenerate_triangles), np.int64).reshape(-1)
    edges = np.array([starts, ends], np.int32)
    graph = coo_array((np.ones(len(starts)), edges), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def label_vertex_components(vertex_count: int, triangles: IntArray) -> IntArray:
    """Return each vertex's int64 component label in a mesh with these (T, 3) triangles."""
    return label_connected_components(vertex_count, triangles[:, :2].ravel(), triangles[:, 1:].ravel())


def group_indices(labels: IntArray) -> list[IntArray]:
    """Return the ascending indices of each label that occurs, in ascending order of label."""
    if not len(labels):
        return []
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
