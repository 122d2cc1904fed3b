"""Partition of a welded mesh along concave creases, which are closed across the flat sides of flush joints."""

from dataclasses import dataclass

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, factorize_keys
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.labels import label_connected_components
from progrip_core.geometry.topology import decode_edge_keys, encode_edge_keys


@dataclass(frozen=True)
class PartitionConfig:
    """Thresholds of the partition. Angles are in radians."""

    crease_angle: float = np.radians(15)  # Two solids may intersect at a shallow angle.
    crease_repulsion: float = 2  # A crease outweighs this multiple of its length in other edges.
    # A segment merges only if the attraction exceeds this multiple of its total repulsion. The multiples descend, so
    # that fragments are assembled before a leg could join the flush side of its table.
    attraction_ratios: tuple[float, ...] = (1, 0.3, 0)
    max_round_count: int = 12  # For each ratio; a round about halves the number of segments.


def partition_at_creases(graph: FaceGraph, config: PartitionConfig) -> IntArray:
    """Return (F,) consecutive segment labels, by greedy additive edge contraction (Keuper et al. 2015).

    Creases repel and all other edges attract, in proportion to their length. An edge that touches no crease is
    never cut.
    """
    is_crease = graph.concave_angles > config.crease_angle
    closed_labels = graph.label_regions(~is_crease)
    first, second = closed_labels[graph.adjacent_faces]
    has_open_crease = np.bincount(first, is_crease & (first == second))[first] > 0
    if not has_open_crease.any():
        return closed_labels

    halfedges = graph.halfedge_pairs[0]
    endpoints = np.stack([graph.mesh.corners[halfedges], graph.halfedge_end_vertices[halfedges]])
    touches_crease = np.isin(endpoints, endpoints[:, is_crease], kind="table").any(0)
    labels = graph.label_regions(~is_crease & ~(touches_crease & has_open_crease))

    weights = graph.halfedge_lengths[halfedges] * np.where(is_crease, -config.crease_repulsion, 1)
    pairs, sums = sum_over_borders(labels[graph.adjacent_faces], weights[None])
    segments = np.arange(labels.max() + 1)
    for attraction_ratio in config.attraction_ratios:
        for _ in range(config.max_round_count):
            segment_count = segments.max() + 1
            merged = _merge_best_neighbors(segment_count, pairs, sums[0], attraction_ratio)
            if merged.max() + 1 == segment_count:
                break
            segments = merged[segments]
            pairs, sums = sum_over_borders(merged[pairs], sums)
    return segments[labels]


def sum_over_borders(edge_labels: IntArray, values: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return the (2, B) ascending pairs of unequal (2, E) `edge_labels`, and the (K, B) sums of (K, E) `values`."""
    is_border = edge_labels[0] != edge_labels[1]
    keys, borders = factorize_keys(encode_edge_keys(*edge_labels[:, is_border]))
    return decode_edge_keys(keys), np.array([np.bincount(borders, row[is_border], len(keys)) for row in values])


def find_group_maxima(labels: IntArray, values: FloatArray) -> IntArray:
    """Return the index of the largest of (N,) `values` for each distinct one of (N,) non-negative `labels`."""
    order = np.lexsort([values, labels])
    return order[np.diff(labels[order], append=-1) != 0]


def _merge_best_neighbors(segment_count: int, pairs: IntArray, weights: FloatArray, min_ratio: float) -> IntArray:
    """Return the new label of each segment after one Boruvka round that unites no pair with a negative weight."""
    order = np.argsort(weights)
    pairs, weights = pairs[:, order], weights[order]
    # Each segment chooses its last pair. Ties are thereby broken alike, so the only cycles are mutual choices.
    choices = np.full(segment_count, -1)
    np.maximum.at(choices, pairs.ravel(), np.tile(np.arange(len(order)), 2))
    repulsions = np.bincount(pairs.ravel(), np.tile(-weights.clip(max=0), 2), segment_count)
    has_choice = np.concatenate([weights, [0.0]])[choices] > min_ratio * repulsions
    labels = label_connected_components(segment_count, *pairs[:, choices[has_choice]])
    conflicts = pairs[:, (weights < 0) & (labels[pairs[0]] == labels[pairs[1]])]
    if not conflicts.size:
        return labels
    # Weights ascend toward the root of a tree, so removing the lighter choice of two segments separates them.
    removed = np.where(has_choice, choices, len(order))[conflicts].min(0)
    return label_connected_components(segment_count, *pairs[:, np.setdiff1d(choices[has_choice], removed)])
