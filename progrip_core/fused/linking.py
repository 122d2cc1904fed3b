"""Grouping segments into parts: by the poses that the search proposed, and by registering look-alike segments."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.fused.alignment import AlignmentConfig, register_segments
from progrip_core.fused.probes import ProbedSegment
from progrip_core.fused.segments import Segment
from progrip_core.fused.verification import Comparison, LinkTest
from progrip_core.geometry.arrays import FloatArray


@dataclass(frozen=True)
class LinkingConfig:
    """Thresholds for pairing segments. Distances between descriptors are log ratios."""

    max_failed_prototype_count: int = 3  # Prototypes of one family that may link nothing before it is given up.
    max_descriptor_distance: float = 0.16
    neighbor_count: int = 4
    max_failed_pair_count: int = 24  # Bounds the time on models with many look-alikes.
    max_scale_change: float = 1.4
    max_resized_distance: float = 0.03  # A resized instance must keep its proportions this closely.
    min_resized_radius: float = 0.015  # Of the model's size. Any two smaller blobs would match at some scale.
    max_suggestion_error: float = 0.6  # Of the segment's radius of gyration.
    alignment: AlignmentConfig = field(default_factory=AlignmentConfig)


@dataclass(eq=False)
class LinkedPart:
    """Segments that share the first one's mesh."""

    segments: list[ProbedSegment]
    poses: list[FloatArray] = field(default_factory=lambda: [np.eye(4)])  # from the first segment to each
    comparisons: list[Comparison] = field(default_factory=lambda: [Comparison(0.0, 0.0, True)])
    extended_prototype: Segment | None = None  # the first segment with its collar, if it needs one

    def add_instance(self, segment: ProbedSegment, pose: FloatArray, comparison: Comparison) -> None:
        """Append a segment that passed the link test."""
        self.segments.append(segment)
        self.poses.append(pose)
        self.comparisons.append(comparison)


@dataclass(frozen=True)
class Suggestion:
    """A link that failed the test."""

    part: LinkedPart
    segment: Segment
    pose: FloatArray  # (4, 4) from the part's first segment
    error: float


def order_prototypes(segments: list[ProbedSegment]) -> list[int]:
    """Return the indices of the segments in their order, but with those last that have a hole to pass on."""
    return sorted(range(len(segments)), key=lambda index: len(segments) > 1 and segments[index].open_edge_count > 0)


