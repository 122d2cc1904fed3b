"""Training samples: a cloud in progressive order, labeled at the levels of instance, assembly and object."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, dot
from progrip_core.geometry.labels import count_label_occurrences, relabel_consecutive
from progrip_core.models.point_ops import compute_progressive_order
from train.segmenter_data.assemblies import group_assemblies
from train.segmenter_data.soup import TriangleSoup, normalize_coordinates


@dataclass(frozen=True)
class SampleConfig:
    """The size of a sample, and the weighting of its prompts."""

    point_count: int = 4096  # The segmenter's `point_count`.
    surface_point_count: int = 20_000  # Drawn before subsampling, so that thin parts can be oversampled.
    min_instance_point_count: int = 7  # A smaller instance is never prompted.
    crease_neighbor_count: int = 11  # Neighbors among which a concavity is sought.
    border_neighbor_count: int = 3  # A point is on a border if one of these nearest is on another instance.
    contact_neighbor_count: int = 5  # Neighbor pairs that measure the length of a border.
    min_crease_slope: float = 0.3  # A neighbor this far above the tangent plane, per distance, marks a crease.
    min_crease_distance: float = 0.003  # The slope to a nearer neighbor is noise.
    min_crease_fraction: float = 0.4  # An instance with less of its border in creases cannot be seen in the shape.
    indistinct_weight: float = 0.25  # Of the prompts on such an instance.
    repeated_weight: float = 1.8  # Of the prompts on repeated instances, since only they can be linked.
    size_offset: float = 25.0  # Added to an instance's point count, which bounds the weight of tiny ones.
    size_exponent: float = -0.7  # Between sampling by area (0) and equally from each instance (-1).
    min_scored_area_fraction: float = 0.002  # The benchmark's threshold for an instance that counts.


SAMPLE_PRESETS = {
    "small": SampleConfig(),
    "base": SampleConfig(point_count=12_288, surface_point_count=42_000, min_instance_point_count=10),
}


class Scene(NamedTuple):
    """One or more objects, centered, with a longest side of 1."""

    soup: TriangleSoup
    object_labels: IntArray  # (I,) the object of each instance
    is_smooth: bool = False  # whether its parts count as distinct even without a crease between them


class SegmenterSample(NamedTuple):
    """P labeled points. The four label and weight fields stack to the fields of `HierarchyTargets`."""

    points: FloatArray  # (P, 3) float32, centered, with a longest side of 1
    normals: FloatArray  # (P, 3) float32
    node_labels: IntArray  # (3, P) int16: instance, assembly and object
    group_labels: IntArray  # (3, P) int16, equal for congruent nodes
    is_repeated: BoolArray  # (3, P)
    prompt_weights: FloatArray  # (P,) float32
    is_scored: BoolArray  # (P,) whether the point's instance is distinct and large enough to count in validation


def build_sample(
    scene: Scene, points: FloatArray, normals: FloatArray, instances: IntArray, config: SampleConfig
) -> SegmenterSample:
    """Normalize, subsample and label surface points of a scene. Too few points are repeated.

    Args:
        scene: The source of the points.
        points: (N, 3) shuffled positions.
        normals: (N, 3) unit normals.
        instances: (N,) the scene's instance under each point.
        config: The size and the prompt weights.
    """
    points = normalize_coordinates(points).astype(np.float32)
    normals = normals.astype(np.float32)
    order = compute_progressive_order(torch.from_numpy(points), torch.from_numpy(normals)).numpy()
    order = np.resize(order, config.point_count)
    points = points[order]
    normals = normals[order]
    visible, labels = np.unique(instances[order], return_inverse=True)
    area_fractions = np.bincount(instances)[visible] / len(instances)
    moments = scene.soup.compute_moments().select_instances(visible)
    groups = moments.group_congruent()
    objects = scene.object_labels[visible]

    neighbors = cKDTree(points, balanced_tree=False).query(points, config.crease_neighbor_count + 1)[1][:, 1:]
    is_crease = _find_creases(points, normals, neighbors, config) | scene.is_smooth
    is_border = (labels[neighbors[:, : config.border_neighbor_count]] != labels[:, None]).any(1)
    crease_counts = np.bincount(labels, is_border & is_crease)
    is_distinct = crease_counts >= config.min_crease_fraction * np.bincount(labels, is_border)

    sizes = np.bincount(labels)
    is_large = sizes >= config.min_instance_point_count
    is_repeated = np.bincount(groups, is_large)[groups] > 1
    weights = (sizes + config.size_offset) ** config.size_exponent * is_large
    weights *= np.where(is_distinct, 1, config.indistinct_weight) * np.where(is_repeated, config.repeated_weight, 1)

    neighbor_labels = labels[neighbors[:, : config.contact_neighbor_count]]
    borders = _count_contacts(labels, neighbor_labels, np.ones(len(labels))) * (objects[:, None] == objects)
    creases = _count_contacts(labels, neighbor_labels, is_crease)
    lower, upper = scene.soup.compute_bounds()
    assemblies = group_assemblies((lower[visible], upper[visible]), area_fractions, groups, borders, creases)

    levels = [(np.arange(len(visible)), groups, is_repeated)]
    for unions in map(relabel_consecutive, (assemblies, objects)):
        union_groups = moments.merge_instances(unions).group_congruent()
        levels.append((unions, union_groups[unions], count_label_occurrences(union_groups)[unions] > 1))
    node_labels, group_labels, repeat_flags = (np.stack(column)[:, labels] for column in zip(*levels, strict=True))
    return SegmenterSample(
        points=points,
        normals=normals,
        node_labels=node_labels.astype(np.int16),
        group_labels=group_labels.astype(np.int16),
        is_repeated=repeat_flags,
        prompt_weights=(weights[labels] + 1e-9).astype(np.float32),
        is_scored=(is_distinct & (area_fractions >= config.min_scored_area_fraction))[labels],
    )


def _find_creases(points: FloatArray, normals: FloatArray, neighbors: IntArray, config: SampleConfig) -> BoolArray:
    """Return (P,) whether one of each point's (P, K) neighbors rises steeply above its tangent plane."""
    offsets = points[neighbors] - points[:, None]
    distances = compute_norms(offsets)
    is_steep = dot(offsets, normals[:, None]) > config.min_crease_slope * distances
    return (is_steep & (distances > config.min_crease_distance)).any(1)


