"""Conversion between (4, 4) matrices and object transforms, which cannot represent shear."""

from typing import Any

import numpy as np
from bpy.types import Object
from mathutils import Matrix

from progrip_core.geometry.arrays import FloatArray, compute_norms
from progrip_core.geometry.transforms import make_affine

FLOAT32_TOLERANCE = 1e-5  # Relative rounding error of a few float32 matrix products.
UNIT_SCALE_EPSILON = 1e-6  # A scale this close to 1 is rounded to 1.
MIRROR_X = np.diag([-1.0, 1, 1, 1])


def is_reflection(matrix: FloatArray) -> bool:
    """Return whether the determinant is negative."""
    (a, b, c), (d, e, f), (g, h, i) = matrix[:3, :3].tolist()  # Several times faster than numpy for one matrix.
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g) < 0


def compute_mean_scale(matrix: FloatArray) -> float:
    """Return the geometric mean of the scale factors."""
    return float(np.cbrt(abs(np.linalg.det(matrix[:3, :3]))))


def compute_normalized_metric(matrix: FloatArray) -> FloatArray:
    """Return the (3, 3) metric tensor at unit determinant, which is the identity for a similarity."""
    return matrix[:3, :3].T @ matrix[:3, :3] / compute_mean_scale(matrix) ** 2


def is_similarity(matrix: FloatArray) -> bool:
    """Return whether the matrix only translates, rotates, reflects and scales uniformly."""
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = (matrix[:3, :3].T @ matrix[:3, :3]).tolist()
    mean = (xx + yy + zz) / 3
    return max(map(abs, (xx - mean, yy - mean, zz - mean, xy, xz, yz))) < FLOAT32_TOLERANCE * mean


def has_shear(matrix: FloatArray) -> bool:
    """Return whether any two axes of the matrix are not orthogonal."""
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = (matrix[:3, :3].T @ matrix[:3, :3]).tolist()
    return (
        xy**2 > FLOAT32_TOLERANCE**2 * xx * yy
        or xz**2 > FLOAT32_TOLERANCE**2 * xx * zz
        or yz**2 > FLOAT32_TOLERANCE**2 * yy * zz
    )


def split_shear(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Factor a matrix by SVD into a shear-free matrix and a rotation, both (4, 4), in that order."""
    left, scales, right = np.linalg.svd(matrix[:3, :3])
    sign = np.array([np.linalg.det(right), 1, 1])
    return make_affine(left * scales * sign, matrix[:3, 3]), make_affine(sign[:, None] * right, np.zeros(3))


def decompose_matrix(matrix: FloatArray) -> tuple[FloatArray, Matrix, FloatArray]:
    """Return the location (3,), rotation matrix and scale (3,) of a shear-free matrix.

    A reflection becomes a negative scale on the axis that minimizes the rotation angle.
    """
    scale = compute_norms(matrix[:3, :3].T)
    rotation = matrix[:3, :3] / scale
    scale[np.abs(scale - 1) < UNIT_SCALE_EPSILON] = 1
    if is_reflection(rotation):
        axis = rotation.diagonal().argmin()
        rotation[:, axis] *= -1
        scale[axis] *= -1
    return matrix[:3, 3], Matrix(rotation.tolist()), scale


def set_matrix_basis(obj: Object, matrix: FloatArray) -> None:
    """Set location, rotation and scale. Assigning `matrix_basis` would give a reflection three negative scales."""
    location, rotation, scale = decompose_matrix(matrix)
    obj.rotation_mode = "XYZ"
    obj.location = location.tolist()
    obj.rotation_euler = rotation.to_euler()
    obj.scale = scale.tolist()


def clear_delta_transforms(obj: Object) -> None:
    """Reset the delta location, rotation and scale."""
    obj.delta_location = (0, 0, 0)
    obj.delta_rotation_euler = (0, 0, 0)
    obj.delta_rotation_quaternion = (1, 0, 0, 0)
    obj.delta_scale = (1, 1, 1)


def is_identity(pose: FloatArray) -> bool:
    """Return whether the matrix is exactly the identity."""
    return np.array_equal(pose, np.eye(4))


def get_world_matrix(obj: Any) -> FloatArray:
    """Return `matrix_world` as (4, 4) float64."""
    return np.array(obj.matrix_world, np.float64)
