"""The occupancy decoder that all parts share, and the execution of a program (paper, section 3.2)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from progrip_core.models.boxes import CORNER_SIGNS, OrientedBoxes
from progrip_core.models.devices import to_tensor_like
from progrip_core.models.point_ops import gather_rows

# A latent z is a small grid of features over its part's box. Extents are in local coordinates, where the box ends at 1.
LATENT_CHANNELS = 3
LATENT_RESOLUTION = 9
LATENT_GRID_EXTENT = 1.1  # beyond the grid a part is empty
MAX_PART_EXTENT = 1.04  # parts are clipped here, so that a long bar has sharp ends on a coarse grid
CLIPPING_SLOPE = 80  # logits per unit of local distance from that boundary
EMPTY_LOGIT = -20.0  # the logit of empty space


def create_grid_points(resolution: int, extent: float | None, device: torch.device) -> Tensor:
    """Return the (resolution³, 3) nodes of a grid from `-extent` to `extent`, in the order of a flattened latent.

    An `extent` of None is LATENT_GRID_EXTENT.
    """
    coordinates = torch.linspace(-1, 1, resolution, device=device) * (extent or LATENT_GRID_EXTENT)
    return torch.cartesian_prod(coordinates, coordinates, coordinates)


def resample_latent(latent: Tensor, resolution: int) -> Tensor:
    """Interpolate a (C, n, n, n) latent to `resolution` nodes on each axis. From 9 nodes to 17 or 33 it is exact."""
    return functional.interpolate(latent[None], [resolution] * 3, mode="trilinear", align_corners=True)[0]


class LatentTable:
    """The latents of all parts, with one row for each grid node."""

    def __init__(self, latents: Sequence[Tensor] | Tensor) -> None:
        """Store (LATENT_CHANNELS, n, n, n) latents. The resolution n may differ from part to part."""
        self.rows = torch.cat([latent.flatten(1).T for latent in latents])
        self.resolutions = torch.tensor([latent.shape[-1] for latent in latents], device=self.rows.device)
        self.first_rows = (self.resolutions**3).cumsum(0) - self.resolutions**3

    def compute_trilinear_stencil(self, parts: Tensor, local_points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (Q, 8) row indices and weights that interpolate (Q,) parts at (Q, 3) local points."""
        resolutions = self.resolutions[parts][:, None]
        positions = (local_points / LATENT_GRID_EXTENT + 1).clamp(0, 2 - 1e-5) / 2 * (resolutions - 1)
        cells = positions.detach().long()
        strides = torch.cat([resolutions**2, resolutions, torch.ones_like(resolutions)], 1)
        corner_offsets = (strides.float() @ to_tensor_like(CORNER_SIGNS.T > 0, local_points)).long()
        x, y, z = torch.stack([cells + 1 - positions, positions - cells], -1).unbind(1)
        weights = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None]).flatten(1)
        return (self.first_rows[parts] + (cells * strides).sum(1))[:, None] + corner_offsets, weights

    def interpolate_features(self, parts: Tensor, local_points: Tensor) -> Tensor:
        """Return the (Q, LATENT_CHANNELS) features of (Q,) parts at (Q, 3) local points."""
        row_indices, weights = self.compute_trilinear_stencil(parts, local_points)
        return (weights[:, None] @ gather_rows(self.rows, row_indices))[:, 0]


class OccupancyDecoder(nn.Module):
    """P(x | z) as a logit, from the features of z at x. Its ReLUs form the creases that a grid alone would round."""

    def __init__(self) -> None:
        """Create the layers. Their names are hashed into the fingerprint of every saved latent."""
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(LATENT_CHANNELS + 3, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1)
        )

    def forward(self, features: Tensor, local_points: Tensor) -> Tensor:
        """Return (...) logits from (..., LATENT_CHANNELS) features at (..., 3) local points."""
        logits = self.compute_unclipped_logits(features, local_points)
        return torch.minimum(logits, CLIPPING_SLOPE * (MAX_PART_EXTENT - local_points.abs().amax(-1)))

    def compute_unclipped_logits(self, features: Tensor, local_points: Tensor) -> Tensor:
        """Return the logits of `forward` without the clipping at MAX_PART_EXTENT."""
        return 4 * (self.layers(torch.cat([features, local_points.abs()], -1))[..., 0] + features[..., 0])


def decode_latents(decoder: Callable[[Tensor, Tensor], Tensor], latents: Tensor, local_points: Tensor) -> Tensor:
    """Return the (N, Q) occupancy logits of (N, C, n, n, n) latents at (N, Q, 3) local points."""
    grid = (local_points / LATENT_GRID_EXTENT).flip(-1)[:, None, None]
    features = functional.grid_sample(latents, grid, align_corners=True)
    return decoder(features[:, :, 0, 0].mT, local_points)


def compute_program_occupancy(
    decoder: OccupancyDecoder,
    latents: LatentTable,
    parts: Tensor,
    boxes: OrientedBoxes,
    existence: Tensor,
    queries: Tensor,
    shape_indices: Tensor | None = None,
) -> Tensor:
    """Equations 1 and 2: the occupancy of the union of S instances.

    Args:
        decoder: The shared occupancy decoder.
        latents: The latent of each part.
        parts: (S,) the part of each instance.
        boxes: (S,) the box of each instance.
        existence: (S,) 0 or 1 in execution, and a probability in training.
        queries: (Q, 3) points, or (B, Q, 3) with `shape_indices`.
        shape_indices: (S,) the shape of the batch that each instance belongs to.

    Returns:
        (Q,) or (B, Q) probabilities.
    """
    query_count = queries.shape[-2]
    local_points = boxes.to_local(queries if shape_indices is None else queries[shape_indices])
    is_on_grid = local_points.detach().abs().amax(-1) < LATENT_GRID_EXTENT
    instances, query_indices = is_on_grid.nonzero(as_tuple=True)
    local_points = gather_rows(local_points.flatten(0, 1), instances * query_count + query_indices)
    instance_existence = gather_rows(existence, instances)
    logits = decoder(latents.interpolate_features(parts[instances], local_points), local_points)
    probabilities = instance_existence * logits.clamp_min(EMPTY_LOGIT).sigmoid()

    if shape_indices is not None:
        query_indices = shape_indices[instances] * query_count + query_indices
    union = torch.zeros_like(queries[..., 0])
    return union.flatten().scatter_reduce(0, query_indices, probabilities, "amax").view_as(union)
