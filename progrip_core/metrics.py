"""The metrics of the paper's section 5, on arrays. Lengths are fractions of the shape's longest side."""

import numpy as np
from scipy.spatial import KDTree

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray

F_SCORE_THRESHOLD = 0.01


def compute_iou(predicted: BoolArray, target: BoolArray) -> float:
    """Return the intersection over union of two masks of equal shape, or 1 if both are empty."""
    union = np.count_nonzero(predicted | target)
    return float(np.count_nonzero(predicted & target) / union) if union else 1.0


def compute_f_score(
    distances_to_target: FloatArray, distances_to_prediction: FloatArray, threshold: float = F_SCORE_THRESHOLD
) -> float:
    """Return the F-score in percent (Tatarchenko et al. 2019), from each surface's distances (N,) to the other."""
    precision = np.count_nonzero(distances_to_target < threshold) / max(len(distances_to_target), 1)
    recall = np.count_nonzero(distances_to_prediction < threshold) / max(len(distances_to_prediction), 1)
    return float(200 * precision * recall / (precision + recall or 1))


def compute_point_f_score(predicted: FloatArray, target: FloatArray, threshold: float = F_SCORE_THRESHOLD) -> float:
    """Return the point-to-point F-score of two clouds (N, 3). It is low if their spacing exceeds `threshold`."""
    distances_to_target, _ = KDTree(target).query(predicted, distance_upper_bound=threshold)
    distances_to_prediction, _ = KDTree(predicted).query(target, distance_upper_bound=threshold)
    return compute_f_score(distances_to_target, distances_to_prediction, threshold)


def compute_majority_labels(groups: IntArray, labels: IntArray, min_group_count: int = 0) -> IntArray:
    """Return the most frequent label of each group, or -1 if it is empty, from per-point `groups` and `labels` (P,)."""
    group_count = max(min_group_count, groups.max(initial=-1) + 1)
    votes = np.zeros((group_count, labels.max(initial=0) + 1), np.int64)
    np.add.at(votes, (groups, labels), 1)
    return np.where(votes.any(1), votes.argmax(1), -1)


def compute_mean_iou(predicted: IntArray, target: IntArray, classes: IntArray | None = None) -> float:
    """Return the mean IoU of labels (P,) over `classes` (default: the target's). A class absent from both counts 1."""
    classes = np.unique(target) if classes is None else classes
    return float(np.mean([compute_iou(predicted == label, target == label) for label in classes]))
