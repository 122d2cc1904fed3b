"""Thresholds of the extraction stage."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExtractionConfig:
    """Thresholds for converting Blender objects to the core's input."""

    # Quantization steps per unit of UV or color; finer differences are not visible.
    appearance_resolution: int = 4096
    # Equal meshes are grouped if their metric tensors agree to these decimals, which absorbs float32 noise.
    metric_decimals: int = 4
    # Edges sampled to test whether a non-uniform scale hides instances; bounds the cost on large meshes.
    edge_sample_count: int = 20_000
    # Relative difference below which two edge lengths are equal, allowing for float32 vertices.
    edge_length_tolerance: float = 1e-4
    # A scale that multiplies the number of distinct edge lengths by more than this has distorted instances.
    max_distinct_length_ratio: float = 1.2


DEFAULT_EXTRACTION_CONFIG = ExtractionConfig()
