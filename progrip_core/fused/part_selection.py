"""Greedy selection of parts among the proposals: the most confident one first claims the surface of its instances."""

import heapq
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.fused.instance_search import InstanceFinder, InstanceHypothesis, InstanceSearchConfig
from progrip_core.fused.predictions import PartInstances, SurfacePredictions
from progrip_core.fused.proposals import ProposalConfig, Proposals
from progrip_core.fused.segmentation import SegmentationConfig, segment_instances
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.labels import count_label_occurrences, label_connected_components
from progrip_core.geometry.point_cloud import OrientedPoints, SurfaceSamples
from progrip_core.geometry.registration import refine_poses_robust_icp


@dataclass(frozen=True)
class SelectionConfig:
    """Thresholds for accepting parts. Areas are fractions of the total area."""

    min_search_confidence: float = 0.22
    max_search_count: int = 40  # Bounds the time on models with many look-alike proposals.
    min_repeat_confidence: float = 0.23
    area_penalty: float = 0.15  # More confidence to cut up the whole surface, since a long wrong cut is conspicuous.
    instance_bonus: float = 0.25  # Relative gain per doubling of instances, which corroborate one another.
    expected_instance_count: int = 6  # A proposal is searched before a rival is accepted, if so many would beat it.
    exact_fraction_exponent: float = 1.5  # Instances that fit exactly are more likely to be true copies.
    max_instance_area: float = 0.55
    union_margin: float = 1.5  # Touching instances are the halves of one part if their union is so much more confident.
    min_free_fraction: float = 0.6
    max_searched_iou: float = 0.65  # A proposal that matches a found instance this well is not searched again.
    min_single_confidence: float = 0.33
    min_single_area: float = 0.004
    min_single_free_fraction: float = 0.7
    pose_point_count: int = 400
    pose_kernel_widths: tuple[float, ...] = (0.003, 0.002)
    proposals: ProposalConfig = field(default_factory=ProposalConfig)
    search: InstanceSearchConfig = field(default_factory=InstanceSearchConfig)
    segmentation: SegmentationConfig = field(default_factory=SegmentationConfig)


def compute_priority(confidence: FloatArray, instance_count: float, config: SelectionConfig) -> FloatArray:
    """Return the priority of parts with these confidences and this number of instances."""
    return confidence * (1 + config.instance_bonus * np.log2(instance_count))


