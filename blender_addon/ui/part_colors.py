"""The color of each part, in the viewport and in the list."""

import colorsys
from collections import Counter

import bpy
from bpy.types import Collection

from ..storage import queries

Rgb = tuple[float, float, float]

HUE_STEP = 0.618  # The golden ratio's fractional part keeps consecutive hues far apart.
VARIANT_HUE_STEP = 0.09  # Between the meshes of one part, which do not follow one another's edits.
LINKED_SATURATION = 0.9
UNLINKED_SATURATION = 0.35
VALUES = (0.95, 0.8, 0.65)  # Separates the hues that come close when there are many parts.
HUES_PER_VALUE = 8


def assign_part_colors(results: list[Collection]) -> dict[str, Rgb]:
    """Give each part mesh, by name, a color of its own: vivid if it is linked, and pale otherwise.

    The hue follows from the part index, so that adding or removing a part does not recolor the others.
    """
    colors = {}
    for result in results:
        variant_counts = Counter[int]()
        for name, statistics in sorted(queries.compute_part_statistics(result).items()):
            index, _ = queries.get_part_index_and_frame(bpy.data.meshes[name])
            hue = (index * HUE_STEP + variant_counts[index] * VARIANT_HUE_STEP) % 1
            saturation = LINKED_SATURATION if statistics.instance_count > 1 else UNLINKED_SATURATION
            colors[name] = colorsys.hsv_to_rgb(hue, saturation, VALUES[index // HUES_PER_VALUE % len(VALUES)])
            variant_counts[index] += 1
    return colors
