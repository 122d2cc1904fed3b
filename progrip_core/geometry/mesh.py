"""A polygon mesh as flat arrays in Blender's layout. V, C, F and T count vertices, corners, faces and triangles."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from progrip_core.geometry.arrays import (
    CYCLIC_NEXT,
    FloatArray,
    IntArray,
    apply_blockwise,
    compute_norms,
    concatenate_ranges,
    cross,
    dot,
    factorize_keys,
)


def compute_edge_lengths(vertices: FloatArray, triangles: IntArray) -> FloatArray:
    """Return the length of the edge from each triangle corner to the next, (T, 3)."""
    return apply_blockwise(
        lambda block: compute_norms(vertices.take(block, 0) - vertices.take(block[:, CYCLIC_NEXT], 0)), triangles
    )


@dataclass(frozen=True, eq=False)
class Mesh:
    """An immutable polygon mesh. Derived arrays are cached.

    Attributes:
        vertices: Positions, (V, 3) float64.
        corners: Vertex index of each face corner, ordered by face, (C,).
        face_sizes: Number of corners in each face, at least 3, (F,).
        tessellation: Corner indices of the triangles, ordered by face, (C - 2F, 3). If None, each face is
            triangulated as a fan, which is correct only for convex faces.
    """

    vertices: FloatArray
    corners: IntArray
    face_sizes: IntArray
    tessellation: IntArray | None = field(default=None, repr=False)

    @classmethod
    def from_faces(cls, vertices: ArrayLike, faces: ArrayLike) -> "Mesh":
        """Build a mesh from (V, 3) positions and (F, k) vertex indices, such as all triangles or all quads."""
        indices = np.asarray(faces, np.int64)
        return cls(np.asarray(vertices, np.float64), indices.ravel(), np.full(len(indices), indices.shape[1], np.int64))

    @classmethod
    def concatenate(cls, meshes: list["Mesh"]) -> "Mesh":
        """Join meshes in order, without welding them."""
        vertex_offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]], dtype=np.int64)
        corner_offsets = np.cumsum([0] + [len(mesh.corners) for mesh in meshes[:-1]], dtype=np.int64)
        tessellation = None
        if any(mesh.tessellation is not None for mesh in meshes):
            tessellation = np.concatenate(
                [mesh.triangle_corners + offset for mesh, offset in zip(meshes, corner_offsets, strict=True)]
            )
        return cls(
            np.concatenate([mesh.vertices for mesh in meshes]),
            np.concatenate([mesh.corners + offset for mesh, offset in zip(meshes, vertex_offsets, strict=True)]),
            np.concatenate([mesh.face_sizes for mesh in meshes]),
            tessellation,
        )

    @cached_property
    def face_starts(self) -> IntArray:
        """Index of the first corner of each face, (F,)."""
        return np.cumsum(self.face_sizes, dtype=np.int64) - self.face_sizes

    @cached_property
    def corner_faces(self) -> IntArray:
        """Face index of each corner, (C,)."""
        return np.repeat(np.arange(len(self.face_sizes), dtype=np.int64), self.face_sizes)

    @cached_property
    def next_corners(self) -> IntArray:
        """Index of the next corner in the same face, (C,)."""
        next_corners = np.arange(1, len(self.corners) + 1, dtype=np.int64)
        next_corners[self.face_starts + self.face_sizes - 1] = self.face_starts
        return next_corners

    @cached_property
    def repeated_corners(self) -> IntArray:
        """Ascending indices of the corners whose vertex already occurs at an earlier corner of the same face."""
        if len(self.corners) == 3 * len(self.face_sizes):
            first, second, third = self.corners.reshape(-1, 3).T
            is_repeated = np.zeros((len(first), 3), bool)
            is_repeated[:, 1] = second == first
            is_repeated[:, 2] = (third == first) | (third == second)
            return np.flatnonzero(is_repeated)
        keys = self.corner_faces * len(self.vertices) + self.corners
        order = np.argsort(keys, kind="stable")
        return np.sort(order[1:][np.diff(keys[order]) == 0])

    @cached_property
    def triangle_faces(self) -> IntArray:
        """Face index of each triangle, (T,)."""
        return np.repeat(np.arange(len(self.face_sizes), dtype=np.int64), self.face_sizes - 2)

    @cached_property
    def triangle_corners(self) -> IntArray:
        """Corner indices of each triangle, (T, 3)."""
        if self.tessellation is not None:
            return self.tessellation
        if self._is_plain_triangle_mesh:
            return np.arange(len(self.corners), dtype=np.int64).reshape(-1, 3)
        second_corners = concatenate_ranges(self.face_starts + 1, self.face_sizes - 2)
        return np.stack([self.face_starts[self.triangle_faces], second_corners, second_corners + 1], axis=1)

    @cached_property
    def triangles(self) -> IntArray:
        """Vertex indices of each triangle, (T, 3)."""
        return self.corners.reshape(-1, 3) if self._is_plain_triangle_mesh else self.corners[self.triangle_corners]

    @cached_property
    def triangle_area_vectors(self) -> FloatArray:
        """Unit normal times area of each triangle, (T, 3)."""

        def compute_block(triangles: IntArray) -> FloatArray:
            a, b, c = self.vertices.take(triangles.T, 0)
            return cross(b - a, c - a) / 2

        return apply_blockwise(compute_block, self.triangles)

    @cached_property
    def triangle_areas(self) -> FloatArray:
        """Area of each triangle, (T,)."""
        return compute_norms(self.triangle_area_vectors)

    @cached_property
    def face_centers(self) -> FloatArray:
        """Mean of each face's corner positions, (F, 3)."""
        return np.add.reduceat(self.vertices.take(self.corners, 0), self.face_starts) / self.face_sizes[:, None]

    @cached_property
    def size(self) -> float:
        """The longest side of the axis-aligned bounding box. Tolerances are fractions of it."""
        return float(max(np.ptp(axis) for axis in self.vertices.T)) if len(self.vertices) else 0.0

    def compute_face_area_vectors(self) -> FloatArray:
        """Return the unit normal times the area of each face, (F, 3)."""
        first_triangles = self.face_starts - 2 * np.arange(len(self.face_sizes), dtype=np.int64)
        return np.add.reduceat(self.triangle_area_vectors, first_triangles)

    def compute_barycentric_weights(self, triangles: IntArray, points: FloatArray) -> FloatArray:
        """Return the barycentric coordinates (N, 3) of points (N, 3) in triangles (N,); 1/3 where the area is zero."""

        def compute_block(block_triangles: IntArray, block_points: FloatArray) -> FloatArray:
            a, b, c = self.vertices.take(self.triangles.take(block_triangles, 0).T, 0) - block_points
            normals = self.triangle_area_vectors.take(block_triangles, 0)
            areas = np.array([dot(cross(u, v), normals) for u, v in ((b, c), (c, a), (a, b))])
            totals = areas.sum(0)
            return np.divide(areas, totals, out=np.full_like(areas, 1 / 3), where=totals > 0).T

        return apply_blockwise(compute_block, triangles, points)

    def get_face_corners(self, faces: IntArray) -> IntArray:
        """Return the corner indices of `faces`, in their order."""
        return concatenate_ranges(self.face_starts[faces], self.face_sizes[faces])

    def select_faces(self, faces: IntArray) -> "Mesh":
        """Return the submesh of `faces`, in their order and without unused vertices."""
        used_vertices, corners = factorize_keys(self.corners[self.get_face_corners(faces)])
        vertices = self.vertices.take(used_vertices, 0)
        return Mesh(vertices, corners, self.face_sizes[faces], self.get_face_tessellation(faces))

    def get_face_tessellation(self, faces: IntArray) -> IntArray | None:
        """Return the `tessellation` of `select_faces(faces)`."""
        if self.tessellation is None:
            return None
        starts = self.face_starts[faces]
        sizes = self.face_sizes[faces]
        new_starts = np.cumsum(sizes, dtype=np.int64) - sizes
        triangles = concatenate_ranges(starts - 2 * faces, sizes - 2)
        return self.tessellation[triangles] + np.repeat(new_starts - starts, sizes - 2)[:, None]

    @property
    def _is_plain_triangle_mesh(self) -> bool:
        return self.tessellation is None and len(self.corners) == 3 * len(self.face_sizes)
