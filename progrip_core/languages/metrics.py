"""The reconstruction metrics: IoU for voxels, and the Chamfer distance between outlines for images."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Metric:
    """An error to minimize, and the score under which it is reported."""

    name: str
    compute_errors: Callable[[Tensor, Tensor], Tensor]  # Two batches of shapes to errors (N,), 0 if they are equal.
    convert_to_score: Callable[[float], float]


def count_cells(shapes: Tensor) -> Tensor:
    """Count the occupied cells (N,) of bool shapes (N, ...) whose sides are multiples of 8."""
    # Summing bools directly converts each one to int64. Adding 8 bytes per word is over 10 times faster.
    words = shapes.contiguous().flatten(1).view(torch.int64)
    partial_counts = words.unflatten(1, (-1, 8)).sum(2)
    return (partial_counts * 0x0101010101010101 >> 56).sum(1)  # The top byte of the product is the sum of all bytes.


def compute_iou(shapes: Tensor, others: Tensor) -> Tensor:
    """Return the intersection over union (N,) of bool shapes (N, ...). It is 0 for two empty shapes."""
    first, second = shapes.view(torch.uint8), others.view(torch.uint8)
    return count_cells(first & second) / count_cells(first | second).clamp_min(1)


def extract_outlines(images: Tensor) -> Tensor:
    """Return the occupied pixels (N, H, W) that have an empty or missing 4-neighbor."""
    padded = pad(images.view(torch.uint8), (1, 1, 1, 1))
    interior = padded[:, :-2, 1:-1] & padded[:, 2:, 1:-1] & padded[:, 1:-1, :-2] & padded[:, 1:-1, 2:]
    return (padded[:, 1:-1, 1:-1] & ~interior).view(torch.bool)


def compute_chamfer_distance(images: Tensor, others: Tensor) -> Tensor:
    """Return the mean of both directed mean distances (N,) between the outlines, in pixels.

    Images are (N, H, W) with sides of at most 64. The distance to an empty image is H.
    """
    first, second = extract_outlines(images), extract_outlines(others)
    distances = (_compute_directed_distance(first, second) + _compute_directed_distance(second, first)) / 2
    return distances.nan_to_num(images.shape[1])


def _compute_directed_distance(sources: Tensor, targets: Tensor) -> Tensor:
    """Return the mean distance (N,) from source pixels to their nearest target pixel, or NaN without a source."""
    _, height, width = targets.shape
    vertical_distances = (1 - targets.view(torch.uint8)) * (height + width)
    for step in (1 << power for power in range((height - 1).bit_length())):
        below, above = vertical_distances[:, step:], vertical_distances[:, :-step]
        torch.minimum(below, above + step, out=below)
        torch.minimum(above, below + step, out=above)
    image_indices, rows, columns = sources.nonzero(as_tuple=True)
    offsets = torch.arange(width, dtype=torch.int16, device=sources.device)
    row_distances = vertical_distances.flatten(0, 1).index_select(0, image_indices * height + rows).short()
    horizontal_squares = (offsets[:, None] - offsets).square().index_select(0, columns)
    distances = (row_distances * row_distances + horizontal_squares).amin(1).float().sqrt()
    return distances.new_zeros(len(sources)).index_add(0, image_indices, distances) / count_cells(sources)


IOU = Metric("iou", lambda shapes, others: 1 - compute_iou(shapes, others), lambda error: 1 - error)
CHAMFER_DISTANCE = Metric("distance", compute_chamfer_distance, lambda error: error)
