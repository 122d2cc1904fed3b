"""The prompted segmenter's losses: masks at three levels of a hierarchy, their scores, groups and center votes.

Shapes: B clouds of P points, A prompts per cloud, Q = A * MASKS_PER_PROMPT mask queries, L hierarchy levels, and the
M leading points on which groups are predicted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from progrip_core.models.devices import copy_to_device, to_tensor_like
from progrip_core.models.segmenter.decoder import MASKS_PER_PROMPT, MaskPrediction, MaskScore
from progrip_core.models.segmenter.encoder import SegmenterEncoding
from progrip_core.training.losses import compute_center_errors

DICE_SMOOTHING = 0.5  # in points; defines the Dice loss of an empty mask
MIN_EXPONENTIAL_SAMPLE = 1e-9  # keeps sampling keys finite
LEVEL_COUNT = 3  # instance, assembly and object
SEGMENTER_LOSS_WEIGHTS = {"mask": 1.0, "score": 1.0, "group": 0.3, "center": 1.0}
# Each order-preserving assignment of levels to a prompt's masks in which the instance has a mask; -1 is no level.
LEVEL_ASSIGNMENTS = np.array(
    [
        (0, -1, -1),
        (-1, 0, -1),
        (-1, -1, 0),
        (0, 1, -1),
        (0, -1, 1),
        (-1, 0, 1),
        (0, 2, -1),
        (0, -1, 2),
        (-1, 0, 2),
        (0, 1, 2),
    ],
    np.int64,
)


@dataclass(frozen=True)
class SegmenterLossConfig:
    """Weights and thresholds of the segmenter's losses."""

    union_weight: float = 0.5  # Assemblies and objects are heuristic labels, so they count less than instances.
    unassigned_weight: float = 0.05  # Keeps a mask without a level plausible, without blurring the three together.
    intermediate_stage_weight: float = 0.3  # Early stages only need to give the next one a good start.
    dice_weight: float = 2.0  # Relative to the cross-entropy.
    mask_size_offset: float = 1 / 150  # Of the points; added to a mask's size where that divides its cross-entropy.
    min_level_growth: float = 1.15  # A union that is no larger than this times the level below duplicates it.
    max_union_fraction: float = 0.9  # A union that covers more of the cloud is the whole shape, not a part.
    match_iou_range: tuple[float, float] = (0.6, 0.8)  # The match score's target rises from 0 to 1 over this range.
    center_extent_offset: float = 0.1  # Added to a box's extents where they divide the center error.


DEFAULT_SEGMENTER_LOSS_CONFIG = SegmenterLossConfig()


class HierarchyTargets(NamedTuple):
    """The labels of (B, P) points at each of L = LEVEL_COUNT levels. Repeat a level where no coarser one is known."""

    node_labels: Tensor  # (B, L, P) integers below P: the point's instance, assembly and object
    group_labels: Tensor  # (B, L, P) integers, equal for congruent nodes
    is_repeated: Tensor  # (B, L, P) whether the node's group has several nodes
    prompt_weights: Tensor  # (B, P) positive sampling weights


def sample_prompts(weights: Tensor, prompt_count: int) -> Tensor:
    """Draw (B, prompt_count) distinct point indices with probabilities proportional to (B, P) weights."""
    # Efraimidis-Spirakis weighted sampling without replacement
    keys = weights / torch.empty_like(weights).exponential_().clamp_min(MIN_EXPONENTIAL_SAMPLE)
    return keys.topk(prompt_count).indices


def compute_mask_loss(logits: Tensor, targets: Tensor, config: SegmenterLossConfig) -> Tensor:
    """Return the (B, Q) cross-entropy plus Dice loss of (B, Q, N) logits on the N leading points of boolean targets."""
    point_count = logits.shape[2]
    targets = targets[..., :point_count].float()
    sizes = targets.sum(2)
    probabilities = logits.sigmoid()
    entropy = cross_entropy(logits, targets, reduction="none").sum(2) / (sizes + config.mask_size_offset * point_count)
    intersections = (probabilities * targets).sum(2)
    dice = 1 - (2 * intersections + DICE_SMOOTHING) / (probabilities.sum(2) + sizes + DICE_SMOOTHING)
    # The logarithm keeps a mislabeled instance from dominating the batch.
    return entropy.log1p() + config.dice_weight * dice


def compute_pairwise_iou(masks: Tensor, targets: Tensor) -> Tensor:
    """Return the (..., H, L) IoU of (..., H, P) float masks with (..., L, P) float targets."""
    intersections = masks @ targets.mT
    unions = masks.sum(-1, keepdim=True) + targets.sum(-1)[..., None, :] - intersections
    return intersections / unions.clamp_min(1)


def assign_levels(iou: Tensor, is_valid: Tensor) -> Tensor:
    """Give each valid level to one mask of its prompt, in ascending order, so that the total IoU is highest.

    Args:
        iou: (B, A, MASKS_PER_PROMPT, L) of each mask with each level.
        is_valid: (B, A, L). The first level must be valid.

    Returns:
        (B, A, MASKS_PER_PROMPT) the level of each mask, or -1.
    """
    one_hot = to_tensor_like(LEVEL_ASSIGNMENTS[..., None] == np.arange(LEVEL_COUNT), iou)
    is_allowed = (one_hot.sum(1) == is_valid[:, :, None]).all(-1)
    totals = (iou[:, :, None] * one_hot).sum((-2, -1)).masked_fill(~is_allowed, -1)
    return copy_to_device(torch.from_numpy(LEVEL_ASSIGNMENTS), iou.device)[totals.argmax(2)]


