"""Assigning semantic labels to segments by majority vote, and scoring them (paper, section 5.2)."""

from dataclasses import dataclass

import numpy as np

from progrip_core.evaluation.config import EvaluationConfig
from progrip_core.evaluation.cosegmentation import Cosegmenter
from progrip_core.evaluation.measurement import ShapeMeasurement
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.labels import relabel_consecutive
from progrip_core.metrics import compute_majority_labels, compute_mean_iou


@dataclass(frozen=True)
class MajorityVoteLabeler:
    """The segments of one category and their labels. Both arrays are empty if no training shape is labeled."""

    segmenter: Cosegmenter
    classes: IntArray  # The distinct labels of the training shapes.
    segment_labels: IntArray  # (K,)

    @classmethod
    def fit(
        cls, training_shapes: list[ShapeMeasurement], segment_count: int = EvaluationConfig.segment_count
    ) -> "MajorityVoteLabeler":
        """Co-segment `training_shapes`. A segment without votes gets the most frequent label overall."""
        segmenter = Cosegmenter.fit([shape.layout for shape in training_shapes], segment_count)
        pairs = [
            (segmenter.predict_segments(shape.layout), shape.labels)
            for shape in training_shapes
            if shape.labels is not None
        ]
        if not pairs:
            return cls(segmenter, np.zeros(0, np.int64), np.zeros(0, np.int64))
        segments, labels = map(np.concatenate, zip(*pairs, strict=True))
        classes, class_indices = np.unique(labels, return_inverse=True)
        majorities = compute_majority_labels(segments, class_indices, len(segmenter.centers))
        majorities = np.where(majorities < 0, np.bincount(class_indices).argmax(), majorities)
        return cls(segmenter, classes, classes[majorities])

    def predict_point_labels(self, shape: ShapeMeasurement) -> dict[str, IntArray]:
        """Return the per-point arrays (P,) of `NAME.segments.npz`, by key."""
        segments = self.segmenter.predict_segments(shape.layout)
        arrays = {"part": shape.parts, "object": shape.layout.instance_labels, "segment": segments}
        if len(self.segment_labels):
            arrays["label"] = self.segment_labels[segments]
        if shape.labels is not None:
            arrays["true_label"] = shape.labels
        return arrays

    def compute_scores(self, shape: ShapeMeasurement) -> dict[str, float]:
        """Return the shape's scores, with its mean IoUs if it is labeled."""
        scores = dict(shape.scores)
        if shape.labels is None:
            return scores
        # These two are upper bounds: each instance or part gets the majority label of its own points.
        class_indices = relabel_consecutive(shape.labels)
        for key, groups in (("own_miou", shape.layout.instance_labels), ("part_miou", shape.parts)):
            scores[key] = compute_mean_iou(compute_majority_labels(groups, class_indices)[groups], class_indices)
        if len(self.segment_labels):
            predicted = self.predict_point_labels(shape)["label"]
            scores["miou"] = compute_mean_iou(predicted, shape.labels, np.union1d(self.classes, shape.labels))
        return scores