class PartSelector:
    """Accumulates parts with disjoint samples.

    Attributes:
        parts: The accepted parts, in order.
    """

    def __init__(
        self,
        predictions: SurfacePredictions,
        tolerance: float,
        config: SelectionConfig,
        is_free: BoolArray | None = None,
        selected_mask: BoolArray | None = None,
    ) -> None:
        """Collect the proposals.

        Args:
            predictions: The network's, on N samples in P superpoints.
            tolerance: A fraction of the longest side.
            config: Thresholds.
            is_free: (N,) the samples that parts may claim; all by default.
            selected_mask: (P,) superpoints that become proposal 0.
        """
        self.config = config
        self.proposals = Proposals(predictions, config.proposals, selected_mask)
        self.finder = InstanceFinder(self.proposals, predictions.get_predicted_parts(), tolerance, config.search)
        self.parts: list[PartInstances] = []
        self._superpoints = predictions.superpoints
        self._samples = predictions.superpoints.samples
        self._is_free = np.ones(len(self._samples), bool) if is_free is None else is_free.copy()
        self.finder.is_free &= self._is_free[self._superpoints.center_indices]

    def select_repeated_parts(self, min_extent: float) -> None:
        """Accept the parts with several instances whose longest side is at least `min_extent` of the model's.

        Lazy greedy selection: a proposal is queued with an optimistic priority, and searched when it comes first.
        """
        config = self.config
        proposals = self.proposals
        is_candidate = (proposals.areas < config.max_instance_area) & (2 * proposals.scales[:, 2] >= min_extent)
        is_candidate &= proposals.confidences > config.min_search_confidence
        upper_bounds = compute_priority(proposals.confidences, config.expected_instance_count, config)
        queue: list[tuple[float, int, InstanceHypothesis | None]] = [
            (-upper_bounds[index], index, None) for index in np.flatnonzero(is_candidate).tolist()
        ]
        heapq.heapify(queue)
        search_count = 0
        while queue:
            _, index, hypothesis = heapq.heappop(queue)
            if hypothesis is not None:
                is_free = self._compute_free_fractions(hypothesis.masks) > config.min_free_fraction
                if is_free.sum() > 1:
                    self.accept_hypothesis(hypothesis.select(is_free), min_instance_count=2)
                continue
            is_free = self._compute_free_fractions(proposals.masks[index]) > config.min_free_fraction
            if is_candidate[index] and is_free and search_count < config.max_search_count:
                search_count += 1
                hypothesis = self.finder.find_instances(index)
                is_candidate &= proposals.compute_ious(hypothesis.masks).max(1) < config.max_searched_iou
                if priority := self._score_hypothesis(hypothesis):
                    heapq.heappush(queue, (-priority, index, hypothesis))

    def select_single_parts(self) -> None:
        """Accept the confident proposals on the remaining surface, each as a part with one instance."""
        config = self.config
        proposals = self.proposals
        for index in np.argsort(-proposals.confidences)[: (proposals.confidences > config.min_single_confidence).sum()]:
            mask = proposals.masks[index] & self.finder.is_free
            area = mask @ self._superpoints.areas
            is_free = self._compute_free_fractions(proposals.masks[index]) > config.min_single_free_fraction
            if is_free and config.min_single_area < area < self._is_free.mean() - config.min_single_area:
                confidences = proposals.confidences[[index]]
                hypothesis = InstanceHypothesis(np.eye(4)[None], mask[None], confidences, np.ones(1), np.inf)
                self.accept_hypothesis(hypothesis, min_instance_count=1)

    def accept_hypothesis(self, hypothesis: InstanceHypothesis, min_instance_count: int) -> None:
        """Segment the instances, and claim them as a part if at least `min_instance_count` keep half of their mask."""
        samples = self._samples
        regions = segment_instances(self.proposals, hypothesis, self._is_free, self.config.segmentation)
        sizes = np.array([len(region) for region in regions])
        expected_sizes = hypothesis.masks @ self._superpoints.areas * len(samples)
        kept = np.flatnonzero(sizes > np.maximum(expected_sizes / 2, self.config.proposals.min_superpoint_count))
        if len(kept) < min_instance_count:
            return
        kept = kept[np.argsort(-sizes[kept], kind="stable")]
        poses = hypothesis.poses[kept] @ np.linalg.inv(hypothesis.poses[kept[0]])
        largest = regions[kept[0]][: self.config.pose_point_count]
        points = OrientedPoints(samples.points[largest], samples.normals[largest])
        poses[1:] = refine_poses_robust_icp(samples, points, poses[1:], self.config.pose_kernel_widths)

        part = PartInstances(poses, [regions[instance] for instance in kept])
        self.parts.append(part)
        self._is_free[np.concatenate(part.regions)] = False
        self.finder.claim_part(part)

    def _compute_free_fractions(self, masks: BoolArray) -> FloatArray:
        return (masks & self.finder.is_free).sum(-1) / masks.sum(-1).clip(1)

    def _score_hypothesis(self, hypothesis: InstanceHypothesis) -> float:
        """Return the priority of a repeated part, or 0 to reject it."""
        config = self.config
        masks = hypothesis.masks
        confidences = hypothesis.confidences
        if len(masks) < 2:
            return 0.0
        confidence = np.average(confidences, weights=confidences)  # A doubtful instance does not sink the others.
        if confidence < config.min_repeat_confidence + config.area_penalty * (masks @ self._superpoints.areas).sum():
            return 0.0
        is_touching = (self._superpoints.dilate_masks(masks[0]) & masks).any(1)
        union = masks[is_touching].any(0)[None]
        if is_touching[1:].any() and self.proposals.compute_confidences(union)[0] > config.union_margin * confidence:
            return 0.0
        priority = compute_priority(confidence, confidences.sum() / confidences.max(), config)
        return float(priority * hypothesis.exact_fractions[1:].mean() ** config.exact_fraction_exponent)


def label_samples_by_instance(
    samples: SurfaceSamples, parts: list[PartInstances], min_island_size: int = 12, min_interior_fraction: float = 0.04
) -> IntArray:
    """Return (N,) labels: 0 for unclaimed samples, and from 1 the instances of all parts in order.

    An island of fewer than `min_island_size` samples takes the nearest other label. So does an unclaimed strip between
    parts, in which less than `min_interior_fraction` of the samples are away from its border.
    """
    labels = np.zeros(len(samples), np.int64)
    for label, region in enumerate((region for part in parts for region in part.regions), 1):
        labels[region] = label
    first, second = samples.cut_costs.nonzero()
    is_same = labels[first] == labels[second]
    islands = label_connected_components(len(samples), first[is_same], second[is_same])
    is_unclaimed = labels == 0
    is_interior = is_unclaimed & is_unclaimed[samples.neighbors].all(1)[samples.neighbors].all(1)
    is_strip = np.bincount(islands, is_interior) < min_interior_fraction * np.bincount(islands)
    is_relabeled = (count_label_occurrences(islands) < min_island_size) | (is_unclaimed & is_strip[islands])
    if not is_relabeled.all():
        embedded = samples.tree.data
        labels[is_relabeled] = labels[~is_relabeled][cKDTree(embedded[~is_relabeled]).query(embedded[is_relabeled])[1]]
    return labels
