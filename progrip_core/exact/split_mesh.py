"""A triangle mesh with additional edges, and the mapping of its parts back to the source."""

from dataclasses import dataclass, replace

import numpy as np

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, cross, normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.topology import encode_edge_keys
from progrip_core.result import MeshedPart, Source, SourceCorrespondence


@dataclass(frozen=True, eq=False)
class SplitMesh:
    """The triangles of a source after edge splits. Each source face keeps its index, and new faces are appended."""

    original: Source
    mesh: Mesh
    welded_mesh: Mesh
    parent_faces: IntArray  # (F,) the source face that contains each face.

    def make_source(self) -> Source:
        """Return the split mesh with the attributes that matching reads."""
        materials = self.original.face_materials
        appearances = self.original.corner_appearances
        return Source(
            self.mesh,
            corner_appearances=None if appearances is None else appearances.reshape(-1, 3)[self.parent_faces].ravel(),
            face_materials=None if materials is None else materials[self.parent_faces],
        )

    def split_along_segment(
        self, ends: FloatArray, normal: FloatArray, is_splittable: BoolArray, tolerance: float
    ) -> "SplitMesh":
        """Split the edges that cross a line segment on the surface, so that edges follow it.

        Args:
            ends: (2, 3) end points of the segment.
            normal: (3,) normal of the surface beside the segment.
            is_splittable: Whether each source face may be split.
            tolerance: A vertex this close to the segment is on it, in model units.
        """
        length = compute_norms(ends[1] - ends[0])
        direction = normalize_vectors(ends[1] - ends[0])
        frame = np.column_stack([direction, cross(normal, direction), normal])
        mesh = self.welded_mesh
        points = (mesh.vertices - ends[0]) @ frame
        starts, stops = mesh.corners, mesh.corners[mesh.next_corners]
        corners = np.flatnonzero((points[starts, 1] > tolerance) & (points[stops, 1] < -tolerance))
        first, second = points[starts[corners]], points[stops[corners]]
        fractions = first[:, 1] / (first[:, 1] - second[:, 1])
        crossings = first + fractions[:, None] * (second - first)
        is_on_segment = (np.abs(crossings[:, 0] - length / 2) <= length / 2 + tolerance) & (
            np.abs(crossings[:, 2]) <= tolerance
        )
        split = self
        for corner, fraction in zip(corners[is_on_segment], fractions[is_on_segment], strict=True):
            split = split._split_edge(starts[corner], stops[corner], fraction, is_splittable)
        return split

    def restore_correspondences(self, meshed_part: MeshedPart) -> MeshedPart:
        """Express the instances of a part of the split mesh in the source's faces and corners."""
        is_split = np.bincount(self.parent_faces)[self.parent_faces] > 1
        origins = [
            self._restore_correspondence(origin) if is_split[origin.corners // 3].any() else origin
            for origin in meshed_part.origins
        ]
        return replace(
            meshed_part, origins=[replace(origin, faces=self.parent_faces[origin.faces]) for origin in origins]
        )

    def _restore_correspondence(self, origin: SourceCorrespondence) -> SourceCorrespondence:
        points = self.mesh.vertices[self.mesh.corners[origin.corners]]
        corners = origin.corners
        if origin.weights is not None:
            points = np.einsum("ck,ckd->cd", origin.weights, points)
            corners = corners[:, 0]
        triangles = self.parent_faces[corners // 3]
        weights = self.original.mesh.compute_barycentric_weights(triangles, points).astype(np.float32)
        return SourceCorrespondence(origin.faces, self.original.mesh.triangle_corners[triangles], weights)

    def _split_edge(self, start: int, stop: int, fraction: float, is_splittable: BoolArray) -> "SplitMesh":
        """Insert a vertex at `fraction` of the edge between two welded vertices, if all its faces are splittable."""
        welded = self.welded_mesh
        starts, stops = welded.corners, welded.corners[welded.next_corners]
        corners = np.flatnonzero(((starts == start) & (stops == stop)) | ((starts == stop) & (stops == start)))
        parents = self.parent_faces[corners // 3]
        if not is_splittable[parents].all():
            return self
        fractions = np.where(starts[corners] == start, fraction, 1 - fraction)
        meshes = [_split_halfedges(mesh, corners, fractions) for mesh in (self.mesh, welded)]
        return SplitMesh(self.original, meshes[0], meshes[1], np.concatenate([self.parent_faces, parents]))


def _split_halfedges(mesh: Mesh, corners: IntArray, fractions: FloatArray) -> Mesh:
    """Split the half-edges that start at (N,) `corners` of distinct triangles, and append N triangles."""
    next_corners = mesh.next_corners[corners]
    starts, stops = mesh.corners[corners], mesh.corners[next_corners]
    _, first_indices, edge_indices = np.unique(encode_edge_keys(starts, stops), return_index=True, return_inverse=True)
    points = mesh.vertices[starts] + fractions[:, None] * (mesh.vertices[stops] - mesh.vertices[starts])
    new_vertices = len(mesh.vertices) + edge_indices
    appended = np.column_stack([new_vertices, stops, mesh.corners[mesh.next_corners[next_corners]]])
    kept = mesh.corners.copy()
    kept[next_corners] = new_vertices
    return Mesh.from_faces(
        np.vstack([mesh.vertices, points[first_indices]]), np.vstack([kept.reshape(-1, 3), appended])
    )
