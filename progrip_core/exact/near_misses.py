"""Components that would be instances at a larger tolerance."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from progrip_core.exact.components import Component, InstanceGroup
from progrip_core.exact.surface_match import SurfaceMatchConfig, has_opposite_volume, register_surfaces
from progrip_core.geometry.arrays import FloatArray, IntArray, select_quasirandom_indices
from progrip_core.geometry.transforms import transform_points


@dataclass(frozen=True)
class NearMissConfig:
    """Thresholds of the near-miss search."""

    neighbor_count: int = 8  # Nearest descriptors inspected for each component.
    max_candidates: int = 32  # Each one costs a registration.
    max_failures: int = 3  # Candidates come most similar first; the search stops once failures also outnumber matches.
    different_topology_factor: float = 0.15  # Without equal element counts, descriptors must be this much closer.
    # Any two rounded shapes are roughly similar, so the difference must be either slight or local.
    max_slight_error: float = 0.1  # Of the radius.
    max_local_median: float = 0.15  # Median distance, as a fraction of the largest.
    probe_count: int = 64  # Vertices that estimate the median.


class NearMissMatch(NamedTuple):
    """A component that a group's prototype reproduces only beyond the tolerance."""

    group: InstanceGroup
    component: Component
    matrix: FloatArray  # (4, 4) from the prototype's points to the component's.
    error: float  # Hausdorff distance, in model units.


def find_near_misses(
    groups: list[InstanceGroup],
    singletons: list[InstanceGroup],
    config: NearMissConfig,
    surface_config: SurfaceMatchConfig,
) -> list[NearMissMatch]:
    """For each of the one-instance `singletons`, find the group or other singleton that it nearly matches."""
    all_groups = [group for group in groups + singletons if group.prototype.surface.area]
    first_singleton = sum(len(group.instances) > 1 for group in all_groups)
    if len(all_groups) < 2 or first_singleton == len(all_groups):
        return []
    distances, neighbors = _find_most_similar([group.prototype for group in all_groups], first_singleton, config)
    candidates = np.argsort(distances)[: min(config.max_candidates, np.isfinite(distances).sum())]
    matches: dict[int, NearMissMatch] = {}
    for attempt_count, index in enumerate(candidates):
        singleton = all_groups[index]
        if any(match.group is singleton for match in matches.values()):
            continue
        if attempt_count - len(matches) > max(config.max_failures, len(matches)):
            break
        neighbor = neighbors[index]
        group = matches[neighbor].group if neighbor in matches else all_groups[neighbor]
        if group.shares_faces_with(singleton) or has_opposite_volume(group.prototype, singleton.prototype):
            continue
        target = singleton.prototype
        fit = register_surfaces(
            group.prototype.surface, target.surface, target.tolerance, target.near_miss_tolerance, surface_config
        )
        if fit:
            match = NearMissMatch(group, target, *fit)
            if match.error > target.tolerance and _is_slight_or_local(match, config):
                matches[index] = match
    return list(matches.values())


def _find_most_similar(
    components: list[Component], first_singleton: int, config: NearMissConfig
) -> tuple[FloatArray, IntArray]:
    """Return each singleton's normalized descriptor distance to an earlier component (inf if none), and its index."""
    indices = np.arange(len(components))
    descriptors = np.array([component.surface.descriptor for component in components])
    distances, neighbors = KDTree(descriptors).query(descriptors, min(config.neighbor_count, len(indices)), p=np.inf)
    counts = np.array([component.element_counts for component in components])
    has_equal_counts = (counts[neighbors] == counts[:, None]).all(2)
    tolerances = np.array([component.near_miss_tolerance / component.surface.radius for component in components])
    distances /= tolerances[:, None] / 2 * np.where(has_equal_counts, 1, config.different_topology_factor)
    distances[(distances > 1) | (neighbors >= indices[:, None]) | (indices < first_singleton)[:, None]] = np.inf
    columns = (distances + (neighbors >= first_singleton)).argmin(1)  # A repeated part ranks above a singleton.
    return distances[indices, columns], neighbors[indices, columns]


def _is_slight_or_local(match: NearMissMatch, config: NearMissConfig) -> bool:
    if match.error < config.max_slight_error * match.component.radius:
        return True
    points = match.group.prototype.points
    probes = transform_points(match.matrix, points[select_quasirandom_indices(len(points), config.probe_count)])
    distances = match.component.surface.find_closest_points(probes)[0]
    return bool(np.median(distances) < config.max_local_median * match.error)
