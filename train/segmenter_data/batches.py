"""Batches of samples on a device, with the augmentation that is drawn anew each time a sample is used."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.models.boxes import quaternion_vectors_to_matrices
from progrip_core.models.devices import copy_to_device, to_tensor_like
from progrip_core.training.segmenter_losses import HierarchyTargets
from train.segmenter_data.samples import SegmenterSample


@dataclass(frozen=True)
class CloudAugmentationConfig:
    """Random rotations and noise. Rotations are deviations of the vector part of a quaternion whose scalar is 1."""

    free_rotation_probability: float = 0.1  # Most inputs are nearly aligned with the axes.
    free_rotation_deviation: float = 1.0
    aligned_rotation_deviation: float = 0.006
    noisy_probability: float = 0.3  # A scan.
    clean_noise_factor: float = 0.25  # Of the noise on all other clouds.
    max_position_deviation: float = 0.0012  # Along the normal, as a fraction of the longest side.
    max_normal_deviation: float = 0.17


DEFAULT_CLOUD_AUGMENTATION_CONFIG = CloudAugmentationConfig()


def stack_samples(samples: Sequence[SegmenterSample], device: torch.device) -> tuple[Tensor, Tensor, HierarchyTargets]:
    """Return the (B, P, 3) points and normals of samples of one size, and their targets."""

    def stack_field(name: str) -> Tensor:
        return copy_to_device(torch.stack([torch.as_tensor(getattr(sample, name)) for sample in samples]), device)

    return stack_field("points"), stack_field("normals"), HierarchyTargets(*map(stack_field, HierarchyTargets._fields))


def augment_clouds(
    points: Tensor, normals: Tensor, config: CloudAugmentationConfig = DEFAULT_CLOUD_AUGMENTATION_CONFIG
) -> tuple[Tensor, Tensor]:
    """Apply a symmetry of the cube, a rotation and noise to (B, P, 3) points and normals, and normalize again."""
    batch_size = len(points)
    device = points.device
    is_free = torch.rand(batch_size, 1, device=device) < config.free_rotation_probability
    deviations = torch.where(is_free, config.free_rotation_deviation, config.aligned_rotation_deviation)
    rotations = quaternion_vectors_to_matrices(deviations * torch.randn(batch_size, 3, device=device))
    symmetries = to_tensor_like(BOX_SYMMETRIES, points)[
        torch.randint(len(BOX_SYMMETRIES), (batch_size,), device=device)
    ]
    points = points @ (rotations @ symmetries)
    normals = normals @ (rotations @ symmetries)

    is_noisy = torch.rand(batch_size, 1, 1, device=device) < config.noisy_probability
    noise = torch.rand(batch_size, 1, 1, device=device) * torch.where(is_noisy, 1.0, config.clean_noise_factor)
    points = points + config.max_position_deviation * noise * normals * torch.randn_like(points[..., :1])
    normals = normalize(normals + config.max_normal_deviation * noise * torch.randn_like(normals), dim=-1)
    lower, upper = points.aminmax(dim=1, keepdim=True)
    return (points - (lower + upper) / 2) / (upper - lower).amax(2, keepdim=True), normals
