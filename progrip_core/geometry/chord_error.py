"""The distance between a tessellation and the smooth surface that its vertices sample, estimated from its angles."""

import numpy as np

from progrip_core.geometry.arrays import TINY, FloatArray, IntArray, compute_norms, dot, normalize_vectors
from progrip_core.geometry.face_graph import FaceGraph

SAGITTA_DIVISOR = 8  # An arc with chord length L that turns by the angle A has a sagitta of about L * A / 8.


def estimate_chord_errors(graph: FaceGraph, max_smooth_angle: float) -> FloatArray:
    """Return the (F,) chord error of each face of a triangle mesh, in model units.

    It is zero on a planar face with straight sides. An angle above `max_smooth_angle` radians, between two faces or
    along a crease, is a feature of the shape and contributes nothing.
    """
    mesh = graph.mesh
    angles = graph.dihedral_angles[graph.halfedge_pairs[0]]
    lengths = graph.halfedge_lengths[graph.halfedge_pairs[0]]
    # The smaller height keeps a large planar face from inheriting the curvature of a fillet beside it.
    heights = 2 * graph.areas[graph.adjacent_faces].min(0) / (lengths + TINY)
    sagittas = np.where(angles <= max_smooth_angle, heights * angles / SAGITTA_DIVISOR, 0)

    creases = find_sharp_edges(graph, max_smooth_angle)
    curve_vertices, turning_angles, chord_lengths = _measure_curve_vertices(mesh.vertices, creases)
    curve_sagittas = chord_lengths * turning_angles / SAGITTA_DIVISOR
    vertex_errors = np.zeros(len(mesh.vertices))
    vertex_errors[curve_vertices] = np.where(turning_angles <= max_smooth_angle, curve_sagittas, 0)
    np.maximum.at(vertex_errors, mesh.corners[graph.halfedge_pairs].ravel(), np.tile(sagittas, 2))
    return vertex_errors[mesh.triangles].max(1)


def find_sharp_edges(graph: FaceGraph, min_angle: float) -> IntArray:
    """Return the (E, 2) vertex indices of the boundary edges and of those above `min_angle` radians."""
    is_sharp = (graph.dihedral_angles > min_angle) | (graph.dihedral_angles < 0)
    is_sharp[graph.halfedge_pairs[1]] = False
    return np.column_stack([graph.mesh.corners[is_sharp], graph.halfedge_end_vertices[is_sharp]])


def find_corner_vertices(graph: FaceGraph, min_angle: float) -> IntArray:
    """Return the vertices at which sharp edges branch, or turn by more than `min_angle` radians."""
    edges = find_sharp_edges(graph, min_angle)
    vertices, angles, _ = _measure_curve_vertices(graph.mesh.vertices, edges)
    return np.union1d(vertices[angles > min_angle], np.flatnonzero(np.bincount(edges.ravel()) > 2))


def _measure_curve_vertices(points: FloatArray, edges: IntArray) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return the vertices with two of the (E, 2) `edges`, the turning angle at each, and its shorter edge's length."""
    starts, ends = np.concatenate([edges, edges[:, ::-1]]).T
    on_curve = np.flatnonzero(np.bincount(starts)[starts] == 2)
    pairs = on_curve[np.argsort(starts[on_curve], kind="stable")].reshape(-1, 2)
    vectors = points[ends[pairs]] - points[starts[pairs]]
    directions = normalize_vectors(vectors)
    angles = np.arccos(-dot(directions[:, 0], directions[:, 1]).clip(-1, 1))
    return starts[pairs[:, 0]], angles, compute_norms(vectors).min(1)
