"""Grouping of components into instances: first by equal topology, then by equal surface."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import KDTree

from progrip_core.exact.clustering import ClusteringConfig, cluster_duplicates, sample_distinct_components
from progrip_core.exact.components import Component, InstanceGroup, MatchedInstance
from progrip_core.exact.surface_match import (
    SurfaceMatchConfig,
    can_preserve_appearance,
    has_inconsistent_winding,
    has_opposite_volume,
    has_same_orientation,
    project_corners_to_surface,
    register_surfaces,
)
from progrip_core.exact.tolerance import EPSILON
from progrip_core.exact.topology_match import (
    TopologyMatchConfig,
    is_preferred_pose,
    match_from_initial_pose,
    match_ordered_vertices,
    match_unordered_vertices,
)
from progrip_core.geometry.arrays import FloatArray, compute_norms, cross
from progrip_core.geometry.labels import count_label_occurrences, hash_rows
from progrip_core.geometry.transforms import compute_max_scale, get_determinant_signs
from progrip_core.result import SourceCorrespondence

VOLUME_EPSILON = 1e-9  # Of the cubed radius.
DEVIATION_EPSILON = 1e-7  # Of the radius; the rounding error of the square root of a variance near 0.


@dataclass(frozen=True)
class GroupingConfig:
    """Thresholds that select which components are compared."""

    descriptor_tolerance_factor: float = 3  # Descriptors also carry the errors of the center and the radius.
    max_consecutive_failures: int = 6  # Candidates come most similar first, so later ones are unlikely to match.
    log_radius_resolution: float = 500  # Radii within about 0.2% count as one size.
    surface_neighbor_count: int = 16  # Nearest descriptors inspected for each group.
    max_surface_candidates: int = 3  # Each one costs a registration.
    max_descriptor_distance: float = 0.1  # Keeps a large tolerance from making all small parts candidates.
    min_flipped_offset: float = 0.1  # Of the radius; a closer inside-out component is the back of a two-sided sheet.
    # Beyond both limits, the components of one topology are compared only with their duplicates.
    max_failed_comparisons: int = 4000
    max_failed_prototypes: int = 32
    clustering: ClusteringConfig = field(default_factory=ClusteringConfig)
    topology: TopologyMatchConfig = field(default_factory=TopologyMatchConfig)
    surface: SurfaceMatchConfig = field(default_factory=SurfaceMatchConfig)


def group_by_topology(
    groups: list[InstanceGroup],
    components: list[Component],
    report_progress: Callable[[float], None],
    config: GroupingConfig,
) -> list[InstanceGroup]:
    """Add each component to a group whose prototype has the same faces, or start a new group.

    Args:
        groups: Existing groups, which are extended in place.
        components: The components to assign.
        report_progress: Receives the completed fraction, at most once per percent.
        config: Grouping thresholds.

    Returns:
        The existing and the new groups. One of very many similar but distinct components may be in none.
    """
    buckets: dict[tuple[int, int, int], tuple[list[InstanceGroup], list[Component]]] = defaultdict(lambda: ([], []))
    for component in components:
        buckets[component.element_counts][1].append(component)
    for group in groups:
        buckets[group.prototype.element_counts][0].append(group)
    total_count = sum(len(component.faces) for component in components) or 1
    completed_count = 0

    def record_faces(face_count: int) -> None:
        nonlocal completed_count
        previous_percent = completed_count * 100 // total_count
        completed_count += face_count
        if completed_count * 100 // total_count > previous_percent:
            report_progress(min(completed_count / total_count, 1))

    return [
        group
        for bucket_groups, bucket_components in buckets.values()
        for group in _group_bucket(bucket_groups, bucket_components, record_faces, config)
    ]


def merge_groups_by_surface(
    groups: list[InstanceGroup], compared_groups: set[InstanceGroup], allow_flip: bool, config: GroupingConfig
) -> list[InstanceGroup]:
    """Merge groups whose prototypes have the same surface.

    Args:
        groups: The groups to merge, which are extended in place.
        compared_groups: Groups already compared with one another.
        allow_flip: Whether inside-out instances may join correctly oriented ones.
        config: Grouping thresholds.

    Returns:
        The groups that were not absorbed.
    """
    groups = sorted(groups, key=lambda group: (-len(group.instances), len(group.prototype.corners)))
    if len(groups) < 2 or compared_groups.issuperset(groups):
        return groups
    prototypes = [group.prototype for group in groups]
    descriptors = np.array([prototype.surface.descriptor for prototype in prototypes])
    distances, neighbors = KDTree(descriptors).query(descriptors, config.surface_neighbor_count, p=np.inf)
    relative_tolerances = np.array([prototype.tolerance / prototype.surface.radius for prototype in prototypes])
    is_candidate = distances <= relative_tolerances[:, None].clip(max=config.max_descriptor_distance)
    is_candidate &= neighbors < np.arange(len(groups))[:, None]

    roots = np.arange(len(groups))  # The index of the group that holds each group's instances.
    for index in np.flatnonzero(is_candidate.any(1)):
        group = groups[index]
        candidate_roots = list(dict.fromkeys(roots[neighbors[index, is_candidate[index]]]))
        for root in candidate_roots[: config.max_surface_candidates]:
            other = groups[root]
            if not allow_flip and has_opposite_volume(other.prototype, group.prototype):
                continue
            if {other, group} <= compared_groups or not (fit := _register_groups(other, group, config)):
                continue
            matrix, error = fit
            if absorb_group(other, group, matrix, error, allow_flip, config):
                roots[index] = root
                break
            inverse = np.linalg.inv(matrix)
            if absorb_group(group, other, inverse, error * compute_max_scale(inverse), allow_flip, config):
                roots[roots == root] = index
                break
    return [groups[root] for root in np.unique(roots)]


def compose_instances(first: MatchedInstance, second: MatchedInstance) -> MatchedInstance:
    """Chain two matches: `first` from A to B and `second` from B to C give the match from A to C."""
    inner = first.correspondence
    outer = second.correspondence
    return MatchedInstance(
        component=second.component,
        matrix=second.matrix @ first.matrix,
        error=second.error + first.error * compute_max_scale(second.matrix),
        correspondence=SourceCorrespondence(outer.faces[inner.faces], outer.corners[inner.corners], inner.weights),
        is_flipped=first.is_flipped != second.is_flipped,
    )


def match_candidates(
    prototype: Component, candidates: list[Component], config: GroupingConfig
) -> dict[Component, MatchedInstance]:
    """Return the instances among `candidates`, which have the prototype's element counts, most similar first."""
    instances = {instance.component: instance for instance in match_ordered_vertices(prototype, candidates)}
    failure_count = 0
    is_chiral = False  # Once a reflection proves necessary, no search can avoid it for other instances.
    for candidate in candidates:
        if ordered_instance := instances.get(candidate):
            if not is_preferred_pose(prototype, ordered_instance) and not is_chiral:
                instances[candidate] = (
                    match_unordered_vertices(prototype, candidate, config.topology) or ordered_instance
                )
                is_mirrored = bool(get_determinant_signs(instances[candidate].matrix) < 0)
                is_chiral = is_mirrored and not prototype.appearance_hashes.any()
        elif failure_count < config.max_consecutive_failures:
            if instance := match_unordered_vertices(prototype, candidate, config.topology):
                instances[candidate] = instance
            failure_count = 0 if instance else failure_count + 1
    return instances


