"""Conversion between Blender's linear colors and the sRGB colors of 3MF."""

import numpy as np
from mathutils import Color

from progrip_core.geometry.arrays import FloatArray


def decode_srgb(color: FloatArray) -> tuple[float, ...]:
    """Return the linear value of a (3,) sRGB color from 0 to 1."""
    return Color(color.tolist()).from_srgb_to_scene_linear()[:]


def encode_srgb(color: FloatArray) -> FloatArray:
    """Return the (3,) sRGB value from 0 to 1 of a linear color."""
    return np.array(Color(color.tolist()).from_scene_linear_to_srgb())


def quantize_colors(colors: FloatArray) -> np.ndarray:
    """Return uint8 channels for those from 0 to 1."""
    return np.rint(255 * np.nan_to_num(colors).clip(0, 1)).astype(np.uint8)
