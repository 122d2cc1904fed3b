"""Merging of segments that do not justify a separate object."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import transform_points
from progrip_core.implicit.segment import Segment


@dataclass(frozen=True)
class MergingConfig:
    """Thresholds of merging. Areas and lengths are fractions of the model's."""

    min_segment_area: float = 0.0015  # Predicted labels on less area are noise.
    small_area: float = 0.02  # A smaller segment may join a neighbor from another source part.
    fragment_area: float = 0.012  # A smaller single instance may join a repeated part.
    fitting_area: float = 0.002  # A smaller repeated part may join another repeated part.
    # Added concave area that marks a real joint; less suffices if the network predicts two parts...
    max_added_concavity: float = 0.008
    max_added_concavity_across_labels: float = 0.003
    max_concave_fraction: float = 0.6  # ...and less again if most of the segment protrudes.
    max_host_instances: int = 8  # Each one needs a contact test for each fragment.
    fitting_probe_count: int = 32  # Points per instance that locate a tiny fitting.
    surface_distance: float = 0.008  # A closer point lies on a sampled surface.
    min_coverage: float = 0.9  # Allows for sampling noise at the boundary.


def merge_small_segments(segments: list[Segment], cut_cost: float, config: MergingConfig) -> list[Segment]:
    """Merge small segments, and cuts that gained less than `cut_cost`, into the neighbor that stays most convex."""
    pending = sorted(segments, key=lambda segment: -segment.area)
    finished = []
    while pending:
        segment = pending.pop()
        is_small = segment.area < config.small_area
        candidates = [
            (segment.compute_merge_concavity(host), host)
            for host in pending
            if (is_small or host.source_parts[0] == segment.source_parts[0]) and segment.is_adjacent_to(host)
        ]
        concavity, host = min(candidates, key=lambda candidate: candidate[0], default=(np.inf, segment))
        if segment.area > config.min_segment_area and segment.dominant_label != host.dominant_label:
            max_concavity = min(config.max_added_concavity_across_labels, config.max_concave_fraction * segment.area)
        else:
            max_concavity = config.max_added_concavity if is_small else cut_cost
        if concavity < max_concavity:
            pending[pending.index(host)] += segment
        else:
            finished.append(segment)
    return finished[::-1]


def merge_fragments_into_instanced(
    instanced: list[Segment], singletons: list[Segment], model_tree: cKDTree, config: MergingConfig
) -> tuple[list[Segment], list[Segment]]:
    """Merge each fragment that occurs on every instance of a neighbor, such as a fairing under a wing.

    Args:
        instanced: Segments with several instances.
        singletons: Segments with one instance.
        model_tree: Samples of the whole model.
        config: Merging thresholds.

    Returns:
        The new `instanced` and `singletons`.
    """
    instanced = list(instanced)
    for fragment in [segment for segment in singletons if segment.area < config.fragment_area]:
        for index, host in enumerate(instanced):
            is_eligible_host = host.area >= 2 * fragment.area and len(host.poses) <= config.max_host_instances
            if fragment not in singletons or host.is_fixed or not is_eligible_host:
                continue
            placements = (fragment.apply_pose(inverse) for inverse in np.linalg.inv(host.poses))
            attached = next((placement for placement in placements if placement.is_adjacent_to(host)), None)
            if attached is None:
                continue
            posed_points = transform_points(host.poses, attached.points[: attached.config.max_sample_count])
            coverage = _compute_coverage(model_tree, posed_points[:, : attached.config.probe_count], config).min()
            if coverage > config.min_coverage and attached.compute_merge_concavity(host) < config.max_added_concavity:
                instanced[index] = host + attached
                merged_tree = cKDTree(posed_points.reshape(-1, 3))
                singletons = [
                    segment
                    for segment in singletons
                    if segment.area > config.small_area
                    or _compute_coverage(merged_tree, segment.probes, config) < config.min_coverage
                ]
    return instanced, singletons


def merge_instanced_segments(segments: list[Segment], config: MergingConfig) -> list[Segment]:
    """Merge each tiny repeated fitting that occurs on every instance of a neighbor, such as a wheel's hub."""
    pending = sorted(segments, key=lambda segment: -segment.area)
    finished = []
    while pending:
        segment = pending.pop()
        for host in reversed(pending if segment.area < config.fitting_area else []):
            if fittings := _find_attached_instances(host, segment, config):
                pending[pending.index(host)] = sum(fittings, host)
                pending.sort(key=lambda other: -other.area)
                break
        else:
            finished.append(segment)
    return finished[::-1]


def _find_attached_instances(host: Segment, fitting: Segment, config: MergingConfig) -> list[Segment]:
    """Return the fitting's instances on the host's first instance, if the host's poses generate all the others."""
    count_per_host, remainder = divmod(len(fitting.poses), len(host.poses))
    if remainder or host.is_fixed or host.merge_group != fitting.merge_group:
        return []
    contact_distance = host.config.contact_distance
    probes = transform_points(fitting.poses, fitting.points[: config.fitting_probe_count])
    distances = host.tree.query(probes, distance_upper_bound=contact_distance)[0].min(1)
    attached = np.argsort(distances)[:count_per_host]
    if distances[attached].max() > contact_distance / 2:
        return []
    generated_points = transform_points(host.poses, probes[attached].reshape(-1, 3)).reshape(-1, 3)
    fitting_tree = cKDTree(transform_points(fitting.poses, fitting.probes).reshape(-1, 3))
    if _compute_coverage(fitting_tree, generated_points, config) < config.min_coverage:
        return []
    if cKDTree(generated_points).query(probes)[0].mean(1).max() > config.surface_distance:
        return []
    instances = [fitting.apply_pose(pose) for pose in fitting.poses[attached]]
    # A protruding fitting, such as a foot, stays separate from a large host.
    if host.area < config.fragment_area or instances[0].compute_merge_concavity(host) < config.min_segment_area:
        return instances
    return []


def _compute_coverage(surface: cKDTree, points: FloatArray, config: MergingConfig) -> FloatArray:
    """Return the fraction of (..., N, 3) `points` that lie on `surface`."""
    return (surface.query(points, distance_upper_bound=config.surface_distance)[0] < config.surface_distance).mean(-1)
