"""Candidate instances between the creases that a Boolean union or an extrusion leaves in a welded mesh.

The partition also cuts along a part's own creases. Segments are therefore merged again wherever their union repeats as
often as they do. Shapes are compared by their moments, which do not depend on the tessellation.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from progrip_core.exact.clustering import connect_adjacent_cells
from progrip_core.exact.crease_partition import (
    PartitionConfig,
    find_group_maxima,
    partition_at_creases,
    sum_over_borders,
)
from progrip_core.exact.tolerance import EPSILON
from progrip_core.geometry.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    apply_blockwise,
    compute_norms,
    cross,
    dot,
    normalize_vectors,
)
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.labels import count_label_occurrences, label_connected_components, relabel_consecutive
from progrip_core.geometry.proximity import SurfaceQuery

RAY_OFFSET = 1e-5  # Of the mesh size; starts a ray below its own face.


@dataclass(frozen=True)
class SegmentConfig:
    """Thresholds of merging and selecting segments."""

    shape_cell: float = 4e-3  # Relative; segments whose moments are in equal or adjacent cells have one shape.
    flat_projected_fraction: float = 0.95  # Of a segment's area; above this it is a patch, not a solid.
    min_area_fraction: float = 2e-4  # Of the component; a smaller segment is surface detail.
    min_total_area_fraction: float = 0.004  # Of the component, for all segments of one shape.
    sharp_angle: float = np.radians(50)  # Exceeds a chamfer's angle. Rounded joints are left to the protrusion search.
    min_sharp_fraction: float = 0.4  # Of a part's border. The shallower the part, the more of it must be sharp.
    max_blunt_projected_fraction: float = 0.5  # Excludes the strips of a fillet.
    max_finer_fraction: float = 0.5  # Segments that repeat more often than their union stay apart if they exceed this.
    max_sheet_thickness: float = 0.3  # Of the square root of a side's area.
    opposite_cosine: float = -0.999  # Between the normals of a sheet's two sides.
    max_axis_distance: float = 0.3  # Of a border's radius, for the centers of two coaxial segments.
    min_axial_offset: float = 0.1  # Of that radius, between the centers; a pane in its frame has none.
    partition: PartitionConfig = field(default_factory=PartitionConfig)


class _Segmentation:
    """Unions of the partition's segments, with their moments.

    Attributes:
        labels: (N,) consecutive union index of each segment of the partition.
        areas: (S,) area of each union.
        centers: (S, 3) area-weighted centroids.
        projected_fractions: (S,) length of the mean normal: 0 for a closed surface, and 1 for a plane.
        is_flat: (S,) whether nearly all normals are parallel.
        is_convex: (S,) whether the normals mostly point away from the centroid, unlike those of a recess.
    """

    def __init__(self, labels: IntArray, moments: FloatArray, config: SegmentConfig) -> None:
        self.labels = labels
        self.config = config
        self._moments = moments
        sums = np.column_stack([np.bincount(labels, row) for row in moments])
        self.areas = sums[:, 0] + EPSILON
        means = sums[:, 1:] / self.areas[:, None]
        mean_normals, self.centers, self._second_moments, plane_offsets = np.split(means, [3, 6, 15], axis=1)
        self.is_convex = plane_offsets[:, 0] > dot(mean_normals, self.centers)
        self.projected_fractions = compute_norms(mean_normals)
        self.is_flat = self.projected_fractions > config.flat_projected_fraction

    @cached_property
    def instance_counts(self) -> IntArray:
        """(S,) the number of unions that have each one's shape and size."""
        covariances = self._second_moments.reshape(-1, 3, 3) - self.centers[:, :, None] * self.centers[:, None]
        deviations = np.sqrt(np.linalg.eigvalsh(covariances).clip(0))
        radii = compute_norms(deviations) + EPSILON
        descriptors = np.column_stack([deviations / radii[:, None], np.log(radii), np.log(self.areas) / 2])
        pairs = connect_adjacent_cells(descriptors / self.config.shape_cell)
        return count_label_occurrences(label_connected_components(len(radii), *pairs.T))

    def merge_pairs(self, pairs: IntArray) -> "_Segmentation":
        """Merge the (2, P) `pairs` of unions."""
        merged = label_connected_components(len(self.areas), *pairs)
        return _Segmentation(merged[self.labels], self._moments, self.config)

    def merge_repeated_pairs(self, pairs: IntArray) -> "_Segmentation":
        """Merge the (2, P) `pairs` where the result repeats, unless much of it repeats more often."""
        if not pairs.size:
            return self
        merged = self.merge_pairs(pairs)
        parents = np.zeros(len(self.areas), np.int64)
        parents[self.labels] = merged.labels
        is_finer = ~self.is_flat & (self.instance_counts > merged.instance_counts[parents])
        is_accepted = np.bincount(parents, self.areas * is_finer) < self.config.max_finer_fraction * merged.areas
        is_accepted &= merged.instance_counts > 1
        labels = np.where(is_accepted[merged.labels], merged.labels, len(parents) + self.labels)
        return _Segmentation(relabel_consecutive(labels), self._moments, self.config)


