"""Shapes packed along their last axis, 8 cells to a byte with the lowest bit first."""

import torch
from torch import Tensor

VOXEL_RESOLUTION = 32  # A column of voxels is one 32-bit word.
VOXEL_GRID_SHAPE = (VOXEL_RESOLUTION,) * 3
_BYTE_BITS = (torch.arange(256)[:, None] >> torch.arange(8) & 1).bool().view(torch.int64)[:, 0]


def unpack_bits(packed: Tensor) -> Tensor:
    """Unpack uint8 masks (..., B) to bool cells (..., 8 B)."""
    words = _BYTE_BITS.to(packed.device).index_select(0, packed.flatten().int())
    return words.view(packed.shape).view(torch.bool)


def convert_to_voxel_range(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Return the start and end indices of the voxels whose centers lie in [`lower`, `upper`)."""
    starts, ends = ((bound - 0.5).ceil().clamp(0, VOXEL_RESOLUTION).long() for bound in (lower, upper))
    return starts, torch.maximum(starts, ends)


def pack_columns(starts: Tensor, ends: Tensor) -> Tensor:
    """Return the uint8 masks (..., 4) of voxel columns that are occupied from `starts` to before `ends` (...,)."""
    return ((1 << ends) - (1 << starts)).int()[..., None].view(torch.uint8)


def rasterize_boxes(planes: Tensor) -> Tensor:
    """Return the uint8 masks (N, 32, 32, 4) of boxes, given their lower and upper `planes` (N, 3, 2) from 0 to 32."""
    indices = torch.arange(VOXEL_RESOLUTION, device=planes.device)
    is_in_x, is_in_y = ((planes[:, :2, :1] <= indices) & (indices < planes[:, :2, 1:])).int().unbind(1)
    columns = pack_columns(planes[:, 2, 0], planes[:, 2, 1]).view(torch.int32)
    return ((columns * is_in_x)[:, :, None] * is_in_y[:, None])[..., None].view(torch.uint8)
