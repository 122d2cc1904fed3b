"""The largest distance allowed between an instance and the source surface that it replaces."""

from dataclasses import dataclass

import numpy as np

from progrip_core.geometry.arrays import FloatArray

EPSILON = 1e-300  # Keeps divisors and logarithms finite.
FLOAT32_RELATIVE_ERROR = 4 * float(np.finfo(np.float32).eps)
MIN_RELATIVE_TOLERANCE = 1e-9  # Of the model size; absorbs float64 rounding.


@dataclass(frozen=True)
class ToleranceConfig:
    """Tolerances as fractions of the model size, or of a part's length or width."""

    default_model_fraction: float = 1e-3  # Applies when the user sets no tolerance.
    # The default tolerance shrinks with the part, so that an M3 screw never matches an M4.
    length_fraction: float = 0.01
    width_fraction: float = 0.05
    max_user_length_fraction: float = 0.25  # Above this, any two small parts would match.
    # Larger deviations are different designs, not near misses.
    near_miss_model_fraction: float = 0.03
    near_miss_length_fraction: float = 0.2
    near_miss_width_fraction: float = 0.6


@dataclass(frozen=True)
class Tolerance:
    """The tolerances of one model. All lengths are in model units."""

    model_size: float  # Longest side of the bounding box.
    percent: float | None = None  # The user's tolerance, in percent of `model_size`.
    config: ToleranceConfig = ToleranceConfig()

    @property
    def length(self) -> float:
        """The tolerance of the model as a whole."""
        return self.model_size * (self.config.default_model_fraction if self.percent is None else self.percent / 100)

    def compute_match_tolerances(self, length: FloatArray, width: FloatArray, distance: FloatArray) -> FloatArray:
        """Return (N,) tolerances for parts of `length` and `width` that lie at `distance` from the origin."""
        config = self.config
        if self.percent is None:
            part_tolerance = np.minimum(config.length_fraction * length, config.width_fraction * width)
        else:
            part_tolerance = config.max_user_length_fraction * length
        rounding_error = np.minimum(FLOAT32_RELATIVE_ERROR * distance, config.width_fraction * length)
        model_tolerance = max(self.length, MIN_RELATIVE_TOLERANCE * self.model_size)
        return np.minimum(np.maximum(part_tolerance, rounding_error), model_tolerance)

    def compute_near_miss_tolerances(self, length: FloatArray, width: FloatArray) -> FloatArray:
        """Return the (N,) largest errors reported as near misses, for parts of `length` and `width`."""
        config = self.config
        part_tolerance = np.minimum(config.near_miss_length_fraction * length, config.near_miss_width_fraction * width)
        return np.minimum(config.near_miss_model_fraction * self.model_size, part_tolerance)
