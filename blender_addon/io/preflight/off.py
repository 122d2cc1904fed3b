"""Conversion of OFF files to PLY, whose importer keeps the polygons that mesh libraries triangulate."""

import re
from pathlib import Path

import numpy as np

from .common import PreflightResult, normalize_text
from .ply import split_rows, write_ascii_ply
from .ply_elements import PlyColumn

_HEADER = re.compile(rb"\s*(?:(ST)?(C?)(N?)OFF)?\s*(\d+)\s+(\d+).*\n")
_CHANNELS = ("red", "green", "blue", "alpha")
_MAX_BYTE = 255


def validate_off(path: Path, copy_path: Path) -> PreflightResult:
    """Check an OFF file, and write it as PLY beside `copy_path`. An OFF body is a valid PLY body."""
    text = re.sub(rb"#.*", b"", normalize_text(path.read_bytes()))
    match = _HEADER.match(text)
    if not match:
        raise ValueError("no OFF header")
    has_uvs, has_colors, has_normals, vertex_count, face_count = match.groups()
    rows = split_rows(text[match.end() :])
    vertex_rows = rows[: int(vertex_count)]
    columns = ["float x", "float y", "float z"]
    if has_normals:
        columns += [f"float n{axis}" for axis in "xyz"]
    if has_colors and vertex_rows:
        channel_count = len(vertex_rows[0].split()) - len(columns) - 2 * bool(has_uvs)
        # Integers from 0 to 255 and fractions from 0 to 1 can be distinguished only by the largest value.
        is_byte = np.loadtxt(vertex_rows, usecols=range(len(columns), len(columns) + 3)).max() > 1
        columns += [f"{'uchar' if is_byte else 'float'} {channel}" for channel in _CHANNELS[:channel_count]]
    if has_uvs:
        columns += ["float s", "float t"]
    header_lines = [
        b"ply",
        b"format ascii 1.0",
        b"element vertex " + vertex_count,
        *(f"property {column}".encode() for column in columns),
        b"element face " + face_count,
        b"property list uint int vertex_indices",
    ]
    result = write_ascii_ply(header_lines, rows, copy_path.with_suffix(".ply"))
    result.face_columns = _read_face_colors(rows[len(vertex_rows) :][: int(face_count)])
    return result


def _read_face_colors(rows: list[bytes]) -> dict[str, PlyColumn]:
    """Return the vertex indices and the colors that follow them. A face without a color is white."""
    row_lengths = np.fromiter(map(len, map(bytes.split, rows)), np.int64)
    if row_lengths.max(initial=0) < 1 + 3 + 3:  # shorter than a triangle with a color
        return {}
    tokens = np.array(b" ".join(rows).split(), np.float64)
    row_starts = np.cumsum(row_lengths) - row_lengths
    face_sizes = tokens[row_starts].astype(np.int64)
    has_color = row_lengths >= 1 + face_sizes + 3
    if not has_color.any():
        return {}
    colors = np.ones((len(rows), 3))
    colors[has_color] = tokens[(row_starts + 1 + face_sizes)[has_color, None] + np.arange(3)]
    if colors.max() > 1:
        colors[has_color] /= _MAX_BYTE
    token_columns = np.arange(len(tokens), dtype=np.int64) - np.repeat(row_starts, row_lengths)
    is_index = (token_columns > 0) & (token_columns <= np.repeat(face_sizes, row_lengths))
    ones = np.ones(len(rows), np.int64)
    color_columns = {channel: PlyColumn(values, ones) for channel, values in zip(_CHANNELS, colors.T, strict=False)}
    return {"vertex_indices": PlyColumn(tokens[is_index].astype(np.int64), face_sizes), **color_columns}
