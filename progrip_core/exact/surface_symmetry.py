"""Repeats in a triangulated CAD export, found from the surface because each is tessellated differently.

1. Segments between concave creases that have equal areas are compared within their chord error: a fan's blades.
2. A segment with rotational symmetry is divided into sectors: a pulley's teeth.
3. Patterns are continued onto instances that share faces with their surroundings: a heat sink's outer fins.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from progrip_core.exact.chord_match import ChordMatchConfig, match_within_chord_error
from progrip_core.exact.components import Component, InstanceGroup, MatchedInstance, extract_components
from progrip_core.exact.grouping import GroupingConfig, absorb_group
from progrip_core.exact.pattern_completion import PatternConfig, cut_out_instance, propose_pattern_poses
from progrip_core.exact.rotational_sectors import SectorConfig, find_rotational_sectors, label_largest_patches
from progrip_core.exact.split_mesh import SplitMesh
from progrip_core.exact.surface_match import register_surfaces
from progrip_core.exact.tolerance import Tolerance
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.face_graph import CREASE_ANGLE, FaceGraph
from progrip_core.geometry.labels import count_label_occurrences, group_indices
from progrip_core.geometry.proximity import SurfaceQuery, compute_hausdorff_distance
from progrip_core.geometry.transforms import make_affine, make_pivot_transforms


@dataclass(frozen=True)
class SurfaceSymmetryConfig:
    """Thresholds of the search for differently tessellated repeats."""

    max_face_count: int = 200_000  # Bounds the time; each edge split copies the mesh.
    max_chord_error: float = 0.005  # Of the model size; a coarser mesh is low-poly by design.
    min_segment_faces: int = 12  # Fewer faces approximate no curved surface.
    min_area_fraction: float = 0.002  # Of the searched area; smaller segments and savings are surface detail.
    max_segment_count: int = 256  # The largest are searched.
    min_instance_count: int = 3  # Two similar segments may be a coincidence.
    equal_log_area: float = 0.003  # Chord errors change the area only in the second order.
    identical_log_area: float = 1e-5  # Segments this close in area have one tessellation.
    max_prototype_count: int = 2  # Tried for each set of segments, finest tessellation first.
    min_replaced_area_ratio: float = 0.9  # A group with more links replaces others only if it links as much area.
    max_completed_groups: int = 8  # Those with the most instances.
    chord: ChordMatchConfig = field(default_factory=ChordMatchConfig)
    sectors: SectorConfig = field(default_factory=SectorConfig)
    pattern: PatternConfig = field(default_factory=PatternConfig)


class SurfaceSymmetrySearch:
    """Improves on the groups of the welded search in a triangle mesh.

    Attributes:
        split: The mesh, with the edges that instances needed.
        groups: The groups, in the face indices of `split`. A group with more links replaces those that it overlaps.
    """

    def __init__(
        self,
        split: SplitMesh,
        groups: list[InstanceGroup],
        is_available: BoolArray,
        tolerance: Tolerance,
        config: SurfaceSymmetryConfig,
        grouping_config: GroupingConfig,
    ) -> None:
        """Search the source faces in the (F,) mask `is_available`, which include those of `groups`."""
        self.split = split
        self.groups = list(groups)
        self.is_available = is_available
        self.tolerance = tolerance
        self.config = config
        self.grouping_config = grouping_config
        # A tolerance that the user sets is never exceeded.
        is_automatic = tolerance.percent is None
        self.max_error = config.max_chord_error * tolerance.model_size if is_automatic else tolerance.length

    def match_segments(self, min_length: float) -> None:
        """Link equal segments and the sectors of symmetric ones, unless they are shorter than `min_length`."""
        config = self.config
        graph = FaceGraph(self.split.welded_mesh)
        labels = graph.label_regions(graph.concave_angles < CREASE_ANGLE)
        areas = np.bincount(labels, graph.areas)
        is_eligible = (np.bincount(labels, ~self.is_available) == 0) & (np.bincount(labels) >= config.min_segment_faces)
        is_eligible &= areas > config.min_area_fraction * graph.areas[self.is_available].sum()
        first_labels, second_labels = labels[graph.adjacent_faces]
        is_cut = first_labels != second_labels
        attached = np.union1d(first_labels[is_cut], second_labels[is_cut])  # Whole components are already compared.
        eligible = attached[is_eligible[attached]]
        faces = np.flatnonzero(np.isin(labels, eligible[np.argsort(-areas[eligible])[: config.max_segment_count]]))
        segments = sorted(
            self._extract_components(self.split, faces, labels[faces]), key=lambda segment: segment.surface.area
        )
        segments = [segment for segment in segments if segment.length >= min_length]
        log_areas = np.log([segment.surface.area for segment in segments])
        for indices in group_indices(np.cumsum(np.diff(log_areas, prepend=-np.inf) > config.equal_log_area)):
            if len(indices) >= config.min_instance_count and np.ptp(log_areas[indices]) > config.identical_log_area:
                self._match_equal_segments([segments[index] for index in indices])
        for segment in segments:
            if all(np.isin(group.faces, segment.faces).all() for group in self._find_overlapping_groups(segment.faces)):
                self._match_sectors(segment, min_length)

    def complete_patterns(self) -> None:
        """Add to each group the instances that continue its pattern."""
        config = self.config
        groups = [group for group in self.groups if len(group.instances) >= config.pattern.min_instance_count]
        if not groups:
            return
        surface = SurfaceQuery(self.split.welded_mesh.select_faces(np.flatnonzero(self.is_available)))
        for group in sorted(groups, key=lambda group: -len(group.instances))[: config.max_completed_groups]:
            if group in self.groups and group.axes is None:
                self._complete_pattern(group, surface)

    def _match_equal_segments(self, segments: list[Component]) -> None:
        if not self._is_improvement(segments, np.zeros(0, np.int64)):
            return
        best: InstanceGroup | None = None
        for prototype in sorted(segments, key=lambda segment: -len(segment.faces))[: self.config.max_prototype_count]:
            group = InstanceGroup.from_component(prototype)
            for target in segments:
                if target is not prototype and (
                    fit := register_surfaces(
                        prototype.surface,
                        target.surface,
                        target.tolerance,
                        self.max_error,
                        self.grouping_config.surface,
                    )
                ):
                    self._add_within_chord_error(group, target, fit[0])
            if best is None or len(group.instances) > len(best.instances):
                best = group
            if len(best.instances) == len(segments):
                break
        if best and len(best.instances) >= self.config.min_instance_count:
            self._accept_if_improvement(best, self.split)

    def _match_sectors(self, band: Component, min_length: float) -> None:
        if not (symmetry := find_rotational_sectors(band, self.config.sectors)):
            return
        labels, rotations = symmetry
        instances = self._match_rotated_regions(band, labels, rotations)
        if len(instances) < len(rotations):
            # Where the spacing is uneven, whole sectors differ, but the teeth or grooves in them are still equal.
            patch_labels = label_largest_patches(band, rotations, self.config.chord.max_smooth_angle)
            instances = max(instances, self._match_rotated_regions(band, patch_labels, rotations), key=len)
        if 2 * len(instances) > len(rotations) and instances[0].component.length >= min_length:
            self._accept_if_improvement(InstanceGroup(instances), self.split)

    def _match_rotated_regions(self, band: Component, labels: IntArray, rotations: FloatArray) -> list[MatchedInstance]:
        """Match the regions of `band` with (F,) `labels` from 0 to N - 1, which the N `rotations` relate."""
        regions = self._extract_components(self.split, band.faces[labels >= 0], labels[labels >= 0])
        if len(regions) != len(rotations):
            return []
        # The most common tessellation is the prototype, so that a region with a hole or a mark is not.
        first = int(count_label_occurrences(np.array([len(region.faces) for region in regions])).argmax())
        group = InstanceGroup.from_component(regions[first])
        for step in range(1, len(regions)):
            target = regions[(first + step) % len(regions)]
            pose = make_pivot_transforms(rotations[step, :3, :3], group.prototype.surface.center, target.surface.center)
            self._add_within_chord_error(group, target, pose)
        return group.instances

    def _complete_pattern(self, group: InstanceGroup, surface: SurfaceQuery) -> None:
        config = self.config.pattern
        split = self.split
        extended = replace(group, instances=list(group.instances))
        is_splittable = self.is_available.copy()
        if (appearances := split.original.corner_appearances) is not None:
            is_splittable &= np.ptp(appearances.reshape(-1, 3), axis=1) == 0
        for other in self.groups:
            if len(other.instances) >= len(group.instances):
                is_splittable[split.parent_faces[other.faces]] = False
        previous_count = 0
        while previous_count < len(extended.instances) < len(group.instances) + config.max_pose_count:
            previous_count = len(extended.instances)
            for pose in propose_pattern_poses(extended, surface, config):
                candidate_split, faces = cut_out_instance(split, group.prototype, pose, is_splittable, config)
                faces = faces[self.is_available[candidate_split.parent_faces[faces]]]
                if self._add_at_pose(extended, candidate_split, faces, pose):
                    split = candidate_split
        if len(extended.instances) > len(group.instances):
            self._accept_if_improvement(extended, split)

    def _add_at_pose(self, group: InstanceGroup, split: SplitMesh, faces: IntArray, pose: FloatArray) -> bool:
        """Add `faces` as an instance if the prototype at the world-space `pose` reproduces them."""
        objects = split.original.face_objects
        if not len(faces) or np.isin(faces, group.faces).any():
            return False
        if objects is not None and np.ptp(objects[split.parent_faces[faces]]):
            return False
        (target,) = self._extract_components(split, faces, np.zeros_like(faces))
        matrix = make_affine(np.eye(3), -target.center) @ pose
        error = compute_hausdorff_distance(group.prototype.surface, target.surface, matrix)
        if error > target.tolerance:
            return False
        return absorb_group(group, InstanceGroup.from_component(target), matrix, error, False, self.grouping_config)

    def _add_within_chord_error(self, group: InstanceGroup, target: Component, initial_pose: FloatArray) -> None:
        fit = match_within_chord_error(group.prototype, target, initial_pose, self.config.chord)
        if fit and fit[1] <= self.max_error:
            matrix, error = fit
            other = InstanceGroup.from_component(replace(target, tolerance=max(target.tolerance, error)))
            absorb_group(group, other, matrix, error, False, self.grouping_config)

    def _extract_components(self, split: SplitMesh, faces: IntArray, labels: IntArray) -> list[Component]:
        return extract_components(split.make_source(), split.welded_mesh, faces, labels, self.tolerance)

    def _find_overlapping_groups(self, faces: IntArray) -> list[InstanceGroup]:
        return [group for group in self.groups if np.isin(group.faces, faces, kind="table").any()]

    def _is_improvement(self, components: list[Component], split_faces: IntArray) -> bool:
        """Return whether linking `components` outweighs the groups that they or the `split_faces` invalidate."""
        replaced = self._find_overlapping_groups(np.concatenate([split_faces, *(item.faces for item in components)]))
        link_count = sum(len(group.instances) - 1 for group in replaced)
        area = sum(len(group.instances) * group.prototype.surface.area for group in replaced)
        new_area = len(components) * components[0].surface.area
        return len(components) - 1 > link_count and new_area >= self.config.min_replaced_area_ratio * area

    def _accept_if_improvement(self, group: InstanceGroup, split: SplitMesh) -> None:
        previous = self.split.welded_mesh.triangles
        split_faces = np.flatnonzero((split.welded_mesh.triangles[: len(previous)] != previous).any(1))
        if self._is_improvement([instance.component for instance in group.instances], split_faces):
            replaced = self._find_overlapping_groups(np.concatenate([split_faces, group.faces]))
            self.groups = [other for other in self.groups if other not in replaced] + [group]
            self.split = split
