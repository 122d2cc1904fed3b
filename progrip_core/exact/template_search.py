"""Partial matching: the occurrences of a template face set within a welded surface."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, select_quasirandom_indices
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.labels import hash_rows
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.registration import fit_weighted_procrustes
from progrip_core.geometry.transforms import (
    get_determinant_signs,
    inverse_transform_points,
    make_affine,
    make_orthonormal_frame,
    transform_points,
)

OBJECT_SEPARATION = 10.0  # Mesh sizes between objects along the fourth coordinate of the k-d tree.
QUANTIZATION_OFFSET = 0.123  # Keeps round coordinates away from cell boundaries.
MIN_FRAME_DETERMINANT = 0.5  # A frame's determinant is 1 in magnitude, or 0 on a degenerate face.


@dataclass(frozen=True)
class TemplateSearchConfig:
    """Thresholds of the template search. An anchor is a template halfedge that is aligned with similar halfedges."""

    anchor_count: int = 3  # Several, since an instance may lack one.
    max_anchor_candidates: int = 100_000  # Bounds the cost on a large template.
    boundary_anchor_weight: float = 0.01  # Boundary edges depend on the surroundings.
    sharp_anchor_angle: float = 0.5  # Radians; an edge this sharp exists in any triangulation.
    flat_anchor_weight: float = 0.02  # Lets flat edges serve where there are no others.
    dihedral_tolerance: float = 0.12  # Radians; allows for noise in the normals of small faces.
    max_poses_per_anchor: int = 2000  # Regular meshes have very many similar edges.
    max_screened_poses: int = 1500  # Bounds the cost of later screening rounds.
    coarse_radius_fraction: float = 0.02  # Of the template's size; a pose from one edge is approximate.
    medium_radius_factor: float = 3  # Of the tolerance; applies after one refit.
    probe_counts: tuple[int, int, int, int] = (6, 16, 16, 32)  # Per screening round; cheap rounds come first.
    surface_probe_count: int = 8  # Vertices, and as many face centers, that rank the screened poses.
    refit_distance_factor: float = 0.1  # Of the tolerance; a pose is refitted if probes are farther off...
    refit_probe_fraction: float = 0.2  # ...and make up more than this fraction.
    min_overlap_fraction: float = 0.5  # Of the template's area or probes; less is no occurrence.
    min_vertex_fraction: float = 0.7  # With this many vertices matched, the rest may lie anywhere on the surface.
    max_failures: int = 8  # Poses come best first...
    failures_per_match: int = 4  # ...and each match justifies a longer search.
    query_epsilon: float = 0.5  # Relative error of nearest neighbors; exact queries are slow on fine meshes.


@dataclass(frozen=True, eq=False)
class TemplateMatch:
    """The overlap of a posed template with the mesh."""

    faces: IntArray  # The mesh faces that the template covers.
    is_face_matched: BoolArray  # For each template face, whether it lies on the mesh.


class TemplateMatcher:
    """Finds rigid and mirrored occurrences of face sets in one welded mesh."""

    def __init__(self, face_graph: FaceGraph, face_objects: IntArray, config: TemplateSearchConfig) -> None:
        """Index the mesh of `face_graph`. No match spans two of the (F,) `face_objects`, even where they overlap."""
        mesh = face_graph.mesh
        self.face_graph = face_graph
        self.mesh = mesh
        self.config = config
        self.face_offsets = face_objects * OBJECT_SEPARATION * mesh.size

    @cached_property
    def vertex_tree(self) -> KDTree:
        """A k-d tree of the vertices, with their object's offset as the fourth coordinate."""
        vertex_offsets = np.zeros(len(self.mesh.vertices))
        vertex_offsets[self.mesh.corners] = self.face_offsets[self.mesh.corner_faces]
        return KDTree(np.column_stack([self.mesh.vertices, vertex_offsets]), balanced_tree=False)

    @cached_property
    def surface(self) -> SurfaceQuery:
        """Closest-point queries of the mesh."""
        return SurfaceQuery(self.mesh)

    @cached_property
    def sorted_halfedges(self) -> IntArray:
        """(C,) halfedges in ascending order of length."""
        return np.argsort(self.face_graph.halfedge_lengths)

    @cached_property
    def sorted_lengths(self) -> FloatArray:
        """(C,) lengths of `sorted_halfedges`."""
        return self.face_graph.halfedge_lengths[self.sorted_halfedges]

    def find_matches(self, faces: IntArray, tolerance: float) -> tuple[list[IntArray], list[TemplateMatch]]:
        """Find the occurrences of a template.

        Args:
            faces: (N,) face indices of the template.
            tolerance: Largest deviation, in model units.

        Returns:
            The disjoint face sets of the complete occurrences, starting with `faces`, and the partial occurrences.
        """
        config = self.config
        template = SurfaceQuery(self.mesh.select_faces(faces))
        areas = self.face_graph.areas[faces]
        complete = [faces]
        partial = []
        failure_count = 0
        in_complete_match = self.face_graph.make_face_mask(faces)
        in_any_match = in_complete_match.copy()
        poses = self._propose_poses(faces, template.mesh, tolerance)
        for matrix, anchor_face, may_be_complete in zip(*poses, strict=True):
            if in_complete_match[anchor_face] or (in_any_match[anchor_face] and not may_be_complete):
                continue
            match = self._verify_pose(template, matrix, self.face_offsets[anchor_face], tolerance)
            if match.is_face_matched.all() and len(match.faces) and not in_complete_match[match.faces].any():
                complete.append(match.faces)
                in_complete_match[match.faces] = True
                in_any_match[match.faces] = True
                continue
            has_overlap = areas @ match.is_face_matched > config.min_overlap_fraction * areas.sum()
            if has_overlap and not in_any_match[match.faces].any():
                partial.append(match)
                in_any_match[match.faces] = True
            failure_count += 1
            if failure_count > config.max_failures + config.failures_per_match * (len(complete) - 1):
                break
        return complete, [match for match in partial if not in_complete_match[match.faces].any()]

    def _query_vertices(
        self, points: FloatArray, object_offsets: FloatArray, radius: float, epsilon: float = 0
    ) -> tuple[FloatArray, IntArray]:
        """For (N, V, 3) points and (N,) object offsets, return distances clipped to `radius`, and vertex indices."""
        offsets = np.broadcast_to(object_offsets[:, None, None], (*points.shape[:2], 1))
        queries = np.concatenate([points, offsets], axis=2)
        distances, nearest = self.vertex_tree.query(queries, eps=epsilon, distance_upper_bound=radius * (1 + epsilon))
        return distances.clip(max=radius), nearest.clip(max=len(self.mesh.vertices) - 1)

    def _propose_poses(
        self, faces: IntArray, template: Mesh, tolerance: float
    ) -> tuple[FloatArray, IntArray, BoolArray]:
        """Return (N, 4, 4) poses, best first; the face of each pose's anchor; and whether nearly all probes match."""
        config = self.config
        points = template.vertices
        alignments = [
            self._align_anchor(halfedge, is_boundary, tolerance)
            for halfedge, is_boundary in zip(*self._select_anchors(faces, tolerance), strict=True)
        ]
        matrices, anchor_faces = (np.concatenate(arrays) for arrays in zip(*alignments, strict=True))

        # Three posed vertices and the handedness identify a pose.
        posed_points = transform_points(matrices, points[np.arange(3) * len(points) // 3]).reshape(len(matrices), 9)
        cells = np.rint(posed_points / tolerance + QUANTIZATION_OFFSET).astype(np.int64)
        distinct = np.unique(hash_rows(*cells.T, get_determinant_signs(matrices)), return_index=True)[1]
        distinct = distinct[~np.isin(anchor_faces[distinct], faces)]
        matrices, anchor_faces, miss_fractions = self._screen_poses(
            template, matrices[distinct], anchor_faces[distinct], tolerance
        )

        # Vertices alone cannot tell a leg from the same leg upside down, and an instance may lack some of them.
        probe_vertices = points[select_quasirandom_indices(len(points), config.surface_probe_count)]
        probe_centers = template.face_centers[select_quasirandom_indices(len(faces), config.surface_probe_count)]
        may_be_complete = miss_fractions <= 1 - config.min_vertex_fraction
        may_be_complete[config.max_screened_poses // 2 :] = False
        probes = transform_points(matrices[may_be_complete], np.concatenate([probe_vertices, probe_centers]))
        off_surface_fractions = np.ones(len(matrices))
        off_surface_fractions[may_be_complete] = (self.surface.find_closest_points(probes)[0] > tolerance).mean(1)
        order = np.argsort(off_surface_fractions + miss_fractions, kind="stable")
        return matrices[order], anchor_faces[order], may_be_complete[order]

    def _screen_poses(
        self, template: Mesh, matrices: FloatArray, anchor_faces: IntArray, tolerance: float
    ) -> tuple[FloatArray, IntArray, FloatArray]:
        """Filter and refit poses coarse to fine; return them, their anchor faces and unmatched probe fractions."""
        config = self.config
        medium_radius = config.medium_radius_factor * tolerance
        coarse_radius = max(config.coarse_radius_fraction * template.size, medium_radius)
        rounds = ((coarse_radius, False), (coarse_radius, True), (medium_radius, True), (tolerance, False))
        distances = np.zeros((len(matrices), 0))
        for probe_count, (radius, should_refit) in zip(config.probe_counts, rounds, strict=True):
            probes = template.vertices[select_quasirandom_indices(len(template.vertices), probe_count)]
            distances, nearest = self._query_vertices(
                transform_points(matrices, probes), self.face_offsets[anchor_faces], radius, config.query_epsilon
            )
            kept = np.flatnonzero((distances < radius).mean(1) >= config.min_overlap_fraction)
            kept = kept[np.argsort(distances[kept].mean(1), kind="stable")[: config.max_screened_poses]]
            matrices = matrices[kept]
            anchor_faces = anchor_faces[kept]
            distances = distances[kept]
            is_inexact = (distances < radius) & (distances > config.refit_distance_factor * tolerance)
            needs_refit = is_inexact.mean(1) > config.refit_probe_fraction
            if should_refit and needs_refit.any():
                weights = (distances[needs_refit] < radius) / (distances[needs_refit] + tolerance) ** 2
                targets = self.mesh.vertices[nearest[kept[needs_refit]]]
                signs = get_determinant_signs(matrices[needs_refit])
                matrices[needs_refit] = fit_weighted_procrustes(probes, targets, signs, weights)
        return matrices, anchor_faces, (distances >= tolerance).mean(1)

    def _select_anchors(self, faces: IntArray, tolerance: float) -> tuple[IntArray, BoolArray]:
        """Return sharp template halfedges of rare lengths on large faces, and whether each is on the boundary."""
        config = self.config
        graph = self.face_graph
        halfedges = self.mesh.get_face_corners(faces)
        halfedges = halfedges[select_quasirandom_indices(len(halfedges), config.max_anchor_candidates)]
        lengths = graph.halfedge_lengths[halfedges]
        starts, ends = np.searchsorted(self.sorted_lengths, [lengths - 2 * tolerance, lengths + 2 * tolerance])
        is_boundary = np.isin(halfedges, graph.halfedge_pairs[:, graph.find_cut_edges(graph.make_face_mask(faces))])
        sharpness = np.abs(graph.dihedral_angles[halfedges]).clip(max=config.sharp_anchor_angle)
        reliability = np.where(is_boundary, config.boundary_anchor_weight, 1) * (sharpness + config.flat_anchor_weight)
        scores = reliability * np.sqrt(graph.areas[self.mesh.corner_faces[halfedges]]) / np.sqrt(ends - starts + 1)
        selected = []
        for _ in range(config.anchor_count):
            selected.append(scores.argmax())
            scores[np.abs(lengths - lengths[selected[-1]]) <= 2 * tolerance] = 0
        anchors = np.unique(selected)
        return halfedges[anchors], is_boundary[anchors]

    def _align_anchor(self, anchor: int, is_boundary: bool, tolerance: float) -> tuple[FloatArray, IntArray]:
        """Return (N, 4, 4) poses that map halfedge `anchor` onto similar halfedges, and the faces of those."""
        config = self.config
        graph = self.face_graph
        mesh = self.mesh
        length = graph.halfedge_lengths[anchor]
        start, end = np.searchsorted(self.sorted_lengths, length + np.array([-2, 2]) * tolerance)
        halfedges = self.sorted_halfedges[start:end]
        angle_errors = np.abs(graph.dihedral_angles[halfedges] - graph.dihedral_angles[anchor]) * (not is_boundary)
        is_similar = angle_errors < config.dihedral_tolerance
        halfedges = halfedges[is_similar]
        length_errors = np.abs(graph.halfedge_lengths[halfedges] - length)
        costs = angle_errors[is_similar] / config.dihedral_tolerance + length_errors / tolerance
        halfedges = np.concatenate([[anchor], halfedges[np.argsort(costs)[: config.max_poses_per_anchor]]])

        vectors = graph.get_halfedge_vectors(halfedges)
        faces = mesh.corner_faces[halfedges]
        frames = make_orthonormal_frame(vectors, graph.normals[faces])
        midpoints = mesh.vertices[mesh.corners[halfedges]] + vectors / 2
        linear = np.concatenate([frames, frames * [-1, 1, 1]]) @ frames[0].T  # A mirrored halfedge is reversed.
        is_valid = np.abs(np.linalg.det(linear)) > MIN_FRAME_DETERMINANT
        matrices = make_affine(linear, np.tile(midpoints, (2, 1)) - linear @ midpoints[0])
        return matrices[is_valid], np.tile(faces, 2)[is_valid]

    def _verify_pose(
        self, template: SurfaceQuery, matrix: FloatArray, object_offset: float, tolerance: float
    ) -> TemplateMatch:
        mesh = self.mesh
        points = transform_points(matrix, template.mesh.vertices)
        (distances,), (nearest,) = self._query_vertices(points[None], np.array([object_offset]), tolerance)
        is_on_mesh = distances < tolerance
        vertices = np.unique(nearest[is_on_mesh])
        if self.config.min_vertex_fraction <= is_on_mesh.mean() < 1:
            is_on_mesh[~is_on_mesh] = self.surface.find_closest_points(points[~is_on_mesh])[0] < tolerance
        is_face_matched = np.minimum.reduceat(is_on_mesh[template.mesh.corners], template.mesh.face_starts)
        faces, is_enclosed = self._find_incident_faces(vertices)
        if not is_face_matched.all():
            return TemplateMatch(faces[is_enclosed], is_face_matched)
        match = self._compare_surfaces(template.mesh, faces[is_enclosed], matrix, tolerance)
        if not match.is_face_matched.all() and template.area > 0:  # The instance may have additional vertices.
            neighbors = np.setdiff1d(mesh.corners[mesh.get_face_corners(faces)], vertices)
            local_points = inverse_transform_points(matrix, mesh.vertices[neighbors])
            extra_vertices = neighbors[template.find_closest_points(local_points)[0] < tolerance]
            if len(extra_vertices):
                faces, is_enclosed = self._find_incident_faces(np.concatenate([vertices, extra_vertices]))
                return self._compare_surfaces(template.mesh, faces[is_enclosed], matrix, tolerance)
        return match

    def _find_incident_faces(self, vertices: IntArray) -> tuple[IntArray, BoolArray]:
        """Return the faces incident to `vertices`, and whether each uses only those vertices."""
        faces, counts = np.unique(self.face_graph.vertex_faces[vertices].indices, return_counts=True)
        return faces, counts == self.mesh.face_sizes[faces]

    def _compare_surfaces(self, template: Mesh, faces: IntArray, matrix: FloatArray, tolerance: float) -> TemplateMatch:
        if not len(faces):
            return TemplateMatch(faces, np.zeros(len(template.face_sizes), bool))
        region = self.mesh.select_faces(faces)
        region = replace(region, vertices=inverse_transform_points(matrix, region.vertices))
        is_covered = self._find_faces_on_surface(region, template, tolerance)
        return TemplateMatch(faces[is_covered], self._find_faces_on_surface(template, region, tolerance))

    def _find_faces_on_surface(self, mesh: Mesh, target: Mesh, tolerance: float) -> BoolArray:
        """Return (F,) whether each face of `mesh`, whose vertices lie on `target`, lies on it entirely."""
        tree = KDTree(target.face_centers, balanced_tree=False)
        is_shared = tree.query(mesh.face_centers, eps=self.config.query_epsilon)[0] < tolerance
        if is_shared.all():
            return is_shared
        triangles = np.flatnonzero(~is_shared[mesh.triangle_faces])
        points = mesh.vertices[mesh.triangles[triangles]]
        probes = np.concatenate([(points + points[:, [1, 2, 0]]) / 2, points.mean(1, keepdims=True)], axis=1)
        is_off_surface = SurfaceQuery(target).find_closest_points(probes)[0].max(1) >= tolerance
        return np.bincount(mesh.triangle_faces[triangles], is_off_surface, len(is_shared)) == 0
