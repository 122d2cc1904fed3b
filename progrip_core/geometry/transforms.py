"""Affine transforms as 4x4 matrices."""

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, cross, normalize_vectors


def transform_points(matrix: FloatArray, points: FloatArray) -> FloatArray:
    """Apply matrices (..., 4, 4) to points (..., N, 3)."""
    return points @ matrix[..., :3, :3].swapaxes(-1, -2) + matrix[..., None, :3, 3]


def inverse_transform_points(matrix: FloatArray, points: FloatArray) -> FloatArray:
    """Apply the inverses of matrices (..., 4, 4) to points (..., N, 3)."""
    return transform_points(np.linalg.inv(matrix), points)


def make_affine(linear: FloatArray, translation: FloatArray) -> FloatArray:
    """Build float64 matrices (..., 4, 4) from linear maps (..., 3, 3) and translations (..., 3)."""
    matrix = np.zeros((*linear.shape[:-2], 4, 4))
    matrix[..., :3, :3] = linear
    matrix[..., :3, 3] = translation
    matrix[..., 3, 3] = 1
    return matrix


def make_pivot_transforms(linear: FloatArray, start: FloatArray, end: FloatArray) -> FloatArray:
    """Build the matrices (..., 4, 4) with these linear maps (..., 3, 3) that move the point `start` to `end`."""
    return make_affine(linear, end - (linear @ start[..., None])[..., 0])


def make_rotations(axes: FloatArray, origins: FloatArray, angles: FloatArray) -> FloatArray:
    """Build rotations (..., 4, 4) by `angles` (...,) about the lines through `origins` along unit `axes` (..., 3)."""
    skew = cross(np.eye(3), axes[..., None, :])
    angles = angles[..., None, None]
    linear = np.eye(3) + np.sin(angles) * skew + (1 - np.cos(angles)) * (skew @ skew)
    return make_pivot_transforms(linear, origins, origins)


def make_reflections(normals: FloatArray, origins: FloatArray) -> FloatArray:
    """Build reflections (..., 4, 4) in the planes through `origins` with unit `normals` (..., 3)."""
    return make_pivot_transforms(np.eye(3) - 2 * normals[..., None] * normals[..., None, :], origins, origins)


def make_orthonormal_frame(x_direction: FloatArray, xy_direction: FloatArray) -> FloatArray:
    """Build frames (..., 3, 3) whose x column is along the first vector and whose xy plane contains the second."""
    x_axis = normalize_vectors(x_direction)
    z_axis = normalize_vectors(cross(x_direction, xy_direction))
    return np.stack([x_axis, cross(z_axis, x_axis), z_axis], axis=-1)


def compute_frame_rotations(source: FloatArray, targets: FloatArray) -> FloatArray:
    """Return the maps (2K, 3, 3) from a frame (3, 3) to frames (K, 3, 3): K rotations, then the same mirrored in z."""
    return np.concatenate([targets, targets * [1, 1, -1]]) @ source.T


def get_determinant_signs(matrices: FloatArray) -> IntArray:
    """Return -1 for each linear or affine matrix that mirrors, and otherwise 1."""
    return np.where(np.linalg.det(matrices[..., :3, :3]) < 0, -1, 1)


def compute_max_scale(matrix: FloatArray) -> float:
    """Return the largest factor by which a matrix scales any length."""
    return float(np.linalg.norm(matrix[:3, :3], 2))
