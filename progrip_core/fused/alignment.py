"""The pose between two whole segments: from their principal axes, or by improving the one that the search found."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from progrip_core.fused.probes import ProbedSegment
from progrip_core.fused.seams import find_capped_probes
from progrip_core.fused.verification import LinkTest
from progrip_core.geometry.arrays import FloatArray, compute_norms, dot, normalize_vectors, select_quasirandom_indices
from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.geometry.point_cloud import OrientedPoints
from progrip_core.geometry.registration import refine_pose_icp, solve_point_to_plane_step
from progrip_core.geometry.transforms import make_pivot_transforms, transform_points


@dataclass(frozen=True)
class AlignmentConfig:
    """Thresholds of registration."""

    min_scale_change: float = 0.1  # A log ratio. Segments that differ less in size are compared rigidly.
    spin_count: int = 24  # Initial rotations about an axis whose two principal moments are alike.
    alignment_point_count: int = 24
    max_rival_count: int = 48  # Initial poses that get a second look.
    conclusive_error: float = 0.4  # Of the tolerance. A first fit this close needs no second.
    icp_iteration_count: int = 6
    rim_weight: float = 0.05  # Of the distance between the cuts, which tells a leg's sides apart by their sockets.
    min_probe_weight: float = 0.05  # A probe's weight grows with its squared distance, up to 1 at the tolerance.
    damping: float = 0.003
    refinement_step_count: int = 4
    cost_range: tuple[float, float] = (0.5, 3.0)  # Of the tolerance. A pose's cost sums the distances in this range.
    max_cost_ratio: float = 0.7  # The search's pose also fits the neighbors, so another must be clearly better.


def register_segments(
    prototype: ProbedSegment,
    instance: ProbedSegment,
    tolerance: float,
    config: AlignmentConfig,
    allow_scaling: bool = True,
) -> FloatArray:
    """Return the (4, 4) similarity that best maps one segment onto the other, from their principal axes."""
    source = prototype.segment.query
    target = instance.segment.query
    scale = target.radius / source.radius
    is_resized = allow_scaling and bool(abs(np.log(scale)) >= config.min_scale_change)
    log_deviations = np.log(source.standard_deviations + source.radius / 20)
    frames = BOX_SYMMETRIES[np.abs(np.abs(BOX_SYMMETRIES) @ log_deviations - log_deviations).max(1) < 0.15]
    gaps = np.diff(log_deviations)
    if gaps.min() < 0.15:
        axis = np.eye(3)[2 if gaps[0] < gaps[1] else 0]
        angles = np.arange(config.spin_count // 4) * 2 * np.pi / config.spin_count
        frames = (Rotation.from_rotvec(angles[:, None] * axis).as_matrix()[:, None] @ frames).reshape(-1, 3, 3)
    linear = target.axes @ frames @ source.axes.T * (scale if is_resized else 1)
    poses = make_pivot_transforms(linear, source.center, target.center)

    def compute_costs(candidates: FloatArray, points: FloatArray) -> FloatArray:
        return np.square(target.find_closest_points(transform_points(candidates, points))[0]).mean(1)

    # A slanted foot or one socket tells the poses apart, so the worst points of the first fit choose a second.
    probes = prototype.subsampled.probes.points
    points = probes[: config.alignment_point_count]
    costs = compute_costs(poses, points)
    if prototype.rim_tree.n and instance.rim_tree.n:
        rim = prototype.rim_tree.data[select_quasirandom_indices(prototype.rim_tree.n, config.alignment_point_count)]
        rim_distances = instance.rim_tree.query(transform_points(poses, rim))[0]
        costs += config.rim_weight * np.square(rim_distances.clip(0, config.cost_range[1] * tolerance)).mean(1)
    first = refine_pose_icp(source, target, poses[costs.argmin()], is_resized, config.icp_iteration_count)
    distances = target.find_closest_points(transform_points(first, probes))[0]
    if distances.max() < tolerance * config.conclusive_error:
        return first
    poses = poses[np.argsort(costs)[: config.max_rival_count]]
    worst = probes[np.argsort(-distances)[: config.alignment_point_count // 2]]
    initial = poses[(compute_costs(poses, worst) + np.sort(costs)[: len(poses)]).argmin()]
    second = refine_pose_icp(source, target, initial, is_resized, config.icp_iteration_count)
    return first if distances.max() <= target.find_closest_points(transform_points(second, probes))[0].max() else second


def improve_pose(
    prototype: ProbedSegment, instance: ProbedSegment, pose: FloatArray, test: LinkTest, config: AlignmentConfig
) -> FloatArray:
    """Return the (4, 4) rigid `pose`, or a better one if it leaves surface beyond the tolerance.

    The search's robust fit follows the large faces. It can slide along them, or turn a nearly symmetric part around.
    """
    tolerance = test.get_default_tolerance(instance.segment)
    sources = prototype.subsampled
    targets = instance.subsampled

    def match_probes(candidate: FloatArray) -> tuple[OrientedPoints, FloatArray]:
        """Return points of the posed prototype, and their displacements to the instance in units of the tolerance."""
        forward, _ = test.project_across_rim(sources, instance.filled_query, candidate, tolerance)
        backward, _ = test.project_across_rim(targets, prototype.segment.query, np.linalg.inv(candidate), tolerance)
        starts = np.vstack([forward.points, transform_points(candidate, backward.closest_points)])
        normals = np.vstack([sources.probes.normals @ candidate[:3, :3].T, targets.probes.normals])
        ends = np.vstack([forward.closest_points, targets.probes.points])
        return OrientedPoints(starts, normals), (ends - starts) / tolerance

    def measure_pose(candidate: FloatArray) -> tuple[float, float]:
        distances = compute_norms(match_probes(candidate)[1])
        inverse = np.linalg.inv(candidate)
        backward = test.project_probes(targets, prototype.segment.query, inverse)
        capped = find_capped_probes(prototype, targets, backward, inverse, test.config.seams)
        distances = np.append(distances, np.ones(capped.sum()))  # A socket on the wrong side counts as a miss.
        return float((distances.clip(*config.cost_range) - config.cost_range[0]).sum()), float(distances.max())

    def reduce_worst_distances(candidate: FloatArray) -> FloatArray:
        for _ in range(config.refinement_step_count):
            probes, displacements = match_probes(candidate)
            distances = compute_norms(displacements)
            is_far = distances > config.cost_range[0]
            normals = np.where(is_far[:, None], normalize_vectors(displacements), probes.normals)
            weights = np.minimum(distances**2, 1 / distances.clip(1)).clip(config.min_probe_weight)
            heights = tolerance * dot(displacements, normals)
            frame = instance.segment.query
            steps, _ = solve_point_to_plane_step(
                probes.points[None],
                normals[None],
                heights[None],
                weights[None],
                frame.center[None],
                frame.radius,
                config.damping,
            )
            candidate = steps[0] @ candidate
        return candidate

    cost, max_distance = measure_pose(pose)
    for is_restart in (False, True):
        if max_distance < 1:
            break
        start = register_segments(prototype, instance, tolerance, config, allow_scaling=False) if is_restart else pose
        for candidate in (start, reduce_worst_distances(start)):
            measurement = measure_pose(candidate)
            if measurement[0] < config.max_cost_ratio * cost:
                pose = candidate
                cost, max_distance = measurement
    return pose