class Linker:
    """Accumulates parts, each with at least one segment.

    Attributes:
        parts: Each segment that was added is in exactly one.
    """

    def __init__(self, test: LinkTest, config: LinkingConfig, min_extent: float = 0.0) -> None:
        """`match_parts` leaves out the segments that are shorter than `min_extent`, in model units."""
        self.min_extent = min_extent
        self.test = test
        self.config = config
        self.parts: list[LinkedPart] = []
        self._failures: list[tuple[ProbedSegment, ProbedSegment, FloatArray]] = []

    def add_single(self, segment: Segment) -> None:
        """Add a segment as a part of its own."""
        self.parts.append(LinkedPart([self.test.get_probed(segment)]))

    def add_family(self, segments: list[Segment], poses: FloatArray) -> None:
        """Add segments that are proposed instances of one part, with (M, 4, 4) poses from a common frame to each.

        The first segment without holes is the prototype. Those that fail against it are tried with one another.
        """
        probed = [self.test.get_probed(segment) for segment in segments]
        pending = order_prototypes(probed)
        failed_count = 0
        while pending:
            first, *others = pending
            part = LinkedPart([probed[first]])
            self.parts.append(part)
            pending = []
            for index in others:
                pose = poses[index] @ np.linalg.inv(poses[first])
                if failed_count >= self.config.max_failed_prototype_count or not self._link(part, probed[index], pose):
                    pending.append(index)
            failed_count += len(part.segments) == 1

    def match_parts(self) -> None:
        """Register the pairs of parts whose prototypes have similar moments, and merge those that pass the test."""
        config = self.config
        parts = [part for part in self.parts if self._is_large(part.segments[0].segment)]
        parts.sort(key=lambda part: (-len(part.segments), -part.segments[0].segment.surface_area))
        if len(parts) < 2:
            return
        queries = [part.segments[0].segment.query for part in parts]
        radii = np.array([query.radius for query in queries])
        lengths = np.array([[*query.standard_deviations, query.area**0.5] for query in queries])
        descriptors = np.log(lengths / radii[:, None] + 0.05)
        distances, neighbors = cKDTree(descriptors).query(
            descriptors, min(config.neighbor_count + 1, len(parts)), p=np.inf
        )
        rows = np.arange(len(parts))[:, None].repeat(neighbors.shape[1], 1)
        scale_changes = np.abs(np.log(radii[neighbors] / radii[rows]))
        min_scale_change = config.alignment.min_scale_change
        is_rigid = (scale_changes < min_scale_change) & (distances < config.max_descriptor_distance)
        is_resized = (scale_changes < config.max_scale_change) & (distances < config.max_resized_distance)
        is_resized &= np.minimum(radii[neighbors], radii[rows]) > config.min_resized_radius * self.test.size
        is_candidate = (is_rigid | is_resized) & (rows != neighbors)
        order = np.argsort((distances + scale_changes.clip(0, min_scale_change))[is_candidate], kind="stable")
        pairs = np.sort(np.stack([rows, neighbors], -1)[is_candidate][order], axis=1)

        owners = list(range(len(parts)))
        tried = set()
        failed_count = 0
        for pair in pairs.tolist():
            first, second = sorted(owners[index] for index in pair)
            if first == second or (first, second) in tried or failed_count > config.max_failed_pair_count:
                continue
            tried.add((first, second))
            if self._merge_parts(parts[first], parts[second]):
                owners = [first if owner == second else owner for owner in owners]
            else:
                failed_count += 1

    def remove_segment(self, segment: Segment) -> None:
        """Forget a segment that no longer exists. The other instances of its part are tried with one another."""
        for part in [part for part in self.parts if any(each.segment is segment for each in part.segments)]:
            self.parts.remove(part)
            others = [index for index, each in enumerate(part.segments) if each.segment is not segment]
            self.add_family([part.segments[index].segment for index in others], np.array(part.poses)[others])
        self.test.forget_segment(segment)

    def unlink_instances(self, part: LinkedPart, indices: list[int]) -> None:
        """Take these instances, which exclude the prototype, out of `part`, and try them with one another."""
        segments = [part.segments[index] for index in indices]
        poses = [part.poses[index] for index in indices]
        self._failures += [(part.segments[0], *pair) for pair in zip(segments, poses, strict=True)]
        for index in sorted(indices, reverse=True):
            del part.segments[index], part.poses[index], part.comparisons[index]
        self.add_family([each.segment for each in segments], np.array(poses))

    def find_suggestions(self) -> list[Suggestion]:
        """Return, for each segment that stayed alone, the failed link to the part with the most instances."""
        owners = {
            segment: (part, pose)
            for part in self.parts
            for segment, pose in zip(part.segments, part.poses, strict=True)
        }
        ranks = {part: (len(part.segments), -index) for index, part in enumerate(self.parts)}
        best: dict[ProbedSegment, tuple[LinkedPart, FloatArray]] = {}
        for first, second, pose in self._failures:
            for source, target, step in ((first, second, pose), (second, first, np.linalg.inv(pose))):
                if source in owners and target in owners:
                    part, source_pose = owners[source]
                    rival = best.get(target, owners[target])[0]
                    if len(owners[target][0].segments) == 1 and ranks[part] > ranks[rival]:
                        best[target] = part, step @ source_pose
        suggestions = []
        for target, (part, pose) in best.items():
            error = self.test.compare(part.segments[0], target, pose).error
            if error < self.config.max_suggestion_error * target.segment.query.radius:
                suggestions.append(Suggestion(part, target.segment, pose, error))
        return suggestions

    def _is_large(self, segment: Segment) -> bool:
        query = segment.query
        return query.area > 0 and float(np.ptp(segment.mesh.vertices @ query.axes, axis=0).max()) >= self.min_extent

    def _link(self, part: LinkedPart, segment: ProbedSegment, pose: FloatArray) -> bool:
        comparison = self.test.get_comparison(part.segments[0], segment, pose)
        if comparison.is_match:
            part.add_instance(segment, pose, comparison)
        else:
            self._failures.append((part.segments[0], segment, pose))
        return comparison.is_match

    def _merge_parts(self, part: LinkedPart, other: LinkedPart) -> bool:
        """Move all of `other`'s segments to `part`, if each one passes the test."""
        tolerance = self.test.get_tolerance(other.segments[0].segment)
        pose = register_segments(part.segments[0], other.segments[0], tolerance, self.config.alignment)
        merged = LinkedPart(list(part.segments), list(part.poses), list(part.comparisons))
        for segment, step in zip(other.segments, other.poses, strict=True):
            if not self._link(merged, segment, step @ pose):
                return False
        vars(part).update(vars(merged))
        self.parts.remove(other)
        return True
