"""Samplers of training clouds: unlabeled for stage 0, and labeled by its box decomposition for the later stages."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from progrip_core.data.dataset import ShapeDataset
from progrip_core.data.labeled_cloud import (
    MIN_INSTANCE_POINT_COUNT,
    LabeledCloud,
    normalize_and_order_cloud,
    shuffle_cloud,
)
from progrip_core.data.readers import PreparedShape
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.boxes import BOX_ROTATIONS
from progrip_core.geometry.labels import label_connected_components
from progrip_core.geometry.point_cloud import estimate_manhattan_axes
from progrip_core.models.boxes import MIN_HALF_EXTENT
from progrip_core.models.decomposer import BoxDecomposer
from progrip_core.models.generator import group_segments
from progrip_core.models.label_ops import reduce_by_label
from progrip_core.models.point_ops import find_nearest_neighbors, gather_rows
from progrip_core.models.tensor_file import TensorFileFormat
from progrip_core.training.box_decomposition import DecompositionLossConfig

PSEUDO_LABEL_FORMAT = TensorFileFormat("progrip-pieces", "1", "pseudo-labels", "Remove it to recompute them")


@dataclass(frozen=True)
class PseudoLabelConfig:
    """Thresholds for deriving clouds and their labels from prepared shapes."""

    point_count: int = 12_000  # Leaves enough points for the encoder after a random crop.
    axis_point_count: int = 500  # Points from which the shape's Manhattan axes are estimated.
    decomposer_iteration_count: int = 2
    neighbor_count: int = 12  # Degree of the graph for smoothing and connected components.
    smoothing_iteration_count: int = 2  # Without smoothing, each side of a thin bar may select another box.
    min_instance_fraction: float = DecompositionLossConfig.min_box_point_fraction / 2  # A box may hold two instances.
    max_log_size_difference: float = 0.17  # Between two instances of a part, in each of their lengths.


DEFAULT_PSEUDO_LABEL_CONFIG = PseudoLabelConfig()


@dataclass(frozen=True)
class UnlabeledCloudSampler:
    """Samples shapes as clouds whose labels are all 0."""

    shapes: ShapeDataset
    config: PseudoLabelConfig = field(default=DEFAULT_PSEUDO_LABEL_CONFIG, kw_only=True)
    _axes_by_index: dict[int, FloatArray] = field(default_factory=dict, init=False)

    def __call__(self, rng: np.random.Generator) -> LabeledCloud:
        """Return the shuffled cloud of a random shape."""
        return shuffle_cloud(self.load_cloud(int(rng.integers(len(self.shapes)))))

    def load_all_clouds(self) -> list[LabeledCloud]:
        """Return the shuffled cloud of every shape."""
        return [shuffle_cloud(self.load_cloud(index)) for index in range(len(self.shapes))]

    def load_cloud(self, index: int) -> LabeledCloud:
        """Return shape `index`, rotated onto its Manhattan axes as it will be at inference."""
        shape = self.shapes[index]
        if index not in self._axes_by_index:
            self._axes_by_index[index] = _estimate_upright_axes(shape, self.config.axis_point_count)
        axes = self._axes_by_index[index]
        points = torch.from_numpy(shape.points[: self.config.point_count] @ axes)
        normals = torch.from_numpy(shape.normals[: self.config.point_count] @ axes)
        occupancy_samples = torch.from_numpy(np.column_stack([shape.queries @ axes, shape.inside]))
        labels = torch.zeros_like(points[:, 0], dtype=torch.long)
        return LabeledCloud(points, normals, labels, labels, occupancy_samples)


@dataclass(frozen=True)
class PseudoLabeledCloudSampler(UnlabeledCloudSampler):
    """Labels each shape with `decomposer` when it is first sampled, and caches the labels in `cache_directory`."""

    decomposer: BoxDecomposer  # On the CPU.
    cache_directory: Path

    def load_cloud(self, index: int) -> LabeledCloud:
        """Return shape `index` with its instance and part pseudo-labels."""
        cloud = super().load_cloud(index)
        _, shape_cache_path = self.shapes.cache_entries[index]
        path = self.cache_directory / shape_cache_path.name
        if not path.exists():
            PSEUDO_LABEL_FORMAT.write(path, {"labels": self._predict_labels(cloud).short()})
        tensors, _ = PSEUDO_LABEL_FORMAT.read(path)
        instance_labels, part_labels = tensors["labels"].long()
        return replace(cloud, instance_labels=instance_labels, part_labels=part_labels)

    def _predict_labels(self, cloud: LabeledCloud) -> Tensor:
        """Return instance and part labels (2, P), in the point order of `cloud`."""
        # The instance labels carry each point's original index through the reordering.
        point_indices = torch.arange(len(cloud.points), device="cpu")
        ordered = normalize_and_order_cloud(replace(cloud, instance_labels=point_indices))
        inverse_order = ordered.instance_labels.argsort()
        instance_labels = predict_instance_labels(self.decomposer, ordered, self.config)
        part_labels = predict_part_labels(ordered.points, instance_labels, self.config)
        return torch.stack([instance_labels, part_labels])[:, inverse_order]


def _estimate_upright_axes(shape: PreparedShape, point_count: int) -> FloatArray:
    """Return the Manhattan axes (3, 3) that are closest to the file's axes, so that the up direction is kept."""
    candidates = estimate_manhattan_axes(shape.points[:point_count], shape.normals[:point_count]) @ BOX_ROTATIONS
    return candidates[np.trace(candidates, axis1=1, axis2=2).argmax()].astype(np.float32)


