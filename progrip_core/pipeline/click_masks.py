"""The masks that a click on a surface offers, from small to large."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from progrip_core.fused.predictions import SurfacePredictions
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.labels import count_label_occurrences, label_connected_components
from progrip_core.geometry.min_cut import solve_min_cut
from progrip_core.geometry.point_cloud import SurfaceSamples


@dataclass(frozen=True)
class ClickMaskConfig:
    """Filters for the masks, and weights of the minimum cut, in which separating two samples on a plane costs 1."""

    logit_scale: float = 3.0  # A logit of this size is conclusive.
    unary_weight: float = 0.4
    concavity_levels: tuple[float, ...] = (0.03, 0.15, 0.4, np.inf)  # Ever sharper creases bound a region, then none.
    min_region_sample_count: int = 16  # A smaller region is a crease itself.
    logit_margin: float = 2.0  # Added to the logits of a prompted mask, it gives a variant that crosses weak borders.
    min_proposal_score: float = 0.2
    max_proposal_count: int = 12
    max_iou: float = 0.87  # A mask that overlaps a better one by more is a duplicate.
    max_mask_count: int = 8  # More steps of the wheel would be tedious.


DEFAULT_CONFIG = ClickMaskConfig()


class ClickSegmenter:
    """Segments the N samples of a surface, in P superpoints, around one sample at a time."""

    def __init__(self, predictions: SurfacePredictions, config: ClickMaskConfig = DEFAULT_CONFIG) -> None:
        """Compute all that does not depend on the click."""
        self._predictions = predictions
        self._proposals = predictions.masks
        self._superpoints = superpoints = predictions.superpoints
        self._config = config
        self._crease_regions = np.array(
            [
                label_crease_regions(superpoints.samples, level, config.min_region_sample_count)
                for level in config.concavity_levels
            ]
        )[:, superpoints.center_indices]

    def propose_logits(self, sample_index: int) -> tuple[FloatArray, int]:
        """Return (K, P) logits of distinct, connected masks by ascending area, and the index of the likeliest part.

        The candidates are the segmenter's masks for a prompt at the sample, the regions that creases enclose around
        it, all that is connected to it, the segmenter's best masks from other prompts that cover it, and the prompted
        masks grown by a margin or limited to a crease region.
        """
        config = self._config
        model = self._predictions.model
        superpoint = int(self._superpoints.sample_labels[sample_index])
        prompt = torch.tensor([superpoint], device=model.device)
        prompted = model.encoder.decode_prompts(self._predictions.encoding, prompt)
        prompted_logits = prompted.logits[prompted.instance_scores.argsort(descending=True)].cpu().numpy()
        is_in_region = self._crease_regions == self._crease_regions[:, superpoint, None]
        region_logits = np.where(is_in_region, config.logit_scale, -config.logit_scale)
        scores = np.maximum(self._proposals.instance_scores, self._proposals.union_scores / 2)
        covering = np.flatnonzero((self._proposals.logits[:, superpoint] > 0) & (scores > config.min_proposal_score))
        covering = covering[np.argsort(-scores[covering])[: config.max_proposal_count]]

        grown_logits = prompted_logits + config.logit_margin
        limited_logits = np.minimum(prompted_logits[0], region_logits)
        covering_logits = self._proposals.logits[covering]
        logits = np.concatenate([prompted_logits, region_logits, covering_logits, grown_logits, limited_logits])
        logits[:, superpoint] = config.logit_scale
        masks = np.array([select_island(self._superpoints.adjacency, row > 0, superpoint) for row in logits])
        distinct = select_distinct_masks(masks, config.max_iou, config.max_mask_count)
        order = distinct[np.argsort(masks[distinct] @ self._superpoints.areas, kind="stable")]
        return np.where(masks[order], logits[order], -np.abs(logits[order])), int(order.argmin())

    def compute_mask(self, logits: FloatArray, sample_index: int) -> BoolArray:
        """Convert (P,) logits to an (N,) mask of samples whose border is short and, if possible, lies in a crease."""
        superpoints = self._superpoints
        cut_costs = superpoints.samples.cut_costs
        is_in_band = superpoints.dilate_masks(np.stack([logits > 0, logits <= 0])).all(0)[superpoints.sample_labels]
        evidence = (logits / self._config.logit_scale).clip(-1, 1)[superpoints.sample_labels]
        mask = evidence > 0
        if not len(band := np.flatnonzero(is_in_band)):
            return mask
        band_costs = cut_costs[band]
        gains = self._config.unary_weight * evidence[band] + band_costs @ np.where(is_in_band, 0, 2.0 * mask - 1)
        snapped = mask.copy()
        snapped[band] = solve_min_cut(gains, band_costs[:, band])
        # The cut can erase a small mask, or move its border past the click.
        return select_island(cut_costs, snapped, sample_index) if snapped[sample_index] else mask


def label_crease_regions(samples: SurfaceSamples, max_concavity: float, min_sample_count: int) -> IntArray:
    """Return (N,) labels of the regions that are connected without crossing a crease."""
    first, second = samples.cut_costs.nonzero()
    is_smooth = np.maximum(samples.concavity[first], samples.concavity[second]) < max_concavity
    labels = label_connected_components(len(samples), first[is_smooth], second[is_smooth])
    is_large = count_label_occurrences(labels) >= min_sample_count
    for _ in range(2):  # The samples in a crease join the region beside them.
        donors = samples.neighbors[np.arange(len(samples)), is_large[samples.neighbors].argmax(1)]
        labels = np.where(is_large, labels, labels[donors])
        is_large = is_large | is_large[donors]
    return labels


def select_island(adjacency: csr_array, mask: BoolArray, node: int) -> BoolArray:
    """Return the connected component of the (N,) `mask` that contains `node`, in a graph of N nodes."""
    members = np.flatnonzero(mask)
    islands = connected_components(adjacency[members][:, members], directed=False)[1]
    island = np.zeros_like(mask)
    island[members] = islands == islands[np.searchsorted(members, node)]
    return island


def select_distinct_masks(masks: BoolArray, max_iou: float, max_count: int) -> IntArray:
    """Return the indices of at most `max_count` of the (K, N) masks, best first, that duplicate no earlier one."""
    selected: list[int] = []
    is_candidate = np.ones(len(masks), bool)
    while is_candidate.any() and len(selected) < max_count:
        selected.append(int(is_candidate.argmax()))
        mask = masks[selected[-1]]
        is_candidate &= np.count_nonzero(masks & mask, axis=1) < max_iou * np.count_nonzero(masks | mask, axis=1)
    return np.array(selected, np.int64)
