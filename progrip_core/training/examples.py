"""Training examples and their box and occupancy targets."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from progrip_core.data.labeled_cloud import MIN_INSTANCE_POINT_COUNT, LabeledCloud, take_first_points
from progrip_core.models.boxes import OrientedBoxes, fit_oriented_boxes
from progrip_core.models.label_ops import count_points_sharing_label
from progrip_core.models.point_ops import estimate_signed_distances

SURFACE_OCCUPANCY = 0.5


@dataclass(frozen=True)
class OccupancySamplingConfig:
    """The distribution of occupancy queries. Lengths are fractions of the shape's longest side."""

    samples_per_group: int = 600  # The groups: uniform, along the normal, near, far, and on the surface.
    surface_point_count: int = 7200  # The leading points, around which queries lie. They oversample thin parts.
    box_padding: float = 0.05  # Uniform queries must also cover the space just outside the bounding box.
    normal_offset_std: float = 0.004  # Resolves the two sides of thin plates.
    near_offset_std: float = 0.008
    far_offset_std: float = 0.025


DEFAULT_OCCUPANCY_SAMPLING_CONFIG = OccupancySamplingConfig()


@dataclass(frozen=True)
class TrainingExample:
    """An encoder input with the targets of its stage and of the earlier stages. It is created on the CPU."""

    cloud: LabeledCloud
    boxes: OrientedBoxes | None  # Targets of the matching loss.
    samples: Tensor | None  # (Q, 4) positions and their occupancy.


def create_training_example(
    cloud: LabeledCloud,
    stage: str,
    point_count: int,
    config: OccupancySamplingConfig = DEFAULT_OCCUPANCY_SAMPLING_CONFIG,
) -> TrainingExample:
    """Subsample a cloud and compute its targets.

    Args:
        cloud: Output of `normalize_and_order_cloud`.
        stage: "segments", "matching" or "occupancy".
        point_count: Number of points that the encoder reads.
        config: Distribution of the occupancy queries.
    """
    encoder_input = take_first_points(cloud, point_count)
    encoder_input = replace(
        encoder_input,
        instance_labels=encoder_input.instance_labels.unique(return_inverse=True)[1],
        part_labels=encoder_input.part_labels.unique(return_inverse=True)[1],
        occupancy_samples=None,
    )
    boxes = None if stage == "segments" else fit_target_boxes(encoder_input)
    samples = sample_occupancy_targets(cloud, config) if stage == "occupancy" else None
    return TrainingExample(encoder_input, boxes, samples)


def fit_target_boxes(cloud: LabeledCloud) -> OrientedBoxes:
    """Fit a box to each instance that has enough points, and always to the largest."""
    instance_sizes = count_points_sharing_label(cloud.instance_labels)
    min_size = instance_sizes.max().clamp_max(MIN_INSTANCE_POINT_COUNT // 2)
    visible = cloud[instance_sizes >= min_size]
    instances, labels = visible.instance_labels.unique(return_inverse=True)
    return fit_oriented_boxes(visible.points, labels, len(instances))


def sample_occupancy_targets(
    cloud: LabeledCloud, config: OccupancySamplingConfig = DEFAULT_OCCUPANCY_SAMPLING_CONFIG
) -> Tensor:
    """Sample queries in the padded bounding box, near the surface and on it.

    Returns:
        float32 (5 * config.samples_per_group, 4): positions and their occupancy. The uniform group comes first.
    """
    count = config.samples_per_group
    padding = config.box_padding
    lower, upper = cloud.points.aminmax(dim=0)
    indices = torch.randint(min(len(cloud.points), config.surface_point_count), (4, count), device=lower.device)
    surface, along_normal, near, far = cloud.points[indices]
    uniform = lower - padding + torch.rand_like(surface) * (upper - lower + 2 * padding)
    along_normal = along_normal + (
        cloud.normals[indices[1]] * config.normal_offset_std * torch.randn_like(surface[:, :1])
    )
    near = near + config.near_offset_std * torch.randn_like(surface)
    far = far + config.far_offset_std * torch.randn_like(surface)

    off_surface = torch.cat([uniform, along_normal, near, far])
    is_inside = estimate_signed_distances(off_surface, cloud.points, cloud.normals)[0] < 0
    occupancy = torch.cat([is_inside.float(), torch.full_like(surface[:, 0], SURFACE_OCCUPANCY)])
    samples = torch.column_stack([torch.cat([off_surface, surface]), occupancy])

    # Far from the surface, stored occupancy is more reliable than the sign estimated from the nearest normals.
    if cloud.occupancy_samples is not None:
        stored_indices = torch.randint(len(cloud.occupancy_samples), (4 * count,), device=lower.device)
        stored = cloud.occupancy_samples[stored_indices]
        is_in_box = ((stored[:, :3] > lower - padding) & (stored[:, :3] < upper + padding)).all(1)
        stored = stored[is_in_box][:count]
        samples[: len(stored)] = stored
    return samples
