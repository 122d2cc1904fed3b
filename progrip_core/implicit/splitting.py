"""Plane cuts through a segment, at concavities or where it crosses a slab."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray, compute_norms, cross, dot, normalize_vectors
from progrip_core.geometry.point_cloud import estimate_manhattan_axes
from progrip_core.geometry.transforms import make_pivot_transforms, transform_points
from progrip_core.implicit.segment import Segment

BIN_EPSILON = 1e-9  # Keeps the largest coordinate inside the last bin.


@dataclass(frozen=True)
class SplittingConfig:
    """Thresholds of plane cuts. Costs are in concave area; areas and lengths are fractions of the model's."""

    bin_count: int = 48  # Plane positions per direction; finer ones are below the sampling noise.
    branch_count: int = 3  # First cuts that are evaluated recursively, since one cut alone may gain little.
    cut_cost: float = 0.011  # Each cut adds an object...
    area_cost: float = 0.012  # ...large segments have more incidental concavity...
    boundary_cost: float = 0.001  # ...and short boundaries are more likely joints.
    oblique_cost_factor: float = 1.2  # Joints usually follow the model's axes.
    aligned_cosine: float = 0.998  # A principal axis this close to a model axis adds no candidate.
    max_tangential_ratio: float = 0.2  # Normals of a surface of revolution have no tangential component.
    imbalance_cost: float = 0.08  # Breaks ties in favor of leaving no large segment.
    min_cut_area: float = 0.012  # Less is not worth an object.
    max_slab_thickness: float = 0.1  # About that of an upholstered seat.
    min_slab_area: float = 0.12  # A slab dominates the model.
    slab_normal_cosine: float = 0.9  # Allows for a tilted or curved slab.
    slab_quantiles: tuple[float, float] = (0.05, 0.95)  # Robust positions of the slab's two faces.
    max_second_slab_ratio: float = 0.6  # Several similar slabs are shelves, whose posts stay whole.
    min_post_extent: float = 0.12  # On both sides of the slab; less is an overhang.
    min_post_side_fraction: float = 0.15  # The same limit in terms of the post's own area.
    max_post_area: float = 0.2  # A larger segment is a panel.


class PlaneCut(NamedTuple):
    """One plane, or two parallel planes, with the concave area that they remove and their cost."""

    normal: FloatArray  # (3,)
    offsets: list[float]  # Along `normal`.
    gain: float
    cost: float


class Slab(NamedTuple):
    """The volume between two parallel planes."""

    normal: FloatArray  # (3,)
    lower_offset: float
    upper_offset: float


def split_concave_segment(
    segment: Segment, axes: FloatArray, total_area: float, config: SplittingConfig, cost_factor: float = 1
) -> list[Segment]:
    """Split recursively wherever a cut removes more concave area than it costs.

    Args:
        segment: The segment to split.
        axes: (3, 3) the model's dominant directions, as rows.
        total_area: The model's area over its squared size.
        config: Cut thresholds.
        cost_factor: Scales the cost of each cut.

    Returns:
        The resulting segments, or `segment` itself.
    """
    cost = cost_factor * (config.cut_cost + config.area_cost * segment.area)
    if segment.is_fixed or segment.area < cost or segment.concave_area < cost:
        return [segment]
    principal_axes = np.linalg.eigh(np.cov(segment.points[: segment.config.visibility_sample_count].T))[1].T
    oblique_axes = principal_axes[np.abs(principal_axes @ axes.T).max(1) < config.aligned_cosine]
    candidates = [(axis, is_symmetric, cost) for axis in axes for is_symmetric in (False, True)]
    candidates += [(axis, False, config.oblique_cost_factor * cost) for axis in oblique_axes]
    # A surface of revolution is cut only across its axis.
    candidates = [candidate for candidate in candidates if _is_revolved(segment, candidate[0], config)] or candidates
    cuts = [_find_best_cut(segment, *candidate, total_area, config) for candidate in candidates]

    greedy_config = replace(config, branch_count=1)
    partitions = [[segment]]
    for cut in sorted(cuts, key=lambda cut: cut.cost - cut.gain)[: config.branch_count]:
        if cut.gain <= cut.cost / config.branch_count:
            continue
        children = segment.split_by_label(np.digitize(segment.points @ cut.normal, cut.offsets))
        partition = []
        for child in children:
            child = replace(child, cut_cost=(segment.cut_cost + cut.cost) / len(children))
            partition += split_concave_segment(child, axes, total_area, greedy_config, cost_factor)
        if partition:
            partitions.append(partition)

    def compute_partition_cost(partition: list[Segment]) -> float:
        return sum(child.concave_area + child.cut_cost + config.imbalance_cost * child.area**2 for child in partition)

    return min(partitions, key=compute_partition_cost)


def find_slab(points: FloatArray, normals: FloatArray, axes: FloatArray, config: SplittingConfig) -> Slab | None:
    """Find a single dominant slab in the model's interior, such as a seat, from (N, 3) uniform samples."""
    best_fraction = config.min_slab_area
    best_slab = None
    for axis in axes:
        coordinates = points @ axis
        levels = np.sort(coordinates[np.abs(normals @ axis) > config.slab_normal_cosine])
        if len(levels) <= best_fraction * len(points):
            continue
        counts = np.searchsorted(levels, levels + config.max_slab_thickness) - np.arange(len(levels))
        start = counts.argmax()
        count = counts[start]
        lower, upper = np.quantile(levels[start : start + count], config.slab_quantiles)
        second_count = counts[np.abs(levels - levels[start]) > 2 * config.max_slab_thickness].max(initial=0)
        is_interior = min(lower - coordinates.min(), coordinates.max() - upper) > config.min_post_extent
        if is_interior and second_count < config.max_second_slab_ratio * count and count > best_fraction * len(points):
            best_fraction = count / len(points)
            best_slab = Slab(axis, lower, upper)
    return best_slab


