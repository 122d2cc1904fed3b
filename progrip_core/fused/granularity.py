"""Granularity: one number that moves the thresholds of selection and cutting between few large and many small parts."""

from dataclasses import dataclass, replace

import numpy as np

from progrip_core.fused.decomposition import DecompositionConfig
from progrip_core.fused.part_selection import SelectionConfig


@dataclass(frozen=True)
class GranularityConfig:
    """Factors on the thresholds at granularity 0 and at 1. They are 1 at 0.5, and geometric in between."""

    min_area: tuple[float, float] = (25.0, 1.0)  # Of a proposal. A smaller one has too few samples at any granularity.
    min_single_area: tuple[float, float] = (12.0, 0.25)  # Of a part that occurs once.
    min_confidence: tuple[float, float] = (1.3, 0.5)
    union_weight: tuple[float, float] = (1.8, 0.3)  # Of the network's masks of assemblies.
    smoothness: tuple[float, float] = (0.5, 1.7)  # Up to which a border still separates two parts.
    size_exponent: float = 0.25  # Not a factor: the exponent of the bias for large masks at 0, and for small ones at 1.


def scale_selection(selection: SelectionConfig, granularity: float, config: GranularityConfig) -> SelectionConfig:
    """Return `selection` for a `granularity` from 0 to 1."""
    confidence_factor = _interpolate_factor(granularity, config.min_confidence)
    proposals = replace(
        selection.proposals,
        min_area=selection.proposals.min_area * _interpolate_factor(granularity, config.min_area),
        union_weight=selection.proposals.union_weight * _interpolate_factor(granularity, config.union_weight),
        size_exponent=config.size_exponent * (1 - 2 * granularity),
    )
    return replace(
        selection,
        proposals=proposals,
        min_single_area=selection.min_single_area * _interpolate_factor(granularity, config.min_single_area),
        min_single_confidence=selection.min_single_confidence * confidence_factor,
        min_repeat_confidence=selection.min_repeat_confidence * confidence_factor,
        min_search_confidence=selection.min_search_confidence * confidence_factor,
    )


def scale_decomposition(
    decomposition: DecompositionConfig, granularity: float, config: GranularityConfig
) -> DecompositionConfig:
    """Return `decomposition` for a `granularity` from 0 to 1."""
    cutting = decomposition.cutting
    smoothness_factor = _interpolate_factor(granularity, config.smoothness)
    area_factor = _interpolate_factor(granularity, config.min_single_area)
    cutting = replace(
        cutting,
        max_border_smoothness=cutting.max_border_smoothness * smoothness_factor,
        min_unlinked_area=cutting.min_unlinked_area * area_factor,
        max_instance_growth=cutting.max_instance_growth * area_factor,
    )
    return replace(decomposition, cutting=cutting)


def _interpolate_factor(granularity: float, factors: tuple[float, float]) -> float:
    return float(np.exp(np.interp(granularity, [0, 0.5, 1], np.log([factors[0], 1, factors[1]]))))
