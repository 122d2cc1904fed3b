"""Spatial queries on trimesh meshes, independent of the core so that benchmarks can check it."""

from typing import cast

import igl
import numpy as np
from trimesh import Trimesh
from trimesh.sample import sample_surface
from trimesh.util import concatenate

from progrip_core.geometry.arrays import FloatArray, IntArray


def get_longest_extent(mesh: Trimesh) -> float:
    """Return the longest side of the axis-aligned bounding box."""
    return float(mesh.extents.max())


def concatenate_meshes(meshes: list[Trimesh]) -> Trimesh:
    """Join meshes into one, without merging vertices."""
    return cast(Trimesh, concatenate(meshes))


def find_nearest_faces(points: FloatArray, mesh: Trimesh) -> tuple[FloatArray, IntArray]:
    """Return the (N,) distance of (N, 3) points from the surface, and the (N,) nearest face of each."""
    return find_closest_points(points, mesh)[:2]


def find_closest_points(points: FloatArray, mesh: Trimesh) -> tuple[FloatArray, IntArray, FloatArray]:
    """Return the (N,) distances, (N,) nearest faces and (N, 3) closest surface points of (N, 3) points."""
    squared_distances, faces, closest_points = igl.point_mesh_squared_distance(
        np.ascontiguousarray(points, float), *_get_mesh_arrays(mesh)
    )
    return np.sqrt(np.asarray(squared_distances)), np.asarray(faces), np.asarray(closest_points)


def compute_winding_numbers(points: FloatArray, mesh: Trimesh) -> FloatArray:
    """Return the (N,) generalized winding numbers of (N, 3) points: about 1 inside and 0 outside."""
    return np.asarray(igl.fast_winding_number(*_get_mesh_arrays(mesh), points))


def sample_surface_points(
    mesh: Trimesh, count: int, seed: int, weights: FloatArray | None = None
) -> tuple[FloatArray, IntArray]:
    """Draw (count, 3) points and their (count,) faces, weighted by area or by the (F,) `weights`."""
    return sample_surface(mesh, count, face_weight=weights, seed=seed)[:2]


def _get_mesh_arrays(mesh: Trimesh) -> tuple[FloatArray, IntArray]:
    return np.asarray(mesh.vertices), np.asarray(mesh.faces, np.int64)
