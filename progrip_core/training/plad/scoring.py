"""Scores of an executed program against its target shape."""

from dataclasses import dataclass

import numpy as np

from progrip_core.geometry.labels import group_indices
from progrip_core.metrics import compute_f_score
from progrip_core.training.plad.sampled_shape import SampledShape


@dataclass(frozen=True)
class ScoringConfig:
    """Sample counts, which trade the variance of a score against its cost."""

    f_score_point_count: int = 4000  # On each of the two surfaces.
    overlap_point_count: int = 10_000  # More, because small instances must be sampled too.


DEFAULT_SCORING_CONFIG = ScoringConfig()


def compute_shape_f_score(
    predicted: SampledShape, target: SampledShape, config: ScoringConfig = DEFAULT_SCORING_CONFIG
) -> float:
    """Return the point-to-surface F-score at 1% of the longest side, in percent."""
    if not len(predicted.points):
        return 0.0
    return compute_f_score(
        np.abs(target.compute_signed_distances(predicted.points[: config.f_score_point_count])),
        np.abs(predicted.compute_signed_distances(target.points[: config.f_score_point_count])),
    )


def compute_link_recall(
    predicted: SampledShape, target: SampledShape, config: ScoringConfig = DEFAULT_SCORING_CONFIG
) -> float:
    """Return the fraction of the target's links that are predicted. A link of split instances counts by area."""
    if predicted.instance_labels is None or predicted.instance_parts is None:
        return 0.0
    if target.instance_labels is None or target.instance_parts is None or not target.link_count:
        return 0.0
    point_count = config.overlap_point_count
    _, nearest = predicted.tree.query(target.points[:point_count], eps=1)
    overlaps = np.zeros((len(target.instance_parts), len(predicted.instance_parts)))
    np.add.at(overlaps, (target.instance_labels[:point_count], predicted.instance_labels[nearest]), 1)

    # The fraction of each target instance that each predicted part covers with instances that lie mostly on it.
    is_majority = np.greater(2 * overlaps, overlaps.sum(0, keepdims=True))
    part_one_hot = np.eye(predicted.instance_parts.max() + 1)[predicted.instance_parts]
    coverage = (overlaps * is_majority) @ part_one_hot
    coverage /= overlaps.sum(1, keepdims=True).clip(1)
    recalled_links = sum(
        coverage[instances].sum() - coverage[instances].max(0).sum()
        for instances in group_indices(target.instance_parts)
    )
    return recalled_links / target.link_count