def _group_bucket(
    groups: list[InstanceGroup],
    components: list[Component],
    record_faces: Callable[[int], None],
    config: GroupingConfig,
) -> list[InstanceGroup]:
    """Group components whose element counts are all equal.

    Among many similar but distinct shapes, such as hair cards, comparing all candidates takes quadratic time and finds
    only coincidences. The search is then repeated within clusters of duplicates. A component in no cluster gets no
    group, so later stages skip it.
    """
    assignments = None
    # A sample gives the same verdict at a bounded cost.
    sample = sample_distinct_components(components, config.clustering)
    if not sample or _match_bucket([], sample, lambda face_count: None, config) is not None:
        assignments = _match_bucket(groups, components, record_faces, config)
    if assignments is None:
        assignments = [(group, []) for group in groups]
        prototypes = [group.prototype for group in groups]
        for cluster in cluster_duplicates(prototypes + components, config.clustering):
            cluster_groups = [groups[index] for index in cluster if index < len(groups)]
            cluster_components = [components[index - len(groups)] for index in cluster[len(cluster_groups) :]]
            assignments += _match_bucket(cluster_groups, cluster_components, record_faces, config) or []
    for group, instances in assignments:
        group.instances += instances
    return list(dict.fromkeys(group for group, _ in assignments))


