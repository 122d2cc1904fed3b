"""Axis-aligned boxes on the voxel grid: random ones, and the one with the highest sum of a field of gains."""

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from progrip_core.geometry.arrays import IntArray
from progrip_core.languages.bitmasks import VOXEL_RESOLUTION

MIN_PLANE = 1
MAX_PLANE = 31
SEED_COUNT = 24
SWEEP_COUNT = 2
MAX_THIN_LENGTH = 4


def sample_bounding_size(rng: np.random.Generator) -> IntArray:
    """Draw the even side lengths (3,) of a normalized shape's bounding box, the longest of which spans all planes."""
    size = 2 * rng.integers(4, 16, 3)
    size[rng.integers(3)] = MAX_PLANE - MIN_PLANE
    return size


def sample_boxes(size: IntArray, group_count: int, group_size: int, rng: np.random.Generator) -> IntArray:
    """Draw boxes (N, 3, 2) in the centered box of `size` (3,). Each side is thin, full or of any length.

    Each of `group_count` groups is sorted from large to small, because a canonical order is easier to learn.
    """
    length_modes, position_modes, length_fractions, position_fractions = rng.random((4, group_count, group_size, 3))
    max_lengths = np.where(length_modes < 0.3, np.minimum(size, MAX_THIN_LENGTH), size)
    lengths = np.where(length_modes > 0.75, size, 1 + (length_fractions * max_lengths).astype(np.int64))
    lengths = np.take_along_axis(lengths, np.argsort(-lengths.prod(2, keepdims=True), 1), 1)
    is_aligned = position_modes < 0.5  # With the start, the middle or the end.
    position_fractions = np.where(is_aligned, np.floor(3 * position_fractions) / 2, position_fractions)
    starts = (VOXEL_RESOLUTION - size) // 2 + np.rint(position_fractions * (size - lengths)).astype(np.int64)
    return np.stack([starts, starts + lengths], -1).reshape(-1, 3, 2)


def find_best_box(gains: Tensor, rng: np.random.Generator, initial: IntArray | None = None) -> IntArray:
    """Maximize the sum of `gains` (32, 32, 32) over a box, by coordinate ascent on a summed-volume table.

    Args:
        gains: The gain of covering each voxel.
        rng: Chooses the seed voxels and the order of the axes.
        initial: The planes of one more box to start from, (3, 2) or (6,).

    Returns:
        The lower and upper plane on each axis (3, 2), from MIN_PLANE to MAX_PLANE.
    """
    inner_gains = gains[MIN_PLANE:MAX_PLANE, MIN_PLANE:MAX_PLANE, MIN_PLANE:MAX_PLANE]
    table = pad(inner_gains.cumsum(0).cumsum(1).cumsum(2), (1, 0) * 3).numpy()
    positive_indices = np.flatnonzero(inner_gains.numpy() > 0)
    seeds = rng.choice(positive_indices if len(positive_indices) else inner_gains.numel(), SEED_COUNT)
    boxes = np.stack(np.unravel_index(seeds, inner_gains.shape), 1)[:, :, None] + np.arange(2)
    if initial is not None:
        boxes[0] = initial.reshape(3, 2).clip(MIN_PLANE, MAX_PLANE) - MIN_PLANE
    plane_indices = np.arange(len(table))
    totals = np.zeros(SEED_COUNT)
    for axis in np.tile(rng.permutation(3), SWEEP_COUNT):
        first, second = (boxes[:, other] for other in range(3) if other != axis)
        corners = np.moveaxis(table, axis, 2)[first[:, :, None], second[:, None]]
        prefix_sums = corners[:, 1, 1] - corners[:, 0, 1] - corners[:, 1, 0] + corners[:, 0, 0]
        # The maximum subarray. Ties give the shortest interval, so that a box does not grow where nothing is gained.
        sums = (prefix_sums[:, 1:] - np.minimum.accumulate(prefix_sums, 1)[:, :-1]).round(2)
        ends = sums.argmax(1) + 1
        start_sums = np.where(plane_indices < ends[:, None], prefix_sums.round(2), np.inf)
        boxes[:, axis] = np.stack([plane_indices[-1] - start_sums[:, ::-1].argmin(1), ends], 1)
        totals = sums.max(1)
    return boxes[totals.argmax()] + MIN_PLANE
