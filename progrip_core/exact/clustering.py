"""Clustering of components whose descriptors are equal up to rounding, in O(n log n) time."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from progrip_core.exact.components import Component
from progrip_core.exact.tolerance import EPSILON
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.labels import count_label_occurrences, group_indices, hash_rows, label_connected_components


@dataclass(frozen=True)
class ClusteringConfig:
    """Grid cell sizes, relative to a component's radius. Equal and adjacent cells form one cluster."""

    equal_size_cell: float = 2e-4  # For the descriptor with the log radius; covers the rounding of text formats.
    any_size_cell: float = 5e-6  # For the descriptor alone, which coincides by chance far more often.
    distinct_cell: float = 1e-3  # Descriptors in different cells count as distinct shapes...
    sample_count: int = 2000  # ...of which this many are enough to tell whether their comparisons fail.


def cluster_duplicates(components: list[Component], config: ClusteringConfig) -> list[IntArray]:
    """Return the ascending indices into `components` of each cluster that has at least two members."""
    descriptors = np.array([component.descriptor for component in components])
    log_radii = np.log([component.radius + EPSILON for component in components])
    equal_size_pairs = connect_adjacent_cells(np.column_stack([descriptors, log_radii]) / config.equal_size_cell)
    any_size_pairs = connect_adjacent_cells(descriptors / config.any_size_cell)
    labels = label_connected_components(len(components), *np.concatenate([equal_size_pairs, any_size_pairs]).T)
    members = np.flatnonzero(count_label_occurrences(labels) > 1)
    return [members[indices] for indices in group_indices(labels[members])]


def sample_distinct_components(components: list[Component], config: ClusteringConfig) -> list[Component]:
    """Return `config.sample_count` components with distinct descriptors, or none unless there are more than that."""
    if len(components) <= config.sample_count:
        return []
    cells = np.rint(np.array([component.descriptor for component in components]) / config.distinct_cell)
    indices = np.unique(hash_rows(*cells.astype(np.int64).T), return_index=True)[1]  # In pseudorandom order.
    return [components[index] for index in indices[: config.sample_count]] if len(indices) > config.sample_count else []


def connect_adjacent_cells(points: FloatArray) -> IntArray:
    """Return O(N) index pairs (E, 2) that connect the (N, D) `points` in equal or adjacent unit cells."""
    cells = np.rint(points).astype(np.int64)
    _, representatives, cell_indices = np.unique(hash_rows(*cells.T), return_index=True, return_inverse=True)
    adjacent_cells = KDTree(cells[representatives]).query_pairs(1, p=np.inf, output_type="ndarray")
    same_cell_pairs = np.column_stack([np.arange(len(points)), representatives[cell_indices]])
    return np.concatenate([same_cell_pairs, representatives[adjacent_cells]])
