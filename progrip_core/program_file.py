"""The .progrip file: a zip of one JSON header and raw little-endian arrays. See docs/reference/program-file.md."""

import io
import json
import lzma
import math
import operator
import os
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import IO, Any, get_args

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.files import write_atomically
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.program import Assembly, Part, Pattern, PatternGroup, PatternKind, Program
from progrip_core.validation import MAX_TRIANGLES, are_valid_indices

FORMAT_VERSION = 2
LATENT_STEP = 1 / 16
LIMITS = {
    "parts": 100_000,
    "assemblies": 100_000,
    "copies": 5_000_000,
    "assembly members": 5_000_000,
    "patterns": 1_000_000,
    "pattern members": 5_000_000,
    "vertices": 3 * MAX_TRIANGLES,
    "triangles": MAX_TRIANGLES,
    "cells along a latent grid": 128,
    "latent values": 200_000_000,
    "header bytes": 64_000_000,
}

_HEADER_NAME = "program.json"
# Each member of the zip concatenates one field of all parts, so that similar values compress together.
_MEMBER_DTYPES = {
    **dict.fromkeys(["scale", "translations", "rotations", "sizes", "existence", "errors"], "<f8"),
    **{"latent": "i1", "vertices": "<f8", "corners": "<i4", "face_sizes": "<i4", "tessellation": "<i4"},
    **{"assembly_matrices": "<f8", "assembly_parts": "<i4", "assembly_copies": "<i4"},
    **{"pattern_axis": "<f8", "pattern_origin": "<f8", "pattern_spacing": "<f8", "pattern_copies": "<i4"},
}
_POSE_SHAPES = {"translations": (3,), "rotations": (3, 3), "sizes": (3,), "existence": (), "errors": ()}
# Latents rarely contain repeated sequences, so LZMA serves as an adaptive range coder without position context.
_LATENT_FILTERS = [{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 20, "lc": 1, "lp": 0, "pb": 0}]
_MAX_PATTERN_DEPTH = 32  # The most axes that an array has in numpy 1.x.
_PARSE_ERRORS = (ArithmeticError, EOFError, LookupError, RuntimeError, TypeError, ValueError, OSError)

Header = dict[str, Any]


def dumps(program: Program) -> bytes:
    """Serialize a program. Latents are quantized to steps of 1/16 within ±8, and all other values are exact."""
    columns: dict[str, list[np.ndarray]] = defaultdict(list)
    header = {
        "format": "progrip",
        "version": FORMAT_VERSION,
        "tolerance": float(program.tolerance),
        "decoder": program.decoder,
        "parts": [_write_part(part, columns) for part in program.parts],
        "assemblies": [_write_assembly(assembly, columns) for assembly in program.assemblies],
        "patterns": [_write_pattern(pattern, columns) for pattern in program.patterns],
        "pattern_groups": [_write_pattern_group(group, columns) for group in program.pattern_groups],
    }
    _check_limits(header)
    members = {
        name: np.concatenate(arrays, axis=None).astype(_MEMBER_DTYPES[name]).tobytes()
        for name, arrays in columns.items()
    }
    if "latent" in members:
        members["latent"] = lzma.compress(members["latent"], lzma.FORMAT_RAW, filters=_LATENT_FILTERS)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in ({_HEADER_NAME: json.dumps(header).encode()} | members).items():
            # A ZipInfo has a fixed date, so equal programs give equal bytes.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()


def loads(data: bytes) -> Program:
    """Deserialize a program. Raises ProgripError as `load` does."""
    return _read_program(io.BytesIO(data), "The program")


def save(program: Program, path: str | os.PathLike[str]) -> None:
    """Write a program to a file atomically."""
    write_atomically(Path(path), dumps(program))


def load(path: str | os.PathLike[str]) -> Program:
    """Read a program. Raises ProgripError if the file is unreadable, damaged, too large or of a newer version."""
    try:
        with Path(path).open("rb") as file:
            return _read_program(file, Path(path).name)
    except OSError as error:
        raise ProgripError(f"Cannot read {path}: {error.strerror}") from error


def _write_part(part: Part, columns: dict[str, list[np.ndarray]]) -> Header:
    entry: Header = {"name": part.name, "copies": len(part.translations)}
    for name in ["scale", *_POSE_SHAPES]:
        columns[name].append(getattr(part, name))
    if part.latent is not None:
        if not np.isfinite(part.latent).all():
            raise ProgripError(f"The latent of the part {part.name!r} is not finite")
        # A smooth grid compresses better as differences along some axes. These wrap modulo 256, so they are lossless.
        encodings = [np.clip(np.round(part.latent / LATENT_STEP), -128, 127).astype(np.int8)]
        for axis in range(1, part.latent.ndim):
            encodings.append(np.diff(encodings[-1], axis=axis, prepend=np.int8(0)))
        difference_order = int(np.argmin([_compute_entropy(encoding) for encoding in encodings]))
        entry["latent"] = {"shape": list(part.latent.shape), "differenced": difference_order}
        columns["latent"].append(encodings[difference_order])
    if (mesh := part.mesh) is not None:
        entry["mesh"] = {
            "vertices": len(mesh.vertices),
            "corners": len(mesh.corners),
            "faces": len(mesh.face_sizes),
            "tessellated": mesh.tessellation is not None,
        }
        for name in ("vertices", "corners", "face_sizes"):
            columns[name].append(getattr(mesh, name))
        if mesh.tessellation is not None:
            columns["tessellation"].append(mesh.tessellation - mesh.face_starts[mesh.triangle_faces, None])
    return entry


