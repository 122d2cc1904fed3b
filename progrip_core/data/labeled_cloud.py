"""Oriented point clouds with instance and part labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from progrip_core.models.point_ops import compute_progressive_order

MIN_INSTANCE_POINT_COUNT = 12  # An instance with fewer points is not a training target.


@dataclass(frozen=True)
class LabeledCloud:
    """P oriented float32 points with int64 labels."""

    points: Tensor  # (P, 3)
    normals: Tensor  # (P, 3)
    instance_labels: Tensor  # (P,)
    part_labels: Tensor  # (P,)
    occupancy_samples: Tensor | None = None  # (Q, 4) positions, and 1 where they are inside the shape.

    def __getitem__(self, index: Tensor | slice) -> "LabeledCloud":
        """Select points. All occupancy samples are kept."""
        return LabeledCloud(
            self.points[index],
            self.normals[index],
            self.instance_labels[index],
            self.part_labels[index],
            self.occupancy_samples,
        )

    def map_positions(self, transform: Callable[[Tensor], Tensor]) -> "LabeledCloud":
        """Apply `transform` to the points and to the positions of the occupancy samples, but not to the normals."""
        samples = self.occupancy_samples
        if samples is not None:
            samples = torch.cat([transform(samples[:, :3]), samples[:, 3:]], 1)
        return replace(self, points=transform(self.points), occupancy_samples=samples)


def shuffle_cloud(cloud: LabeledCloud) -> LabeledCloud:
    """Permute the points with torch's global generator."""
    return cloud[torch.randperm(len(cloud.points), device=cloud.points.device)]


def take_first_points(cloud: LabeledCloud, count: int) -> LabeledCloud:
    """Return exactly `count` points, repeating the cloud if it has fewer."""
    return cloud[torch.arange(count, device=cloud.points.device) % len(cloud.points)]


def stack_clouds(clouds: Sequence[LabeledCloud]) -> tuple[Tensor, Tensor]:
    """Return the points and the normals, both (B, P, 3), of B clouds of P points."""
    return torch.stack([cloud.points for cloud in clouds]), torch.stack([cloud.normals for cloud in clouds])


def concatenate_clouds(clouds: Sequence[LabeledCloud]) -> LabeledCloud:
    """Join clouds of P points with labels below P into one, in which their labels are disjoint and consecutive."""
    points, normals = stack_clouds(clouds)
    offset_labels = [
        torch.stack([cloud.instance_labels, cloud.part_labels]) + index * len(cloud.points)
        for index, cloud in enumerate(clouds)
    ]
    instance_labels, part_labels = (labels.unique(return_inverse=True)[1] for labels in torch.cat(offset_labels, 1))
    return LabeledCloud(points.flatten(0, 1), normals.flatten(0, 1), instance_labels, part_labels)


def normalize_and_order_cloud(cloud: LabeledCloud) -> LabeledCloud:
    """Center the cloud, scale its longest side to 1, and order it so that every prefix is evenly distributed."""
    lower, upper = cloud.points.aminmax(dim=0)
    cloud = cloud.map_positions(lambda positions: (positions - (lower + upper) / 2) / (upper - lower).max())
    return cloud[compute_progressive_order(cloud.points, cloud.normals)]
