"""Minimum s-t cut of a weighted graph."""

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray


def solve_min_cut(gains: FloatArray, costs: csr_array, capacity_resolution: float = 12) -> BoolArray:
    """Select the nodes that maximize their total gain minus the cost of the edges that leave the selection.

    Args:
        gains: Gain of selecting each node, of either sign, (N,).
        costs: Symmetric, non-negative edge costs, (N, N).
        capacity_resolution: Integer steps per unit of gain or cost. Values are rounded up to a step.

    Returns:
        Selection mask, (N,).
    """
    edges = coo_array(costs)
    nodes = np.arange(len(gains))
    source = len(gains)
    sink = source + 1
    return find_source_side(
        tails=np.concatenate([edges.row, np.where(gains > 0, source, nodes)]),
        heads=np.concatenate([edges.col, np.where(gains > 0, nodes, sink)]),
        capacities=np.ceil(np.concatenate([edges.data, np.abs(gains)]) * capacity_resolution),
        node_count=len(gains),
    )


def find_source_side(tails: IntArray, heads: IntArray, capacities: FloatArray, node_count: int) -> BoolArray:
    """Find the smallest source side of a minimum cut in a directed graph, by maximum flow.

    Args:
        tails: Start node of each edge, (E,). Node `node_count` is the source, and `node_count + 1` is the sink.
        heads: End node of each edge, (E,).
        capacities: Edge capacities, (E,). They are truncated to int32, and those of parallel edges are summed.
        node_count: Number of nodes other than the source and the sink, N.

    Returns:
        Mask of the nodes on the source side, (N,).
    """
    source = node_count
    sink = node_count + 1
    edges = (tails.astype(np.int32), heads.astype(np.int32))
    graph = csr_array((capacities.astype(np.int32), edges), shape=(node_count + 2,) * 2)
    residual_graph = (graph - maximum_flow(graph, source, sink).flow) > 0
    is_reachable = np.zeros(node_count + 2, bool)
    is_reachable[breadth_first_order(residual_graph, source, return_predecessors=False)] = True
    return is_reachable[:node_count]
