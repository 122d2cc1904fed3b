"""Segmentation of welded components into repeated regions, along existing edges.

1. Propose protrusions: regions with a large area for the length of their cut, grown from seed faces.
2. Use each as a template, and find the congruent regions of the mesh.
3. Select disjoint groups of congruent regions greedily, by the score that linking them would save.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from progrip_core.exact.protrusions import (
    ProtrusionConfig,
    compute_area_to_cut_ratio,
    compute_boundary_saddle_curvatures,
    find_protrusions,
    is_flat_region,
)
from progrip_core.exact.template_search import TemplateMatch, TemplateMatcher, TemplateSearchConfig
from progrip_core.exact.tolerance import EPSILON, Tolerance
from progrip_core.geometry.arrays import BoolArray, IntArray, compute_norms
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.labels import group_indices, relabel_consecutive
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.topology import label_face_components


@dataclass(frozen=True)
class WeldedConfig:
    """Thresholds of the search for repeated regions."""

    max_components: int = 8  # Only the largest that have saddles are searched, which bounds the time.
    total_seed_count: int = 36  # Divided among the components by linear size...
    min_seed_count: int = 3  # ...within these limits for each.
    max_seed_count: int = 16
    max_swept_faces: int = 2_000_000  # Faces times seeds; bounds the time spent on one dense component.
    min_saved_area_fraction: float = 0.004  # Of the component; a smaller saving does not justify more objects.
    duplicate_log_tolerance: float = 0.01  # Templates this close in score and area are instances of one another.
    similar_log_area: float = 0.35  # Templates this close in area form a size class...
    max_templates_per_size: int = 5  # ...which is capped, so that large templates leave room for small ones.
    max_verified_matches: int = 24  # More matches than this are no coincidence, and skip the curvature test.
    joint_curvature_scale: float = 0.5  # Relaxes a protrusion's minimum saddle curvature for a match's boundary.
    common_isoperimetric_scale: float = 0.25  # Tightens a protrusion's maximum ratio for a trimmed template.
    min_common_fraction: float = 0.5  # Of a template's area, where its instances differ near the boundary.
    max_common_score_ratio: float = 0.9  # A trimmed template ranks below the complete one.
    singleton_weight: float = 1e-3  # Ranks unrepeated regions last.
    min_subdivision_fraction: float = 0.2  # Of a group's area and total score, for a finer group to replace it.
    min_replaced_fraction: float = 0.4  # Of the area of known pairs, for a larger group to replace them.
    equal_log_area: float = 2e-3  # Leftover segments this close in area may be instances.
    protrusion: ProtrusionConfig = field(default_factory=ProtrusionConfig)
    template: TemplateSearchConfig = field(default_factory=TemplateSearchConfig)


class ScoredTemplate(NamedTuple):
    """A protrusion whose congruent regions are searched for."""

    score: float  # From `find_protrusions`; higher is more likely a part.
    faces: IntArray


class RegionGroup(NamedTuple):
    """Congruent regions of a mesh."""

    score: float  # Of one region.
    regions: list[IntArray]  # The face indices of each.

    def compute_total_score(self, config: WeldedConfig) -> float:
        """Return the score of all regions that linking would replace."""
        return self.score * max(len(self.regions) - 1, config.singleton_weight)


def label_repeated_regions(
    graph: FaceGraph,
    face_objects: IntArray,
    face_pairs: IntArray,
    tolerance: Tolerance,
    report_progress: Callable[[float], None],
    config: WeldedConfig,
) -> IntArray:
    """Find disjoint regions that are likely to be instances.

    Args:
        graph: The graph of a welded mesh.
        face_objects: (F,) object index of each face.
        face_pairs: (F,) index of the known pair of instances that has each face, or -1. Only a group of more regions,
            which covers much of a pair, may overlap it.
        tolerance: Tolerances of the model.
        report_progress: Receives the completed fraction.
        config: Search thresholds.

    Returns:
        (F,) a distinct label for each region, and -1 elsewhere.
    """
    mesh = graph.mesh
    components = _select_components(graph, face_objects, config)
    if not components:
        return np.full(graph.face_count, -1, np.int64)
    matcher = TemplateMatcher(graph, face_objects, config.template)
    weights = np.array([np.sqrt(graph.areas[faces].sum()) + EPSILON for faces in components])
    weights /= weights.sum()
    groups: list[RegionGroup] = []
    for faces, weight, progress in zip(components, weights, np.cumsum(weights) - weights, strict=True):
        seed_budget = min(config.total_seed_count * weight, config.max_swept_faces / len(faces))
        seed_count = int(np.clip(seed_budget, config.min_seed_count, config.max_seed_count))
        component_graph = graph if len(faces) == graph.face_count else FaceGraph(mesh.select_faces(faces))
        templates = []
        for score, mask in find_protrusions(component_graph, seed_count, config.protrusion):
            templates.append(ScoredTemplate(score, faces[mask]))
            report_progress(progress)
        for group in _match_templates(matcher, templates, seed_count, tolerance, config):
            saved_area = max(len(group.regions) - 1, 1) * graph.areas[group.regions[0]].sum()
            is_worthwhile = saved_area > config.min_saved_area_fraction * graph.areas[faces].sum()
            if is_worthwhile and _outweighs_pairs(graph, group, face_pairs, config):
                groups.append(group)
            report_progress(progress)
    return _select_regions(graph, groups, face_pairs >= 0, config)


def compute_region_tolerance(mesh: Mesh, faces: IntArray, tolerance: Tolerance) -> float:
    """Return the positive match tolerance of the region with these `faces`, in model units."""
    points = mesh.vertices[np.unique(mesh.corners[mesh.get_face_corners(faces)])]
    center = points.mean(0)
    variances = np.linalg.eigvalsh((points - center).T @ (points - center) / len(points)).clip(0)
    length = 2 * compute_norms(points - center).max()
    width = 2 * np.sqrt(variances[1])
    return float(tolerance.compute_match_tolerances(length, width, np.abs(center).max())) + EPSILON


def _select_components(graph: FaceGraph, face_objects: IntArray, config: WeldedConfig) -> list[IntArray]:
    """Return the faces of the largest components that have enough saddle curvature for a protrusion."""
    mesh = graph.mesh
    labels = relabel_consecutive(label_face_components(mesh, face_objects))
    vertex_labels = np.zeros(len(mesh.vertices), np.int64)
    vertex_labels[mesh.corners] = labels[mesh.corner_faces]
    areas = np.bincount(labels, graph.areas)
    saddle_curvatures = -np.bincount(vertex_labels, graph.angle_defects.clip(max=0), len(areas))
    eligible = np.flatnonzero((saddle_curvatures > config.protrusion.min_saddle_curvature) & (areas > 0))
    return [
        np.flatnonzero(labels == label) for label in eligible[np.argsort(-areas[eligible])[: config.max_components]]
    ]


def _outweighs_pairs(graph: FaceGraph, group: RegionGroup, face_pairs: IntArray, config: WeldedConfig) -> bool:
    """Return whether `group` overlaps no known pair, or has more links than those that it overlaps, and covers them."""
    faces = np.concatenate(group.regions)
    faces = faces[face_pairs[faces] >= 0]
    if not len(faces):
        return True
    pairs = np.unique(face_pairs[faces])
    pair_area = graph.areas[np.isin(face_pairs, pairs)].sum()
    return len(group.regions) - 1 > len(pairs) and graph.areas[faces].sum() > config.min_replaced_fraction * pair_area


def _match_templates(
    matcher: TemplateMatcher,
    templates: list[ScoredTemplate],
    max_searches: int,
    tolerance: Tolerance,
    config: WeldedConfig,
) -> Iterator[RegionGroup]:
    """Search for distinct templates, most slender first. The others yield groups of one region."""
    graph = matcher.face_graph

    def has_joint(faces: IntArray) -> bool:
        curvatures = compute_boundary_saddle_curvatures(graph, graph.make_face_mask(faces), config.protrusion)
        return curvatures.min() > config.protrusion.min_saddle_curvature * config.joint_curvature_scale

    def compute_cut_ratio(faces: IntArray) -> float:
        return compute_area_to_cut_ratio(graph, graph.make_face_mask(faces), config.protrusion)

    def compute_slenderness(template: ScoredTemplate) -> float:
        return template.score / np.sqrt(graph.areas[template.faces].sum())

    signatures = np.zeros((0, 2))  # The log score and log area of each template that has been searched for.
    for score, faces in sorted(templates, key=compute_slenderness, reverse=True):
        signature = np.log([score, graph.areas[faces].sum()])
        differences = np.abs(signatures - signature)
        is_duplicate = (differences < config.duplicate_log_tolerance).all(1).any()
        is_size_class_full = (differences[:, 1] < config.similar_log_area).sum() >= config.max_templates_per_size
        if len(signatures) >= max_searches or is_duplicate or is_size_class_full:
            yield RegionGroup(score, [faces])
            continue
        signatures = np.vstack([signatures, signature])
        region_tolerance = compute_region_tolerance(graph.mesh, faces, tolerance)
        regions, partial_matches = matcher.find_matches(faces, region_tolerance)
        if len(regions) <= config.max_verified_matches:  # The middle of a bar may match without being a protrusion.
            regions = [faces, *filter(has_joint, regions[1:])]
        yield RegionGroup(score, regions)

        if partial_matches and (common_faces := _find_common_region(graph, faces, partial_matches, config)) is not None:
            score_ratio = min(compute_cut_ratio(common_faces) / compute_cut_ratio(faces), config.max_common_score_ratio)
            common_regions, _ = matcher.find_matches(common_faces, region_tolerance)
            if len(common_regions) > len(regions):
                yield RegionGroup(score * score_ratio, common_regions)


def _find_common_region(
    graph: FaceGraph, template: IntArray, partial_matches: list[TemplateMatch], config: WeldedConfig
) -> IntArray | None:
    """Return the best protrusion among the template faces that its partial matches also have."""
    protrusion = config.protrusion
    areas = graph.areas[template]
    min_area = config.min_common_fraction * areas.sum()
    is_common = np.ones(len(template), bool)
    for match in partial_matches:
        if areas @ (is_common & match.is_face_matched) > min_area:
            is_common &= match.is_face_matched
    if is_common.all():
        return None
    mask = graph.make_face_mask(template[is_common])
    labels = graph.label_regions(mask[graph.adjacent_faces].all(0))
    mask = labels == np.bincount(labels, graph.areas * mask).argmax()
    if mask.sum() <= protrusion.max_min_cut_faces:
        seed = int((graph.areas * mask).argmax())
        mask = graph.find_min_cut_region(seed, mask, 1 / compute_area_to_cut_ratio(graph, mask, protrusion))
    area = graph.areas[mask].sum()
    if mask.sum() < protrusion.min_face_count or area <= min_area:
        return None
    isoperimetric_ratio = area / compute_area_to_cut_ratio(graph, mask, protrusion) ** 2
    max_ratio = protrusion.max_isoperimetric_ratio * config.common_isoperimetric_scale
    return np.flatnonzero(mask) if isoperimetric_ratio < max_ratio else None


def _select_regions(
    graph: FaceGraph, groups: list[RegionGroup], is_paired: BoolArray, config: WeldedConfig
) -> IntArray:
    """Label groups greedily by total score, discarding the regions that overlap earlier ones.

    Groups of one region come last. They may still match another region's surface, or be a near miss.
    """
    labels = np.full(graph.face_count, -1, np.int64)
    while groups:
        best = max(groups, key=lambda group: group.compute_total_score(config))
        best = _find_finer_group(graph, best, groups, config) or best
        for faces in best.regions:
            labels[faces] = faces[0]
        if len(best.regions) > 1:
            for faces in _find_equal_area_segments(graph, (labels >= 0) | is_paired, config):
                labels[faces] = faces[0]
        groups = [
            RegionGroup(score, [faces for faces in regions if labels[faces].max() < 0]) for score, regions in groups
        ]
        groups = [group for group in groups if group.regions]
    return labels


def _find_finer_group(
    graph: FaceGraph, group: RegionGroup, candidates: list[RegionGroup], config: WeldedConfig
) -> RegionGroup | None:
    """Return a group of more regions that lie within those of `group`: a ladder's rungs rather than its halves."""
    mask = graph.make_face_mask(group.regions[0])
    min_area = config.min_subdivision_fraction * graph.areas[group.regions[0]].sum()
    is_pair = len(group.regions) == 2  # Often just the mirror symmetry of the model, so any score outweighs it.
    min_score = 0 if is_pair else config.min_subdivision_fraction * group.compute_total_score(config)

    def is_subdivision(candidate: RegionGroup) -> bool:
        if not len(candidate.regions) > len(group.regions) > 1 or candidate.compute_total_score(config) <= min_score:
            return False
        contained_count = sum(mask[faces].all() for faces in candidate.regions)
        return bool(contained_count * graph.areas[candidate.regions[0]].sum() > min_area)

    subdivisions = [candidate for candidate in candidates if is_subdivision(candidate)]
    return max(subdivisions, key=lambda candidate: candidate.compute_total_score(config)) if subdivisions else None


def _find_equal_area_segments(graph: FaceGraph, is_assigned: BoolArray, config: WeldedConfig) -> list[IntArray]:
    """Return segments that the cuts disconnected and that pair up by area: a ladder's rails without the rungs."""
    labels = graph.label_regions(~is_assigned[graph.adjacent_faces].any(0))
    boundary_faces = graph.adjacent_faces[:, graph.find_cut_edges(is_assigned)]
    segments = np.unique(labels[boundary_faces[~is_assigned[boundary_faces]]])
    areas = np.bincount(labels, graph.areas)
    is_large = areas[segments] > config.min_saved_area_fraction * graph.areas[is_assigned].sum()
    segments = segments[is_large & (np.bincount(labels)[segments] > config.protrusion.min_face_count)]
    segments = segments[np.argsort(areas[segments])]
    pair_starts = np.flatnonzero(np.diff(np.log(areas[segments])) < config.equal_log_area)
    faces = np.flatnonzero(np.isin(labels, segments[np.union1d(pair_starts, pair_starts + 1)]))
    regions = [faces[indices] for indices in group_indices(labels[faces])]
    return [region for region in regions if not is_flat_region(graph, region, config.protrusion)]
