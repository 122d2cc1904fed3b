"""Mask non-maximum suppression: from overlapping masks to one segment label for each point."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from progrip_core.models.devices import copy_to_device
from progrip_core.models.mask_proposals import MaskProposals
from progrip_core.models.point_ops import gather_batched_rows

MIN_MASK_LOGIT = -30  # smaller probabilities are denormal, and slow to compute with


@dataclass(frozen=True)
class MaskNmsConfig:
    """Thresholds of the partition."""

    min_segment_point_count: int = 6  # Fewer points do not determine a box.
    min_confident_logit: float = -1.5  # Below this, no selected mask plausibly contains a point.

    # For masks that the network scores:
    min_uncovered_fraction: float = 0.65  # A mask that better ones cover further is a duplicate of them.
    repeat_weight: float = 0.15  # Repeated parts win near ties, since only they can be linked.
    max_logit: float = 4.0  # Where two masks are both certain of a point, their scores decide.
    score_weight: float = 2.0  # Logits that a unit of score is worth where masks compete for a point.

    # For masks from pairwise logits:
    seed_point_count: int = 320  # Leading points whose masks compete; enough to hit every small part.
    comparison_point_count: int = 1200  # Leading points on which masks are compared, which bounds the cost.
    min_uncovered_seed_fraction: float = 0.6  # As `min_uncovered_fraction`, on the comparison points.
    min_uncovered_point_count: int = 2  # A mask that adds no more comparison points is noise.


DEFAULT_NMS_CONFIG = MaskNmsConfig()


def suppress_overlapping_masks(masks: np.ndarray, min_uncovered_fraction: float, min_uncovered_count: int) -> Tensor:
    """Greedily select masks that mostly cover points which no better selected mask covers.

    Args:
        masks: (P, K) boolean masks in columns, best first. The first is always selected.
        min_uncovered_fraction: A mask's uncovered points must exceed this fraction of its size.
        min_uncovered_count: They must also exceed this number.

    Returns:
        The ascending int64 indices of the selected masks, on the host.
    """
    uncovered_counts = masks.sum(0, dtype=np.int32)
    thresholds = np.maximum(min_uncovered_count, min_uncovered_fraction * uncovered_counts)
    is_uncovered = np.ones(len(masks), bool)
    selected = [0]
    while True:
        is_newly_covered = masks[:, selected[-1]] & is_uncovered
        is_uncovered &= ~is_newly_covered
        uncovered_counts -= masks[is_newly_covered].sum(0, dtype=np.int32)
        is_eligible = uncovered_counts > thresholds
        if not is_eligible.any():
            return torch.from_numpy(np.array(selected, np.int64))
        selected.append(int(is_eligible.argmax()))


def partition_points(
    proposals: MaskProposals, max_segment_count: int, config: MaskNmsConfig = DEFAULT_NMS_CONFIG
) -> tuple[Tensor, Tensor, Tensor]:
    """Partition one cloud with its best disjoint proposals.

    Returns:
        (P,) labels from 0 to S - 1, (P,) whether each label is confident, and the (S,) proposal of each segment.
    """
    labels, is_confident, proposal_indices = partition_clouds([proposals], max_segment_count, config)
    return labels[0], is_confident[0], proposal_indices[0, : int(labels.max()) + 1]


@torch.no_grad()
def partition_clouds(
    proposal_sets: Sequence[MaskProposals], max_segment_count: int, config: MaskNmsConfig = DEFAULT_NMS_CONFIG
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `partition_points` to B clouds with equal numbers of points and proposals, with one transfer to the host.

    Returns:
        (B, P) labels, (B, P) confidence flags, and (B, S) proposal indices with arbitrary padding.
    """
    logits = torch.stack([proposals.logits for proposals in proposal_sets])
    instance_scores = torch.stack([proposals.instance_scores for proposals in proposal_sets])
    repeat_scores = torch.stack([proposals.repeat_scores for proposals in proposal_sets])
    scores = instance_scores * (1 - config.repeat_weight + config.repeat_weight * repeat_scores)
    masks = logits > 0
    is_too_small = masks.sum(2) < config.min_segment_point_count
    selected, is_valid = _select_disjoint_masks(
        masks, scores.masked_fill(is_too_small, -1), config.min_uncovered_fraction, config.min_segment_point_count - 1
    )
    logits = gather_batched_rows(logits, selected)
    priorities = logits.clamp_max(config.max_logit) + config.score_weight * scores.gather(1, selected)[..., None]
    labels, is_confident, kept = _assign_points(priorities, logits, is_valid, max_segment_count, config)
    return labels, is_confident, selected.gather(1, kept)