def _write_assembly(assembly: Assembly, columns: dict[str, list[np.ndarray]]) -> Header:
    for name in ("matrices", "parts", "copies"):
        columns[f"assembly_{name}"].append(getattr(assembly, name))
    return {"name": assembly.name, "occurrences": len(assembly.matrices), "members": len(assembly.parts)}


def _write_pattern(pattern: Pattern, columns: dict[str, list[np.ndarray]]) -> Header:
    for name in ("axis", "origin", "spacing"):
        columns[f"pattern_{name}"].append(np.asarray(getattr(pattern, name)))
    return {"kind": pattern.kind, "count": operator.index(pattern.count)}


def _write_pattern_group(group: PatternGroup, columns: dict[str, list[np.ndarray]]) -> Header:
    columns["pattern_copies"].append(group.copies)
    return {"part": operator.index(group.part), "patterns": list(map(operator.index, group.patterns))}


def _get_group_shape(entry: Header, header: Header) -> list[int]:
    _require_condition(0 < len(entry["patterns"]) <= _MAX_PATTERN_DEPTH, "a group has too few or too many patterns")
    return [_parse_count(header["patterns"][_parse_count(index)]["count"]) for index in entry["patterns"]]


def _compute_entropy(values: IntArray) -> float:
    probabilities = np.unique(values, return_counts=True)[1] / values.size
    return float(-probabilities @ np.log(probabilities))


def _check_limits(header: Header) -> None:
    parts = header["parts"]
    assemblies = header["assemblies"]
    meshes = [part["mesh"] for part in parts if "mesh" in part]
    grid_shapes = [[_parse_count(side) for side in part["latent"]["shape"]] for part in parts if "latent" in part]
    _require_condition(all(len(grid) <= 4 for grid in grid_shapes), "a latent has too many axes")
    _require_condition(
        all(mesh["corners"] >= 3 * _parse_count(mesh["faces"]) for mesh in meshes), "a mesh has too few corners"
    )
    counts = {
        "parts": len(parts),
        "assemblies": len(assemblies),
        "copies": sum(_parse_count(part["copies"]) for part in parts),
        "assembly members": sum(
            max(_parse_count(a["occurrences"]), 1) * max(_parse_count(a["members"]), 1) for a in assemblies
        ),
        "patterns": len(header["patterns"]),
        "pattern members": sum(math.prod(_get_group_shape(group, header)) for group in header["pattern_groups"]),
        "vertices": sum(_parse_count(mesh["vertices"]) for mesh in meshes),
        "triangles": sum(_parse_count(mesh["corners"]) - 2 * mesh["faces"] for mesh in meshes),
        "cells along a latent grid": max((side for grid in grid_shapes for side in grid[1:]), default=0),
        "latent values": sum(map(math.prod, grid_shapes)),
    }
    for quantity, count in counts.items():
        _check_limit(quantity, count)


def _check_limit(quantity: str, count: int) -> None:
    if count > LIMITS[quantity]:
        raise ProgripError(f"The program has {count:,} {quantity}; the limit is {LIMITS[quantity]:,}")


def _parse_count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"a count must be a non-negative integer, got {value!r:.40}")
    return value


