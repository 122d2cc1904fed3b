"""Thresholds of the instancing stage."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class InstancingConfig:
    """Thresholds for building linked objects from an inference result."""

    # Attribute values this close are equal; text formats round to about 1e-6.
    attribute_tolerance: float = 1e-5
    # Instances of a fused mesh sample the source at slightly different points, so their values never match exactly.
    sampled_attribute_tolerance: float = 2e-3
    # The same for colors, which vary faster across a surface than UVs do.
    sampled_color_tolerance: float = 0.03
    # Fraction of sampled elements that may differ, since samples near a seam fall on either side of it.
    max_sampled_outlier_fraction: float = 0.01
    # Radians between two normals below which shading does not visibly differ.
    normal_angle_tolerance: float = math.radians(5)
    # Fraction of the surface area on which normals may differ without an override.
    max_differing_normal_area: float = 0.01
    # Overrides that agree to these decimals are stored once.
    override_decimals: int = 5
    # The same for normals, which Blender stores with less precision.
    normal_override_decimals: int = 2
    # Each instance's modifier copies all the overrides of its mesh, so the cost is quadratic in their number.
    max_overrides_per_mesh: int = 250
    # Leading variants that each instance is compared with, besides one found by hash; keeps the search linear.
    candidate_variant_count: int = 4

    # Fraction of corners whose automatic normals may differ: on degenerate faces, rounding determines the normal.
    max_unstable_normal_fraction: float = 0.05
    # An instance with this fraction of its corners at source corners has the source's tessellation.
    min_exact_corner_fraction: float = 0.9
    # Error, relative to the mesh size, below which a resampled instance lies on the source surface.
    same_surface_tolerance: float = 1e-4
    # In mesh sizes from the centroid. An object origin further away is a poor origin for other instances.
    max_shared_origin_distance: float = 1.5
    # A pose this close to the identity, relative to the mesh size, keeps the source object's transform unchanged.
    identity_pose_tolerance: float = 1e-6
    # In model sizes from the world origin. Beyond it, a float32 location would move a part by more than 0.001%.
    max_world_origin_distance: float = 100

    # Radians between a cap triangle and the mean of its neighbors, beyond which it is shaded flat.
    max_cap_normal_angle: float = math.radians(35)

    # Instances are compared in blocks of this many pixels a side, which averages out noise but keeps a small print.
    comparison_block_size: int = 4
    # Instances share their images if no block's mean differs more than this, which is above the noise of a JPEG.
    shared_pixel_tolerance: float = 10 / 255
    # Distinct image sets of a part that each instance is compared with; keeps the search linear.
    max_reference_images: int = 32
    # Pixels that suffice to find the median color, which caps take.
    max_median_sample_count: int = 10_000
    # For bakes of JPEG images. A second compression at this quality adds little to a typical first one.
    jpeg_quality: int = 85
    # Source images kept in memory between instances, besides the one in use.
    max_cached_image_bytes: int = 2**30
    # Bounds the time between two progress steps while baking.
    pixels_per_step: int = 200_000
    # Stride of the samples for an atlas's background color; prime, to avoid aliasing with rows.
    background_sample_stride: int = 97
    # A baked image with no alpha below this needs no alpha channel.
    min_opaque_alpha: float = 0.999


DEFAULT_INSTANCING_CONFIG = InstancingConfig()
