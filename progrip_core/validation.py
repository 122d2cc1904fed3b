"""Input validation, which runs before any expensive work."""

import math
from typing import get_args

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.result import Source
from progrip_core.settings import FindMode, GeometryMode, Settings

MAX_TRIANGLES = 50_000_000
# Products of a few lengths must neither overflow nor underflow float64.
MAX_COORDINATE = 1e30
MIN_SIZE = 1e-30


def validate_settings(settings: Settings) -> None:
    """Raise ProgripError if a setting is out of range or contradicts another."""
    for name, choices in (("geometry", get_args(GeometryMode)), ("find", get_args(FindMode))):
        if getattr(settings, name) not in choices:
            raise ProgripError(f"{name} must be {' or '.join(choices)}, got {getattr(settings, name)!r}")
    for name, percent in (("tolerance", settings.tolerance or 0), ("smallest_part", settings.smallest_part)):
        if not (isinstance(percent, int | float | np.number) and 0 <= percent <= 100):
            raise ProgripError(f"{name} must be from 0 to 100 percent of the model's size, got {percent!r}")
    if not (isinstance(settings.granularity, int | float | np.number) and 0 <= settings.granularity <= 1):
        raise ProgripError(f"granularity must be from 0 to 1, got {settings.granularity!r}")
    if not 4 <= settings.part_faces < math.inf:
        raise ProgripError(f"part_faces must be at least 4, got {settings.part_faces}")
    if settings.find == "loose" and not settings.refine:
        raise ProgripError("find='loose' does not use the network, so refine cannot be turned off")
    if settings.geometry == "implicit" and not settings.link:
        raise ProgripError("geometry='implicit' rebuilds every part, so link cannot be turned off")


def validate_triangle_count(triangle_count: int) -> None:
    """Raise ProgripError if the count exceeds MAX_TRIANGLES."""
    if triangle_count > MAX_TRIANGLES:
        raise ProgripError(f"The input has {triangle_count:,} triangles, and the limit is {MAX_TRIANGLES:,}")


def validate_source(source: Source) -> None:
    """Raise ProgripError if the mesh is too large or malformed, or if an attribute does not match it."""
    face_count = len(source.mesh.face_sizes)
    corner_count = len(source.mesh.corners)
    validate_triangle_count(corner_count - 2 * face_count)
    _validate_vertices(source.mesh)
    _validate_faces(source.mesh)
    expected_counts = dict.fromkeys(["face_objects", "face_materials", "face_pixels"], face_count)
    for name, count in (expected_counts | {"corner_appearances": corner_count}).items():
        values = getattr(source, name)
        if values is not None and (values.shape != (count,) or values.dtype.kind not in "iu"):
            raise ProgripError(f"{name} must be {count} integers, got shape {values.shape} and dtype {values.dtype}")
    if source.corner_uvs is not None and source.corner_uvs.shape != (corner_count, 2):
        raise ProgripError(f"corner_uvs must have the shape ({corner_count}, 2), got {source.corner_uvs.shape}")


def are_valid_indices(indices: IntArray, counts: int | IntArray) -> bool:
    """Test whether all `indices` are non-negative integers below `counts`, which broadcasts against them."""
    return not indices.size or bool(indices.dtype.kind in "iu" and indices.min() >= 0 and (indices < counts).all())


def _validate_vertices(mesh: Mesh) -> None:
    if not len(mesh.vertices):
        raise ProgripError("The mesh is empty")
    if mesh.vertices.shape[1:] != (3,):
        raise ProgripError(f"vertices must have the shape (V, 3), got {mesh.vertices.shape}")
    if not np.isfinite(mesh.vertices).all():
        raise ProgripError("The mesh has coordinates that are not finite numbers")
    if (max_coordinate := np.abs(mesh.vertices).max()) > MAX_COORDINATE:
        raise ProgripError(f"The mesh has coordinates beyond {MAX_COORDINATE:g}, up to {max_coordinate:g}")
    if mesh.size < MIN_SIZE:
        raise ProgripError("The mesh has no size: all its vertices lie at one point")


def _validate_faces(mesh: Mesh) -> None:
    corner_count = len(mesh.corners)
    if mesh.face_sizes.sum(dtype=np.int64) != corner_count or (mesh.face_sizes < 3).any():
        raise ProgripError(f"Each face needs at least three corners, and face_sizes must sum to {corner_count}")
    if not are_valid_indices(mesh.corners, len(mesh.vertices)):
        raise ProgripError(
            f"A face uses a vertex that the mesh does not have: corners must be from 0 to {len(mesh.vertices) - 1}"
        )
    expected_shape = (corner_count - 2 * len(mesh.face_sizes), 3)
    if mesh.tessellation is not None and not (
        mesh.tessellation.shape == expected_shape and are_valid_indices(mesh.tessellation, corner_count)
    ):
        raise ProgripError(f"tessellation must have the shape {expected_shape} and hold indices below {corner_count}")
