"""The paper's losses (section 4). A box has 48 symmetries, so each term takes the minimum over them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.models.boxes import OrientedBoxes, concatenate_boxes
from progrip_core.models.devices import copy_to_device, to_tensor_like
from progrip_core.models.point_ops import gather_rows

PROBABILITY_EPSILON = 1e-4  # keeps the logarithm of an occupancy finite


@dataclass(frozen=True)
class MatchingConfig:
    """The weights of equation 6, with the paper's values."""

    scale_weight: float = 1.0
    vertex_weight: float = 0.2
    existence_weight: float = 0.8


DEFAULT_MATCHING_CONFIG = MatchingConfig()


def compute_scale_loss(scales: Tensor, target_scales: Tensor) -> Tensor:
    """Equation 3: one minus the IoU of concentric axis-aligned boxes with (..., 3) half extents."""
    intersection = torch.minimum(scales, target_scales).prod(-1)
    return 1 - intersection / (scales.prod(-1) + target_scales.prod(-1) - intersection)


def compute_vertex_loss(corners: Tensor, target_corners: Tensor) -> Tensor:
    """Equation 4: the L1 distance between the (..., 8, 3) corners of two posed boxes."""
    return (corners - target_corners).abs().sum((-2, -1))


def compute_existence_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Equation 5: the elementwise cross-entropy of existence logits with targets of 0 or 1."""
    return binary_cross_entropy_with_logits(logits, targets, reduction="none")


def expand_box_symmetries(boxes: OrientedBoxes) -> OrientedBoxes:
    """Return (K * 48,) boxes: each of K boxes under every permutation and sign of its axes."""
    symmetries = to_tensor_like(BOX_SYMMETRIES, boxes.scales)
    return OrientedBoxes(
        torch.einsum("ka,fab->kfb", boxes.scales, symmetries.abs()).flatten(0, 1),
        boxes.centers.repeat_interleave(len(symmetries), 0),
        (boxes.axes[:, None] @ symmetries).flatten(0, 1),
    )


def _flatten_boxes(boxes: OrientedBoxes) -> Tensor:
    """Return (K, 27) rows of half extents and corners."""
    return torch.cat([boxes.scales, boxes.compute_corners().flatten(1)], 1)


@torch.no_grad()
def compute_matching_costs(
    boxes: Tensor, existence: Tensor, targets: Tensor, config: MatchingConfig = DEFAULT_MATCHING_CONFIG
) -> tuple[Tensor, Tensor]:
    """Compute the cost of matching each predicted box of one shape to each target.

    Args:
        boxes: (S, 27) half extents and corners.
        existence: (S,) logits.
        targets: (T * 48, 27) half extents and corners under each symmetry.
        config: The weights of the terms.

    Returns:
        (S, T) costs, and the (S, T) symmetry of the target that attains each.
    """
    costs = config.scale_weight * compute_scale_loss(boxes[:, None, :3], targets[:, :3])
    costs += config.vertex_weight * torch.cdist(boxes[:, 3:], targets[:, 3:], p=1)
    costs, symmetries = costs.unflatten(1, (-1, len(BOX_SYMMETRIES))).min(2)
    # Padding the targets with empty boxes is equivalent to charging for existence relative to absence.
    return costs - config.existence_weight * existence[:, None], symmetries


def solve_hungarian_matching(tables: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Solve the assignment of each shape's `compute_matching_costs`, with one transfer to the host.

    Returns:
        (3, match_count) int64 indices of the shape, the box and the symmetry-expanded target. The last two count
        through all shapes.
    """
    packed = torch.stack([torch.cat([table.flatten() for table in column]) for column in zip(*tables, strict=True)])
    host_tables = packed.nan_to_num(0, 0, 0).cpu().split([costs.numel() for costs, _ in tables], 1)
    matches = []
    box_offset = 0
    target_offset = 0
    for shape_index, host_table in enumerate(host_tables):
        box_count, target_count = tables[shape_index][0].shape
        costs, symmetries = host_table.numpy().reshape(2, box_count, target_count)
        rows, columns = linear_sum_assignment(costs)
        targets = (target_offset + columns) * len(BOX_SYMMETRIES) + symmetries[rows, columns].astype(np.int64)
        matches.append(np.stack([np.full_like(rows, shape_index), box_offset + rows, targets]))
        box_offset += box_count
        target_offset += target_count
    return copy_to_device(torch.from_numpy(np.hstack(matches)), packed.device)


def compute_matching_losses(
    boxes: OrientedBoxes,
    existence: Tensor,
    box_counts: list[int],
    targets: Sequence[OrientedBoxes],
    config: MatchingConfig = DEFAULT_MATCHING_CONFIG,
) -> Tensor:
    """Equation 6: the loss of each of B shapes under its optimal assignment.

    Args:
        boxes: (S,) the predicted boxes of all shapes, concatenated.
        existence: (S,) logits.
        box_counts: The number of predicted boxes of each shape.
        targets: The target boxes of each shape.
        config: The weights of the terms.

    Returns:
        (B,) losses.
    """
    predicted = _flatten_boxes(boxes)
    expected = _flatten_boxes(expand_box_symmetries(concatenate_boxes(targets)))
    target_counts = [len(target.scales) * len(BOX_SYMMETRIES) for target in targets]
    shapes = zip(predicted.split(box_counts), existence.split(box_counts), expected.split(target_counts), strict=True)
    shape_indices, rows, columns = solve_hungarian_matching(
        [compute_matching_costs(*shape, config) for shape in shapes]
    )

    predicted = gather_rows(predicted, rows).unflatten(1, (-1, 3))
    expected = gather_rows(expected, columns).unflatten(1, (-1, 3))
    scale_losses = config.scale_weight * compute_scale_loss(predicted[:, 0], expected[:, 0])
    vertex_losses = config.vertex_weight * compute_vertex_loss(predicted[:, 1:], expected[:, 1:])
    box_losses = scale_losses + vertex_losses
    is_matched = torch.zeros_like(existence).index_fill(0, rows, 1)
    existence_losses = config.existence_weight * compute_existence_loss(existence, is_matched)
    existence_totals = torch.stack([losses.sum() for losses in existence_losses.split(box_counts)])
    return existence_totals.index_add(0, shape_indices, box_losses)


def compute_occupancy_loss(occupancy: Tensor, targets: Tensor) -> Tensor:
    """Equation 7, averaged over the last axis. A target is 1 inside, 0 outside and 0.5 on the surface."""
    probabilities = PROBABILITY_EPSILON + (1 - 2 * PROBABILITY_EPSILON) * occupancy
    return binary_cross_entropy(probabilities, targets, reduction="none").mean(-1)


def compute_center_errors(centers: Tensor, points: Tensor, instance_labels: Tensor, extent_offset: float) -> Tensor:
    """Measure each point's vote against the center of its instance's axis-aligned bounding box.

    Args:
        centers: (B, P, 3) votes.
        points: (B, P, 3) positions.
        instance_labels: (B, P) int64 labels below P.
        extent_offset: Added to the box's extents, by which the errors are divided.

    Returns:
        (B, P) L1 errors.
    """
    indices = instance_labels[..., None].expand_as(points)
    lower = points.scatter_reduce(1, indices, points, "amin", include_self=False).gather(1, indices)
    upper = points.scatter_reduce(1, indices, points, "amax", include_self=False).gather(1, indices)
    return ((centers - (lower + upper) / 2).abs() / (upper - lower + extent_offset)).sum(2)
