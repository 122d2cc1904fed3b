"""The result type and the helpers that the format validators share."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from charset_normalizer import from_bytes

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray

from ..georeference import select_origin

TRUNCATED_MESSAGE = "The file is cut short"

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_MAX_MESS_RATIO = 9  # disables charset_normalizer's test for natural language, which numeric data fails
_FLOAT32_PATTERN = rb"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE](?:-\d++|\+?0*(?:[12]?\d|3[0-7])))?(?![^\s#])"
_POINT_PATTERN = rb"(?:[ \t]++" + _FLOAT32_PATTERN + rb"){3}"
_SAMPLE_COUNT = 64  # vertex lines that show whether a file can be distant from the origin
_SAMPLE_WINDOW_BYTES = 1024


@dataclass
class PreflightResult:
    """The outcome of validating one input file."""

    path: Path  # the file to import: the input or its normalized copy
    declared_face_count: int = 0  # 0 for formats that declare none
    sidecar_paths: list[Path] = field(default_factory=list)  # the files that the input refers to
    notes: list[str] = field(default_factory=list)
    origin: FloatArray = field(default_factory=lambda: np.zeros(3))  # subtracted from the coordinates, with Z up
    scene_properties: dict[str, Any] = field(default_factory=dict)  # metadata, to store as custom properties
    positions: FloatArray | None = None  # PLY: (V, 3) relative to `origin`, to replace the imported ones
    face_columns: dict[str, Any] = field(default_factory=dict)  # PLY: a PlyColumn for each face property
    frame_rate: float = 0  # USD: time codes per second
    group_count: int = 0  # OBJ: the number of distinct names in `g` statements
    object_names: list[str] = field(default_factory=list)  # OBJ: the arguments of the `o` statements


def validate_finite_coordinates(coordinates: FloatArray) -> None:
    """Raise ProgripError if `coordinates`, of any shape, contains NaN or infinity."""
    if not np.isfinite(coordinates).all():
        raise ProgripError("The file has coordinates that are not finite numbers")


def validate_vertex_lines(text: bytes, keyword: bytes) -> None:
    """Raise ProgripError if a line that starts with `keyword` does not continue with three finite float32 values."""
    common_line = keyword + rb" -?[0-9]{1,9}+\.[0-9]++" * 3 + rb"\n"  # Skipping these first halves the time.
    pattern = rb"\n(?!" + common_line + rb")[ \t]*+(" + keyword + rb"(?=\s|$)(?!" + _POINT_PATTERN + rb").{0,80})"
    if match := re.search(pattern, b"\n" + text):
        line_number = text.count(b"\n", 0, match.start()) + 1
        line = match[1].decode(errors="replace")
        raise ProgripError(f'Line {line_number} is not three finite numbers with decimal points: "{line}"')


def recenter_vertex_lines(text: bytes, keyword: bytes) -> tuple[bytes, FloatArray]:
    """Subtract an origin from validated vertex lines if float32 would distort them. Return the text and the origin."""
    pattern = re.compile(rb"(?m)(^[ \t]*+" + keyword + rb")(" + _POINT_PATTERN + rb")")
    offsets = range(0, len(text), len(text) // _SAMPLE_COUNT + 1)
    matches = (pattern.search(text, offset, _find_line_end(text, offset + _SAMPLE_WINDOW_BYTES)) for offset in offsets)
    sample = np.array([match[2].split() for match in (pattern.search(text), *matches) if match], np.float64)
    if not select_origin(sample).any():
        return text, np.zeros(3)
    fragments = pattern.split(text)
    positions = np.loadtxt(fragments[2::3], ndmin=2)
    origin = select_origin(positions)
    if not origin.any():
        return text, origin
    fragments[2::3] = map(b" %.9g %.9g %.9g".__mod__, map(tuple, (positions - origin).tolist()))
    return b"".join(fragments), origin


def normalize_text(data: bytes) -> bytes:
    """Return `data` as UTF-8 with LF line endings and without a byte-order mark."""
    if not data.isascii():
        data = str(from_bytes(data, cp_isolation=_ENCODINGS, threshold=_MAX_MESS_RATIO).best()).encode()
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def read_prefix(path: Path, byte_count: int = 1024) -> bytes:
    """Return the first `byte_count` bytes of a file."""
    with path.open("rb") as file:
        return file.read(byte_count)


def _find_line_end(text: bytes, offset: int) -> int:
    index = text.find(b"\n", offset)
    return index if index >= 0 else len(text)
