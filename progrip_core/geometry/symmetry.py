"""Symmetry detection on point clouds."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.geometry.point_cloud import OrientedPoints, SurfaceSamples
from progrip_core.geometry.registration import deduplicate_poses, find_correspondences, refine_poses_robust_icp
from progrip_core.geometry.transforms import make_pivot_transforms


@dataclass(frozen=True)
class SymmetryConfig:
    """Parameters of symmetry detection. Lengths are fractions of the longest side."""

    rotation_orders: tuple[int, ...] = (5, 6, 7, 8)  # With the cube's symmetries, these cover orders up to 8.
    screening_point_count: int = 100  # Points that rank all candidates.
    max_screening_residual: float = 0.03  # Truncation, so that a partial symmetry can rank well.
    refined_pose_count: int = 60  # Candidates that proceed to ICP.
    icp_point_count: int = 200  # Points that ICP fits.
    kernel_widths: tuple[float, ...] = (0.04, 0.02, 0.01, 0.006)  # Coarse to fine.
    scoring_point_count: int = 400  # Points that measure the inlier fraction.
    inlier_distance: float = 0.006  # Equals the last kernel width.
    min_inlier_fraction: float = 0.4  # Accepts symmetries of only a part of the shape.
    min_pose_distance: float = 0.02  # Closer poses are duplicates.


DEFAULT_SYMMETRY_CONFIG = SymmetryConfig()


def detect_symmetries(
    samples: SurfaceSamples, probe: OrientedPoints, config: SymmetryConfig = DEFAULT_SYMMETRY_CONFIG
) -> FloatArray:
    """Find rotations and reflections that map a large fraction of a shape onto itself.

    Args:
        samples: The shape.
        probe: Shuffled points on it.
        config: Search parameters.

    Returns:
        Poses (S, 4, 4) in descending order of inlier fraction, without the identity.
    """
    angles = 2 * np.pi * np.unique([step / order for order in config.rotation_orders for step in range(1, order)])
    axial_rotations = Rotation.from_rotvec((angles[:, None, None] * np.eye(3)).reshape(-1, 3)).as_matrix()
    linear = np.concatenate([BOX_SYMMETRIES, axial_rotations, -axial_rotations])
    pivots = (np.zeros(3), probe.points.mean(0))
    poses = np.concatenate([make_pivot_transforms(linear, pivot, pivot) for pivot in pivots])

    residuals = find_correspondences(samples, probe[: config.screening_point_count], poses)[1]
    costs = residuals.clip(0, config.max_screening_residual).mean(1)
    poses = poses[np.argsort(costs)[: config.refined_pose_count]]
    poses = refine_poses_robust_icp(samples, probe[: config.icp_point_count], poses, config.kernel_widths)

    residuals = find_correspondences(samples, probe[: config.scoring_point_count], poses)[1]
    inlier_fractions = (residuals < config.inlier_distance).mean(1)
    accepted_count = (inlier_fractions > config.min_inlier_fraction).sum()
    poses = poses[np.argsort(-inlier_fractions)[:accepted_count]]
    return deduplicate_poses(np.concatenate([np.eye(4)[None], poses]), probe, config.min_pose_distance)[1:]
