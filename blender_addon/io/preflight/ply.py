"""Validation of PLY files."""

import re
import shutil
from pathlib import Path

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.validation import validate_triangle_count

from ..georeference import select_origin
from .common import TRUNCATED_MESSAGE, PreflightResult, normalize_text, read_prefix, validate_finite_coordinates
from .ply_elements import PlyElement, parse_header, read_binary_element, read_text_element

_MAX_HEADER_BYTES = 1 << 16
_BINARY_HEADER = re.compile(rb"(?s)(ply\s.*?format binary_(little|big)_endian.*?end_header)([ \t]*)\r?\n")
_TEXTURE_COMMENT = re.compile(rb"(?im)^comment[ \t]+TextureFile[ \t]+(.*\S)")


def validate_ply(path: Path, copy_path: Path) -> PreflightResult:
    """Check a PLY file, and write a normalized copy to `copy_path` if it is ASCII or has an irregular header."""
    if match := _BINARY_HEADER.match(read_prefix(path, _MAX_HEADER_BYTES)):
        header = match[1]
        result = _validate_binary_body(path, _parse_header(header, "<" if match[2] == b"little" else ">"), match.end())
        if match[3]:
            result.path = copy_path
            with path.open("rb") as source, copy_path.open("wb") as copy:
                source.seek(match.end())
                copy.write(header + b"\n")
                shutil.copyfileobj(source, copy)
    else:
        header, body = re.split(rb"end_header[ \t]*\n", normalize_text(path.read_bytes()), maxsplit=1)
        header_lines = [b" ".join(line.split()) for line in split_rows(header)]
        if header_lines[0] != b"ply":
            raise ValueError("no PLY signature")
        result = write_ascii_ply(header_lines, split_rows(body), copy_path)
    texture_names = [name.decode(errors="replace") for name in _TEXTURE_COMMENT.findall(header)]
    result.sidecar_paths = [path.parent / name.replace("\\", "/") for name in texture_names]
    return result


def write_ascii_ply(header_lines: list[bytes], rows: list[bytes], copy_path: Path) -> PreflightResult:
    """Validate `rows` against the header, and write both to `copy_path`."""
    header = b"\n".join(header_lines)
    elements = _parse_header(header, "<")
    result = PreflightResult(copy_path, _get_face_count(elements))
    start = 0
    for name, element in elements.items():
        element_rows = rows[start : start + element.row_count]
        start += element.row_count
        if _is_truncated(element, element_rows):
            raise ProgripError(TRUNCATED_MESSAGE)
        if name == "vertex" and element_rows:
            property_names = [column.name for column in element.properties]
            try:
                positions = np.loadtxt(element_rows, usecols=[property_names.index(axis) for axis in "xyz"], ndmin=2)
            except ValueError as error:
                raise ProgripError(f"A vertex is not three numbers with decimal points: {error}") from error
            _record_positions(result, positions)
        elif name == "face" and element_rows and len(element.properties) > 1:
            result.face_columns = read_text_element(element, element_rows)
    copy_path.write_bytes(b"\n".join([header, b"end_header", *rows, b""]))
    return result


def split_rows(text: bytes) -> list[bytes]:
    """Return the stripped lines that are not empty."""
    return list(filter(None, map(bytes.strip, text.splitlines())))


def _parse_header(header: bytes, byte_order: str) -> dict[str, PlyElement]:
    elements = parse_header(header, byte_order)
    validate_triangle_count(max(_get_face_count(elements), elements["vertex"].row_count // 3))
    return elements


def _get_face_count(elements: dict[str, PlyElement]) -> int:
    return elements["face"].row_count if "face" in elements else 0


def _record_positions(result: PreflightResult, positions: FloatArray) -> None:
    with np.errstate(over="ignore"):
        validate_finite_coordinates(positions.astype(np.float32))
    result.origin = select_origin(positions)
    if result.origin.any():
        result.positions = positions - result.origin


def _is_truncated(element: PlyElement, rows: list[bytes]) -> bool:
    if len(rows) < element.row_count:
        return True
    if not rows or not element.properties[0].length_dtype:
        return False
    list_length, *items = rows[-1].split()
    return len(items) < int(list_length)


def _validate_binary_body(path: Path, elements: dict[str, PlyElement], offset: int) -> PreflightResult:
    """Check the file size and the coordinates, and read the face properties."""
    result = PreflightResult(path, _get_face_count(elements))
    data = np.fromfile(path, np.uint8)
    for index, (name, element) in enumerate(elements.items(), 1):
        if name == "face" and len(element.properties) == 1 and index == len(elements):
            _, index_dtype, length_dtype = element.properties[0]
            triangle_bytes = 3 * index_dtype.itemsize + (length_dtype.itemsize if length_dtype else 0)
            if len(data) < offset + element.row_count * triangle_bytes:  # a lower bound, which needs no parsing
                raise ProgripError(TRUNCATED_MESSAGE)
            break
        columns, offset = read_binary_element(element, data, offset)
        if name == "vertex" and columns:
            _record_positions(result, np.column_stack([columns[axis].values for axis in "xyz"]).astype(np.float64))
        elif name == "face" and len(columns) > 1:
            result.face_columns = columns
    return result