def _require_condition(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _read_program(file: IO[bytes], label: str) -> Program:
    try:
        with zipfile.ZipFile(file) as archive:
            _require_condition(
                all(i.compress_type in (0, zipfile.ZIP_DEFLATED) for i in archive.infolist()), "unknown compression"
            )
            _check_limit("header bytes", size := archive.getinfo(_HEADER_NAME).file_size)
            header = json.loads(archive.open(_HEADER_NAME).read(size))
            _require_condition(header["format"] == "progrip", "it names another format")
            if _parse_count(header["version"]) > FORMAT_VERSION:
                raise ProgripError(
                    f"{label} is from a newer ProGRIP (file version {header['version']}, "
                    f"this one reads {FORMAT_VERSION}): update ProGRIP to open it"
                )
            if header["version"] < 2:
                header |= {"patterns": [], "pattern_groups": []}
            _check_limits(header)
            columns = _ColumnReader(archive)
            parts = [_read_part(entry, columns) for entry in header["parts"]]
            instance_counts = np.array([len(part.translations) for part in parts], np.int64)
            assemblies = [_read_assembly(entry, columns, instance_counts) for entry in header["assemblies"]]
            patterns = [_read_pattern(entry, columns) for entry in header["patterns"]]
            groups = [
                _read_pattern_group(entry, header, columns, instance_counts) for entry in header["pattern_groups"]
            ]
            _require_condition(columns.is_exhausted(), "it holds more than its header says")
            _require_condition(0 <= header["tolerance"] < math.inf, "the tolerance is not a length")
            return Program(parts, assemblies, float(header["tolerance"]), str(header["decoder"]), patterns, groups)
    except (*_PARSE_ERRORS, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise ProgripError(f"{label} is damaged, or is not a .progrip file ({error})") from error


class _ColumnReader:
    """Reads arrays sequentially from the zip's members, so it never decompresses more than the header declares."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.streams: dict[str, Any] = {
            name: archive.open(name) for name in archive.namelist() if name in _MEMBER_DTYPES
        }
        if "latent" in self.streams:
            self.streams["latent"] = lzma.LZMAFile(  # noqa: SIM115
                self.streams["latent"], format=lzma.FORMAT_RAW, filters=_LATENT_FILTERS
            )

    def read_array(self, name: str, *shape: int) -> np.ndarray:
        dtype = np.dtype(_MEMBER_DTYPES[name])
        values = np.frombuffer(self.streams[name].read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        _require_condition(name == "errors" or np.isfinite(values).all(), f"{name} is not finite")
        return values.astype(np.float64 if dtype.kind == "f" else np.int8 if name == "latent" else np.int64)

    def is_exhausted(self) -> bool:
        return not any(stream.read(1) for stream in self.streams.values())


def _read_part(entry: Header, columns: _ColumnReader) -> Part:
    poses = {name: columns.read_array(name, entry["copies"], *shape) for name, shape in _POSE_SHAPES.items()}
    latent = None
    if "latent" in entry:
        quantized = columns.read_array("latent", *entry["latent"]["shape"])
        for axis in range(_parse_count(entry["latent"]["differenced"])):
            quantized = np.cumsum(quantized, axis=axis + 1, dtype=np.int8)
        latent = quantized.astype(np.float32) * LATENT_STEP
    mesh = _read_mesh(entry["mesh"], columns) if "mesh" in entry else None
    return Part(str(entry["name"]), columns.read_array("scale", 3), **poses, latent=latent, mesh=mesh)


def _read_mesh(entry: Header, columns: _ColumnReader) -> Mesh:
    vertices = columns.read_array("vertices", entry["vertices"], 3)
    corners = columns.read_array("corners", entry["corners"])
    sizes = columns.read_array("face_sizes", entry["faces"])
    _require_condition((sizes >= 3).all() and sizes.sum() == len(corners), "a mesh's faces do not match its corners")
    _require_condition(are_valid_indices(corners, len(vertices)), "a face uses a vertex that is not there")
    mesh = Mesh(vertices, corners, sizes)
    if not entry["tessellated"]:
        return mesh
    faces = mesh.triangle_faces[:, None]
    offsets = columns.read_array("tessellation", len(faces), 3)
    _require_condition(are_valid_indices(offsets, sizes[faces]), "a triangle leaves its face")
    return Mesh(vertices, corners, sizes, offsets + mesh.face_starts[faces])


def _read_assembly(entry: Header, columns: _ColumnReader, instance_counts: IntArray) -> Assembly:
    parts = columns.read_array("assembly_parts", entry["members"])
    instances = columns.read_array("assembly_copies", entry["occurrences"], entry["members"])
    is_valid = are_valid_indices(parts, len(instance_counts)) and are_valid_indices(instances, instance_counts[parts])
    _require_condition(is_valid, "an assembly holds a copy that is not there")
    return Assembly(
        str(entry["name"]), columns.read_array("assembly_matrices", entry["occurrences"], 4, 4), parts, instances
    )


def _read_pattern(entry: Header, columns: _ColumnReader) -> Pattern:
    kind = entry["kind"]
    count = _parse_count(entry["count"])
    _require_condition(kind in get_args(PatternKind), "a pattern is of an unknown kind")
    _require_condition(count == 2 if kind == "mirror" else count >= 2, "a pattern has an impossible count")
    axis = columns.read_array("pattern_axis", 3)
    _require_condition(np.isclose(math.hypot(*axis), 1), "a pattern's axis is not a unit vector")
    origin = columns.read_array("pattern_origin", 3)
    return Pattern(kind, count, axis, origin, float(columns.read_array("pattern_spacing")))


def _read_pattern_group(
    entry: Header, header: Header, columns: _ColumnReader, instance_counts: IntArray
) -> PatternGroup:
    instances = columns.read_array("pattern_copies", *_get_group_shape(entry, header))
    is_valid = are_valid_indices(instances, instance_counts[_parse_count(entry["part"])])
    _require_condition(is_valid, "a pattern holds a copy that is not there")
    return PatternGroup(entry["part"], tuple(entry["patterns"]), instances)
