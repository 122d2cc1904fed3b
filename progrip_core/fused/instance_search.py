"""Finding the instances of one proposal, by registering it to the whole surface from many initial poses."""

from dataclasses import dataclass, replace

import numpy as np

from progrip_core.fused.predictions import PartInstances
from progrip_core.fused.proposals import Proposals
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms
from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.geometry.point_cloud import OrientedPoints
from progrip_core.geometry.registration import deduplicate_poses, find_correspondences, refine_poses_robust_icp
from progrip_core.geometry.symmetry import detect_symmetries
from progrip_core.geometry.transforms import make_pivot_transforms

AXIS_FLIPS = BOX_SYMMETRIES[np.abs(BOX_SYMMETRIES).trace(axis1=1, axis2=2) == 3]


@dataclass(frozen=True)
class InstanceSearchConfig:
    """Thresholds of the search. Lengths are fractions of the model's longest side."""

    template_point_count: int = 64  # The points of the proposal that are registered.
    context_point_count: int = 40  # Points around it pin a bar that could slide, and align its joints.
    context_weight: float = 0.3
    coarse_point_count: int = 24  # Enough to discard most initial poses.
    max_target_count: int = 32  # The most similar proposals, onto which the template is posed by its box.
    max_target_distance: float = 2.2  # Summed log ratios of the extents and of the areas.
    max_frame_distance: float = 0.7  # Summed log ratios of the extents that a box frame exchanges.
    max_target_overlap: float = 0.3
    poses_per_target: int = 3
    poses_per_location: int = 2  # Rival poses at one location, among which the confidence decides.
    max_round_count: int = 5  # Each round repeats the steps between the instances found so far.
    repeated_step_count: int = 6
    initial_footprint_budget: int = 12  # A scrap fits anywhere, so each instance found earns two more footprints.
    coarse_kernel_widths: tuple[float, ...] = (0.03, 0.015)
    medium_kernel_widths: tuple[float, ...] = (0.012, 0.008)
    fine_kernel_widths: tuple[float, ...] = (0.005, 0.003)
    max_initial_residual: float = 0.022  # The mean, with each residual capped at the widest kernel.
    pose_resolution: float = 0.005  # Poses that move no point further apart are duplicates.
    grid_error: float = 0.005  # What the approximate nearest-neighbor lookup adds to a residual.
    min_inlier_distance: float = 0.003
    thickness_slack: float = 0.25  # Of the half thickness: the instances of a stout part differ more.
    exact_distance: float = 0.002  # A residual that the tessellation alone explains.
    min_inlier_fraction: float = 0.65
    max_protruding_fraction: float = 0.1
    mirror_cost: float = 0.004  # Breaks a tie in favor of a pose that does not mirror.
    max_overlap: float = 0.35  # Of an instance, with the instances before it.
    min_confidence: float = 0.05
    min_relative_merit: float = 0.2  # Of the best instance's. Less indicates a look-alike inside another part.
    inexact_fit_exponent: float = 3.0  # How fast merit falls as an instance fits less exactly than the best.


@dataclass(frozen=True)
class InstanceHypothesis:
    """A proposal with its M candidate instances. The proposal itself is the first."""

    poses: FloatArray  # (M, 4, 4) from the proposal to each instance
    masks: BoolArray  # (M, P) superpoints
    confidences: FloatArray  # (M,)
    exact_fractions: FloatArray  # (M,) of the template that fits as exactly as the tessellation allows
    inlier_distance: float

    def select(self, is_selected: BoolArray) -> "InstanceHypothesis":
        """Return the hypothesis with only the instances in the (M,) mask."""
        columns = (self.poses, self.masks, self.confidences, self.exact_fractions)
        poses, masks, confidences, exact_fractions = (column[is_selected] for column in columns)
        return InstanceHypothesis(poses, masks, confidences, exact_fractions, self.inlier_distance)


