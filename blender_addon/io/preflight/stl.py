"""Validation of binary and ASCII STL files."""

import re
from pathlib import Path

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import BoolArray
from progrip_core.validation import validate_triangle_count

from ..georeference import select_origin
from .common import (
    TRUNCATED_MESSAGE,
    PreflightResult,
    normalize_text,
    read_prefix,
    recenter_vertex_lines,
    validate_finite_coordinates,
    validate_vertex_lines,
)

_COMMENT_BYTES = 80
_HEADER_BYTES = _COMMENT_BYTES + 4  # the comment, then the face count
_NORMAL_LENGTH_TOLERANCE = 0.01
_TRIANGLE_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", 9), ("attribute", "<u2")])


def validate_stl(path: Path, copy_path: Path) -> PreflightResult:
    """Check an STL file, and write a normalized copy to `copy_path` unless it is regular binary STL."""
    prefix = read_prefix(path)
    file_size = path.stat().st_size
    face_count = int.from_bytes(prefix[_COMMENT_BYTES:_HEADER_BYTES], "little")
    expected_size = _HEADER_BYTES + face_count * _TRIANGLE_DTYPE.itemsize
    if file_size != expected_size and re.search(rb"(?i)facet\s+normal|endsolid", prefix.replace(b"\0", b"")):
        return _validate_ascii_stl(path, copy_path)
    if file_size < expected_size:
        raise ProgripError(f"{TRUNCATED_MESSAGE}, or is not STL")
    validate_triangle_count(face_count)
    triangles = np.fromfile(path, _TRIANGLE_DTYPE, offset=_HEADER_BYTES)
    # Writers that stream leave the count at 0, and some count only one of several solids.
    is_padding = ~_is_plausible_triangle(triangles[face_count:])
    triangles = triangles[: face_count + np.flatnonzero(~is_padding).max(initial=-1) + 1]
    if not len(triangles) and len(is_padding):
        raise ValueError("the data after a face count of 0 is not triangles")
    validate_triangle_count(len(triangles))
    corners = triangles["corners"].reshape(-1, 3)
    validate_finite_coordinates(corners)
    result = PreflightResult(path, len(triangles), origin=select_origin(corners))
    if file_size != expected_size or result.origin.any():
        triangles["corners"] -= np.tile(result.origin, 3)
        copy_path.write_bytes(bytes(_COMMENT_BYTES) + len(triangles).to_bytes(4, "little") + triangles.tobytes())
        result.path = copy_path
    return result


def _is_plausible_triangle(triangles: np.ndarray) -> BoolArray:
    """Distinguish triangles from padding and trailing text: the normal has length 0 or 1, and the corners differ."""
    with np.errstate(all="ignore"):
        normal_lengths = np.linalg.norm(triangles["normal"], axis=1)
        has_normal = (normal_lengths == 0) | (np.abs(normal_lengths - 1) < _NORMAL_LENGTH_TOLERANCE)
    return has_normal & (triangles["corners"][:, :3] != triangles["corners"][:, 3:6]).any(1)


def _validate_ascii_stl(path: Path, copy_path: Path) -> PreflightResult:
    text = normalize_text(path.read_bytes()).lower()
    text = re.sub(rb"solid.*", b"solid", text)  # Blender would parse keywords in the solid's name
    face_count = text.count(b"endfacet")
    validate_triangle_count(face_count)
    if not (text.rstrip().endswith(b"endfacet") or re.search(rb"end ?solid", text[text.rfind(b"facet") + 1 :])):
        raise ProgripError(TRUNCATED_MESSAGE)
    validate_vertex_lines(text, b"vertex")
    text, origin = recenter_vertex_lines(text, b"vertex")
    copy_path.write_bytes(text + b"\n")
    return PreflightResult(copy_path, face_count, origin=origin)
