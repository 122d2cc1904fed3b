"""Whether meshes are closed, as 3MF requires of the solids that it prints."""

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, cross, dot, find_distinct_rows
from progrip_core.geometry.mesh import Mesh

from ...extraction.evaluation import label_components

_RELATIVE_VOLUME_EPSILON = 1e-12  # A two-sided sheet is closed, and its volume is rounding noise.


def weld_boundaries(positions: FloatArray, triangles: IntArray) -> IntArray:
    """Merge the boundary vertices of (T, 3) `triangles` that have equal (V, 3) `positions`, such as those of a seam.

    Closed surfaces that touch stay separate. A triangle may collapse.
    """
    boundary_vertices = np.unique(_find_boundary_edges(triangles.ravel(), np.roll(triangles, -1, axis=1).ravel()))
    if not len(boundary_vertices):
        return triangles
    first_rows, inverse = find_distinct_rows(positions[boundary_vertices] + 0)  # Adding 0 turns -0 into 0.
    vertex_map = np.arange(len(positions), dtype=np.int64)
    vertex_map[boundary_vertices] = boundary_vertices[first_rows[inverse]]
    return vertex_map[triangles]


def is_closed(mesh: Mesh) -> bool:
    """Return whether a mesh has no boundary once its vertices at equal positions are merged."""
    return not len(_find_boundary_edges(*_get_welded_edges(mesh).T))


def has_cavities(mesh: Mesh) -> bool:
    """Return whether a closed mesh has components that face inward, beside others that face outward."""
    if not (len(mesh.corners) and is_closed(mesh)):
        return False
    edges = _get_welded_edges(mesh)
    labels = label_components(len(mesh.vertices), edges)[edges[:, 0]]
    points = mesh.vertices[mesh.corners] - mesh.vertices.mean(0)
    face_points = np.repeat(points[mesh.face_starts], mesh.face_sizes, axis=0)
    volumes = np.bincount(labels, dot(face_points, cross(points, points[mesh.next_corners]))) / 6
    epsilon = _RELATIVE_VOLUME_EPSILON * mesh.size**3
    return bool(volumes.min() < -epsilon and volumes.max() > epsilon)


def _get_welded_edges(mesh: Mesh) -> IntArray:
    """Return (C, 2) the directed edge of each corner, with one index for all vertices at a position."""
    corners = find_distinct_rows(mesh.vertices + 0)[1][mesh.corners]
    return np.column_stack([corners, corners[mesh.next_corners]])


def _find_boundary_edges(starts: IntArray, ends: IntArray) -> IntArray:
    """Return (E, 2) the directed edges that have no opposite."""
    starts, ends = starts.astype(np.int64), ends.astype(np.int64)
    is_boundary = ~np.isin(starts << 32 | ends, ends << 32 | starts)
    return np.column_stack([starts, ends])[is_boundary]
