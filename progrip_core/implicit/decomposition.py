"""Approximate convex decomposition of parts: a seat apart from its back, a fin apart from the fuselage.

A latent is a grid over its part's box, so it represents such parts best. Lengths are fractions of the model size.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.fused.predictions import SurfacePredictions
from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, dot, normalize_vectors
from progrip_core.geometry.point_cloud import PointCloudVolume, estimate_manhattan_axes
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.implicit.merging import (
    MergingConfig,
    merge_fragments_into_instanced,
    merge_instanced_segments,
    merge_small_segments,
)
from progrip_core.implicit.segment import Segment, SegmentConfig
from progrip_core.implicit.splitting import SplittingConfig, find_slab, split_at_slab, split_concave_segment
from progrip_core.implicit.target_field import TargetField
from progrip_core.implicit.targets import TargetConfig, build_target_from_points, has_anisotropic_instances
from progrip_core.program import Part

MIN_AREA = 1e-9


@dataclass(frozen=True)
class DecompositionConfig:
    """Thresholds of the decomposition. Areas and lengths are fractions of the model's."""

    patch_area: float = 0.003  # Of one instance; smaller flat patches resemble one another by chance.
    min_patch_mean_normal: float = 0.5  # The mean normal of a flat patch has length 1...
    max_cavity_mean_normal: float = 0.2  # ...and that of a closed surface 0.
    min_instanced_area: float = 0.001  # Of all instances together; less does not justify a part.
    # Remeshing leaves islands and cavities up to these radii.
    max_island_radius: float = 0.002
    max_cavity_radius: float = 0.03
    instanced_cost_factor: float = 1.8  # A cut through a repeated part adds several objects.
    model_sample_count: int = 4000  # Enough for the model's axes and slab.
    occlusion_distance: float = 0.003  # A point with solid this far in front of it is inside a joint.
    min_exposed_fraction: float = 0.1  # A segment that is almost wholly occluded keeps all of its points.
    segment: SegmentConfig = field(default_factory=SegmentConfig)
    splitting: SplittingConfig = field(default_factory=SplittingConfig)
    merging: MergingConfig = field(default_factory=MergingConfig)


DEFAULT_DECOMPOSITION_CONFIG = DecompositionConfig()


def decompose_segments(
    segments: list[Segment],
    model_tree: cKDTree,
    total_area: float,
    optimize_for_fit: bool = False,
    config: DecompositionConfig = DEFAULT_DECOMPOSITION_CONFIG,
) -> list[Segment]:
    """Split concave segments and merge insignificant ones.

    Args:
        segments: One segment for each part.
        model_tree: Samples of the whole model.
        total_area: The model's area over its squared size.
        optimize_for_fit: Cut only to ease latent fitting: repeated parts cost no more, and posts stay whole.
        config: Decomposition thresholds.

    Returns:
        The new segments. Unchanged ones are the same objects as in `segments`.
    """
    splitting = config.splitting
    points, normals = _sample_all_instances(segments, config.model_sample_count)
    axes = estimate_manhattan_axes(points, normals).T
    segments = [segment for segment in segments if not _is_remeshing_artifact(segment, config)] or segments
    singletons = []
    instanced = []
    for segment in segments:
        for child in _split_by_predicted_labels(segment, config):
            if len(child.poses) == 1:
                singletons += split_concave_segment(child, axes, total_area, splitting)
            else:
                instanced.append(child)

    instanced = merge_instanced_segments(instanced, config.merging)
    patches = [
        segment
        for segment in instanced
        if _is_insignificant(segment, config) and any(segment.is_adjacent_to(host) for host in singletons)
    ]
    instanced = [segment for segment in instanced if segment not in patches]
    singletons += [replace(patch.apply_pose(pose), poses=np.eye(4)[None]) for patch in patches for pose in patch.poses]
    singletons = merge_small_segments(singletons, splitting.cut_cost, config.merging)
    instanced, singletons = merge_fragments_into_instanced(instanced, singletons, model_tree, config.merging)

    if not optimize_for_fit and (slab := find_slab(points, normals, axes, splitting)):
        singletons = [child for segment in singletons for child in split_at_slab(segment, slab, splitting)]
        instanced = [child for segment in instanced for child in split_at_slab(segment, slab, splitting)]
    cost_factor = 1 if optimize_for_fit else config.instanced_cost_factor
    instanced = [
        child
        for segment in instanced
        for child in split_concave_segment(segment, axes, total_area, splitting, cost_factor)
    ]
    return instanced + singletons


