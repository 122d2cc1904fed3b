"""Tubes of quads: the stacks of closed face loops that extruding or bridging leaves, also after subdivision."""

import numpy as np

from progrip_core.exact.crease_partition import sum_over_borders
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.labels import label_connected_components


def label_quad_tubes(graph: FaceGraph) -> IntArray:
    """Return (F,) labels of the maximal tubes, and -1 elsewhere.

    Two face loops cross in each quad. A loop is a ring if it is closed, and is the shorter of the two in all its quads.
    Rings that share a whole edge loop belong to one tube.
    """
    mesh = graph.mesh
    quads = np.flatnonzero(mesh.face_sizes == 4)
    if not len(quads):
        return np.full(graph.face_count, -1, np.int64)
    sides = mesh.face_starts[quads] + np.arange(4)[:, None]
    opposite_pairs = np.stack([sides[:2].ravel(), sides[2:].ravel()])
    corner_loops = label_connected_components(len(mesh.corners), *np.hstack([graph.halfedge_pairs, opposite_pairs]))
    is_open = np.bincount(corner_loops, (graph.dihedral_angles < 0) | (mesh.face_sizes != 4)[mesh.corner_faces]) > 0
    loops = corner_loops[sides[:2]]
    steps = graph.halfedge_lengths[sides[[1, 0]]]  # A loop that crosses one side runs along the next.
    lengths = np.where(is_open, np.inf, np.bincount(loops.ravel(), steps.ravel(), len(is_open)))[loops]
    is_ring = np.bincount(loops.ravel(), (lengths >= lengths[::-1]).ravel()) == 0

    face_rings = np.full(graph.face_count, -1, np.int64)
    face_rings[quads] = np.where(is_ring[loops], loops, -1).max(0)
    edge_rings = face_rings[graph.adjacent_faces]
    edge_rings = edge_rings[:, (edge_rings >= 0).all(0)]
    pairs, (edge_counts,) = sum_over_borders(edge_rings, np.ones((1, edge_rings.shape[1])))
    is_stacked = (np.bincount(loops.ravel())[pairs] == edge_counts).all(0)
    return np.where(face_rings >= 0, label_connected_components(len(is_ring), *pairs[:, is_stacked])[face_rings], -1)