def _select_disjoint_masks(
    masks: Tensor, scores: Tensor, min_uncovered_fraction: float, min_uncovered_count: int
) -> tuple[Tensor, Tensor]:
    """Suppress (B, K, P) boolean masks by (B, K) scores. Return (B, S) indices, and (B, S) which are not padding."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    selections = [
        suppress_overlapping_masks(cloud_masks, min_uncovered_fraction, min_uncovered_count)
        for cloud_masks in gather_batched_rows(masks, order).mT.contiguous().cpu().numpy()
    ]
    ranks = copy_to_device(pad_sequence(selections, batch_first=True, padding_value=-1), masks.device)
    return order.gather(1, ranks.clamp_min(0)), ranks >= 0


@torch.no_grad()
def segment_points(
    queries: Tensor, keys: Tensor, max_segment_count: int, config: MaskNmsConfig = DEFAULT_NMS_CONFIG
) -> tuple[Tensor, Tensor]:
    """Partition clouds in progressive order from their pairwise logits, with one transfer to the host.

    Args:
        queries: (B, P, C). `queries[i] @ keys[j]` is the logit that points i and j lie on one instance.
        keys: (B, P, C).
        max_segment_count: Only this many of the largest segments are kept.
        config: Thresholds.

    Returns:
        (B, P) labels from 0, and (B, P) whether each label is confident.
    """
    masks = compute_comparison_masks(queries[:, : config.seed_point_count], keys, config)
    scores = compute_self_consistency(masks, masks)
    selected, is_valid = _select_disjoint_masks(
        masks > 0.5, scores, config.min_uncovered_seed_fraction, config.min_uncovered_point_count
    )
    logits = gather_batched_rows(queries, selected) @ keys.mT
    labels, is_confident, _ = _assign_points(logits, logits, is_valid, max_segment_count, config)
    return labels, is_confident


def compute_comparison_masks(queries: Tensor, keys: Tensor, config: MaskNmsConfig = DEFAULT_NMS_CONFIG) -> Tensor:
    """Return the (B, K, N) probabilities of (B, K, C) queries on the N leading points of (B, P, C) keys."""
    return (queries @ keys[:, : config.comparison_point_count].mT).clamp_min(MIN_MASK_LOGIT).sigmoid()


def compute_self_consistency(masks: Tensor, seed_masks: Tensor) -> Tensor:
    """Score each mask by its mean soft IoU with the masks of the seed points that it contains.

    Args:
        masks: (B, K, N) probabilities.
        seed_masks: (B, S, N) probabilities, predicted by the S leading points.

    Returns:
        (B, K) scores from 0 to 1.
    """
    intersections = masks @ seed_masks.mT
    sizes = masks.square().sum(2)
    seed_sizes = seed_masks.square().sum(2)
    iou = intersections / (sizes[:, :, None] + seed_sizes[:, None] - intersections + 1e-6)
    memberships = masks[:, :, : seed_masks.shape[1]]
    return (memberships * iou).sum(2) / (memberships.sum(2) + 0.5)


def _assign_points(
    priorities: Tensor, logits: Tensor, is_valid: Tensor, max_segment_count: int, config: MaskNmsConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """Give each point to the (B, K) valid mask of the highest (B, K, P) priority, and dissolve the smallest segments.

    Returns (B, P) labels, (B, P) confidence flags, and for each label the index of its mask.
    """
    initial_labels = _select_best_masks(priorities, is_valid)
    sizes = torch.zeros_like(is_valid, dtype=torch.long).scatter_add(1, initial_labels, torch.ones_like(initial_labels))
    sizes, kept = (values[:, :max_segment_count] for values in sizes.sort(dim=1, descending=True, stable=True))
    is_large = sizes >= sizes[:, :1].clamp_max(config.min_segment_point_count)
    labels = _select_best_masks(gather_batched_rows(priorities, kept), is_large)

    is_confident = logits.gather(1, kept.gather(1, labels)[:, None])[:, 0] > config.min_confident_logit
    confident_counts = torch.zeros_like(kept).scatter_add(1, labels, is_confident.long())
    # A segment with too few confident points keeps all of its points, so that filtering never empties it.
    is_sparse = confident_counts.gather(1, labels) < config.min_segment_point_count
    return labels, is_confident | is_sparse, kept


def _select_best_masks(priorities: Tensor, is_allowed: Tensor) -> Tensor:
    return priorities.masked_fill(~is_allowed[:, :, None], -torch.inf).max(1).indices