def decompose_targets(
    parts: list[Part],
    targets: list[TargetField],
    model_size: float,
    merge_groups: IntArray | None,
    predictions: SurfacePredictions,
    optimize_for_fit: bool,
    config: DecompositionConfig,
    target_config: TargetConfig,
) -> tuple[list[Part], list[TargetField]]:
    """Apply `decompose_segments` to parts and their target fields.

    Args:
        parts: The parts to decompose.
        targets: The target field of each part.
        model_size: The model's longest side, in model units.
        merge_groups: (P,) group of each part; parts of different groups never merge.
        predictions: The network's segmentation, which proposes non-planar cuts.
        optimize_for_fit: See `decompose_segments`.
        config: Decomposition thresholds.
        target_config: Thresholds of the new targets.

    Returns:
        The new parts and their targets.
    """
    unit_scale = make_affine(model_size * np.eye(3), np.zeros(3))
    to_model = parts[0].matrices[0] @ unit_scale @ np.linalg.inv(targets[0].poses[0])
    areas = np.array([_estimate_area(target.part_surface) for target in targets])
    total_area = areas @ [len(target.poses) for target in targets]
    segments = []
    for index, (part, target) in enumerate(zip(parts, targets, strict=True)):
        order = np.random.default_rng(0).permutation(target.part_surface.tree.n)
        points = target.part_surface.points[order]
        normals = target.part_surface.normals[order]
        first_pose = target.poses[0]
        segment = Segment(
            points,
            normals,
            predicted_labels=_look_up_labels(predictions, to_model @ first_pose, points, normals),
            area=areas[index] / total_area,
            poses=target.poses @ np.linalg.inv(first_pose),
            source_parts=(index,),
            merge_group=0 if merge_groups is None else merge_groups[index],
            is_fixed=has_anisotropic_instances(part),
            is_exact=bool(part.errors.max() < target_config.exact_error * model_size),
            config=config.segment,
        )
        segments.append(segment.apply_pose(first_pose))

    model_surface = targets[0].model_surface
    contains = targets[0].contains
    new_parts = []
    new_targets = []
    for segment in decompose_segments(segments, model_surface.tree, total_area, optimize_for_fit, config):
        if segment in segments:
            part = parts[segment.source_parts[0]]
            target = targets[segment.source_parts[0]]
        else:
            if len(set(segment.source_parts)) > 1:  # Components interpenetrate; an interior wall would become a crack.
                is_exposed = ~contains(segment.points + config.occlusion_distance * segment.normals)
                segment = segment[is_exposed] if is_exposed.mean() > config.min_exposed_fraction else segment
            part, target = build_target_from_points(
                segment.points, segment.normals, segment.poses, to_model, model_surface, contains, target_config
            )
        new_parts.append(part)
        new_targets.append(target)
    return new_parts, new_targets


def _split_by_predicted_labels(segment: Segment, config: DecompositionConfig) -> list[Segment]:
    """Cut along the predicted boundaries, of any shape, that lie in a concavity."""
    labels = segment.predicted_labels
    is_large = np.bincount(labels) * segment.area > config.merging.min_segment_area * len(segment.points)
    if segment.is_fixed or is_large.sum() < 2:
        return [segment]
    children = segment.split_by_label(np.where(is_large[labels], labels, -1))
    children = merge_small_segments(children, config.splitting.cut_cost, config.merging)
    return children if len(children) > 1 else [segment]


def _is_remeshing_artifact(segment: Segment, config: DecompositionConfig) -> bool:
    offsets = segment.probes - segment.points.mean(0)
    is_closed = compute_norms(segment.normals.mean(0)) < config.max_cavity_mean_normal
    is_cavity = is_closed and dot(offsets, segment.probe_normals).mean() < 0
    max_radius = config.max_cavity_radius if is_cavity else config.max_island_radius
    return bool(segment.area < config.patch_area and compute_norms(offsets).max() < max_radius)


def _is_insignificant(segment: Segment, config: DecompositionConfig) -> bool:
    """Return whether a repeated segment is a small flat patch that matched by chance, or has negligible area."""
    is_flat = compute_norms(segment.normals.mean(0)) > config.min_patch_mean_normal
    is_patch = not segment.is_exact and segment.area < config.patch_area and is_flat
    return bool(is_patch or segment.area * len(segment.poses) < config.min_instanced_area)


def _sample_all_instances(segments: list[Segment], sample_count: int) -> tuple[FloatArray, FloatArray]:
    """Return about `sample_count` shuffled points and normals, uniform over all instances."""
    rows = []
    for segment in segments:
        shape = (int(sample_count * segment.area) + 1, 3)
        points = transform_points(segment.poses, np.resize(segment.points, shape))
        normals = normalize_vectors(np.resize(segment.normals, shape) @ segment.poses[:, :3, :3].swapaxes(1, 2))
        rows.append(np.dstack([points, normals]).reshape(-1, 6))
    samples = np.random.default_rng(0).permutation(np.vstack(rows))
    return samples[:, :3], samples[:, 3:]


def _look_up_labels(
    predictions: SurfacePredictions, to_model: FloatArray, points: FloatArray, normals: FloatArray
) -> IntArray:
    """Return the predicted label nearest to each point; `to_model` maps the points to model space."""
    superpoints = predictions.superpoints
    to_samples = np.linalg.inv(superpoints.samples.to_model) @ to_model
    nearest = superpoints.samples.find_nearest_by_grid(
        transform_points(to_samples, points), normalize_vectors(normals @ to_samples[:3, :3].T), exact=False
    )
    return predictions.segmentation[0].cpu().numpy()[superpoints.sample_labels[nearest]]


def _estimate_area(surface: PointCloudVolume) -> float:
    """Estimate the area from the disk that holds four neighbors, at about 100 of the points."""
    point_count = surface.tree.n
    radii = surface.tree.query(surface.points[:: 1 + point_count // 100], [min(5, point_count)])[0]
    return max(point_count * np.pi * float(np.mean(radii**2)) / 4, MIN_AREA)
