"""Selecting, splitting and capping of triangle meshes, tracking the source triangle of each fragment."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array

from progrip_core.geometry.arrays import (
    TINY,
    BoolArray,
    FloatArray,
    IntArray,
    compute_norms,
    factorize_keys,
    normalize_vectors,
)
from progrip_core.geometry.labels import label_connected_components, relabel_consecutive
from progrip_core.geometry.mesh import Mesh, compute_edge_lengths
from progrip_core.geometry.topology import (
    decode_edge_keys,
    encode_triangle_edge_keys,
    find_boundary_edges,
)
from progrip_core.geometry.transforms import transform_points


@dataclass(frozen=True)
class ClippableMesh:
    """An immutable triangle mesh in which each triangle records the source triangle that contains it."""

    vertices: FloatArray  # (V, 3)
    triangles: IntArray  # (T, 3) vertex indices
    source_triangles: IntArray  # (T,)

    @classmethod
    def from_mesh(cls, mesh: Mesh) -> "ClippableMesh":
        """Wrap a mesh, with each triangle as its own source."""
        return cls(mesh.vertices, mesh.triangles, np.arange(len(mesh.triangles), dtype=np.int64))

    @classmethod
    def concatenate(cls, meshes: list["ClippableMesh"]) -> "ClippableMesh":
        """Join meshes in order, without welding them."""
        vertex_offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]], dtype=np.int64)
        return cls(
            np.concatenate([mesh.vertices for mesh in meshes]),
            np.concatenate([mesh.triangles + offset for mesh, offset in zip(meshes, vertex_offsets, strict=True)]),
            np.concatenate([mesh.source_triangles for mesh in meshes]),
        )

    @property
    def mesh(self) -> Mesh:
        """The triangles as a `Mesh`."""
        return Mesh.from_faces(self.vertices, self.triangles)

    def apply_pose(self, pose: FloatArray) -> "ClippableMesh":
        """Transform by a (4, 4) matrix. If it mirrors, the winding is reversed so that normals still point outward."""
        triangles = self.triangles if np.linalg.det(pose) > 0 else self.triangles[:, ::-1]
        return ClippableMesh(transform_points(pose, self.vertices), triangles, self.source_triangles)

    def select_triangles(self, selection: IntArray | BoolArray) -> tuple["ClippableMesh", IntArray]:
        """Return the submesh of these triangle indices or this mask, and the original index of each of its vertices."""
        used_vertices, triangles = factorize_keys(self.triangles[selection])
        submesh = ClippableMesh(self.vertices.take(used_vertices, 0), triangles, self.source_triangles[selection])
        return submesh, used_vertices

    def remove_degenerate_triangles(self) -> "ClippableMesh":
        """Drop the triangles that use a vertex twice, which welding makes of those with a zero-length edge."""
        degenerate = self.mesh.repeated_corners // 3
        if not len(degenerate):
            return self
        return self.select_triangles(np.delete(np.arange(len(self.triangles)), degenerate))[0]

    def build_incidence_matrix(self) -> csc_array:
        """Return the sparse boolean vertex-triangle incidence matrix, (V, T)."""
        corner_count = self.triangles.size
        column_starts = np.arange(0, corner_count + 1, 3)
        shape = (len(self.vertices), len(self.triangles))
        return csc_array((np.ones(corner_count, bool), self.triangles.ravel(), column_starts), shape)

    def compute_vertex_normals(self) -> FloatArray:
        """Return area-weighted unit vertex normals, (V, 3)."""
        return normalize_vectors(self.build_incidence_matrix() @ self.mesh.triangle_area_vectors)

    def compute_boundary_mask(self) -> BoolArray:
        """Return whether the edge from each corner to the next belongs to no other triangle, (T, 3)."""
        is_boundary = np.zeros(self.triangles.shape, bool)
        is_boundary.flat[find_boundary_edges(encode_triangle_edge_keys(self.triangles).ravel())] = True
        return is_boundary

    def fill_holes(self) -> "ClippableMesh":
        """Cap each boundary loop with a triangle fan. The result is watertight if every vertex is manifold."""
        triangles, corners = self.compute_boundary_mask().nonzero()
        starts = self.triangles[triangles, corners]
        ends = self.triangles[triangles, (corners + 1) % 3]
        loops = relabel_consecutive(label_connected_components(len(self.vertices), starts, ends)[starts])
        lengths = compute_norms(self.vertices[ends] - self.vertices[starts]) + TINY
        perimeters = np.bincount(loops, lengths)
        centers = np.stack([np.bincount(loops, lengths * axis) / perimeters for axis in self.vertices[starts].T], 1)
        return ClippableMesh(
            np.concatenate([self.vertices, centers]),
            np.concatenate([self.triangles, np.stack([ends, starts, len(self.vertices) + loops], 1)]),
            np.append(self.source_triangles, self.source_triangles[triangles]),
        )

    def split_edges_with_parents(self, keys: IntArray, points: FloatArray) -> tuple["ClippableMesh", IntArray]:
        """Do as `split_edges`, and also return for each new triangle the index of the one that it was cut from."""
        split = ClippableMesh(self.vertices, self.triangles, np.arange(len(self.triangles))).split_edges(keys, points)
        parents = split.source_triangles
        return ClippableMesh(split.vertices, split.triangles, self.source_triangles[parents]), parents

    def split_edges(self, keys: IntArray, points: FloatArray) -> "ClippableMesh":
        """Insert a vertex on each of several edges.

        Args:
            keys: Sorted edge keys from `encode_edge_keys`, (E,).
            points: Positions of the new vertices, (E, 3). They are appended in this order.
        """
        if not len(keys):
            return self
        vertices = np.concatenate([self.vertices, points])
        is_pending = np.isin(self.triangles, decode_edge_keys(keys), kind="table").any(1)
        finished_triangles = [self.triangles[~is_pending]]
        finished_sources = [self.source_triangles[~is_pending]]
        triangles = self.triangles[is_pending]
        sources = self.source_triangles[is_pending]
        while len(triangles):  # Each pass bisects every triangle at its longest marked edge.
            edge_keys = encode_triangle_edge_keys(triangles)
            key_indices = np.searchsorted(keys, edge_keys).clip(0, len(keys) - 1)
            is_marked = keys[key_indices] == edge_keys
            is_pending = is_marked.any(1)
            finished_triangles.append(triangles[~is_pending])
            finished_sources.append(sources[~is_pending])

            triangles = triangles[is_pending]
            rows = np.arange(len(triangles))
            longest = np.where(is_marked[is_pending], compute_edge_lengths(vertices, triangles), -1).argmax(1)
            start, end, opposite = (triangles[rows, (longest + offset) % 3] for offset in range(3))
            inserted = len(self.vertices) + key_indices[is_pending][rows, longest]
            triangles = np.concatenate(
                [np.stack([start, inserted, opposite], 1), np.stack([inserted, end, opposite], 1)]
            )
            sources = np.tile(sources[is_pending], 2)
        return ClippableMesh(vertices, np.concatenate(finished_triangles), np.concatenate(finished_sources))
