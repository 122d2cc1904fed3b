"""Voids: the space that is left between the caps where three or more segments meet, as inside a cabinet."""

from dataclasses import replace

import numpy as np

from progrip_core.fused.segments import Segment
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, cross, dot, factorize_keys
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.labels import count_label_occurrences, hash_integers, label_connected_components
from progrip_core.geometry.topology import encode_triangle_edge_keys


def fill_voids(
    segments: list[Segment], is_fixed: BoolArray, is_defective: BoolArray, min_thickness: float
) -> list[Segment]:
    """Give each void to a host: a segment beside it that takes the others' caps in place of its own.

    Args:
        segments: All S closed segments of one partition.
        is_fixed: (S,) the segments that must not change.
        is_defective: (S,) those that their own caps do not close properly. They are preferred as hosts.
        min_thickness: In model units. A void that is thinner on average stays, unless its host is defective.
    """
    counts = [len(each.mesh.triangles) - each.surface_triangle_count for each in segments]
    if np.count_nonzero(counts) < 3:
        return segments
    caps = ClippableMesh.concatenate(
        [
            each.mesh.select_triangles(np.arange(each.surface_triangle_count, len(each.mesh.triangles)))[0]
            for each in segments
        ]
    )
    vertices, indices = np.unique(caps.vertices, axis=0, return_inverse=True)
    caps = ClippableMesh(vertices, indices.ravel()[caps.triangles], caps.source_triangles)
    owners = np.repeat(np.arange(len(segments)), counts)
    is_protruding = np.concatenate(
        [
            np.isin(np.arange(each.surface_triangle_count, len(each.mesh.triangles)), each.protruding_triangles)
            for each in segments
        ]
    )
    unshared = np.flatnonzero(count_label_occurrences(hash_integers(caps.triangles).sum(1).view(np.int64)) == 1)
    if not len(unshared):
        return segments

    junctions, is_closed, thicknesses, areas = _find_junctions(vertices, caps.triangles[unshared])
    # A sliver is defective as a whole, and any other segment only at the junction where it protrudes.
    is_unfit = is_defective[owners] & (is_protruding | (np.bincount(owners, is_protruding)[owners] == 0))
    segments = list(segments)
    is_owned = owners == np.arange(len(segments))[:, None]  # (S, C) the caps of each segment
    for junction in np.flatnonzero(is_closed):
        members = unshared[junctions == junction]
        shares = np.bincount(owners[members], areas[junctions == junction], len(segments)) * ~is_fixed
        needs_void = np.bincount(owners[members], is_unfit[members], len(segments)) * shares > 0
        host = int((shares * needs_void if needs_void.any() else shares).argmax())
        if shares[host] and (needs_void[host] or thicknesses[junction] > min_thickness):
            is_owned[host, members] ^= True
            is_reversed = (owners != host)[:, None]
            oriented = replace(caps, triangles=np.where(is_reversed, caps.triangles[:, ::-1], caps.triangles))
            own_caps = oriented.select_triangles(is_owned[host])[0]
            segments[host] = _replace_caps(segments[host], own_caps, is_protruding[is_owned[host]])
    return segments


def _find_junctions(vertices: FloatArray, triangles: IntArray) -> tuple[IntArray, BoolArray, FloatArray, FloatArray]:
    """Group T cap triangles into J edge-connected junctions.

    Returns:
        The (T,) junction of each triangle, (J,) whether a junction is a closed surface, the (J,) mean thickness of the
        void in it, which is negative where caps cross, and the (T,) areas.
    """
    count = len(triangles)
    edges = factorize_keys(encode_triangle_edge_keys(triangles).ravel())[1]
    nodes = label_connected_components(count + edges.max() + 1, np.arange(count).repeat(3), count + edges)
    junctions = factorize_keys(nodes[:count])[1]
    directions = np.sign(np.roll(triangles, -1, 1) - triangles).ravel()
    is_closed = np.bincount(junctions.repeat(3), np.bincount(edges, directions)[edges] != 0) == 0

    first, second, third = (vertices - vertices.mean(0))[triangles.T]
    area_vectors = cross(second - first, third - first) / 2
    areas = compute_norms(area_vectors)
    volumes: FloatArray = -np.bincount(junctions, dot(first, area_vectors)) / 3  # Caps face into a void.
    return junctions, is_closed, 2 * volumes / np.bincount(junctions, areas).clip(np.finfo(np.float32).tiny), areas


def _replace_caps(segment: Segment, caps: ClippableMesh, is_protruding: BoolArray) -> Segment:
    """Return the segment with these caps, welded to its rim by position."""
    rim = np.unique(segment.rim_edges)
    points = np.concatenate([segment.mesh.vertices[rim], caps.vertices])
    _, first, inverse = np.unique(points, axis=0, return_index=True, return_inverse=True)
    matches = first[inverse.ravel()[len(rim) :]]
    is_new = matches >= len(rim)
    vertex_count = len(segment.vertex_indices)
    indices = np.where(is_new, vertex_count + np.cumsum(is_new) - 1, rim.take(matches, mode="clip"))
    surface = segment.surface
    mesh = ClippableMesh(
        np.concatenate([surface.vertices[:vertex_count], caps.vertices[is_new]]),
        np.concatenate([surface.triangles, indices[caps.triangles]]),
        np.append(surface.source_triangles, caps.source_triangles),
    )
    return replace(segment, mesh=mesh, protruding_triangles=len(surface.triangles) + np.flatnonzero(is_protruding))
