"""Point cloud input: outward normals, and a surface to fit parts to.

A few thousand points are farther apart than a wing is thick, so local planes cannot tell inside from outside.
A shrinkwrap around the points provides the orientation.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.errors import ProgripError
from progrip_core.fused.predictions import PartInstances
from progrip_core.geometry.arrays import BoolArray, FloatArray, dot, normalize_vectors
from progrip_core.geometry.labels import group_indices, label_connected_components
from progrip_core.geometry.normals import fit_plane_normals
from progrip_core.geometry.point_cloud import OrientedPoints, PointCloudVolume, SurfaceSamples
from progrip_core.geometry.registration import refine_poses_robust_icp
from progrip_core.geometry.sampling import DEFAULT_SAMPLE_COUNT, sample_surface
from progrip_core.geometry.shrinkwrap import compute_smoothed_normals, shrinkwrap_points
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import WindingVolume

AXIS_REFLECTIONS = np.eye(4) - 2 * np.eye(4)[:3, :, None] * np.eye(4)
WEIGHT_EPSILON = 1e-6


@dataclass(frozen=True)
class PointInputConfig:
    """Thresholds for point clouds. Lengths are fractions of the model size."""

    min_point_count: int = 500  # Fewer points define no surface.
    max_sparse_count: int = 12_000  # Denser clouds need neither mirroring nor a context test.
    neighbor_count: int = 10  # The smallest neighborhood that gives a stable plane.
    normal_damping: float = 0.01  # Favors the shrinkwrap's normal where neighbors are collinear.
    spacing_quantile: float = 0.9  # The reference spacing, high enough to include thin wires.
    outlier_spacing_factor: float = 5  # A more isolated point lies on no surface.
    smoothing_steps: int = 12  # The shrinkwrap sags between points, which would count as concavity.
    surface_distance: float = 0.012  # A closer point lies on the shrinkwrap.
    symmetry_icp_radii: tuple[float, ...] = (0.01, 0.005, 0.005)  # Only corrects a slight misalignment.
    min_symmetric_fraction: float = 0.9  # Allows for details on one side.
    duplicate_spacing_divisor: float = 10  # A mirrored point within the spacing over this adds nothing.
    context_ring_count: int = 2  # Rings of neighbors that form an instance's context.
    min_context_overlap: float = 0.58  # Real instances may differ in part of their context.


DEFAULT_POINT_INPUT_CONFIG = PointInputConfig()


class UnorientedPointCloud:
    """Points without normals, and the shrinkwrap that orients them.

    Attributes:
        samples: The points without outliers, normalized, with outward normals.
        wrap_mesh: The watertight shrinkwrap, in the space of `samples`.
    """

    def __init__(self, points: FloatArray, config: PointInputConfig = DEFAULT_POINT_INPUT_CONFIG) -> None:
        """Orient (N, 3) `points`, given in model units. Raises ProgripError if there are too few."""
        self.config = config
        points = np.unique(points, axis=0)
        if len(points) < config.min_point_count:
            raise ProgripError(
                f"A point cloud needs at least {config.min_point_count} different points, got {len(points)}"
            )
        points = _remove_outliers(np.random.default_rng(0).permutation(points)[:DEFAULT_SAMPLE_COUNT], config)
        wrap = shrinkwrap_points(points)
        wrap_normals = compute_smoothed_normals(wrap, 0)[cKDTree(wrap.vertices).query(points)[1]]
        self.samples = SurfaceSamples(points, _refine_normals(points, wrap_normals, config))
        self.wrap_mesh = replace(wrap, vertices=transform_points(np.linalg.inv(self.samples.to_model), wrap.vertices))

    @cached_property
    def wrap_points(self) -> PointCloudVolume:
        """Dense samples of the shrinkwrap, with smoothed normals."""
        points, triangles = sample_surface(self.wrap_mesh, DEFAULT_SAMPLE_COUNT)
        vertex_normals = compute_smoothed_normals(self.wrap_mesh, self.config.smoothing_steps)
        return PointCloudVolume(points, normalize_vectors(vertex_normals[self.wrap_mesh.triangles[triangles]].mean(1)))

    @cached_property
    def winding_volume(self) -> WindingVolume:
        """The volume inside the shrinkwrap."""
        return WindingVolume(self.wrap_mesh)

    def densify_by_symmetry(self) -> "UnorientedPointCloud":
        """Add the mirror image of a sparse symmetric cloud, except for details that only one side has."""
        config = self.config
        samples = self.samples
        if 2 * len(samples) > config.max_sparse_count:
            return self
        oriented_points = OrientedPoints(samples.points, samples.normals)
        reflections = refine_poses_robust_icp(samples, oriented_points, AXIS_REFLECTIONS, config.symmetry_icp_radii)
        mirrored_points = transform_points(reflections, samples.points)
        max_distance = max(config.surface_distance, samples.spacing / 2)
        is_symmetric = self._is_on_wrap(mirrored_points, max_distance)
        best = is_symmetric.sum(1).argmax()
        if is_symmetric[best, self._is_on_wrap(samples.points, max_distance)].mean() < config.min_symmetric_fraction:
            return self
        distances = cKDTree(samples.points).query(mirrored_points[best])[0]
        is_added = is_symmetric[best] & (distances > samples.spacing / config.duplicate_spacing_divisor)
        points = np.vstack([samples.points, mirrored_points[best, is_added]])
        return UnorientedPointCloud(transform_points(samples.to_model, points), config)

    def split_inconsistent_instances(self, part: PartInstances) -> list[PartInstances]:
        """Split `part` into groups of instances with matching context.

        Sparse points constrain a match weakly: different plates match, and a leg matches upside down.
        """
        config = self.config
        if len(part.poses) == 1 or len(self.samples) > config.max_sparse_count:
            return [part]
        overlaps = []
        for region, inverse in zip(part.regions, np.linalg.inv(part.poses), strict=True):
            context_indices = np.setdiff1d(self.samples.dilate_indices(region, config.context_ring_count), region)
            posed_context = transform_points(part.poses @ inverse, self.samples.points[context_indices])
            match_counts = self._is_on_wrap(posed_context, config.surface_distance).sum(1)
            overlaps.append((match_counts + 1) / (len(context_indices) + 1))
        is_consistent = np.minimum(overlaps, np.transpose(overlaps)) > config.min_context_overlap
        groups = group_indices(label_connected_components(len(overlaps), *is_consistent.nonzero()))
        return [
            PartInstances(part.poses[group] @ np.linalg.inv(part.poses[group[0]]), [part.regions[i] for i in group])
            for group in groups
        ]

    def _is_on_wrap(self, points: FloatArray, max_distance: float) -> BoolArray:
        return self.wrap_points.tree.query(points, distance_upper_bound=max_distance)[0] < max_distance


def estimate_oriented_samples(points: FloatArray) -> SurfaceSamples:
    """Return normalized samples with outward normals for (N, 3) `points`."""
    return UnorientedPointCloud(points).samples


def _remove_outliers(points: FloatArray, config: PointInputConfig) -> FloatArray:
    """Drop isolated points, which would enlarge a part's box and so lower its resolution."""
    spacings = cKDTree(points).query(points, [config.neighbor_count])[0][:, 0]
    return points[spacings <= config.outlier_spacing_factor * np.quantile(spacings, config.spacing_quantile)]


def _refine_normals(points: FloatArray, wrap_normals: FloatArray, config: PointInputConfig) -> FloatArray:
    """Fit planes to similarly oriented neighbors, which restores the creases that the shrinkwrap rounds off."""
    neighbors = cKDTree(points).query(points, config.neighbor_count)[1]
    weights = dot(wrap_normals[neighbors], wrap_normals[:, None]).clip(0) ** 2 + WEIGHT_EPSILON
    return fit_plane_normals(points[neighbors], weights, wrap_normals, relative_damping=config.normal_damping)
