"""Tensor operations grouped by integer label."""

import torch
from torch import Tensor


def reduce_by_label(values: Tensor, labels: Tensor, label_count: int, reduction: str) -> Tensor:
    """Reduce (P, ...) values by their (P,) labels to (label_count, ...), with "mean", "amin" or "amax"."""
    indices = labels.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    output = values.new_zeros(label_count, *values.shape[1:])
    return output.scatter_reduce(0, indices, values, reduction, include_self=False)


def select_indices_by_label(labels: Tensor, label_count: int, sample_count: int) -> Tensor:
    """Return the (label_count, sample_count) indices of each label's first points, cycling where there are too few."""
    sizes = torch.bincount(labels, minlength=label_count)
    offsets = torch.arange(sample_count, device=labels.device) % sizes[:, None].clamp_min(1)
    return labels.argsort(stable=True)[(sizes.cumsum(0) - sizes)[:, None] + offsets]


def compute_label_mismatch(labels: Tensor) -> Tensor:
    """Return (S, S) whether each two of (S,) labels differ."""
    return labels[:, None] != labels


def count_points_sharing_label(labels: Tensor) -> Tensor:
    """Count, as float32, the points that have the label of each point. The (..., P) labels are below P.

    Unlike `bincount`, this does not synchronize with the device.
    """
    ones = torch.ones_like(labels, dtype=torch.float32)
    return torch.zeros_like(ones).scatter_add(-1, labels, ones).gather(-1, labels)
