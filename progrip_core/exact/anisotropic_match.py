"""Matching of instances that are scaled non-uniformly along the part's axes."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from progrip_core.exact.components import Component, InstanceGroup, MatchedInstance
from progrip_core.exact.grouping import GroupingConfig, compose_instances, match_candidates
from progrip_core.exact.topology_match import match_ordered_vertices
from progrip_core.geometry.arrays import FloatArray, compute_norms
from progrip_core.geometry.boxes import compute_canonical_axes
from progrip_core.geometry.transforms import make_affine

MIN_SCALE = 1e-9  # Keeps poses invertible.


@dataclass(frozen=True)
class AnisotropicMatchConfig:
    """Thresholds of matching under non-uniform scale."""

    min_relative_thickness: float = 1e-4  # Of the radius; the scale along a thinner axis is undetermined.
    max_strain_count: int = 4  # Instances whose principal strain directions are tried as the part's axes.
    max_whitened_tolerance: float = 0.1  # Whitening a thin part would otherwise inflate its tolerance without bound.


def merge_groups_by_anisotropic_scale(
    groups: list[InstanceGroup], config: AnisotropicMatchConfig, grouping_config: GroupingConfig
) -> list[InstanceGroup]:
    """Merge, in place, groups whose prototypes have equal faces up to axis scales; return those not absorbed."""
    buckets = defaultdict(list)
    for group in sorted(groups, key=lambda group: (group.is_mergeable, -len(group.instances))):
        if group.prototype.descriptor[1] > config.min_relative_thickness:
            buckets[group.prototype.element_counts].append(group)
    absorbed: set[InstanceGroup] = set()
    for bucket in buckets.values():
        if len(bucket) < 2:
            continue
        whitened = {group: _whiten_component(group.prototype, config) for group in bucket}
        for index, group in enumerate(bucket):
            if group in absorbed:
                continue
            candidates = {
                whitened[other]: other for other in bucket[index + 1 :] if other.is_mergeable and other not in absorbed
            }
            # The vertex order tells which side of a symmetric part was scaled, so ordered matches are tried too.
            instances = [
                *match_candidates(whitened[group], list(candidates), grouping_config).values(),
                *match_ordered_vertices(whitened[group], list(candidates)),
            ]
            matches = [(candidates[instance.component], instance) for instance in instances]
            absorbed.update(_absorb_groups(group, matches, config))
    return [group for group in groups if group not in absorbed]


def _whiten_component(component: Component, config: AnisotropicMatchConfig) -> Component:
    """Scale to unit variance in all directions, which makes affine images of one shape congruent."""
    variances, axes = np.linalg.eigh(component.points.T @ component.points / len(component.points))
    deviations = np.sqrt(variances.clip(0))
    deviations = np.where(deviations > config.min_relative_thickness * component.radius, deviations, deviations[1])
    points = component.points @ (axes / deviations @ axes.T)
    radius = float(np.sqrt((points**2).sum(1).mean()))
    tolerance = min(component.tolerance / deviations.min(), config.max_whitened_tolerance)
    return replace(component, points=points, radius=radius, tolerance=tolerance)


def _absorb_groups(
    group: InstanceGroup, matches: list[tuple[InstanceGroup, MatchedInstance]], config: AnisotropicMatchConfig
) -> list[InstanceGroup]:
    """Add to `group` the most matched groups that one choice of axes explains, and return them."""
    if not matches:
        return []
    points = group.prototype.points[group.prototype.corner_points]
    targets = [
        other.prototype.points[other.prototype.corner_points[match.correspondence.corners]] for other, match in matches
    ]

    def fit_groups(axes: FloatArray) -> dict[InstanceGroup, list[MatchedInstance]]:
        accepted: dict[InstanceGroup, list[MatchedInstance]] = {}
        for (other, match), target in zip(matches, targets, strict=True):
            is_mirrored = np.linalg.det(match.matrix) < 0
            linear = _fit_scale_and_rotation(points @ axes, target, is_mirrored, config) @ axes.T
            error = compute_norms(points @ linear.T - target).max()
            fitted = MatchedInstance(other.prototype, make_affine(linear, np.zeros(3)), error, match.correspondence)
            instances = [compose_instances(fitted, instance) for instance in other.instances]
            if all(instance.error <= instance.component.tolerance for instance in instances):
                accepted.setdefault(other, instances)
        return accepted

    candidate_axes = _propose_axes(group.prototype, points, targets, config) if group.axes is None else [group.axes]
    axes, accepted = max(((axes, fit_groups(axes)) for axes in candidate_axes), key=lambda fit: len(fit[1]))
    if accepted:
        group.axes = axes
        group.instances += [instance for instances in accepted.values() for instance in instances]
    return list(accepted)


def _propose_axes(
    prototype: Component, points: FloatArray, targets: list[FloatArray], config: AnisotropicMatchConfig
) -> list[FloatArray]:
    """Return (3, 3) candidates: the canonical axes, and the principal strain directions from `points` to `targets`."""
    linear_maps = [
        np.linalg.lstsq(points, target, rcond=config.min_relative_thickness)[0]
        for target in targets[-config.max_strain_count :]
    ]
    strains = [linear @ linear.T / (linear**2).sum() for linear in linear_maps]
    # Instances scaled along one axis each fix the axes only jointly. Irrational weights keep eigenvalues distinct.
    combined_strain = sum(strain / (index + np.pi) for index, strain in enumerate(strains))
    strain_axes = np.linalg.eigh(np.array([combined_strain, *strains]))[1]
    # The fit takes a pose's handedness from its match, so the axes must be right-handed. Eigenvectors may not be.
    strain_axes[np.linalg.det(strain_axes) < 0, :, 0] *= -1
    return [compute_canonical_axes(prototype.mesh, np.eye(4)[None]), *strain_axes]


def _fit_scale_and_rotation(
    points: FloatArray, targets: FloatArray, is_mirrored: bool, config: AnisotropicMatchConfig
) -> FloatArray:
    """Return the (3, 3) axis scaling, then rotation, from `points` to `targets`. Flat axes keep a scale of 1."""
    second_moments = (points**2).sum(0)
    is_flat = second_moments < config.min_relative_thickness**2 * second_moments.sum()
    left, _, right = np.linalg.svd(np.linalg.lstsq(points * ~is_flat, targets, rcond=None)[0].T)
    if (np.linalg.det(left @ right) < 0) != is_mirrored:
        left[:, 2] *= -1
    rotation = left @ right
    scales = (points * (targets @ rotation)).sum(0) / np.where(is_flat, 1, second_moments)
    return rotation * np.where(is_flat, 1, scales).clip(MIN_SCALE)
