"""Normal estimation for point clouds."""

import numpy as np

from progrip_core.geometry.arrays import FloatArray, normalize_vectors


def fit_plane_normals(
    neighborhoods: FloatArray,
    weights: FloatArray,
    initial_normals: FloatArray,
    absolute_damping: float = 0.0,
    relative_damping: float = 0.0,
) -> FloatArray:
    """Fit a weighted plane to each neighborhood by one step of inverse iteration on its covariance.

    Unlike an eigendecomposition, this keeps the orientation of the initial normal, and falls back to it where the
    neighborhood defines no plane.

    Args:
        neighborhoods: Neighbor positions, or their offsets from any point, (N, K, 3).
        weights: Positive weights, (N, K). They need not be normalized.
        initial_normals: Approximate normals, (N, 3).
        absolute_damping: Added to the diagonal of each covariance, in squared length units.
        relative_damping: Added likewise, as a fraction of the covariance's trace.

    Returns:
        Unit normals, (N, 3).
    """
    weights = weights / weights.sum(1, keepdims=True)
    centered = neighborhoods - weights[:, None] @ neighborhoods
    covariances = (centered * weights[..., None]).swapaxes(1, 2) @ centered
    damping = absolute_damping + relative_damping * covariances.trace(axis1=1, axis2=2)
    covariances += damping[:, None, None] * np.eye(3, dtype=covariances.dtype)
    return normalize_vectors(np.linalg.solve(covariances, initial_normals[..., None])[..., 0])
