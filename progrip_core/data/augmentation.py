"""Random augmentation of labeled point clouds."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn.functional import normalize

from progrip_core.data.labeled_cloud import LabeledCloud, normalize_and_order_cloud
from progrip_core.geometry.arrays import FloatArray


@dataclass(frozen=True)
class AugmentationConfig:
    """Distributions of the augmentations. Lengths are fractions of the shape's longest side."""

    crop_probability: float = 0.3  # Inference also encodes crops of large shapes.
    crop_fraction_range: tuple[float, float] = (0.35, 0.7)  # Of the points that a crop keeps.
    # Inference aligns a shape with its own axes but cannot tell which is up, so most rotations permute the axes.
    rotation_stds: tuple[float, ...] = (0.01, 1)  # Radians.
    rotation_probabilities: tuple[float, ...] = (0.88, 0.12)
    log_scale_std: float = 0.1  # Per axis.
    aligned_log_scale_std: float = 0.05  # Per axis, in `apply_random_scaling`.
    noise_levels: tuple[float, ...] = (0.2, 1)  # Upper bounds of the noise factor, for modeled and scanned meshes.
    position_noise_std: float = 0.0015
    normal_noise_std: float = 0.15


DEFAULT_AUGMENTATION_CONFIG = AugmentationConfig()


def augment_cloud(
    cloud: LabeledCloud, rng: np.random.Generator, config: AugmentationConfig = DEFAULT_AUGMENTATION_CONFIG
) -> LabeledCloud:
    """Randomly crop and perturb a shuffled cloud, and then normalize and order it."""
    if rng.random() < config.crop_probability:
        cloud = crop_cloud(cloud, rng.uniform(*config.crop_fraction_range))
    return normalize_and_order_cloud(perturb_cloud(cloud, rng, config))


def crop_cloud(cloud: LabeledCloud, fraction: float) -> LabeledCloud:
    """Keep the cube around the first point that contains `fraction` of the points."""
    distances = (cloud.points - cloud.points[0]).abs().amax(1)
    return cloud[(distances <= distances.quantile(fraction)).nonzero()[:, 0]]


def perturb_cloud(
    cloud: LabeledCloud, rng: np.random.Generator, config: AugmentationConfig = DEFAULT_AUGMENTATION_CONFIG
) -> LabeledCloud:
    """Apply a random rotation or reflection, an anisotropic scaling, and noise on the points and normals."""
    signed_permutation = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    rotation_vector = rng.normal(size=3) * rng.choice(config.rotation_stds, p=config.rotation_probabilities)
    rotation = signed_permutation @ Rotation.from_rotvec(rotation_vector).as_matrix()
    cloud = apply_linear_map(cloud, rotation * np.exp(rng.normal(0, config.log_scale_std, 3)))
    noise_factor = rng.choice(config.noise_levels) * rng.random()
    points = cloud.points + torch.randn_like(cloud.points) * config.position_noise_std * noise_factor
    normals = cloud.normals + torch.randn_like(points) * config.normal_noise_std * noise_factor
    return replace(cloud, points=points, normals=normalize(normals, dim=1))


def apply_random_scaling(
    cloud: LabeledCloud, rng: np.random.Generator, config: AugmentationConfig = DEFAULT_AUGMENTATION_CONFIG
) -> LabeledCloud:
    """Scale each axis without rotating. Networks with a global feature converge much faster on aligned shapes."""
    return apply_linear_map(cloud, np.diag(np.exp(rng.normal(0, config.aligned_log_scale_std, 3))))


def apply_linear_map(cloud: LabeledCloud, matrix: FloatArray) -> LabeledCloud:
    """Transform all positions by the invertible `matrix` (3, 3), and the normals by its inverse transpose."""
    normals = normalize(cloud.normals @ cloud.points.new_tensor(np.linalg.inv(matrix)), dim=1)
    return replace(cloud.map_positions(lambda positions: positions @ positions.new_tensor(matrix.T)), normals=normals)
