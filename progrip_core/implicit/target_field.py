"""The solid that a latent should represent, extrapolated from its part's open, visible surface."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, select_quasirandom_indices
from progrip_core.geometry.point_cloud import FAR_FIELD_DISTANCE, PointCloudVolume
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.models.decoder import MAX_PART_EXTENT

ContainmentTest = Callable[[FloatArray], BoolArray]  # Whether each of (N, 3) points is inside the model.

R3_SEQUENCE_STEPS = 1.2207440846 ** -np.arange(1.0, 4)  # Of the additive low-discrepancy sequence in the unit cube.


@dataclass(frozen=True)
class TargetFieldConfig:
    """How a part continues into hidden volume. Lengths are fractions of the model size."""

    joint_depth: float = 0.012  # A part extends this far into a neighbor, so that no gap opens...
    overlap_per_depth: float = 0.7  # ...and farther with depth, where a latent is coarse.
    joint_inset: float = 0.001  # The extension stays below the neighbor's surface...
    inset_per_length: float = 0.25  # ...increasingly so along its length.
    widening_slope: float = 0.4  # Beyond its boundary a part widens, or a slit between cushions would continue inside.
    max_overshoot_penalty: float = 0.004  # Extending too far is invisible, and less harmful than a cavity.
    # Joint limits apply only near or behind the surface's tangent plane, and away from its samples.
    joint_plane_margin: float = 0.006
    min_joint_distance: float = 0.005
    neighbor_margin: float = 0.003  # A point this much closer to the model than to the part is under a neighbor...
    neighbor_ramp: float = 0.004  # ...whose limit takes full effect from this distance.
    max_distance_instances: int = 3  # Each one costs a distance query for each sample.
    max_containment_instances: int = 24  # Containment tests are cheaper.
    min_interior_depth: float = 0.008  # Shallower volume is filled by the surface samples alone.
    interior_inset: float = 0.005  # Filled volume stays this far below the surface of other parts.
    interior_probe_count: int = 16_000  # Over the model's bounding box.
    fill_radius_factor: float = 1.1  # Of the probe spacing; neighboring balls overlap.
    front_side_penalty: float = 0.1  # Added to the distance of a probe that is not behind a part's surface.
    # Relative errors of the nearest-neighbor queries that need only approximate depths.
    fill_query_epsilon: float = 0.3
    depth_query_epsilon: float = 0.2


@dataclass(frozen=True)
class TargetField:
    """The signed depth field of one part, in the part's frame. Lengths are fractions of the model size."""

    scale: FloatArray  # (3,) half-extents of the part's box.
    part_surface: PointCloudVolume  # Pooled from the instances, which averages their noise and fills their holes.
    model_surface: PointCloudVolume  # In normalized model space.
    poses: FloatArray  # (M, 4, 4) from the part's frame to normalized model space.
    contains: ContainmentTest  # Slower than `model_surface`, but reliable.
    interior_points: FloatArray = field(default_factory=lambda: np.zeros((0, 3)))  # Centers of the balls to fill.
    fill_radius: float = 0.0  # Of those balls.
    center: FloatArray = field(default_factory=lambda: np.zeros(3))  # The origin, in the frame before `fit_bounds`.
    medial_tree: cKDTree | None = None  # Medial points of thickened walls.
    thickness: float = 0.0  # Of those walls.
    config: TargetFieldConfig = TargetFieldConfig()

    def compute_depths(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the (N,) depth, positive inside the solid, and the (N, 3) outward normal for (N, 3) `queries`."""
        config = self.config
        signed_distances, distances, normals = self.part_surface.compute_signed_distances(queries)
        is_behind = signed_distances < config.joint_plane_margin + config.widening_slope * distances
        joint = np.flatnonzero(is_behind & (distances > config.min_joint_distance))
        joint_limits, is_hidden = self._compute_joint_limits(queries[joint], distances[joint])
        signed_distances[joint[is_hidden]] -= config.widening_slope * distances[joint[is_hidden]]
        # Beyond an edge, the distance to the nearest tangent plane is an underestimate.
        outside_distances = np.maximum(signed_distances, distances - FAR_FIELD_DISTANCE)
        signed_distances = np.where(signed_distances > 0, outside_distances, signed_distances)
        signed_distances[joint] = np.maximum(signed_distances[joint], joint_limits)
        # Far from a thin wall, the nearest sample may be on its back and give the wrong sign. Beyond a cut, the joint
        # limits are barely positive, which must not apply outside the model, where an overshoot is visible.
        distant = np.flatnonzero(is_behind & (signed_distances < FAR_FIELD_DISTANCE) & (distances > FAR_FIELD_DISTANCE))
        exterior = distant[~self.is_inside_all_instances(queries[distant])]
        signed_distances[exterior] = distances[exterior]
        self._add_interior_volume(queries, signed_distances)
        if self.medial_tree is not None:
            medial_distances = self.medial_tree.query(queries, distance_upper_bound=4 * FAR_FIELD_DISTANCE)[0]
            signed_distances = np.minimum(signed_distances, medial_distances - self.thickness / 2)
        return -signed_distances, normals

    def thicken_walls(self, thickness: float) -> "TargetField":
        """Return the field with all thinner walls raised to `thickness`, so that a latent can represent them."""
        surface = self.part_surface
        overshoots = surface.compute_signed_distances(surface.points - thickness * surface.normals)[0]
        medial_points = surface.points - (thickness - overshoots[:, None]).clip(0) / 2 * surface.normals
        medial_tree = cKDTree(medial_points[overshoots > 0]) if thickness else None
        return replace(self, medial_tree=medial_tree, thickness=thickness)

    def is_inside_all_instances(self, points: FloatArray) -> BoolArray:
        """Return whether each of the (N, 3) `points` is inside the model under every tested instance pose."""
        is_inside = np.ones(len(points), bool)
        for pose in self._select_poses(self.config.max_containment_instances):
            is_inside[is_inside] = self.contains(transform_points(pose, points[is_inside]))
        return is_inside

    def select_protruding_points(self, points: FloatArray, max_distance: float) -> FloatArray:
        """Return those of the (N, 3) `points` that are over `max_distance` outside the model at a tested pose."""
        is_protruding = np.zeros(len(points), bool)
        for pose in self._select_poses(self.config.max_distance_instances):
            posed_points = transform_points(pose, points)
            signed_distances, distances, _ = self.model_surface.compute_signed_distances(posed_points)
            heights = np.maximum(np.abs(signed_distances), distances - FAR_FIELD_DISTANCE)
            distant = np.flatnonzero(heights > max_distance + self.thickness / 2)
            is_protruding[distant] |= ~self.contains(posed_points[distant])
        return points[is_protruding]

    def select_interior_points(
        self, points: FloatArray, depths: FloatArray, pose: FloatArray
    ) -> tuple[IntArray, FloatArray]:
        """Select the interior points that one instance can fill.

        Args:
            points: (N, 3) in normalized model space.
            depths: (N,) their distances to the model's surface.
            pose: (4, 4) the instance's pose.

        Returns:
            The (K,) selected indices, and the (K, 3) points in the part's frame.
        """
        config = self.config
        local_points = transform_points(np.linalg.inv(pose), points)
        max_distances = (1 + config.overlap_per_depth / 2) * depths + config.joint_depth / 2
        box_distances = compute_norms((np.abs(local_points) - self.scale).clip(0))
        indices = np.flatnonzero(box_distances < max_distances)
        signed_distances, distances, _ = self.part_surface.compute_signed_distances(local_points[indices])
        is_behind = signed_distances < config.widening_slope / 2 * distances
        indices = indices[is_behind & (distances < max_distances[indices])]
        if len(self.poses) > 1:
            indices = indices[self.is_inside_all_instances(local_points[indices])]
        return indices, local_points[indices]

    def fit_bounds(self, interior_points: FloatArray, radii: FloatArray, fill_radius: float) -> "TargetField":
        """Return the field centered in a box around its surface and the balls of `radii` at `interior_points`."""
        surface = self.part_surface
        ball_bounds = [interior_points - radii[:, None], interior_points + radii[:, None]]
        points = np.vstack([-self.scale, self.scale, surface.points, *ball_bounds])
        lower = points.min(0)
        upper = points.max(0)
        center = (lower + upper) / 2
        return replace(
            self,
            scale=(upper - lower) / 2 / MAX_PART_EXTENT,
            part_surface=PointCloudVolume(surface.points - center, surface.normals) if center.any() else surface,
            poses=self.poses @ make_affine(np.eye(3), center),
            interior_points=interior_points - center,
            fill_radius=fill_radius,
            center=center,
        )

    def _select_poses(self, max_count: int) -> FloatArray:
        return self.poses[select_quasirandom_indices(len(self.poses), max_count)]

    def _add_interior_volume(self, queries: FloatArray, signed_distances: FloatArray) -> None:
        """Unite `signed_distances`, in place, with the interior balls where they are hidden in every instance."""
        config = self.config
        max_distance = self.fill_radius + config.max_overshoot_penalty
        center_distances = cKDTree(self.interior_points).query(queries, distance_upper_bound=max_distance)[0]
        ball_distances = center_distances - self.fill_radius
        indices = np.flatnonzero(np.maximum(ball_distances, -FAR_FIELD_DISTANCE) < signed_distances)
        posed_queries = transform_points(self._select_poses(config.max_distance_instances), queries[indices])
        depths = self.model_surface.tree.query(posed_queries, eps=config.fill_query_epsilon)[0].min(0)
        fill_distances = np.maximum(ball_distances[indices], config.interior_inset - depths)
        is_filled = fill_distances < np.minimum(signed_distances[indices], config.interior_inset / 2)
        is_filled[is_filled] = self.is_inside_all_instances(queries[indices[is_filled]])
        signed_distances[indices[is_filled]] = fill_distances[is_filled]

    def _compute_joint_limits(self, points: FloatArray, part_distances: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Return the signed distance to the part's end within its neighbors, and whether each point is hidden."""
        config = self.config
        model = self.model_surface
        max_signed_distances, min_distances, _ = model.compute_signed_distances(transform_points(self.poses[0], points))
        max_distances = min_distances.copy()
        distant = np.flatnonzero(part_distances > FAR_FIELD_DISTANCE / 2)
        for pose in self._select_poses(config.max_distance_instances)[1:]:
            signed_distances, distances, _ = model.compute_signed_distances(transform_points(pose, points[distant]))
            max_signed_distances[distant] = np.maximum(max_signed_distances[distant], signed_distances)
            min_distances[distant] = np.minimum(min_distances[distant], distances)
            max_distances[distant] = np.maximum(max_distances[distant], distances)
        extensions = part_distances - min_distances
        inset_limits = max_signed_distances + config.joint_inset + config.inset_per_length * extensions
        inset_limits = np.minimum(inset_limits, extensions - config.neighbor_ramp)
        inset_limits = np.where(extensions > config.neighbor_margin, inset_limits, -np.inf)
        length_limits = part_distances - (1 + config.overlap_per_depth) * max_distances - config.joint_depth
        limits = np.maximum(inset_limits, length_limits.clip(max=config.max_overshoot_penalty))
        return limits, max_signed_distances < -FAR_FIELD_DISTANCE / 4


def assign_interior_volume(targets: list[TargetField]) -> list[TargetField]:
    """Distribute the model's interior among `targets`, so that no cavity remains, and refit their boxes.

    The largest parts choose first, so that small parts keep tight boxes.
    """
    config = targets[0].config
    probes, depths, spacing = _sample_interior(targets[0])
    fill_radius = config.fill_radius_factor * spacing
    radii = np.minimum(depths - config.interior_inset, fill_radius / 2)
    is_unassigned = np.ones(len(probes), bool)
    balls = {}  # For each target, (K, 4) centers in its frame and radii.
    for index in np.argsort([-np.sort(target.scale)[1:].prod() for target in targets], kind="stable"):
        target = targets[index]
        unassigned = np.flatnonzero(is_unassigned)
        selections = [target.select_interior_points(probes[unassigned], depths[unassigned], p) for p in target.poses]
        selected, centers = (np.concatenate(arrays) for arrays in zip(*selections, strict=True))
        is_unassigned[unassigned[selected]] = False
        balls[index] = np.column_stack([centers, radii[unassigned[selected]]])

    # A repeated part fills only what lies behind all of its instances. The rest goes to the nearest part with one
    # instance, preferably one that has it behind its own surface.
    local_probes = {
        index: transform_points(np.linalg.inv(target.poses[0]), probes[is_unassigned])
        for index, target in enumerate(targets)
        if len(target.poses) == 1
    }
    if local_probes and is_unassigned.any():
        queries = [targets[i].part_surface.compute_signed_distances(points)[:2] for i, points in local_probes.items()]
        signed_distances, distances = np.stack(queries, 1)
        nearest_rows = (distances + (signed_distances > -distances / 2) * config.front_side_penalty).argmin(0)
        for row, (index, points) in enumerate(local_probes.items()):
            candidate_balls = np.column_stack([points, radii[is_unassigned]])
            balls[index] = np.vstack([balls[index], candidate_balls[nearest_rows == row]])
    return [
        target.fit_bounds(balls[index][:, :3], balls[index][:, 3], fill_radius) for index, target in enumerate(targets)
    ]


def _sample_interior(target: TargetField) -> tuple[FloatArray, FloatArray, float]:
    """Return (N, 3) evenly spread points deep inside the model, their (N,) depths, and their spacing."""
    config = target.config
    surface = target.model_surface
    lower = surface.points.min(0)
    extents = surface.points.max(0) - lower
    probes = (np.arange(config.interior_probe_count)[:, None] * R3_SEQUENCE_STEPS % 1) * extents + lower
    probes = probes[target.contains(probes)]
    depths = surface.tree.query(probes, eps=config.depth_query_epsilon)[0]
    is_deep = depths > config.min_interior_depth
    return probes[is_deep], depths[is_deep], np.cbrt(np.prod(extents) / config.interior_probe_count)
