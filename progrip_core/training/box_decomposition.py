"""The losses of stage 0, the unsupervised box decomposition of CubeSeg (Yang and Chen 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from progrip_core.data.labeled_cloud import LabeledCloud, stack_clouds
from progrip_core.models.decomposer import BoxDecomposer, BoxDecomposition, compute_squared_face_distances

DECOMPOSITION_LOSS_WEIGHTS = {"reconstruction": 1.0, "sparsity": 0.1, "existence": 0.01}
SPARSITY_EPSILON = 0.001  # Bounds the gradient of the square root for an empty box.


@dataclass(frozen=True)
class DecompositionLossConfig:
    """Thresholds of the stage 0 losses."""

    normal_offset_std: float = 0.05  # Points are offset along their normals, which penalizes misaligned box faces.
    min_box_point_fraction: float = 0.006  # A box with a smaller fraction of the points has existence target 0.


DEFAULT_DECOMPOSITION_LOSS_CONFIG = DecompositionLossConfig()


def compute_reconstruction_loss(assignments: Tensor, distances: Tensor) -> Tensor:
    """Return the mean point-to-box distance (B,), given soft assignments and distances, both (B, K, P)."""
    return (assignments * distances).sum(1).mean(1)


def compute_sparsity_loss(assignments: Tensor) -> Tensor:
    """Return the L0.5 norm (B,) of the boxes' point fractions, given soft assignments (B, K, P)."""
    return (assignments.mean(2) + SPARSITY_EPSILON).sqrt().mean(1).square()


def compute_decomposition_losses(
    decomposition: BoxDecomposition,
    points: Tensor,
    normals: Tensor,
    config: DecompositionLossConfig = DEFAULT_DECOMPOSITION_LOSS_CONFIG,
) -> dict[str, Tensor]:
    """Return the unweighted losses (B,) by name, for a decomposition of `points` with `normals`, both (B, P, 3)."""
    assignments = decomposition.assignments
    normal_offsets = config.normal_offset_std * torch.randn_like(points[:, None, None, :, 0])
    existence_targets = (assignments.mean(2) > config.min_box_point_fraction).float()
    distances = compute_squared_face_distances(decomposition.boxes, points, normals, normal_offsets)
    return {
        "reconstruction": compute_reconstruction_loss(assignments, distances),
        "sparsity": compute_sparsity_loss(assignments),
        "existence": binary_cross_entropy_with_logits(
            decomposition.existence, existence_targets, reduction="none"
        ).mean(1),
    }


def compute_decomposer_losses(decomposer: BoxDecomposer, clouds: list[LabeledCloud]) -> dict[str, Tensor]:
    """Run `decomposer` in float32 on B clouds of equal size, and return its losses (B,) by name."""
    points, normals = stack_clouds(clouds)
    with torch.autocast(points.device.type, enabled=False):
        return compute_decomposition_losses(decomposer(points, normals), points, normals)
