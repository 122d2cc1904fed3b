"""Hole filling: boundary loops, and their minimum-area triangulation (Barequet and Sharir 1995)."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import depth_first_order
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, cross, factorize_keys
from progrip_core.geometry.labels import label_connected_components

# Maps the (E,) start and end vertices of chords to (E,) costs, in units of area. An infinite cost forbids a chord.
ChordCost = Callable[[IntArray, IntArray], FloatArray]

MAX_EXACT_VERTEX_COUNT = 72  # The exact triangulation takes cubic time, so a longer polygon loses ears first.
CHORD_LENGTH_WEIGHT = 0.01  # Times the squared length. All triangulations of a planar polygon have one area.


def trace_loops(vertices: FloatArray, starts: IntArray, ends: IntArray) -> list[IntArray]:
    """Order directed edges into closed loops, none of which visits a vertex twice.

    An open chain is closed by a chord to the nearest start of a chain.

    Args:
        vertices: (V, 3) positions.
        starts: (E,) start vertex of each edge.
        ends: (E,) end vertex of each edge.

    Returns:
        The vertex indices of each loop that has at least three.
    """
    if not len(starts):
        return []
    used, local = factorize_keys(np.stack([starts, ends]))
    surplus = np.bincount(local[1], minlength=len(used)) - np.bincount(local[0], minlength=len(used))
    chain_ends = np.repeat(used, surplus.clip(0))
    chain_starts = np.repeat(used, (-surplus).clip(0))
    rows, columns = linear_sum_assignment(cdist(vertices[chain_ends], vertices[chain_starts]))
    starts = np.append(starts, chain_ends[rows])
    ends = np.append(ends, chain_starts[columns])

    count = len(starts)
    successors = np.empty(count, np.int64)
    successors[np.argsort(ends, kind="stable")] = np.argsort(starts, kind="stable")
    cycles = label_connected_components(count, np.arange(count), successors)
    roots = np.unique(cycles, return_index=True)[1]
    # One traversal from an extra node, linked to an edge of each cycle, lists every cycle in order.
    targets = np.append(successors, roots).astype(np.int32)
    offsets = np.append(np.arange(count + 1), len(targets)).astype(np.int32)
    graph = csr_array((np.ones(len(targets)), targets, offsets), shape=(count + 1, count + 1))
    order = depth_first_order(graph, count, return_predecessors=False)[1:]

    pending = np.split(starts[order], np.flatnonzero(np.diff(cycles[order])) + 1)
    loops = []
    while pending:
        loop = pending.pop()
        by_vertex = np.argsort(loop, kind="stable")
        repeats = np.flatnonzero(np.diff(loop[by_vertex]) == 0)
        if len(repeats):
            first, second = by_vertex[repeats[0] : repeats[0] + 2]
            pending += [loop[first:second], np.append(loop[:first], loop[second:])]
        elif len(loop) >= 3:
            loops.append(loop)
    return loops


def bridge_loops(vertices: FloatArray, first: IntArray, second: IntArray) -> IntArray:
    """Join two loops into one polygon, which runs both ways along a bridge between their closest vertices."""
    distances, nearest = cKDTree(vertices[second]).query(vertices[first])
    index = distances.argmin()
    first = np.roll(first, -index)
    second = np.roll(second, -nearest[index])
    if first[0] == second[0]:
        return np.append(first, second)
    return np.concatenate([first, first[:1], second, second[:1]])


def triangulate_polygon(vertices: FloatArray, polygon: IntArray, compute_chord_costs: ChordCost) -> IntArray:
    """Span a polygon in space with triangles of minimum total area plus chord costs. No vertex is added.

    Args:
        vertices: (V, 3) positions.
        polygon: (N,) vertex indices, with N at least 3.
        compute_chord_costs: The extra cost of each chord. A forbidden one is used only where nothing else is possible.

    Returns:
        (N - 2, 3) vertex indices, wound as the polygon is.
    """
    forbidden_cost = 1e3 * float(np.square(np.ptp(vertices[polygon], axis=0)).sum())

    def compute_costs(starts: IntArray, ends: IntArray) -> FloatArray:
        costs = (
            compute_chord_costs(starts, ends)
            + CHORD_LENGTH_WEIGHT * compute_norms(vertices[starts] - vertices[ends]) ** 2
        )
        return np.where(starts == ends, 10 * forbidden_cost, np.minimum(costs, forbidden_cost))

    ears = []
    while len(polygon) > MAX_EXACT_VERTEX_COUNT:
        before = np.roll(polygon, 1)
        after = np.roll(polygon, -1)
        points = vertices[polygon]
        costs = compute_norms(cross(vertices[before] - points, vertices[after] - points)) / 2 + compute_costs(
            before, after
        )
        is_repeated = np.isin(polygon, polygon[np.argsort(polygon)][1:][np.diff(np.sort(polygon)) == 0])
        ranks = np.argsort(np.lexsort((np.arange(len(polygon)) % 2, costs, is_repeated)))
        is_ear = (ranks < np.roll(ranks, 1)) & (ranks < np.roll(ranks, -1)) & (ranks < len(polygon) // 2)
        ears.append(np.stack([before, polygon, after], 1)[is_ear])
        polygon = polygon[~is_ear]

    chord_costs = np.zeros((len(polygon), len(polygon)))
    rows, columns = np.triu_indices(len(polygon), 2)
    chord_costs[rows, columns] = compute_costs(polygon[rows], polygon[columns])
    return np.concatenate([*ears, polygon[_solve_triangulation(vertices[polygon], chord_costs)]])


def _solve_triangulation(points: FloatArray, chord_costs: FloatArray) -> IntArray:
    """Return the (N - 2, 3) optimal triangles, by dynamic programming over the chains of the polygon."""
    count = len(points)
    squared_lengths = cdist(points, points, "sqeuclidean")
    # Each table is kept by (first vertex, span) and by (last vertex, span), so that every step reads slices.
    lengths_from, lengths_to, costs_from, costs_to = np.zeros((4, count, count))
    apex_offsets = np.zeros((count, count), np.int64)
    for span in range(1, count):
        base = squared_lengths.diagonal(span)
        lengths_from[:-span, span] = lengths_to[span:, span] = base
        if span == 1:
            continue
        left = lengths_from[:-span, 1:span]
        right = lengths_to[span:, span - 1 : 0 : -1]
        areas = np.sqrt(np.abs(4 * left * right - np.square(left + right - base[:, None]))) / 4  # Heron's formula
        totals = areas + costs_from[:-span, 1:span] + costs_to[span:, span - 1 : 0 : -1]
        apex_offsets[:-span, span] = totals.argmin(1) + 1
        costs_from[:-span, span] = costs_to[span:, span] = totals.min(1) + chord_costs.diagonal(span)

    triangles = []
    chains = [(0, count - 1)]
    while chains:
        first, last = chains.pop()
        if last - first > 1:
            apex = first + int(apex_offsets[first, last - first])
            triangles.append((first, apex, last))
            chains += [(first, apex), (apex, last)]
    return np.array(triangles, np.int64)
