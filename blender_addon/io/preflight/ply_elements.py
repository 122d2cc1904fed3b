"""Reading of the PLY properties that Blender's importer discards or rounds to float32."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import IntArray, concatenate_ranges

from .common import TRUNCATED_MESSAGE

_DTYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"},
    **{"int8": "i1", "uint8": "u1", "int16": "i2", "uint16": "u2", "int32": "i4", "uint32": "u4"},
    **{"float": "f4", "double": "f8", "float32": "f4", "float64": "f8"},
}


class PlyProperty(NamedTuple):
    """A column of an element."""

    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # None unless it is a list


class PlyColumn(NamedTuple):
    """The values of one property in all rows."""

    values: np.ndarray  # (sum of lengths,) in the property's dtype
    lengths: IntArray  # (rows,), all 1 unless it is a list


@dataclass
class PlyElement:
    """A table that the header declares."""

    row_count: int
    properties: list[PlyProperty] = field(default_factory=list)


def parse_header(header: bytes, byte_order: str) -> dict[str, PlyElement]:
    """Return the elements by name. `byte_order` is "<" or ">"."""
    elements: dict[str, PlyElement] = {}
    for tokens in map(str.split, header.decode(errors="replace").splitlines()):
        if tokens[:1] == ["element"]:
            elements[tokens[1]] = PlyElement(int(tokens[2]))
        elif tokens[:1] == ["property"]:
            length_dtype = np.dtype(byte_order + _DTYPES[tokens[2]]) if tokens[1] == "list" else None
            dtype = np.dtype(byte_order + _DTYPES[tokens[-2]])
            list(elements.values())[-1].properties.append(PlyProperty(tokens[-1], dtype, length_dtype))
    return elements


def read_text_element(element: PlyElement, rows: list[bytes]) -> dict[str, PlyColumn]:
    """Read the columns of an ASCII element."""
    row_lengths = np.fromiter(map(len, map(bytes.split, rows)), np.int64)
    tokens = np.array(b" ".join(rows).split(), np.float64)
    positions = np.cumsum(row_lengths) - row_lengths
    columns = {}
    for name, dtype, length_dtype in element.properties:
        lengths = np.ones(len(rows), np.int64)
        if length_dtype:
            lengths = tokens[positions].astype(np.int64)
            positions = positions + 1
        columns[name] = PlyColumn(tokens[concatenate_ranges(positions, lengths)].astype(dtype), lengths)
        positions = positions + lengths
    return columns


def read_binary_element(element: PlyElement, data: np.ndarray, offset: int) -> tuple[dict[str, PlyColumn], int]:
    """Read the columns of the element at `offset` in the uint8 array `data`, and return them with its end offset."""
    if not element.row_count:
        return {}, offset
    try:
        row_size = _measure_row(element, data, offset)
        if offset + row_size * element.row_count <= len(data):
            row_offsets = offset + row_size * np.arange(element.row_count, dtype=np.int64)
            if columns := _gather_columns(element, data, row_offsets, is_uniform=True):
                return columns, offset + row_size * element.row_count
        offsets = [offset]
        for _ in range(element.row_count):  # Sequential, because each offset depends on the preceding list lengths.
            offsets.append(offsets[-1] + _measure_row(element, data, offsets[-1]))
        return _gather_columns(element, data, np.array(offsets[:-1], np.int64), is_uniform=False), offsets[-1]
    except (IndexError, struct.error) as error:
        raise ProgripError(TRUNCATED_MESSAGE) from error


def _measure_row(element: PlyElement, data: np.ndarray, offset: int) -> int:
    """Return the size in bytes of the row at `offset`."""
    size = 0
    for _, dtype, length_dtype in element.properties:
        length = 1
        if length_dtype:
            length_format = (">" if length_dtype.byteorder == ">" else "<") + length_dtype.char.replace("l", "i")
            (length,) = struct.unpack_from(length_format, data.data, offset + size)
            size += length_dtype.itemsize
        size += length * dtype.itemsize
    return size


def _gather_columns(
    element: PlyElement, data: np.ndarray, positions: IntArray, is_uniform: bool
) -> dict[str, PlyColumn]:
    """Read the rows at the byte offsets `positions`. Return no columns if `is_uniform` is a wrong assumption."""

    def gather(offsets: IntArray, dtype: np.dtype) -> np.ndarray:
        return np.ndarray(len(data) - dtype.itemsize + 1, dtype, data, strides=1)[offsets]

    columns = {}
    for name, dtype, length_dtype in element.properties:
        lengths = np.ones(len(positions), np.int64)
        if length_dtype:
            lengths = gather(positions, length_dtype).astype(np.int64)
            positions = positions + length_dtype.itemsize
            if is_uniform and (lengths != lengths[0]).any():
                return {}
        item_offsets = dtype.itemsize * concatenate_ranges(np.zeros_like(lengths), lengths)
        columns[name] = PlyColumn(gather(positions.repeat(lengths) + item_offsets, dtype), lengths)
        positions = positions + lengths * dtype.itemsize
    return columns
