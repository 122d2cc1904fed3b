"""The surface at a segment's joints that another instance lacks, and the limits on what counts as a joint."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.fused.probes import ProbedSegment
from progrip_core.fused.verification import LinkTest
from progrip_core.geometry.arrays import FloatArray, IntArray, select_quasirandom_indices
from progrip_core.geometry.labels import label_connected_components
from progrip_core.geometry.transforms import transform_points


@dataclass(frozen=True)
class JointConfig:
    """Lengths are fractions of the model's longest side."""

    target_fraction: float = 0.65  # Of the tolerance. The border moves to where the instances are this close.
    max_area_fraction: float = 0.3  # Of the segment.
    same_surface_fraction: float = 0.4  # Of the tolerance. Where the input is this near, a border may move any way.
    max_shift: float = 0.03  # On other exposed surface it moves at most this far, since a longer bar is no joint.
    max_bridge_length: float = 0.06  # An occluded region this near to the joint belongs to it,
    max_exposed_bridge_length: float = 0.012  # or an exposed one this near, such as a fillet,
    bridge_slack: float = 0.012  # as does the surface between the two, on paths this much longer than the shortest.
    max_tested_vertex_count: int = 500
    max_ray_origin_count: int = 24  # Points at which a region is tested for exposure.


def measure_joint_excess(
    segment: ProbedSegment,
    other: ProbedSegment,
    pose: FloatArray,
    collar_poses: FloatArray | None,
    tolerance: float,
    test: LinkTest,
    config: JointConfig,
) -> FloatArray | None:
    """Find the surface at a segment's joints that another instance lacks.

    Args:
        segment: The segment to examine.
        other: An instance of the same part.
        pose: (4, 4) from `segment` to `other`.
        collar_poses: (M, 4, 4) at which `other` would be placed. If given, surface counts as matched where a collar
            on `other` could cover it without standing out of the input at any of them.
        tolerance: In model units.
        test: Gives the input.
        config: Limits.

    Returns:
        A (V,) field on the segment's vertices that is positive on that surface, in model units. None if the two
        differ by more than the tolerance anywhere else, so that no border would make them agree.
    """
    coarse = transform_points(pose, segment.probes.points[: test.config.coarse_probe_count])
    if (other.filled_query.find_closest_points(coarse)[0] > tolerance).mean() > config.max_area_fraction:
        return None
    vertices = segment.probes[segment.sample_count :]
    posed, distances = (
        column[segment.sample_count :]
        for column in _measure_distances(segment, other, pose, collar_poses, tolerance, test, config)
    )
    excess = distances - config.target_fraction * tolerance
    beyond = np.flatnonzero(distances > tolerance)
    if not len(beyond):
        return np.minimum(excess, 0)
    if not segment.segment.rim_edges.size:
        return None

    def is_any_exposed(indices: IntArray) -> bool:
        selected = vertices[indices[select_quasirandom_indices(len(indices), config.max_ray_origin_count)]]
        return bool(test.is_exposed(selected.points, selected.normals).any())

    surface = segment.segment.surface
    starts = surface.triangles.ravel()
    ends = np.roll(surface.triangles, -1, 1).ravel()
    is_joined = (excess[starts] > 0) & (excess[ends] > 0)
    regions = label_connected_components(len(excess), starts[is_joined], ends[is_joined])
    excess = np.where(np.isin(regions, regions[beyond], kind="table"), excess, np.minimum(excess, 0))
    for region in np.setdiff1d(regions[beyond], regions[segment.segment.rim_edges[0]]):
        detached = np.flatnonzero(regions == region)
        path_lengths = (
            segment.rim_tree.query(vertices.points)[0] + cKDTree(vertices.points[detached]).query(vertices.points)[0]
        )
        gap = path_lengths.min() / test.size
        if gap > config.max_bridge_length or (
            gap > config.max_exposed_bridge_length and is_any_exposed(np.intersect1d(detached, beyond))
        ):
            return None
        excess = np.maximum(excess, path_lengths.min() + config.bridge_slack * test.size - path_lengths)
    released_area = surface.mesh.triangle_areas @ (excess > 0)[surface.triangles].mean(1)
    if released_area > config.max_area_fraction * segment.segment.surface_area:
        return None

    released = np.flatnonzero(excess > 0)
    released = released[select_quasirandom_indices(len(released), config.max_tested_vertex_count)]
    released = released[segment.rim_tree.query(vertices.points[released])[0] > config.max_shift * test.size]
    if not len(released):
        return excess
    heights = test.volume.compute_signed_distances(posed[released])
    return None if is_any_exposed(released[np.abs(heights) > config.same_surface_fraction * tolerance]) else excess


def _measure_distances(
    segment: ProbedSegment,
    other: ProbedSegment,
    pose: FloatArray,
    collar_poses: FloatArray | None,
    tolerance: float,
    test: LinkTest,
    config: JointConfig,
) -> tuple[FloatArray, FloatArray]:
    """Return the posed probes, and their distances from `other` with any collar that it could have."""
    posed, distances, *_ = test.project_probes(segment, other.filled_query, pose)
    if collar_poses is not None:
        projection, covered = test.project_across_rim(segment, other.filled_query, pose, tolerance)
        if len(covered):
            collars = transform_points(collar_poses, projection.closest_points[covered])
            is_exposed = test.volume.compute_signed_distances(collars).max(0) > config.same_surface_fraction * tolerance
            covered = covered[~is_exposed]
            distances = distances.copy()
            distances[covered] = projection.distances[covered]
    return posed, distances