def _count_contacts(labels: IntArray, neighbor_labels: IntArray, point_weights: FloatArray) -> FloatArray:
    """Return the symmetric (I, I) weighted counts of neighbor pairs between different instances."""
    instance_count = int(labels.max()) + 1
    keys = (labels[:, None].astype(np.int64) * instance_count + neighbor_labels).ravel()
    weights = point_weights.repeat(neighbor_labels.shape[1])
    counts = np.bincount(keys, weights, instance_count**2).reshape(instance_count, instance_count)
    np.fill_diagonal(counts, 0)
    return counts + counts.T


def score_partition(segment_labels: IntArray, sample: SegmenterSample) -> tuple[float, float]:
    """Score a (P,) partition of a sample on the instances that count.

    Returns:
        The fraction of links that would be found if the segments were grouped perfectly, and the mean over instances
        of the best IoU with a segment. Each is NaN where the sample has nothing to score.
    """
    instances = sample.node_labels[0].astype(np.int64)
    intersections = np.zeros((instances.max() + 1, segment_labels.max() + 1))
    np.add.at(intersections, (instances, segment_labels), 1)
    unions = intersections.sum(1, keepdims=True) + intersections.sum(0) - intersections
    scored, first_points = np.unique(instances[sample.is_scored], return_index=True)
    iou = (intersections / unions.clip(1)).max(1)[scored]
    groups = sample.group_labels[0, sample.is_scored][first_points]
    matched_groups = groups[iou > 0.5]
    expected_link_count = len(groups) - len(np.unique(groups))
    found_link_count = len(matched_groups) - len(np.unique(matched_groups))
    recall = found_link_count / expected_link_count if expected_link_count else np.nan
    return recall, float(iou.mean()) if len(iou) else np.nan
