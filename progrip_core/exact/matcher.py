"""The stages of exact instance matching on one source, and the state that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.exact.anisotropic_match import AnisotropicMatchConfig, merge_groups_by_anisotropic_scale
from progrip_core.exact.assemblies import AssemblyConfig
from progrip_core.exact.components import Component, InstanceGroup, extract_components
from progrip_core.exact.crease_segments import CreaseSegments, SegmentConfig
from progrip_core.exact.grouping import GroupingConfig, group_by_topology, merge_groups_by_surface
from progrip_core.exact.near_misses import NearMissConfig, NearMissMatch, find_near_misses
from progrip_core.exact.result_builder import build_group_result, build_remainder, merge_results
from progrip_core.exact.split_mesh import SplitMesh
from progrip_core.exact.surface_symmetry import SurfaceSymmetryConfig, SurfaceSymmetrySearch
from progrip_core.exact.template_search import TemplateMatcher
from progrip_core.exact.tolerance import Tolerance, ToleranceConfig
from progrip_core.exact.welded import WeldedConfig, compute_region_tolerance, label_repeated_regions
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.labels import count_label_occurrences, group_indices, relabel_consecutive
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.topology import label_face_components, label_manifold_shells, weld_vertices
from progrip_core.result import Result, Source
from progrip_core.settings import Settings

StageProgressCallback = Callable[[float], None]  # Receives the completed fraction of one stage.


@dataclass(frozen=True)
class ExactConfig:
    """Thresholds of exact matching, with those of each of its stages."""

    min_shell_faces: int = 4  # Fewer faces attached at a vertex are a fragment of their component.
    # A component that reaches both limits cannot have a second instance, and is expensive to measure.
    dominant_face_count: int = 100_000
    dominant_face_fraction: float = 0.99
    tolerance: ToleranceConfig = field(default_factory=ToleranceConfig)
    grouping: GroupingConfig = field(default_factory=GroupingConfig)
    anisotropic: AnisotropicMatchConfig = field(default_factory=AnisotropicMatchConfig)
    near_miss: NearMissConfig = field(default_factory=NearMissConfig)
    segments: SegmentConfig = field(default_factory=SegmentConfig)
    welded: WeldedConfig = field(default_factory=WeldedConfig)
    symmetry: SurfaceSymmetryConfig = field(default_factory=SurfaceSymmetryConfig)
    assembly: AssemblyConfig = field(default_factory=AssemblyConfig)


DEFAULT_EXACT_CONFIG = ExactConfig()


def _ignore_progress(fraction: float) -> None:
    pass


class ExactMatcher:
    """Assigns the faces of a source to instance groups. Call the stages in order, then `build_result`.

    Attributes:
        mesh: The source mesh, as float64 and int64.
        welded_mesh: The same faces, with the coincident vertices of each object merged.
        face_objects: (F,) consecutive object index of each face.
        face_components: (F,) connected component label of each face.
        groups: The parts found so far.
        singletons: Whole components without a second instance.
        is_unassigned: (F,) whether the face belongs to no part.
        is_delegated: (F,) whether another method's result covers the face.
        split: Set if the last stage split faces. `groups`, `face_objects` and `is_unassigned` then index its faces.
    """

    def __init__(self, source: Source, settings: Settings, config: ExactConfig = DEFAULT_EXACT_CONFIG) -> None:
        """Weld `source` and label its connected components."""
        vertices = np.ascontiguousarray(source.mesh.vertices, np.float64)
        corners = np.asarray(source.mesh.corners, np.int64)
        face_sizes = np.asarray(source.mesh.face_sizes, np.int64)
        self.mesh = Mesh(vertices, corners, face_sizes, source.mesh.tessellation)
        self.source = replace(source, mesh=self.mesh)
        self.settings = settings
        self.config = config
        used_vertices = vertices[np.bincount(corners, minlength=len(vertices)) > 0]
        self.tolerance = Tolerance(float(np.ptp(used_vertices, axis=0).max()), settings.tolerance, config.tolerance)
        self.min_part_length = settings.smallest_part / 100 * self.tolerance.model_size
        objects = source.face_objects
        self.face_objects = np.zeros(len(face_sizes), np.int64) if objects is None else relabel_consecutive(objects)
        self.welded_mesh = weld_vertices(self.mesh, self.face_objects, self.tolerance.length)
        self.face_components = label_face_components(self.welded_mesh, self.face_objects)
        self.groups: list[InstanceGroup] = []
        self.singletons: list[InstanceGroup] = []
        self.near_misses: list[NearMissMatch] = []
        self.is_unassigned = np.ones(len(face_sizes), bool)
        self.is_delegated = ~self.is_unassigned
        self.split: SplitMesh | None = None

    @cached_property
    def compact_mesh(self) -> Mesh:
        """The welded mesh without unused vertices."""
        return self.welded_mesh.select_faces(np.arange(len(self.face_components)))

    def extract_welded_mesh(self, faces: IntArray) -> Mesh:
        """Return the welded mesh of ascending `faces`. All faces give `compact_mesh`, which shares its caches."""
        return self.compact_mesh if len(faces) == len(self.face_components) else self.welded_mesh.select_faces(faces)

    def match_loose_components(self, report_progress: StageProgressCallback) -> None:
        """Match whole components, then the manifold shells within the unmatched components."""
        components = self._extract_components(np.arange(len(self.face_components)), self.face_components)
        self.singletons = self._assign_components(components, report_progress)
        faces = np.flatnonzero(self.is_unassigned)
        if not len(faces):
            return
        labels = label_manifold_shells(self.mesh, self.welded_mesh, faces)
        shell_sizes = count_label_occurrences(labels)
        component_sizes = count_label_occurrences(self.face_components)[faces]
        is_shell = (shell_sizes < component_sizes) & (shell_sizes >= self.config.min_shell_faces)
        self._assign_components(self._extract_components(faces[is_shell], labels[is_shell]))

    def find_near_misses(self) -> None:
        """Record the unmatched components that nearly match a part or one another."""
        self.near_misses = self._match_near_misses(self.singletons)

    def select_unexplained_faces(self, faces: IntArray) -> IntArray:
        """Return the `faces` that are neither assigned nor in a near miss of a part with exact instances."""
        is_unexplained = self.is_unassigned.copy()
        for match in self.near_misses:
            if len(match.group.instances) > 1:
                is_unexplained[match.component.faces] = False
        return faces[is_unexplained[faces]]

    def match_welded_regions(self, faces: IntArray, report_progress: StageProgressCallback) -> None:
        """Match repeated regions among the unassigned `faces`. Near misses and their prototypes stay whole."""
        is_protected = np.zeros_like(self.is_unassigned)
        for match in self.near_misses:
            is_protected[match.group.prototype.faces] = True
            is_protected[match.component.faces] = True
        faces = faces[~is_protected[faces]]
        if not len(faces):
            return
        loose_groups = set(self.groups)
        graph = FaceGraph(self.extract_welded_mesh(faces))
        segments = CreaseSegments(graph, self.face_components[faces], self.config.segments)
        sharp_labels, fallback_labels = segments.propose_instances()
        self._assign_regions(faces, sharp_labels)
        pairs = [group for group in self.groups if len(group.instances) == 2 and group not in loose_groups]
        self._match_protrusions(faces, graph, pairs, report_progress)
        self._assign_regions(faces, fallback_labels)
        is_triangle_mesh = (self.mesh.face_sizes == 3).all()
        if is_triangle_mesh and len(self.face_components) <= self.config.symmetry.max_face_count:
            self._match_surface_symmetry(faces, loose_groups)

    def separate_components(self, faces: IntArray) -> None:
        """Make each connected component of the unassigned `faces` a part with one instance."""
        for component in self._extract_components(faces, self.face_components[faces]):
            self.groups.append(InstanceGroup.from_component(component))
            self.is_unassigned[component.faces] = False

    def match_selected_faces(self, faces: IntArray) -> None:
        """Make `faces` the prototype of the only part, with instances among welded regions and whole components.

        Raises:
            ProgripError: If `faces` span several objects or have no area.
        """
        if (object_count := len(np.unique(self.face_objects[faces]))) > 1:
            raise ProgripError(f"Select faces of one object only: the selected faces span {object_count} objects")
        prototype = extract_components(self.source, self.welded_mesh, faces, np.zeros_like(faces), self.tolerance)[0]
        if not prototype.surface.area:
            raise ProgripError(f"The selected faces have no area ({len(faces)} selected)")
        template_matcher = TemplateMatcher(FaceGraph(self.welded_mesh), self.face_objects, self.config.welded.template)
        tolerance = compute_region_tolerance(self.welded_mesh, faces, self.tolerance)
        regions, _ = template_matcher.find_matches(faces, tolerance)
        labels = np.full(len(self.face_components), -1, np.int64)
        for label, region in enumerate(regions):  # Label 0 is the selection itself.
            labels[region] = label
        is_uncut = ~np.isin(self.face_components, self.face_components[labels >= 0])
        labels[is_uncut] = self.face_components[is_uncut] + labels.max() + 1
        group = InstanceGroup.from_component(prototype, is_user_selected=True)
        candidates = self._extract_components(np.flatnonzero(labels > 0), labels[labels > 0])
        self._group_components([group], candidates, _ignore_progress)
        self.groups = [group]
        self.is_unassigned[group.faces] = False

    def get_unassigned_faces(self) -> list[IntArray]:
        """Return the unassigned face indices of each object that has any."""
        faces = np.flatnonzero(self.is_unassigned)
        return [faces[indices] for indices in group_indices(self.face_objects[faces])]

    def delegate_faces(self, faces: IntArray, find_parts: Callable[[Source], Result]) -> Result:
        """Let another method cover unassigned faces.

        Args:
            faces: (N,) ascending face indices of one object. They become assigned unless no part is found.
            find_parts: Receives those faces as a welded source.

        Returns:
            The method's result, converted to the face and corner indices of the whole source.
        """
        corners = self.mesh.get_face_corners(faces).astype(np.int32)  # Correspondences store three per corner.
        result = find_parts(self.source.select_faces(faces, self.extract_welded_mesh(faces)))
        self.is_delegated[faces] = bool(result.built)
        self.is_unassigned &= ~self.is_delegated
        meshed_parts = []
        for meshed_part in result.built:
            correspondences = [local.map_indices(faces, corners) for local in meshed_part.origins]
            meshed_parts.append(replace(meshed_part, origins=correspondences))
        near_misses = [replace(near_miss, faces=faces[near_miss.faces]) for near_miss in result.near_misses]
        return replace(result, built=meshed_parts, near_misses=near_misses)

    def build_result(self, delegated_results: Sequence[Result] = ()) -> Result:
        """Return the matched parts, then those of `delegated_results`, then the remainder of each object."""
        near_misses = [match for match in self.near_misses if self._is_unassigned(match.component)]
        for match in near_misses:
            if self._is_unassigned(match.group.prototype):  # A near miss needs a part to be linked to.
                self.groups.append(match.group)
                self.is_unassigned[match.group.prototype.faces] = False
        mesh = self.split.mesh if self.split else self.mesh
        result = build_group_result(mesh, self.groups, near_misses, self.tolerance.length, self.config.assembly)
        remainders = [build_remainder(mesh, faces) for faces in self.get_unassigned_faces()]
        if self.split:
            result = replace(result, built=[self.split.restore_correspondences(part) for part in result.built])
            remainders = [self.split.restore_correspondences(part) for part in remainders]
        return merge_results(result, delegated_results, remainders)

    def _match_protrusions(
        self, faces: IntArray, graph: FaceGraph, pairs: list[InstanceGroup], report_progress: StageProgressCallback
    ) -> None:
        """Search the unassigned `faces`, whose graph is `graph`, and the `pairs`, which a larger group may replace."""
        face_pairs = np.full(len(self.is_unassigned), -1, np.int64)
        for index, pair in enumerate(pairs):
            face_pairs[pair.faces] = index
        is_searched = self.is_unassigned | (face_pairs >= 0)
        if not is_searched[faces].all():
            faces = faces[is_searched[faces]]
            if not len(faces):
                return
            graph = FaceGraph(self.extract_welded_mesh(faces))
        labels = label_repeated_regions(
            graph, self.face_objects[faces], face_pairs[faces], self.tolerance, report_progress, self.config.welded
        )
        replaced = {pairs[index] for index in np.unique(face_pairs[faces[labels >= 0]]) if index >= 0}
        self.groups = [group for group in self.groups if group not in replaced]
        for pair in replaced:
            self.is_unassigned[pair.faces] = True
        previous_singletons = set(self.singletons)
        unmatched = self._assign_regions(faces, labels)
        matches = self._match_near_misses([group for group in unmatched if group not in previous_singletons])
        self.near_misses += [match for match in matches if len(match.group.instances) > 1]

    def _assign_regions(self, faces: IntArray, labels: IntArray) -> list[InstanceGroup]:
        """Group the wholly unassigned regions of `faces` with non-negative `labels`; return the unmatched groups."""
        is_included = (labels >= 0) & ~np.isin(labels, labels[~self.is_unassigned[faces]])
        return self._assign_components(self._extract_components(faces[is_included], labels[is_included]))

    def _match_surface_symmetry(self, faces: IntArray, loose_groups: set[InstanceGroup]) -> None:
        """Improve on the welded groups within `faces`. Groups with an instance elsewhere stay as they are."""
        is_available = np.zeros_like(self.is_unassigned)
        is_available[faces] = True
        fixed_groups = [group for group in self.groups if group in loose_groups or not is_available[group.faces].all()]
        for group in fixed_groups:
            is_available[group.faces] = False
        if not is_available.any():
            return
        welded_groups = [group for group in self.groups if is_available[group.prototype.faces[0]]]
        split = SplitMesh(self.source, self.mesh, self.welded_mesh, np.arange(len(is_available), dtype=np.int64))
        config = self.config
        search = SurfaceSymmetrySearch(
            split, welded_groups, is_available, self.tolerance, config.symmetry, config.grouping
        )
        search.match_segments(self.min_part_length)
        search.complete_patterns()

        parent_faces = search.split.parent_faces
        self.groups = sorted(fixed_groups + search.groups, key=lambda group: -group.prototype.radius)
        self.face_objects = self.face_objects[parent_faces]
        self.is_unassigned = (self.is_unassigned | is_available)[parent_faces]
        for group in search.groups:
            self.is_unassigned[group.faces] = False
        self.split = None if search.split is split else search.split
        replaced_groups = set(welded_groups) - set(search.groups)
        is_split = np.bincount(parent_faces) > 1
        self.near_misses = [
            match
            for match in self.near_misses
            if match.group not in replaced_groups and not is_split[match.component.faces].any()
        ]

    def _is_unassigned(self, component: Component) -> bool:
        return bool(self.is_unassigned[component.faces].all())

    def _match_near_misses(self, singletons: list[InstanceGroup]) -> list[NearMissMatch]:
        return find_near_misses(self.groups, singletons, self.config.near_miss, self.config.grouping.surface)

    def _extract_components(self, faces: IntArray, labels: IntArray) -> list[Component]:
        """Return a component for each label, except a dominant one and those below `Settings.smallest_part`."""
        config = self.config
        max_face_count = max(config.dominant_face_count, config.dominant_face_fraction * len(self.face_components))
        is_included = count_label_occurrences(labels) < max_face_count
        components = extract_components(
            self.source, self.welded_mesh, faces[is_included], labels[is_included], self.tolerance
        )
        return [
            component for component in components if component.radius > 0 and component.length >= self.min_part_length
        ]

    def _assign_components(
        self, components: list[Component], report_progress: StageProgressCallback = _ignore_progress
    ) -> list[InstanceGroup]:
        """Group `components` with one another and the known groups; return the groups that stay unassigned."""
        if not components:
            return []
        groups = self._group_components(self.groups + self.singletons, components, report_progress)
        previous_groups = set(self.groups)
        self.groups = []
        self.is_unassigned = ~self.is_delegated
        # A component and a shell within it exclude each other, so the one with more faces is assigned first.
        for group in sorted(groups, key=lambda group: (group not in previous_groups, -len(group.prototype.faces))):
            instances = [instance for instance in group.instances if self._is_unassigned(instance.component)]
            if len(instances) > 1 and instances[0].component is group.prototype:
                group.instances = instances
                self.is_unassigned[group.faces] = False
                self.groups.append(group)
            else:
                del group.instances[1:]
        self.groups.sort(key=lambda group: -group.prototype.radius)
        self.singletons = [group for group in self.singletons if self._is_unassigned(group.prototype)]
        return [group for group in groups if self._is_unassigned(group.prototype)]

    def _group_components(
        self, known_groups: list[InstanceGroup], components: list[Component], report_progress: StageProgressCallback
    ) -> list[InstanceGroup]:
        config = self.config
        allow_flip = self.settings.inside_out and not self.source.culls_backfaces
        groups = group_by_topology(known_groups, components, report_progress, config.grouping)
        groups = merge_groups_by_surface(groups, set(known_groups), allow_flip, config.grouping)
        if self.settings.stretch:
            groups = merge_groups_by_anisotropic_scale(groups, config.anisotropic, config.grouping)
        return groups