def split_at_slab(segment: Segment, slab: Slab, config: SplittingConfig) -> list[Segment]:
    """Split a post that crosses `slab`, as into a leg and a back post. The larger side keeps the joint."""
    normal, lower, upper = slab
    coordinates = segment.points @ normal
    fraction_below = (coordinates < lower).mean()
    fraction_above = (coordinates > upper).mean()
    is_post = (
        segment.area < config.max_post_area
        and min(lower - coordinates.min(), coordinates.max() - upper) > config.min_post_extent
        and min(fraction_below, fraction_above) > config.min_post_side_fraction
    )
    if segment.is_fixed or not is_post:
        return [segment]
    upright = _orient_instances(segment, normal)
    instance_coordinates = transform_points(upright.poses, segment.points[: segment.config.min_point_count]) @ normal
    if np.ptp(instance_coordinates, axis=0).max() > segment.config.contact_distance:
        return [segment]
    offset = upper if fraction_below > fraction_above else lower
    return upright.split_by_label(np.digitize(coordinates, [offset])) or [segment]


def _orient_instances(segment: Segment, normal: FloatArray) -> Segment:
    """Rotate the instances whose pose reverses `normal` by a half turn, if that is a symmetry of the segment."""
    is_reversed = segment.poses[:, :3, :3] @ normal @ normal < 0
    if not is_reversed.any():
        return segment
    axes = estimate_manhattan_axes(segment.points, segment.normals).T
    coordinates = segment.points @ axes.T
    center = (coordinates.min(0) + coordinates.max(0)) / 2 @ axes
    for axis in np.delete(axes, np.abs(axes @ normal).argmax(), axis=0):
        half_turn = make_pivot_transforms(2 * np.outer(axis, axis) - np.eye(3), center, center)
        distances, _ = segment.tree.query(transform_points(half_turn, segment.probes))
        if distances.max() < segment.config.contact_distance:
            poses = np.where(is_reversed[:, None, None], segment.poses @ half_turn, segment.poses)
            return replace(segment, poses=poses)
    return segment


def _is_revolved(segment: Segment, axis: FloatArray, config: SplittingConfig) -> bool:
    center = segment.points[: segment.config.max_sample_count].mean(0)
    tangents = normalize_vectors(cross(segment.probes - center, axis))
    tangential_sum = np.abs(dot(segment.probe_normals, tangents)).sum()
    return bool(tangential_sum < config.max_tangential_ratio * compute_norms(cross(segment.probe_normals, axis)).sum())


def _find_best_cut(
    segment: Segment, normal: FloatArray, is_symmetric: bool, cost: float, total_area: float, config: SplittingConfig
) -> PlaneCut:
    """Position one plane or, if `is_symmetric`, two that remove both ends alike, such as the arms of a chair."""
    sampling = segment.config
    coordinates = segment.points[: sampling.max_sample_count] @ normal
    midpoint = (coordinates.min() + coordinates.max()) / 2
    outer_visibility = segment.self_visibility
    if is_symmetric:
        is_lower = coordinates < midpoint
        is_same_end = is_lower[: sampling.visibility_sample_count, None] == is_lower[: sampling.probe_count]
        outer_visibility = outer_visibility * is_same_end
        coordinates = np.abs(coordinates - midpoint)
    bin_count = config.bin_count
    offsets, bin_width = np.linspace(coordinates.min(), coordinates.max() + BIN_EPSILON, bin_count + 1, retstep=True)
    bins = ((coordinates - offsets[0]) / bin_width).astype(np.int64)

    # After a cut, each probe faces only the samples on its own side.
    is_inner = bins[: sampling.visibility_sample_count] <= np.arange(bin_count - 1)[:, None]
    visible_areas = np.where(
        is_inner[:, : sampling.probe_count], is_inner @ segment.self_visibility, ~is_inner @ outer_visibility
    )
    concave_fractions = np.tanh(visible_areas / sampling.saturation_area).mean(1)
    inner_fractions = np.cumsum(np.bincount(bins, minlength=bin_count))[:-1] / len(coordinates)
    is_large_enough = np.minimum(inner_fractions, 1 - inner_fractions) * segment.area > config.min_cut_area
    gains = (segment.concave_area - segment.area * concave_fractions) * is_large_enough

    # The coarea formula gives the length of the boundary.
    slopes = np.bincount(bins, compute_norms(cross(segment.normals[: sampling.max_sample_count], normal)), bin_count)
    boundary_lengths = np.minimum(slopes[:-1], slopes[1:]) * segment.area * total_area / len(coordinates) / bin_width
    costs = cost * (1 + is_symmetric / 2) + config.boundary_cost * boundary_lengths
    best = (gains - costs).argmax()
    offset = offsets[best + 1]
    plane_offsets = [midpoint - offset, midpoint + offset] if is_symmetric else [offset]
    return PlaneCut(normal, plane_offsets, gains[best], costs[best])