class InstanceFinder:
    """Searches the superpoints that no part has claimed.

    Attributes:
        is_free: (P,) whether a superpoint is unclaimed.
    """

    def __init__(
        self, proposals: Proposals, predicted_parts: list[PartInstances], tolerance: float, config: InstanceSearchConfig
    ) -> None:
        """`predicted_parts` are the pose transformer's. `tolerance` is a fraction of the longest side."""
        self.proposals = proposals
        self.superpoints = proposals.superpoints
        self.samples = self.superpoints.samples
        self.tolerance = tolerance
        self.config = config
        self.is_free = np.ones(len(self.superpoints), bool)
        self._surface = OrientedPoints(self.superpoints.points, self.superpoints.normals)
        self._symmetries = detect_symmetries(self.samples, self._surface)
        self._predicted_instances = [
            (self.superpoints.sample_labels[region[: config.template_point_count]], part.poses @ np.linalg.inv(pose))
            for part in predicted_parts
            for pose, region in zip(part.poses, part.regions, strict=True)
        ]
        self._claimed_parts: list[tuple[FloatArray, FloatArray]] = []  # The poses and centroids of their instances.

    def claim_part(self, part: PartInstances) -> None:
        """Exclude a part's surface from later searches, and offer its poses to the proposals near it."""
        self.is_free &= ~np.isin(self.superpoints.center_indices, np.concatenate(part.regions), kind="table")
        centroids = np.array([self.samples.points[region].mean(0) for region in part.regions])
        self._claimed_parts.append((part.poses, centroids))

    def find_instances(self, index: int) -> InstanceHypothesis:
        """Return proposal `index` with the instances that it has on the free surface."""
        config = self.config
        mask = self.proposals.masks[index] & self.is_free
        half_thickness = float(self.proposals.scales[index, 0])
        inlier_distance = config.min_inlier_distance + 2 * self.samples.noise + config.thickness_slack * half_thickness
        inlier_distance = min(inlier_distance, 0.75 * self.tolerance)

        interior = np.flatnonzero(mask & ~self.superpoints.dilate_masks(~mask))
        template = (interior if len(interior) > 0.6 * mask.sum() else np.flatnonzero(mask))[
            : config.template_point_count
        ]
        context = np.flatnonzero(self.superpoints.dilate_masks(mask) & ~mask)[: config.context_point_count]
        points = self._surface[np.append(template, context)]

        confidences = self.proposals.confidences[[index]]
        hypothesis = InstanceHypothesis(np.eye(4)[None], mask[None], confidences, np.ones(1), inlier_distance)
        initial_poses = self._propose_poses(index, points)
        for _ in range(config.max_round_count):
            known_count = len(hypothesis.poses)
            poses, exact_fractions = self._register_template(hypothesis, points, len(template), initial_poses)
            hypothesis, pending_poses = self._extend_hypothesis(hypothesis, poses, exact_fractions)
            if len(hypothesis.poses) == known_count:
                break
            # The steps between instances predict the others: along a row, around a ring, or at the fourth corner.
            steps = hypothesis.poses[1 : 1 + config.repeated_step_count]
            steps = np.concatenate([steps, np.linalg.inv(steps), self._symmetries[:4]])
            initial_poses = np.concatenate([pending_poses, (steps[:, None] @ hypothesis.poses).reshape(-1, 4, 4)])

        shortfalls = (hypothesis.exact_fractions[1:].max(initial=0) - hypothesis.exact_fractions).clip(0)
        merits = hypothesis.confidences * (1 - shortfalls) ** config.inexact_fit_exponent
        return hypothesis.select(merits >= config.min_relative_merit * merits.max())

    def _propose_poses(self, index: int, points: OrientedPoints) -> FloatArray:
        """Return (H, 4, 4) poses: the network's, the model's symmetries, nearby parts', and onto similar proposals."""
        config = self.config
        box_poses = self._align_boxes(index)
        widths = config.coarse_kernel_widths[:1]
        refined = refine_poses_robust_icp(self.samples, points[:16], box_poses.reshape(-1, 4, 4), widths)
        refined = refined.reshape(box_poses.shape)
        coarse_points = points[:: 1 + len(points.points) // config.coarse_point_count]
        costs = find_correspondences(self.samples, coarse_points, refined)[1].clip(0, widths[0] / 2).mean(-1)
        best = np.take_along_axis(refined, np.argsort(costs, 1)[:, : config.poses_per_target, None, None], 1)

        center = self.proposals.centers[index]
        neighbor_poses = [
            poses @ np.linalg.inv(poses[compute_norms(centroids - center).argmin()])
            for poses, centroids in self._claimed_parts
        ]
        mask = self.proposals.masks[index]
        predicted_poses = [poses for indices, poses in self._predicted_instances if mask[indices].mean() > 0.5]
        return np.concatenate([*predicted_poses[:3], self._symmetries, *neighbor_poses, best.reshape(-1, 4, 4)])

    def _align_boxes(self, index: int) -> FloatArray:
        """Return (T, F, 4, 4) poses that map the box of proposal `index` onto T similar ones, in F frames each."""
        config = self.config
        proposals = self.proposals
        log_extents = np.log(proposals.scales + 0.01)
        distances = np.abs(log_extents - log_extents[index]).sum(1)
        distances += np.abs(np.log(proposals.areas / proposals.areas[index]))
        is_elsewhere = proposals.masks[:, proposals.masks[index]].mean(1) < config.max_target_overlap
        is_free = self.is_free[proposals.masks.argmax(1)]
        targets = np.flatnonzero((distances < config.max_target_distance) & is_free & is_elsewhere)
        targets = targets[np.argsort(distances[targets])[: config.max_target_count]]

        frame_distances = np.abs(np.abs(BOX_SYMMETRIES) @ log_extents[index] - log_extents[index]).sum(1)
        frames = BOX_SYMMETRIES[frame_distances < config.max_frame_distance]
        box_rotations = proposals.axes[targets, None] @ frames @ proposals.axes[index].T
        flips = np.broadcast_to(AXIS_FLIPS, (len(targets), *AXIS_FLIPS.shape))
        rotations = np.concatenate([box_rotations, flips], 1)
        return make_pivot_transforms(rotations, proposals.centers[index], proposals.centers[targets, None])

    def _register_template(
        self, hypothesis: InstanceHypothesis, points: OrientedPoints, template_count: int, poses: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the poses that converge on free surface, best first, and the fraction that fits exactly at each.

        The first `template_count` points are the template, and the others its context.
        """
        config = self.config
        samples = self.samples
        sample_labels = self.superpoints.sample_labels
        inlier_distance = hypothesis.inlier_distance
        is_taken = hypothesis.masks.any(0) | ~self.is_free
        weights = np.where(np.arange(len(points.points)) < template_count, 1, config.context_weight).astype(np.float32)
        coarse_points = points[: min(template_count, config.coarse_point_count)]

        nearest, residuals, _ = find_correspondences(samples, coarse_points, poses)
        is_near = residuals.clip(0, config.coarse_kernel_widths[0]).mean(1) < config.max_initial_residual
        poses = poses[is_near & (is_taken[sample_labels[nearest]].mean(1) < 1 - config.max_target_overlap)]
        poses = deduplicate_poses(poses, points, config.pose_resolution)
        poses = refine_poses_robust_icp(samples, points[: min(template_count, 40)], poses, config.coarse_kernel_widths)

        residuals = find_correspondences(samples, coarse_points, poses)[1]
        poses = poses[(residuals < inlier_distance + 2 * config.grid_error).mean(1) > config.min_inlier_fraction]
        poses = deduplicate_poses(poses, points, config.pose_resolution)
        poses = refine_poses_robust_icp(samples, points, poses, config.medium_kernel_widths, weights)

        nearest, residuals, _ = find_correspondences(samples, points, poses)
        order = np.argsort(np.minimum(residuals, inlier_distance + config.grid_error) @ weights)
        inlier_fractions = (residuals[order, :template_count] < inlier_distance + config.grid_error).mean(1)
        order = order[inlier_fractions > config.min_inlier_fraction]
        order = order[self._select_best_per_location(sample_labels[nearest[order, :template_count]], is_taken)]
        poses = poses[order[: 2 * self._get_footprint_budget(hypothesis)]]
        poses = refine_poses_robust_icp(samples, points, poses, config.fine_kernel_widths, weights)

        _, residuals, is_hidden = find_correspondences(samples, points, poses, exact=True)
        is_inlier = residuals[:, :template_count] < inlier_distance
        protruding_fractions = (~is_inlier & ~is_hidden[:, :template_count]).mean(1)
        exact_fractions = (residuals[:, :template_count] < config.exact_distance + 2 * samples.noise).mean(1)
        costs = np.minimum(residuals / inlier_distance, 1) @ weights / weights.sum()
        costs += config.mirror_cost * (np.linalg.det(poses) < 0)
        is_valid = is_inlier.mean(1) > config.min_inlier_fraction
        order = np.flatnonzero(is_valid & (protruding_fractions < config.max_protruding_fraction))
        order = order[np.argsort(costs[order])]
        return poses[order], exact_fractions[order]

    def _extend_hypothesis(
        self, hypothesis: InstanceHypothesis, poses: FloatArray, exact_fractions: FloatArray
    ) -> tuple[InstanceHypothesis, FloatArray]:
        """Add the confident poses that cover new surface. Also return the poses that the budget left unexamined."""
        config = self.config
        template = hypothesis.masks[0]
        is_taken = hypothesis.masks.any(0) | ~self.is_free
        nearest = find_correspondences(self.samples, self._surface[template][:40], poses)[0]
        candidates = np.flatnonzero(self._select_best_per_location(self.superpoints.sample_labels[nearest], is_taken))
        examined, pending = np.split(candidates, [self._get_footprint_budget(hypothesis)])
        if not len(examined):
            return hypothesis, poses[pending]

        masks = self._compute_footprints(template, poses[examined]) & ~is_taken
        confidences = self.proposals.compute_confidences(masks)
        accepted = []
        for row in np.argsort(-confidences * exact_fractions[examined], kind="stable"):
            is_new = (masks[row] & is_taken).sum() < config.max_overlap * masks[row].sum()
            if is_new and confidences[row] >= config.min_confidence:
                accepted.append(row)
                masks[row] &= ~is_taken
                is_taken |= masks[row]
        extended = replace(
            hypothesis,
            poses=np.concatenate([hypothesis.poses, poses[examined[accepted]]]),
            masks=np.concatenate([hypothesis.masks, masks[accepted]]),
            confidences=np.append(hypothesis.confidences, confidences[accepted]),
            exact_fractions=np.append(hypothesis.exact_fractions, exact_fractions[examined[accepted]]),
        )
        return extended, poses[pending]

    def _compute_footprints(self, template: BoolArray, poses: FloatArray) -> BoolArray:
        """Return (H, P) masks of the superpoints that the inverse of each pose maps onto the (P,) template."""
        superpoints = self.superpoints
        nearest = find_correspondences(self.samples, self._surface[template], poses)[0]
        masks = superpoints.dilate_masks(superpoints.make_masks(list(superpoints.sample_labels[nearest])))
        rows, columns = masks.nonzero()
        points = OrientedPoints(self._surface.points[columns, None], self._surface.normals[columns, None])
        nearest, residuals, _ = find_correspondences(self.samples, points, np.linalg.inv(poses)[rows], exact=True)
        masks[rows, columns] = (template[superpoints.sample_labels[nearest]] & (residuals < self.tolerance))[:, 0]
        return superpoints.despeckle_masks(masks)

    def _get_footprint_budget(self, hypothesis: InstanceHypothesis) -> int:
        return self.config.initial_footprint_budget + 2 * len(hypothesis.poses)

    def _select_best_per_location(self, covered: IntArray, is_taken: BoolArray) -> BoolArray:
        """Of H poses, best first, that cover (H, N) superpoints: mask the first few at each location not taken."""
        limit = self.config.poses_per_location
        visit_counts = np.where(is_taken, limit, 0)
        is_selected = np.zeros(len(covered), bool)
        for row, indices in enumerate(covered):
            if visit_counts[indices].sum() < (limit - 1 + self.config.max_overlap) * len(indices):
                is_selected[row] = True
                visit_counts[indices] += 1
        return is_selected
