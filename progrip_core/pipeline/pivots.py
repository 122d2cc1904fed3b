"""The point of each part that becomes its objects' origin: its joint, or a point on a wheel's axle."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.spatial.distance import cdist

from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, select_quasirandom_indices
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.sampling import sample_surface
from progrip_core.geometry.transforms import inverse_transform_points, transform_points
from progrip_core.program import REMAINDER_NAME
from progrip_core.result import MeshedPart, Result


@dataclass(frozen=True)
class PivotConfig:
    """Thresholds for choosing a pivot."""

    max_part_count: int = 200  # Linked parts first, then the largest. The others keep the center of their box.
    max_instance_count: int = 6  # Instances whose joints are compared.
    max_neighbor_count: int = 6  # The largest of the instances whose boxes touch one instance.
    sample_count: int = 600  # Surface points that are tested for contact.
    probe_count: int = 24  # Samples whose distances to a neighbor bound those of the others from below.
    contact_spacing_fraction: float = 0.5  # A sample touches a neighbor within this fraction of the sample spacing.
    min_neighbor_area_ratio: float = 1.05  # A part is attached to a larger one, not to its like.
    equal_area_ratio: float = 0.9  # Neighbors this close in area are equal, as a rung's two rails are.
    # As fractions of the box's half extent along each axis:
    max_joint_spread: float = 0.5  # Instances whose joints differ more have none in common along that axis.
    center_snap_distance: float = 0.25  # A joint this close to the center is on the part's center line.
    # A wheel's surface has equal standard deviations in two directions, and a smaller one along its axle.
    min_wheel_isotropy: float = 0.96
    max_wheel_width_ratio: float = 0.9
    # Of the radius. A square plate's corners reach further than its sides do, and a polygon's with 5 or more hardly.
    min_wheel_roundness: float = 0.78


DEFAULT_PIVOT_CONFIG = PivotConfig()
_ROUNDNESS_DIRECTION_COUNT = 24


def attach_pivots(result: Result, config: PivotConfig = DEFAULT_PIVOT_CONFIG) -> Result:
    """Return `result` with a pivot on each part that is a wheel, or that touches a larger part."""
    built = list(result.built)
    candidates = [
        index
        for index, meshed in enumerate(built)
        if not meshed.part.name.startswith(REMAINDER_NAME) and meshed.mesh.triangle_areas.any()
    ]
    if not candidates:
        return result
    candidates.sort(key=lambda index: (len(built[index].part.translations) == 1, -built[index].part.scale.max()))
    finder = _JointFinder(result.built, result.program.tolerance, config)
    for index in candidates[: config.max_part_count]:
        surface = finder.get_surface(index)
        built[index] = replace(
            built[index], pivot=surface.center if _is_wheel(surface, config) else finder.find_joint(index)
        )
    return replace(result, built=built)


def _is_wheel(surface: SurfaceQuery, config: PivotConfig) -> bool:
    """Test for a flat shape with rotational symmetry, whose centroid is then on its axle."""
    width, minor, major = surface.standard_deviations
    if minor < config.min_wheel_isotropy * major or width > config.max_wheel_width_ratio * minor:
        return False
    offsets = (surface.mesh.vertices - surface.center) @ surface.axes[:, 1:]
    angles = np.arange(_ROUNDNESS_DIRECTION_COUNT) * 2 * np.pi / _ROUNDNESS_DIRECTION_COUNT
    supports = np.array([(offsets @ direction).max() for direction in zip(np.cos(angles), np.sin(angles), strict=True)])
    return bool(supports.min() >= config.min_wheel_roundness * supports.max())


class _JointFinder:
    """Finds where instances touch larger ones."""

    def __init__(self, built: list[MeshedPart], tolerance: float, config: PivotConfig) -> None:
        self._built = built
        self._tolerance = tolerance
        self._config = config
        self.get_surface = cache(lambda index: SurfaceQuery(built[index].mesh))
        self._get_bounds = cache(lambda index: (built[index].mesh.vertices.min(0), built[index].mesh.vertices.max(0)))
        counts = [len(meshed.part.translations) for meshed in built]
        self._first_instances = np.cumsum([0, *counts])
        self._parts = np.repeat(np.arange(len(built)), counts)
        self._matrices = np.concatenate([meshed.part.matrices for meshed in built])
        linear_maps = self._matrices[:, :3, :3]
        scales = np.array([meshed.part.scale for meshed in built])[self._parts]
        self._half_extents = np.einsum("nij,nj->ni", np.abs(linear_maps), scales)
        self._length_scales = np.cbrt(np.abs(np.linalg.det(linear_maps)))
        part_areas = np.array([meshed.mesh.triangle_areas.sum() for meshed in built])
        self._areas = part_areas[self._parts] * self._length_scales**2

    def find_joint(self, part_index: int) -> FloatArray | None:
        """Return the joint (3,) that the instances have in common in the part's frame, or None if they have none."""
        meshed = self._built[part_index]
        selected = select_quasirandom_indices(len(meshed.part.translations), self._config.max_instance_count)
        instances = self._first_instances[part_index] + selected
        neighbors = [self._find_neighbors(instance) for instance in instances]
        if not any(map(len, neighbors)):
            return None
        samples = sample_surface(meshed.mesh, self._config.sample_count)[0]
        contacts = (self._find_contact(*pair, samples) for pair in zip(instances, neighbors, strict=True))
        if not (joints := [contact for contact in contacts if contact is not None]):
            return None
        # A symmetric part may be posed either way up, so its instances can disagree along an axis.
        joint = np.median(joints, axis=0)
        is_common = np.ptp(joints, axis=0) <= self._config.max_joint_spread * meshed.part.scale
        return np.where(is_common & (np.abs(joint) > self._config.center_snap_distance * meshed.part.scale), joint, 0.0)

    def _find_neighbors(self, instance: int) -> IntArray:
        """Return the larger instances whose boxes touch this one's, from the largest down."""
        distances = np.abs(self._matrices[:, :3, 3] - self._matrices[instance, :3, 3])
        is_near = (distances <= self._half_extents + self._half_extents[instance] + self._tolerance).all(1)
        neighbors = np.flatnonzero(
            is_near & (self._areas > self._config.min_neighbor_area_ratio * self._areas[instance])
        )
        return neighbors[np.argsort(-self._areas[neighbors], kind="stable")][: self._config.max_neighbor_count]

    def _find_contact(self, instance: int, neighbors: IntArray, samples: FloatArray) -> FloatArray | None:
        """Return the center (3,) of the instance's contact with its largest neighbors, in the part's frame."""
        points = transform_points(self._matrices[instance], samples)
        sample_spacing = np.sqrt(self._areas[instance] / len(samples))
        max_distance = self._config.contact_spacing_fraction * sample_spacing
        contacts = []
        min_area = 0.0
        for neighbor in neighbors:
            if self._areas[neighbor] < min_area:
                break
            matrix = self._matrices[neighbor]
            closest_points = self._project_near_points(
                self._parts[neighbor],
                inverse_transform_points(matrix, points),
                max_distance / self._length_scales[neighbor],
            )
            if len(closest_points):
                contact = transform_points(np.linalg.solve(self._matrices[instance], matrix), closest_points)
                contacts.append((contact.min(0) + contact.max(0)) / 2)
                min_area = min_area or self._config.equal_area_ratio * self._areas[neighbor]
        return np.mean(contacts, axis=0) if contacts else None

    def _project_near_points(self, part_index: int, points: FloatArray, max_distance: float) -> FloatArray:
        """Return the closest points (K, 3) on a part for those `points` (N, 3) within `max_distance`, in its frame.

        Two lower bounds on the distance avoid most queries: the distance to the part's bounding box, and the triangle
        inequality with the distances of a few probes. `points` are in random order, so the probes are a prefix.
        """
        lower, upper = self._get_bounds(part_index)
        points = points[compute_norms(points - points.clip(lower, upper)) <= max_distance]
        if not len(points):
            return points
        surface = self.get_surface(part_index)
        probes = points[: self._config.probe_count]
        if len(points) > 2 * len(probes):
            probe_distances = surface.find_closest_points(probes)[0]
            lower_bounds = (probe_distances[:, None] - cdist(probes, points)).max(0)
            points = points[lower_bounds <= max_distance]
            if not len(points):
                return points
        distances, _, closest_points = surface.find_closest_points(points)
        return closest_points[distances <= max_distance]
