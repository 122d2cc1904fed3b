"""Oriented bounding boxes on tensors."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import normalize

from progrip_core.models.devices import to_tensor_like
from progrip_core.models.label_ops import reduce_by_label

CORNER_SIGNS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
MIN_HALF_EXTENT = 0.004  # of a shape's longest side, so that a planar patch still has a box
WORLD_AXES_VOLUME_FACTOR = 0.85  # the world's axes win a near tie
# Principal axes are arbitrary across a square leg or along a square top, so these rotations of them are tried too.
_CANDIDATE_ROTATIONS = Rotation.from_rotvec(
    [np.radians(degrees) * np.eye(3)[axis] for axis in (0, 2) for degrees in range(0, 90, 10)]
).as_matrix()


@dataclass(frozen=True)
class OrientedBoxes:
    """K oriented boxes. A batch has an additional leading axis."""

    scales: Tensor  # (K, 3) half extents
    centers: Tensor  # (K, 3)
    axes: Tensor  # (K, 3, 3) in columns; a negative determinant is a reflection

    def __getitem__(self, index: Tensor | int | slice) -> "OrientedBoxes":
        """Index the leading axis."""
        return OrientedBoxes(self.scales[index], self.centers[index], self.axes[index])

    def compute_corners(self) -> Tensor:
        """Return the (K, 8, 3) corners, in the order of CORNER_SIGNS."""
        local_corners = to_tensor_like(CORNER_SIGNS, self.scales) * self.scales[:, None]
        return self.centers[:, None] + local_corners @ self.axes.mT

    def to_local(self, points: Tensor) -> Tensor:
        """Map (K, P, 3) or (P, 3) points to the (K, P, 3) coordinates R⁻¹(x - t) / s, in which a box spans -1 to 1."""
        return (points - self.centers[:, None]) @ self.axes / self.scales[:, None]

    def flatten_batch(self) -> "OrientedBoxes":
        """Merge the two leading axes of a batch."""
        return OrientedBoxes(self.scales.flatten(0, 1), self.centers.flatten(0, 1), self.axes.flatten(0, 1))


def concatenate_boxes(box_sets: Sequence[OrientedBoxes]) -> OrientedBoxes:
    """Concatenate sets of boxes along their leading axis."""
    return OrientedBoxes(
        torch.cat([boxes.scales for boxes in box_sets]),
        torch.cat([boxes.centers for boxes in box_sets]),
        torch.cat([boxes.axes for boxes in box_sets]),
    )


def fit_oriented_boxes(points: Tensor, labels: Tensor, count: int) -> OrientedBoxes:
    """Fit a tight box to the points of each label.

    Args:
        points: (P, 3) positions.
        labels: (P,) int64 labels below `count`.
        count: Number of boxes.

    Returns:
        Right-handed boxes whose extents are in ascending order.
    """
    offsets = points - reduce_by_label(points, labels, count, "mean")[labels]
    covariances = reduce_by_label(offsets[:, :, None] * offsets[:, None], labels, count, "mean")
    principal_axes = torch.linalg.eigh(covariances.cpu()).eigenvectors.to(points.device)  # MPS has no eigh
    world_axes = torch.eye(3, device=points.device).expand(count, 1, 3, 3)
    frames = torch.cat([world_axes, principal_axes[:, None] @ to_tensor_like(_CANDIDATE_ROTATIONS, points)], 1)

    projections = (points[:, None] @ frames.transpose(1, 2).flatten(2)[labels]).view(len(points), -1, 3)
    lower = reduce_by_label(projections, labels, count, "amin")
    upper = reduce_by_label(projections, labels, count, "amax")
    half_extents = ((upper - lower) / 2).clamp_min(MIN_HALF_EXTENT)
    volume_factors = points.new_tensor([WORLD_AXES_VOLUME_FACTOR] + [1] * len(_CANDIDATE_ROTATIONS))
    best = torch.arange(count, device=points.device), (half_extents.prod(-1) * volume_factors).argmin(1)

    scales, axis_order = half_extents[best].sort(dim=1)
    centers = (frames[best] @ (lower + upper)[best][..., None])[..., 0] / 2
    axes = frames[best].gather(2, axis_order[:, None].expand(-1, 3, -1))
    return OrientedBoxes(scales, centers, axes * torch.linalg.det(axes).sign()[:, None, None])


def quaternion_vectors_to_matrices(vectors: Tensor) -> Tensor:
    """Return (K, 3, 3) rotations from the (K, 3) vector parts of unnormalized quaternions whose scalar part is 1."""
    scalar, vector = normalize(torch.cat([torch.ones_like(vectors[:, :1]), vectors], 1), dim=1).split([1, 3], 1)
    identity = torch.eye(3, device=vectors.device)
    skew = torch.linalg.cross(identity.expand(len(vector), 3, 3), vector[:, None].expand(-1, 3, -1))
    return identity + 2 * scalar[..., None] * skew + 2 * skew @ skew