class _QueryTargets(NamedTuple):
    masks: Tensor  # (B, Q, P) bool
    groups: Tensor  # (B, Q, M) bool
    scores: Tensor  # (B, Q, len(MaskScore))
    weights: Tensor  # (B, Q)


@torch.no_grad()
def _build_query_targets(
    prediction: MaskPrediction, prompt_indices: Tensor, targets: HierarchyTargets, config: SegmenterLossConfig
) -> _QueryTargets:
    def gather_prompts(values: Tensor) -> Tensor:
        return values.gather(2, prompt_indices[:, None].expand(-1, LEVEL_COUNT, -1)).mT

    logits = prediction.stage_logits[-1].unflatten(1, (-1, MASKS_PER_PROMPT))
    level_masks = gather_prompts(targets.node_labels)[..., None] == targets.node_labels[:, None]
    context_groups = targets.group_labels[:, None, :, : prediction.group_logits.shape[2]]
    level_groups = gather_prompts(targets.group_labels)[..., None] == context_groups
    float_masks = level_masks.float()
    soft_iou = compute_pairwise_iou(logits.sigmoid(), float_masks)
    hard_iou = compute_pairwise_iou((logits > 0).float(), float_masks)

    sizes = float_masks.sum(3)
    is_partial = sizes < config.max_union_fraction * logits.shape[3]
    is_new_union = (sizes[..., 1:] > config.min_level_growth * sizes[..., :-1]) & is_partial[..., 1:]
    is_valid = torch.cat([torch.ones_like(is_new_union[..., :1]), is_new_union], -1)
    assigned_levels = assign_levels(soft_iou, is_valid)
    nearest_levels = soft_iou.masked_fill(~is_valid[:, :, None], -1).argmax(3)
    levels = torch.where(assigned_levels < 0, nearest_levels, assigned_levels)
    weights = torch.where(assigned_levels == 0, 1.0, config.union_weight)
    weights = weights.masked_fill(assigned_levels < 0, config.unassigned_weight)

    instance_iou = hard_iou[..., 0]
    min_iou, max_iou = config.match_iou_range
    scores = {
        MaskScore.INSTANCE_IOU: instance_iou,
        MaskScore.INSTANCE_MATCH: ((instance_iou - min_iou) / (max_iou - min_iou)).clamp(0, 1),
        MaskScore.REPEATED: gather_prompts(targets.is_repeated).gather(2, nearest_levels).float(),
        MaskScore.UNION_IOU: (hard_iou * is_partial[:, :, None]).amax(3).maximum(instance_iou),
    }

    def select_levels(masks: Tensor) -> Tensor:
        return masks.gather(2, levels[..., None].expand(-1, -1, -1, masks.shape[3])).flatten(1, 2)

    return _QueryTargets(
        masks=select_levels(level_masks),
        groups=select_levels(level_groups),
        scores=torch.stack([scores[column] for column in MaskScore], -1).flatten(1, 2),
        weights=weights.flatten(1),
    )


def compute_segmenter_losses(
    encoding: SegmenterEncoding,
    prediction: MaskPrediction,
    prompt_indices: Tensor,
    targets: HierarchyTargets,
    config: SegmenterLossConfig = DEFAULT_SEGMENTER_LOSS_CONFIG,
) -> dict[str, Tensor]:
    """Compute the losses of a batch. Call it outside autocast.

    Args:
        encoding: The encoder's output for B clouds.
        prediction: The decoder's output at `prompt_indices`.
        prompt_indices: (B, A) from `sample_prompts`.
        targets: The labels of the clouds.
        config: Weights and thresholds.

    Returns:
        A (B,) loss for each key of SEGMENTER_LOSS_WEIGHTS.
    """
    queries = _build_query_targets(prediction, prompt_indices, targets, config)
    stage_losses = torch.stack([compute_mask_loss(logits, queries.masks, config) for logits in prediction.stage_logits])
    mask_losses = config.intermediate_stage_weight * stage_losses[:-1].sum(0) + stage_losses[-1]
    group_losses = compute_mask_loss(prediction.group_logits, queries.groups, config)
    instances = targets.node_labels[:, 0].long()
    center_errors = compute_center_errors(encoding.centers, encoding.points, instances, config.center_extent_offset)
    point_weights = targets.prompt_weights / targets.prompt_weights.mean(1, keepdim=True)
    return {
        "mask": MASKS_PER_PROMPT * (queries.weights * mask_losses).mean(1),
        "score": cross_entropy(prediction.score_logits, queries.scores, reduction="none").mean((1, 2)),
        "group": MASKS_PER_PROMPT * (queries.weights * group_losses).mean(1),
        "center": (center_errors * point_weights).mean(1),
    }