@torch.no_grad()
def predict_instance_labels(
    decomposer: BoxDecomposer, cloud: LabeledCloud, config: PseudoLabelConfig = DEFAULT_PSEUDO_LABEL_CONFIG
) -> Tensor:
    """Label the connected components of each box's points. Small components are merged into their neighbors.

    Args:
        decomposer: Trained stage 0 network, on the CPU.
        cloud: Output of `normalize_and_order_cloud`, with P points.
        config: Smoothing and size thresholds.

    Returns:
        Consecutive int64 labels (P,).
    """
    decomposition = decomposer(
        cloud.points[None], cloud.normals[None], iteration_count=config.decomposer_iteration_count
    )
    neighbors = find_nearest_neighbors(cloud.points, cloud.points, config.neighbor_count)
    votes = (decomposition.assignments[0] * decomposition.existence[0, :, None].sigmoid()).T.contiguous()
    for _ in range(config.smoothing_iteration_count):
        votes = gather_rows(votes, neighbors).sum(1)

    box_labels = votes.argmax(1).numpy()
    neighbor_indices = neighbors.numpy()
    rows, columns = np.nonzero(box_labels[neighbor_indices] == box_labels[:, None])
    components = label_connected_components(len(box_labels), rows, neighbor_indices[rows, columns])
    labels = torch.from_numpy(components).long()

    sizes = torch.bincount(labels)
    min_size = max(MIN_INSTANCE_POINT_COUNT, config.min_instance_fraction * len(labels))
    is_kept = sizes[labels] >= min(min_size, int(sizes.max()))
    nearest_kept = find_nearest_neighbors(cloud.points, cloud.points[is_kept], 1)[:, 0]
    return labels[is_kept][nearest_kept].unique(return_inverse=True)[1]


def predict_part_labels(
    points: Tensor, instance_labels: Tensor, config: PseudoLabelConfig = DEFAULT_PSEUDO_LABEL_CONFIG
) -> Tensor:
    """Group instances by area and principal standard deviations, which resist outliers better than box extents.

    Args:
        points: (P, 3), in a box of longest side 1.
        instance_labels: Consecutive int64 labels (P,).
        config: Similarity threshold.

    Returns:
        int64 part labels (P,).
    """
    sizes = torch.bincount(instance_labels)
    offsets = points - reduce_by_label(points, instance_labels, len(sizes), "mean")[instance_labels]
    covariances = reduce_by_label(offsets[:, :, None] * offsets[:, None], instance_labels, len(sizes), "mean")
    standard_deviations = torch.linalg.eigvalsh(covariances).clamp_min(0).sqrt() + MIN_HALF_EXTENT
    descriptors = torch.column_stack([standard_deviations, sizes.sqrt()]).log()
    similarities = config.max_log_size_difference - torch.cdist(descriptors, descriptors, p=torch.inf)
    return group_segments(similarities, sizes)[0][instance_labels]