def _match_bucket(
    groups: list[InstanceGroup],
    components: list[Component],
    record_faces: Callable[[int], None],
    config: GroupingConfig,
) -> list[tuple[InstanceGroup, list[MatchedInstance]]] | None:
    """Return each existing or new group with the instances to add to it, or None if too many comparisons fail."""
    if len(components) + len(groups) < 2 or not components:
        record_faces(sum(len(component.faces) for component in components))
        return [(group, []) for group in groups + [InstanceGroup.from_component(component) for component in components]]
    descriptors = np.array([component.descriptor for component in components])
    radii = np.array([component.radius for component in components]).clip(EPSILON)
    tolerances = np.array([component.tolerance for component in components])
    max_distances = config.descriptor_tolerance_factor * tolerances / radii
    search_radius = max_distances.max()
    tree = KDTree(descriptors)
    is_unassigned = np.ones(len(components), bool)

    def generate_groups() -> Iterator[InstanceGroup]:
        yield from groups
        # Prototypes come from the most frequent size, so that most instances have a scale of 1.
        size_keys = hash_rows(np.rint(np.log(radii) * config.log_radius_resolution).astype(np.int64))
        for index in np.argsort(-count_label_occurrences(size_keys), kind="stable"):
            if is_unassigned[index]:
                is_unassigned[index] = False
                yield InstanceGroup.from_component(components[index])

    assignments = []
    failed_comparison_count = 0
    failed_prototype_count = 0
    for group in generate_groups():
        prototype = group.prototype
        nearby = np.array(tree.query_ball_point(prototype.descriptor, search_radius, p=np.inf), np.int64)
        distances = np.abs(descriptors[nearby] - prototype.descriptor).max(1)
        is_candidate = is_unassigned[nearby] & (distances < max_distances[nearby])
        # By Mirsky's inequality, the principal deviations bound the root mean square error of any pose from below.
        min_errors = compute_norms(cross(descriptors[nearby, :3], prototype.descriptor[:3])) * radii[nearby]
        is_candidate &= min_errors <= tolerances[nearby] + DEVIATION_EPSILON * radii[nearby]
        candidates = nearby[is_candidate][np.argsort(distances[is_candidate].round(5), kind="stable")]
        instances = {}
        if len(candidates) and prototype.radius:
            instances = match_candidates(prototype, [components[index] for index in candidates], config)
        matched = sorted(index for index in candidates if components[index] in instances)
        is_unassigned[matched] = False
        assignments.append((group, [instances[components[index]] for index in matched]))
        record_faces(len(prototype.faces) * (len(matched) + 1))
        failed_comparison_count += len(candidates) - len(matched)
        failed_prototype_count += len(candidates) > len(matched)
        if (
            failed_comparison_count > config.max_failed_comparisons
            and failed_prototype_count > config.max_failed_prototypes
        ):
            return None
    return assignments


def _register_groups(
    group: InstanceGroup, other: InstanceGroup, config: GroupingConfig
) -> tuple[FloatArray, float] | None:
    """Return the pose of the group's prototype on the other's, and its error."""
    surface = group.prototype.surface
    target = other.prototype
    # A component with a small attachment is no instance of its own main shell.
    if not (surface.area and target.surface.area) or group.shares_faces_with(other):
        return None
    return register_surfaces(surface, target.surface, target.tolerance, target.tolerance, config.surface)


def absorb_group(
    group: InstanceGroup,
    other: InstanceGroup,
    matrix: FloatArray,
    error: float,
    allow_flip: bool,
    config: GroupingConfig,
) -> bool:
    """Add the instances of `other` to `group` if all keep their tolerance and appearance; return whether they did."""
    if not other.is_mergeable:
        return False
    prototype = group.prototype
    target = other.prototype
    is_flipped = not has_same_orientation(prototype.surface, target.surface, matrix, config.surface)
    if is_flipped and not (allow_flip and _is_accidental_flip(group, other, config)):
        return False
    match = match_from_initial_pose(prototype, target, matrix, orientation=-1 if is_flipped else 1)
    if not match:
        if not allow_flip and has_inconsistent_winding(prototype.mesh) != has_inconsistent_winding(target.mesh):
            return False
        correspondence = project_corners_to_surface(prototype.mesh, target.surface, matrix, config.surface)
        match = MatchedInstance(target, matrix, error, correspondence, is_flipped)
        if (appearances := prototype.source.corner_appearances) is not None:
            for instance in other.instances:
                source_corners = instance.component.corners[instance.correspondence.corners]
                if not can_preserve_appearance(prototype, match, appearances[source_corners]):
                    return False
    instances = [compose_instances(match, instance) for instance in other.instances]
    if any(instance.error > instance.component.tolerance for instance in instances):
        return False
    group.instances += instances
    return True


def _is_accidental_flip(group: InstanceGroup, other: InstanceGroup, config: GroupingConfig) -> bool:
    """Return whether `other` is inside out by mistake, as after mirroring without flipping normals.

    Deliberate cases differ: an inverted hull for outlines has another size, and the back of a two-sided sheet
    coincides with its front.
    """
    prototype = group.prototype
    target = other.prototype
    if abs(target.radius - prototype.radius) > target.tolerance:
        return False
    if prototype.surface.signed_volume < target.surface.signed_volume - VOLUME_EPSILON * target.radius**3:
        return False
    centers = np.array([instance.component.center for instance in group.instances])
    other_centers = np.array([instance.component.center for instance in other.instances])
    return bool(KDTree(centers).query(other_centers)[0].min() > config.min_flipped_offset * target.radius)
