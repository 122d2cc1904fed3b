"""Bilateral filtering of oriented points, which removes scanner noise and the outlier normals of sliver triangles.

The network receives one point for each normal direction in a cell, so it would read every outlier normal as detail. A
neighbor's normal is weighted by the point's distance from its tangent plane, which preserves grooves and thin walls.
"""

from dataclasses import dataclass

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, dot, normalize_vectors
from progrip_core.geometry.normals import fit_plane_normals

_MAX_EXPONENT = 20  # Keeps float32 weights from underflowing.
_MIN_WEIGHT = np.float32(1e-9)


@dataclass(frozen=True)
class DenoisingConfig:
    """Parameters of the filter. Lengths are fractions of the shape's longest side."""

    noise_sample_count: int = 3000  # Points from which the noise is estimated.
    noise_quantile: float = 0.25  # A low quantile of the plane distances ignores real edges.
    bandwidth_per_noise: float = 12  # Kernel bandwidth in units of that quantile.
    min_bandwidth: float = 0.0004  # Used on clean meshes.
    max_bandwidth: float = 0.003  # A wider kernel would erase grooves.
    projection_bandwidth: float = 0.0008  # Above this bandwidth, the input is a scan and positions are filtered too.
    opposite_cosine: float = -0.5  # A neighbor's normal below this belongs to the other side of a sheet.
    flip_weight_fraction: float = 0.85  # A normal is flipped only if this much of the weight opposes it.
    covariance_damping: float = 1e-6  # Keeps the plane fit regular for collinear neighbors.


DEFAULT_DENOISING_CONFIG = DenoisingConfig()


def denoise_oriented_points(
    points: FloatArray, normals: FloatArray, neighbors: IntArray, config: DenoisingConfig = DEFAULT_DENOISING_CONFIG
) -> tuple[FloatArray, FloatArray]:
    """Filter the normals and, if the noise is strong, the positions.

    Args:
        points: Shuffled positions on a shape whose longest side is 1, (N, 3) float32.
        normals: Unit normals, (N, 3) float32.
        neighbors: Indices of each point's nearest neighbors, with the point itself first, (N, K).
        config: Filter parameters.

    Returns:
        Filtered positions and unit normals, each (N, 3).
    """
    offsets = points.take(neighbors, 0) - points[:, None]
    neighbor_normals = normals.take(neighbors, 0)

    # Measured along the mean normal, a smoothly curved surface contributes no residual.
    subset = slice(config.noise_sample_count)
    residuals = dot(offsets[subset, 1:], neighbor_normals[subset, 1:] + normals[subset, None]) / 2
    noise = np.quantile(np.abs(residuals), config.noise_quantile)
    bandwidth = np.clip(config.bandwidth_per_noise * noise, config.min_bandwidth, config.max_bandwidth)
    weights = np.exp(-np.minimum((dot(offsets, neighbor_normals) / bandwidth) ** 2 / 2, _MAX_EXPONENT))

    # Both sides of a sheet lie in one plane, so only the neighbors on one side are averaged.
    is_opposite = dot(neighbor_normals, normals[:, None]) < config.opposite_cosine
    is_flipped = dot(weights, is_opposite) > config.flip_weight_fraction * weights.sum(1)
    side_weights = weights * (is_opposite == is_flipped[:, None])
    normals = normalize_vectors(np.einsum("nk,nkd->nd", side_weights, neighbor_normals))
    if bandwidth <= config.projection_bandwidth:
        return points, normals
    return _project_to_local_planes(points, normals, offsets, neighbors, config)


def _project_to_local_planes(
    points: FloatArray, normals: FloatArray, offsets: FloatArray, neighbors: IntArray, config: DenoisingConfig
) -> tuple[FloatArray, FloatArray]:
    """Fit a plane to each point's similarly oriented neighbors, because positions are less noisy than normals."""
    neighbor_normals = normals.take(neighbors, 0)
    weights = np.square(np.square(dot(neighbor_normals, normals[:, None]).clip(0))) + _MIN_WEIGHT
    plane_distances = dot(offsets, normalize_vectors(neighbor_normals + normals[:, None]))
    displacements = dot(weights / weights.sum(1, keepdims=True), plane_distances)
    fitted_normals = fit_plane_normals(offsets, weights, normals, absolute_damping=config.covariance_damping)
    return points + normals * displacements[:, None], fitted_normals
