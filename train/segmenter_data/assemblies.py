"""Assemblies: unions of instances, such as a caster or a drawer, inferred from their contacts."""

from dataclasses import dataclass

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class AssemblyConfig:
    """When an instance merges into its parent, which is the larger instance that it shares most border with.

    Growth is the factor by which the merge enlarges the volume of the parent's padded bounding box.
    """

    absolute_padding: float = 0.03  # Keeps the growth of a flat parent finite.
    relative_padding: float = 0.1  # The same, as a fraction of the parent's longest side.
    min_fitting_border_fraction: float = 0.6  # A fitting touches little except its parent,
    max_fitting_growth: float = 1.45  # and hardly enlarges it, unlike a leg under a seat.
    min_paired_border_fraction: float = 0.3  # An instance that repeats with its parent needs less contact.
    max_flush_crease_fraction: float = 0.3  # A border with less crease is hardly visible.
    max_growth: float = 2.2  # Bounds flush merges and those of mirrored pairs, which are weaker evidence.


DEFAULT_ASSEMBLY_CONFIG = AssemblyConfig()


def group_assemblies(
    bounds: tuple[FloatArray, FloatArray],
    areas: FloatArray,
    groups: IntArray,
    borders: FloatArray,
    creases: FloatArray,
    config: AssemblyConfig = DEFAULT_ASSEMBLY_CONFIG,
) -> IntArray:
    """Return for each of I instances the root instance of its assembly.

    Args:
        bounds: (I, 3) lower and upper corners of the instances' boxes.
        areas: (I,) positive visible areas.
        groups: (I,) congruence classes, below I.
        borders: (I, I) lengths of the borders across which instances may merge, in neighbor pairs.
        creases: (I, I) the length of each border that lies in a crease.
        config: Thresholds.
    """
    instances = np.arange(len(groups))
    counts = np.bincount(groups)[groups]
    mean_areas = np.bincount(groups, areas)[groups] / counts + 1e-9 * groups  # the last term breaks ties
    candidate_borders = borders * (mean_areas[None] > mean_areas[:, None])
    parents = candidate_borders.argmax(1)
    parent_borders = candidate_borders[instances, parents]
    border_fractions = parent_borders / borders.sum(1).clip(1)

    lower, upper = bounds
    merged_extents = np.maximum(upper, upper[parents]) - np.minimum(lower, lower[parents])
    parent_extents = (upper - lower)[parents]
    padding = config.absolute_padding + config.relative_padding * parent_extents.max(1, keepdims=True)
    growth = ((merged_extents + padding) / (parent_extents + padding)).prod(1)

    is_compact = growth < config.max_growth
    is_flush = (creases[instances, parents] < config.max_flush_crease_fraction * parent_borders) & is_compact
    is_fitting = (border_fractions > config.min_fitting_border_fraction) & (growth < config.max_fitting_growth)
    is_paired = (counts[parents] > 1) & (counts % counts[parents] == 0)
    is_paired &= (border_fractions > config.min_paired_border_fraction) & ((counts[parents] > 2) | is_compact)
    has_parent = parent_borders > 0
    votes = has_parent & (is_fitting | is_paired | is_flush)
    # Congruent instances decide by majority, so that their assemblies are congruent too.
    roots = np.where(has_parent & (2 * np.bincount(groups, votes)[groups] > counts), parents, instances)
    while (roots != roots[roots]).any():  # a parent is strictly larger, so there are no cycles
        roots = roots[roots]
    return roots
