"""Quantization and interpolation of part latents."""

import torch
from torch import Tensor

from progrip_core.geometry.arrays import FloatArray
from progrip_core.models.decoder import resample_latent
from progrip_core.program_file import LATENT_STEP

MAX_QUANTIZED_VALUE = 127  # Program files store each value as a signed byte, in units of LATENT_STEP.


def interpolate_latents(a: FloatArray, b: FloatArray, fraction: float) -> FloatArray:
    """Blend (C, R, R, R) latents at the higher resolution: a `fraction` of 0 gives `a`, and 1 gives `b`."""
    resolution = max(a.shape[-1], b.shape[-1])
    start = resample_latent(torch.tensor(a), resolution)
    end = resample_latent(torch.tensor(b), resolution)
    return start.lerp(end, fraction).numpy()


def quantize_latent(latent: Tensor) -> FloatArray:
    """Round `latent` to the values that a program file can store."""
    steps = (latent / LATENT_STEP).round().clamp(-MAX_QUANTIZED_VALUE, MAX_QUANTIZED_VALUE)
    return (steps * LATENT_STEP).cpu().numpy()