class CreaseSegments:
    """Proposes the repeated segments of one welded mesh."""

    def __init__(self, graph: FaceGraph, face_components: IntArray, config: SegmentConfig) -> None:
        """Partition the mesh of `graph`, whose faces have the (F,) connected component labels `face_components`."""
        self.graph = graph
        self.config = config
        self.face_segments = partition_at_creases(graph, config.partition)
        edge_segments = self.face_segments[graph.adjacent_faces]
        self.border_edges = np.flatnonzero(edge_segments[0] != edge_segments[1])
        self.border_segments = edge_segments[:, self.border_edges]
        self.border_lengths = graph.halfedge_lengths[graph.halfedge_pairs[0, self.border_edges]]
        self.border_angles = graph.concave_angles[self.border_edges]
        components = relabel_consecutive(face_components)
        self.component_areas = np.zeros(self.face_segments.max() + 1)
        self.component_areas[self.face_segments] = np.bincount(components, graph.areas)[components]

    def propose_instances(self) -> tuple[IntArray, IntArray]:
        """Return two (F,) labelings of likely instances, with -1 elsewhere.

        The first has the merged segments with sharp borders. The second is a fallback: those with blunt borders, and
        the members of the others.
        """
        if not len(self.border_edges):
            return np.full_like(self.face_segments, -1), np.full_like(self.face_segments, -1)
        unmerged = _Segmentation(np.arange(len(self.component_areas)), self._compute_moments(), self.config)
        merged = unmerged.merge_repeated_pairs(self._find_flush_pairs())
        merged = merged.merge_pairs(self._find_sheet_sides(merged))
        merged = merged.merge_repeated_pairs(self._find_coaxial_pairs(merged))
        merged = merged.merge_repeated_pairs(self._find_detail_pairs(merged))
        is_sharp = self._select_repeated(merged, self.config.sharp_angle)[merged.labels]
        is_blunt = self._select_repeated(merged, self.config.partition.crease_angle)
        is_blunt = (is_blunt & (merged.projected_fractions < self.config.max_blunt_projected_fraction))[merged.labels]
        is_member = self._select_repeated(unmerged, self.config.sharp_angle)
        is_member &= count_label_occurrences(merged.labels) > 1
        fallback = np.where(is_member, len(merged.areas) + unmerged.labels, -1)
        fallback = np.where(is_blunt & ~is_sharp, merged.labels, fallback)
        return np.where(is_sharp, merged.labels, -1)[self.face_segments], fallback[self.face_segments]

    def _compute_moments(self) -> FloatArray:
        """Return (17, N) integrals over each segment: of 1, the normal n, the position p, p p^T, and p . n."""
        mesh = self.graph.mesh

        def integrate_positions(triangles: IntArray) -> FloatArray:
            corners = mesh.vertices.take(triangles, 0) - mesh.vertices[0]
            points = np.concatenate([corners, np.einsum("tcd->td", corners)[:, None]], axis=1)
            return np.column_stack([points[:, 3] / 3, (points.swapaxes(1, 2) @ points).reshape(-1, 9) / 12])

        areas = mesh.triangle_areas
        labels = self.face_segments[mesh.triangle_faces]
        means = apply_blockwise(integrate_positions, mesh.triangles)
        area_vectors = mesh.triangle_area_vectors * self.graph.orientation
        rows = [areas, *area_vectors.T, *(means.T * areas), dot(means[:, :3], area_vectors)]
        return np.array([np.bincount(labels, row) for row in rows])

    def _find_flush_pairs(self) -> IntArray:
        """Return the (2, P) segments that meet at an edge other than a crease."""
        return self.border_segments[:, self.border_angles <= self.config.partition.crease_angle]

    def _find_sheet_sides(self, segmentation: _Segmentation) -> IntArray:
        """Return the (2, P) flat unions that lie back to back, like the sides of a pane in its frame."""
        graph = self.graph
        labels = segmentation.labels[self.face_segments]
        flat_faces = np.flatnonzero(segmentation.is_flat[labels])
        if not len(flat_faces):
            return np.zeros((2, 0), np.int64)
        surface = SurfaceQuery(graph.mesh.select_faces(flat_faces))
        largest = find_group_maxima(labels[flat_faces], graph.areas[flat_faces])
        faces = flat_faces[largest]
        normals = graph.normals[faces] * graph.orientation
        origins = surface.mesh.face_centers[largest] - RAY_OFFSET * graph.mesh.size * normals
        triangles = surface.cast_rays(origins, -normals)
        thicknesses = dot(origins - surface.get_triangle_vertices(triangles)[:, 0], normals)
        is_sheet = (triangles >= 0) & (
            dot(graph.normals[faces], surface.normals[triangles]) < self.config.opposite_cosine
        )
        is_sheet &= thicknesses < self.config.max_sheet_thickness * np.sqrt(segmentation.areas[labels[faces]])
        return labels[np.stack([faces, flat_faces[surface.mesh.triangle_faces[triangles]]])[:, is_sheet]]

    def _find_coaxial_pairs(self, segmentation: _Segmentation) -> IntArray:
        """Return the (2, P) equally frequent unions whose centers lie on their border's axis, as in a turned leg."""
        graph = self.graph
        halfedges = graph.halfedge_pairs[0, self.border_edges]
        labels = segmentation.labels[self.border_segments]
        lengths = self.border_lengths
        vectors = graph.get_halfedge_vectors(halfedges)
        midpoints = graph.mesh.vertices[graph.mesh.corners[halfedges]] + vectors / 2 - graph.mesh.vertices[0]
        vectors *= np.sign(labels[1] - labels[0])[:, None]  # Orients all edges of a border alike.
        area_vectors = cross(midpoints - segmentation.centers[labels.min(0)], vectors) / 2
        pairs, sums = sum_over_borders(labels, np.vstack([lengths, midpoints.T * lengths, area_vectors.T]))
        offsets = segmentation.centers[pairs] - (sums[1:4] / (sums[0] + EPSILON)).T
        axis_distances = compute_norms(cross(offsets, normalize_vectors(sums[4:].T))).max(0)
        radii = np.sqrt(compute_norms(sums[4:].T) / np.pi)
        counts = segmentation.instance_counts[pairs]
        is_coaxial = axis_distances < self.config.max_axis_distance * radii
        is_coaxial &= compute_norms(offsets[0] - offsets[1]) > self.config.min_axial_offset * radii
        return pairs[:, is_coaxial & (counts[0] == counts[1])]

    def _find_detail_pairs(self, segmentation: _Segmentation) -> IntArray:
        """Return (2, P): each detail, and the neighbor with which it shares the longest border."""
        pairs, sums = sum_over_borders(segmentation.labels[self.border_segments], self.border_lengths[None])
        pairs = np.concatenate([pairs, pairs[::-1]], axis=1)
        pairs = pairs[:, find_group_maxima(pairs[0], np.tile(sums[0], 2))]
        return pairs[:, self._find_details(segmentation)[pairs[0]]]

    def _find_details(self, segmentation: _Segmentation) -> BoolArray:
        """Return (S,) whether each union is too flat, too hollow or too small to be a part."""
        is_small = self._compute_area_fractions(segmentation) < self.config.min_area_fraction
        return segmentation.is_flat | ~segmentation.is_convex | is_small

    def _compute_area_fractions(self, segmentation: _Segmentation) -> FloatArray:
        component_areas = np.zeros_like(segmentation.areas)
        component_areas[segmentation.labels] = self.component_areas
        return segmentation.areas / (component_areas + EPSILON)

    def _select_repeated(self, segmentation: _Segmentation, min_angle: float) -> BoolArray:
        """Return (S,) whether each union repeats and is a solid, joined by creases of more than `min_angle`."""
        counts = segmentation.instance_counts
        sides = segmentation.labels[self.border_segments]
        lengths = self.border_lengths * (sides[0] != sides[1])
        perimeters, sharp_lengths = (
            np.bincount(sides.ravel(), np.tile(weights, 2), len(counts))
            for weights in (lengths, lengths * (self.border_angles > min_angle))
        )
        is_selected = sharp_lengths > segmentation.projected_fractions.clip(self.config.min_sharp_fraction) * perimeters
        is_selected &= (counts > 1) & ~self._find_details(segmentation)
        return is_selected & (counts * self._compute_area_fractions(segmentation) > self.config.min_total_area_fraction)
