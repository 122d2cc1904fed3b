"""Part proposals: the network's masks and the regions between creases, with a confidence for any mask."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array

from progrip_core.fused.predictions import SurfacePredictions
from progrip_core.fused.superpoints import Superpoints
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms
from progrip_core.geometry.labels import group_indices, label_connected_components
from progrip_core.models.boxes import fit_oriented_boxes

NMS_POINT_COUNT = 3072  # Superpoints are in progressive order, so duplicates show on a prefix of them.


@dataclass(frozen=True)
class ProposalConfig:
    """Thresholds for proposing masks and scoring them. Areas are fractions of the total area."""

    min_area: float = 0.0008  # A smaller part has too few samples to register.
    min_superpoint_count: int = 8
    min_island_fraction: float = 0.2  # Of a mask. Two islands of this size are two parts.
    max_iou: float = 0.85  # A proposal that overlaps a better one by more is a duplicate.
    concavity_levels: tuple[float, ...] = (0.15, 0.35)  # Regions are bounded by soft creases, then by sharp ones.
    union_weight: float = 0.6  # An assembly ranks below a single component of the same expected IoU.
    size_exponent: float = 0.0  # Above 0 it favors large masks, and below 0 small ones,
    neutral_area: float = 0.04  # relative to a mask of this area.
    repeat_weight: float = 0.25  # The search tests repetition itself, so the network's estimate counts for little.
    iou_exponent: float = 1.5  # How fast a network mask's support falls as a mask departs from it.
    geometric_prior: float = 0.12  # The support of a mask that only its creases vouch for.
    smooth_border_exponent: float = 1.0  # Penalizes a border that no crease explains.
    flat_patch_exponent: float = 2.5  # Added for a flat patch, which has nothing but its border to define it.
    logit_scale: float = 3.0  # A logit of this size is conclusive.
    box_point_count: int = 200


class Proposals:
    """K masks that may each be one whole part.

    Attributes:
        superpoints: The P superpoints that the masks select from.
        masks: (K, P) bool.
        confidences: (K,) from 0 to 1.
        areas: (K,) fractions of the total area.
        scales: (K, 3) half-extents of each mask's oriented box, ascending, in the samples' normalized space.
        centers: (K, 3) box centers.
        axes: (K, 3, 3) box axes, in columns.
    """

    def __init__(
        self, predictions: SurfacePredictions, config: ProposalConfig, selected_mask: BoolArray | None = None
    ) -> None:
        """Collect and deduplicate the proposals. A (P,) `selected_mask` becomes proposal 0, with full support."""
        self.superpoints = superpoints = predictions.superpoints
        self.config = config
        predicted = predictions.masks
        scores = np.maximum(predicted.instance_scores, config.union_weight * predicted.union_scores)
        scores = scores * (1 - config.repeat_weight * (1 - predicted.repeat_scores))
        logits = predicted.logits
        size_factors = ((logits > 0).mean(1) / config.neutral_area).clip(config.min_area) ** config.size_exponent
        scores = np.minimum(scores * size_factors, 1)
        if selected_mask is not None:
            scores = np.append(1 + np.finfo(np.float32).eps, scores)
            logits = np.vstack([np.where(selected_mask, config.logit_scale, -config.logit_scale), logits])
        order = np.argsort(-scores, kind="stable")[: max(np.count_nonzero(scores > config.geometric_prior), 1)]
        order = order[suppress_duplicates(logits[order] > 0, config.max_iou)]
        self._network_logits, parents = split_disconnected_masks(logits[order], superpoints, config)
        self._network_scores = scores[order][parents]
        if selected_mask is not None:
            self._network_logits[0] = logits[0]
        self._network_table = csr_array(self._network_logits > 0, dtype=np.float32)

        masks = np.vstack([self._network_logits > 0, find_crease_regions(superpoints, config)])
        is_large = (masks.sum(1) >= config.min_superpoint_count) & (masks @ superpoints.areas >= config.min_area)
        masks = np.vstack([masks[is_large], np.ones(len(superpoints), bool)])  # The whole surface keeps K above 0.
        self.masks = masks[suppress_duplicates(masks, config.max_iou)]
        self.areas = self.masks @ superpoints.areas
        self.confidences = self.compute_confidences(self.masks)

        box_points = [superpoints.points[mask][: config.box_point_count] for mask in self.masks]
        box_labels = np.repeat(np.arange(len(box_points)), [len(points) for points in box_points])
        boxes = fit_oriented_boxes(
            torch.from_numpy(np.concatenate(box_points)), torch.from_numpy(box_labels), len(box_points)
        )
        self.scales = boxes.scales.numpy()
        self.centers = boxes.centers.numpy()
        self.axes = boxes.axes.numpy()
        self._table = csr_array(self.masks, dtype=np.float32)

    def compute_ious(self, masks: BoolArray) -> FloatArray:
        """Return the (K, M) IoU of each proposal with each of the (M, P) masks."""
        return _compute_ious(self._table, masks)

    def compute_confidences(self, masks: BoolArray) -> FloatArray:
        """Return the (M,) confidence that each of the (M, P) masks is one whole part."""
        config = self.config
        superpoints = self.superpoints
        ious = _compute_ious(self._network_table, masks)
        support = (self._network_scores[:, None] * ious**config.iou_exponent).max(0, initial=config.geometric_prior)

        weights = masks.astype(np.float32)
        border, smooth_border = (
            (weights * (adjacency @ (1 - weights).T).T).sum(1)
            for adjacency in (superpoints.adjacency, superpoints.smooth_adjacency)
        )
        # Without this term, one stray superpoint would make the border of a free-standing part entirely smooth.
        typical_border = np.sqrt((weights @ superpoints.areas) * len(superpoints.samples)) + 1e-6
        smooth_fractions = smooth_border / (border + typical_border / 2)
        flatness = compute_norms(weights @ superpoints.normals) / weights.sum(1).clip(1)
        exponents = config.smooth_border_exponent + config.flat_patch_exponent * flatness**2
        return support * (1 - smooth_fractions) ** exponents

    def compute_membership(self, masks: BoolArray) -> FloatArray:
        """Return (M, P) evidence from -1 to 1 that a superpoint belongs to the part under each of the (M, P) masks.

        It is the logit of the network's closest mask, and fades to 0 as their IoU falls to a half.
        """
        ious = _compute_ious(self._network_table, masks)
        best = (ious**2 * self._network_scores[:, None] ** 0.5).argmax(0)
        trust = (2 * ious[best, np.arange(len(masks))] - 1).clip(0) ** 0.5
        return trust[:, None] * (self._network_logits[best] / self.config.logit_scale).clip(-1, 1)


def suppress_duplicates(masks: BoolArray, max_iou: float) -> IntArray:
    """Non-maximum suppression: return the indices of the (K, P) masks, best first, that no kept mask duplicates."""
    masks = masks[:, :NMS_POINT_COUNT]
    table = torch.from_numpy(masks).float()
    sizes = masks.sum(1)
    intersections = (table @ table.T).numpy()
    is_duplicate = intersections > max_iou * (sizes[:, None] + sizes - intersections)
    is_kept = sizes > 0
    for index in range(len(masks)):
        if is_kept[index]:
            is_kept[index + 1 :] &= ~is_duplicate[index, index + 1 :]
    return np.flatnonzero(is_kept)


def split_disconnected_masks(
    logits: FloatArray, superpoints: Superpoints, config: ProposalConfig
) -> tuple[FloatArray, IntArray]:
    """Replace each of (K, P) masks that has several large islands, such as two wheels, by one mask for each island.

    Returns:
        The logits of the masks, in order, and the index of the mask that each came from.
    """
    masks = logits > 0
    zones = superpoints.dilate_masks(superpoints.dilate_masks(masks))  # A thin neighbor does not separate islands.
    rows, columns = zones.nonzero()
    nodes = np.cumsum(zones).reshape(zones.shape) - 1
    starts, neighbors = superpoints.adjacency[columns].nonzero()
    is_inner = zones[rows[starts], neighbors]
    islands = label_connected_components(len(rows), starts[is_inner], nodes[rows[starts], neighbors][is_inner])
    sizes = np.bincount(islands[masks[rows, columns]], minlength=islands.max(initial=-1) + 1)
    parents = rows[np.unique(islands, return_index=True)[1]]
    large = np.flatnonzero(sizes >= config.min_island_fraction * np.bincount(parents, sizes)[parents])
    is_split = np.bincount(parents[large], minlength=len(masks)) > 1
    large = large[is_split[parents[large]]]
    island_logits = np.where(
        zones[parents[large]] & (islands[nodes[parents[large]]] == large[:, None]),
        logits[parents[large]],
        -config.logit_scale,
    )
    sources = np.append(np.flatnonzero(~is_split), parents[large])
    order = np.argsort(sources, kind="stable")
    return np.vstack([logits[~is_split], island_logits])[order], sources[order]


def find_crease_regions(superpoints: Superpoints, config: ProposalConfig) -> BoolArray:
    """Return (K, P) masks of the regions that are connected without crossing a crease."""
    samples = superpoints.samples
    first, second = samples.cut_costs.nonzero()
    regions = [np.zeros(0, np.int64)]
    for level in config.concavity_levels:
        is_smooth = np.maximum(samples.concavity[first], samples.concavity[second]) < level
        labels = label_connected_components(len(samples), first[is_smooth], second[is_smooth])
        is_large = np.bincount(labels)[labels] >= config.min_area * len(samples) / 2
        for _ in range(2):  # The samples in a crease join the region beside them.
            donors = samples.neighbors[np.arange(len(samples)), is_large[samples.neighbors].argmax(1)]
            labels = np.where(is_large, labels, labels[donors])
            is_large = is_large | is_large[donors]
        groups = group_indices(labels[superpoints.center_indices])
        regions += [group for group in groups if len(group) >= config.min_superpoint_count]
    return superpoints.make_masks(regions)


def _compute_ious(table: csr_array, masks: BoolArray) -> FloatArray:
    intersections = table @ masks.T.astype(np.float32)
    return intersections / (np.diff(table.indptr)[:, None] + masks.sum(1) - intersections).clip(1)
