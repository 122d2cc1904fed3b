"""Co-segmentation of the consistently oriented shapes of one category, by clustering their instances."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import kmeans, vq
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from progrip_core.evaluation.config import EvaluationConfig
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.labels import group_indices


@dataclass(frozen=True)
class CosegmentationConfig:
    """Thresholds of co-segmentation. Lengths are fractions of the shape's longest side."""

    min_extent: float = 0.1  # Bounds the per-axis normalization of a flat shape.
    deviation_weight: float = 1.5  # Of an instance's standard deviation, relative to its mean position.
    normal_weight: float = 0.4  # Of its mean squared normal, relative to its mean position.
    symmetry_point_count: int = 300
    symmetry_distance: float = 0.04  # Within it, a reflected point lies on the shape.
    min_symmetry_fraction: float = 0.9  # Of the reflected points, for a category to be symmetric.
    points_per_shape: int = 100  # Each contributes its instance's descriptor, which weights instances by area.
    merge_distance: float = 0.1  # Closer cluster centers are duplicates.


DEFAULT_COSEGMENTATION_CONFIG = CosegmentationConfig()


@dataclass(frozen=True)
class InstanceLayout:
    """Descriptors of the I instances of one shape."""

    instance_labels: IntArray  # (P,) consecutive from 0.
    # (I, 2, 3, 3): for signed and for absolute coordinates, the mean, standard deviation and squared normal per axis.
    descriptors: FloatArray
    symmetry_fractions: FloatArray  # (3,) fraction of the surface that a reflection of each axis maps onto itself.

    @classmethod
    def from_points(
        cls,
        points: FloatArray,
        normals: FloatArray,
        instance_labels: IntArray,
        config: CosegmentationConfig = DEFAULT_COSEGMENTATION_CONFIG,
    ) -> "InstanceLayout":
        """Describe shuffled `points` with `normals`, both (P, 3), centered on the origin with longest side 1."""
        positions = points / np.ptp(points, axis=0).clip(config.min_extent)
        coordinates = np.stack([positions, np.abs(positions)])
        descriptors = [
            np.broadcast_arrays(
                coordinates[:, indices].mean(1),
                config.deviation_weight * coordinates[:, indices].std(1),
                config.normal_weight * (normals[indices] ** 2).mean(0),
            )
            for indices in group_indices(instance_labels)
        ]
        reflected_points = points[: config.symmetry_point_count, None] * (1 - 2 * np.eye(3))
        distances, _ = KDTree(points).query(reflected_points)
        symmetry_fractions = (distances < config.symmetry_distance).mean(0)
        return cls(instance_labels, np.array(descriptors).swapaxes(1, 2), symmetry_fractions)

    def select_features(self, is_symmetric: BoolArray) -> FloatArray:
        """Return features (I, 9) that use absolute coordinates on the axes where `is_symmetric` (3,) is set."""
        return np.where(is_symmetric, self.descriptors[:, 1], self.descriptors[:, 0]).reshape(-1, 9)


@dataclass(frozen=True)
class Cosegmenter:
    """Assigns each instance to the nearest of K cluster centers."""

    is_symmetric: BoolArray  # (3,) axes on which mirrored instances belong to one segment.
    centers: FloatArray  # (K, 9)

    @classmethod
    def fit(
        cls,
        layouts: list[InstanceLayout],
        segment_count: int = EvaluationConfig.segment_count,
        config: CosegmentationConfig = DEFAULT_COSEGMENTATION_CONFIG,
    ) -> "Cosegmenter":
        """Cluster the instances of all shapes into at most `segment_count` segments by k-means, without labels."""
        symmetry_fractions = np.median([layout.symmetry_fractions for layout in layouts], axis=0)
        is_symmetric = symmetry_fractions > config.min_symmetry_fraction
        features = np.vstack(
            [
                layout.select_features(is_symmetric)[layout.instance_labels[: config.points_per_shape]]
                for layout in layouts
            ]
        )
        centers, _ = kmeans(features, min(segment_count, len(features)), seed=0)
        is_duplicate = np.tril(cdist(centers, centers) < config.merge_distance, -1).any(1)
        return cls(is_symmetric, centers[~is_duplicate])

    def predict_segments(self, layout: InstanceLayout) -> IntArray:
        """Return the segment index (P,) of each point."""
        instance_segments, _ = vq(layout.select_features(self.is_symmetric), self.centers)
        return instance_segments[layout.instance_labels]
