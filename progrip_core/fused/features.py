"""Telling a real difference between two nearly equal surfaces, such as a digit or a wider hole, from their noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from progrip_core.geometry.arrays import (
    BoolArray,
    FloatArray,
    cross,
    dot,
    normalize_vectors,
    select_quasirandom_indices,
)
from progrip_core.geometry.point_cloud import OrientedPoints
from progrip_core.geometry.proximity import SurfaceQuery

MAD_TO_SIGMA = 1.48
# A point and a hexagon of radius 1 around it.
STENCIL = np.vstack([[0, 0], np.column_stack([np.cos(np.arange(6) * np.pi / 3), np.sin(np.arange(6) * np.pi / 3)])])


@dataclass(frozen=True)
class FeatureConfig:
    """Lengths are fractions of the part's detail scale. The noise is the robust deviation of a pair's residuals."""

    min_point_count: int = 64  # Fewer points do not determine the deformation.
    max_fit_point_count: int = 1000
    fit_iteration_count: int = 3
    damping: float = 0.01
    min_height: float = 0.001  # A residual above this, plus the noise term, is a feature.
    height_per_noise: float = 8.0
    occluded_noise_factor: float = 3.0  # A scanner guesses at surface that it can hardly see.
    max_smooth_noise: float = 0.0004  # Two smooth surfaces that differ more all over are different shapes.
    max_noise_per_roughness: float = 4.0  # A rough mesh adds to that.
    stencil_radius: float = 0.003  # Averaging removes the aliasing that remeshing leaves along sharp edges.
    max_peak_count: int = 32
    max_stretch: float = 0.003  # How far a stretch may move an end of the part, plus the noise term.
    stretch_per_noise: float = 6.0


class Deformation:
    """A quadratic displacement field, fitted robustly to the heights of one surface above another."""

    def __init__(
        self, probes: OrientedPoints, heights: FloatArray, frame: SurfaceQuery, min_width: float, config: FeatureConfig
    ) -> None:
        """Fit (Q,) heights along the probes' normals, on the principal axes of `frame`. `min_width` is a length."""
        self._frame = frame
        rows = select_quasirandom_indices(len(heights), config.max_fit_point_count)
        monomials, normals = self._compute_basis(probes[rows])
        jacobian = (monomials[:, :, None] * normals[:, None]).reshape(len(rows), -1)
        damping = config.damping * len(rows) * np.eye(jacobian.shape[1])
        residuals = heights[rows]
        solution = np.zeros(jacobian.shape[1])
        for _ in range(config.fit_iteration_count):
            width = 3 * np.median(np.abs(residuals)) + min_width
            weighted = jacobian.T / (1 + (residuals / width) ** 2)
            solution = np.linalg.solve(weighted @ jacobian + damping, weighted @ heights[rows])
            residuals = heights[rows] - jacobian @ solution
        self._coefficients = solution.reshape(-1, 3)
        # How far the linear terms move the ends of each axis.
        self.stretch = float((np.abs(self._coefficients[1:4].diagonal()) * np.ptp(monomials[:, 1:4], axis=0)).max() / 2)

    def compute_heights(self, probes: OrientedPoints) -> FloatArray:
        """Return the (Q,) displacement along each probe's normal."""
        monomials, normals = self._compute_basis(probes)
        return dot(monomials @ self._coefficients, normals)

    def _compute_basis(self, probes: OrientedPoints) -> tuple[FloatArray, FloatArray]:
        """Return the (Q, 10) monomials of degree up to 2, and the (Q, 3) normals, in the frame."""
        frame = self._frame
        points = (probes.points - frame.center) @ frame.axes / (frame.standard_deviations + frame.radius / 10)
        monomials = np.hstack([np.ones((len(points), 1)), points, points * points, points * np.roll(points, -1, 1)])
        return monomials, probes.normals @ frame.axes


@dataclass(frozen=True)
class FeatureDetector:
    """Finds what stands out after a smooth deformation is removed. Lengths are in model units."""

    roughness: float  # the mesh's own noise
    allowance: float  # a feature of this height is accepted, because the user raised the tolerance
    is_exposed: Callable[[FloatArray, FloatArray], BoolArray]  # for (Q, 3) points and normals
    config: FeatureConfig

    def has_feature(
        self,
        probes: OrientedPoints,
        heights: FloatArray,
        frame: SurfaceQuery,
        size: float,
        measure_displacements: Callable[[FloatArray], tuple[FloatArray, FloatArray]],
    ) -> bool:
        """Return whether the two surfaces differ by a stretch or by a local feature.

        Args:
            probes: Q points on both surfaces.
            heights: (Q,) of the second surface above the first.
            frame: One of the surfaces.
            size: The length that the configuration's lengths are fractions of.
            measure_displacements: Gives the (N, 3) vectors from the first surface to the second, near (N, 3) points,
                and (2, N) the aliasing of each surface there.
        """
        config = self.config
        if len(heights) < config.min_point_count:
            return False
        min_height = config.min_height * size
        deformation = Deformation(probes, heights, frame, min_height / 4, config)
        residuals = heights - deformation.compute_heights(probes)
        max_noise = config.max_smooth_noise * size + config.max_noise_per_roughness * self.roughness
        noise = min(MAD_TO_SIGMA * float(np.median(np.abs(residuals))), max_noise)
        if deformation.stretch > config.max_stretch * size + config.stretch_per_noise * noise + self.allowance:
            return True

        limit = min_height + self.allowance + config.height_per_noise * noise
        peaks = np.flatnonzero(np.abs(residuals) > limit)
        if not len(peaks):
            return False
        # The highest peaks, and ever fewer of the lower ones, so that one feature cannot hide another.
        ranks = (np.linspace(0, 1, config.max_peak_count) ** 2 * (len(peaks) - 1)).astype(np.int64)
        peaks = peaks[np.argsort(-np.abs(residuals[peaks]))[np.unique(ranks)]]
        centers = probes[peaks]
        tangents = normalize_vectors(cross(centers.normals, np.eye(3)[np.abs(centers.normals).argmin(1)]))
        offsets = STENCIL @ np.stack([tangents, cross(centers.normals, tangents)], 1)
        points = centers.points[:, None] + config.stencil_radius * size * offsets
        displacements, aliasing = measure_displacements(points.reshape(-1, 3))
        mean_heights = dot(displacements.reshape(points.shape).mean(1), centers.normals)
        # Only an edge that both surfaces have can be aliased. A feature on one of them explains nothing.
        shared_aliasing = aliasing.reshape(2, len(peaks), -1).max(2).min(0)
        averages = np.abs(mean_heights - deformation.compute_heights(centers)) - min_height - self.allowance
        unexplained = averages * (averages > shared_aliasing)
        if unexplained.max() > config.occluded_noise_factor * config.height_per_noise * noise:
            return True
        is_high = unexplained > config.height_per_noise * noise
        return bool(self.is_exposed(centers.points[is_high], centers.normals[is_high]).any())
