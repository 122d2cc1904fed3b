"""Conversion between accessors and numpy arrays."""

import hashlib
from typing import NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray

from .compression import DRACO_EXTENSION, decode_draco, decode_view
from .document import ALIGNMENT_BYTES, Bytes, GltfDocument, JsonObject, get_extension

TRIANGLES = 4
TRIANGLE_STRIP = 5
TRIANGLE_FAN = 6
VERTEX_TARGET = 34962
INDEX_TARGET = 34963

_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_TYPES = {np.dtype(dtype): component_type for component_type, dtype in _DTYPES.items()}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT2": 4, "MAT3": 9, "MAT4": 16}


class AttributeFormat(NamedTuple):
    """The element type of an accessor."""

    component_type: int
    type: str
    normalized: bool = False

    @classmethod
    def from_accessor(cls, accessor: JsonObject) -> "AttributeFormat":
        """Return the format that an accessor declares."""
        return cls(accessor["componentType"], accessor["type"], accessor.get("normalized", False))

    @property
    def dtype(self) -> np.dtype:
        """The type of one component."""
        return np.dtype(_DTYPES[self.component_type])

    @property
    def width(self) -> int:
        """The number of components."""
        return _WIDTHS[self.type]

    @property
    def element_bytes(self) -> int:
        """The size of one element, without padding."""
        return self.width * self.dtype.itemsize


class Attribute(NamedTuple):
    """The values of an accessor, as they are stored."""

    values: np.ndarray  # (N, format.width), of format.dtype
    format: AttributeFormat

    @classmethod
    def from_floats(cls, values: FloatArray, attribute_format: AttributeFormat | None = None) -> "Attribute":
        """Encode (N, width) values in a format, by default as float32 vectors."""
        attribute_format = attribute_format or AttributeFormat(
            _COMPONENT_TYPES[np.dtype("<f4")], f"VEC{values.shape[1]}"
        )
        if attribute_format.normalized:
            limits = np.iinfo(attribute_format.dtype)
            values = np.rint(values * limits.max).clip(limits.min, limits.max)
        return cls(values[:, : attribute_format.width].astype(attribute_format.dtype), attribute_format)

    def to_floats(self) -> FloatArray:
        """Return (N, width) float32 values, with normalized integers scaled to the unit range."""
        values = self.values.astype(np.float32, copy=False)
        return np.maximum(values / np.iinfo(self.format.dtype).max, -1) if self.format.normalized else values

    def select_rows(self, rows: IntArray) -> "Attribute":
        """Return the elements at these indices."""
        return Attribute(self.values.take(rows, axis=0), self.format)

    def compute_digest(self) -> bytes:
        """Return a hash of the format and the values."""
        digest = hashlib.sha1(repr(self.format).encode())
        digest.update(np.ascontiguousarray(self.values).data)
        return digest.digest()


class PrimitiveArrays(NamedTuple):
    """The vertex data of a primitive."""

    indices: IntArray  # (C,) int64, in the order of the primitive's mode
    attributes: dict[str, Attribute]

    def compute_digest(self) -> bytes:
        """Return a hash of the indices and the attributes."""
        digest = hashlib.sha1(np.ascontiguousarray(self.indices).data)
        for name, attribute in self.attributes.items():
            digest.update(name.encode() + attribute.compute_digest())
        return digest.digest()


class AccessorReader:
    """Reads the accessors of a document, and decompresses each buffer view once."""

    def __init__(self, document: GltfDocument) -> None:
        """Read from `document`, whose existing views must not change meanwhile."""
        self._document = document
        self._views: dict[int, Bytes] = {}

    def read_accessor(self, accessor_index: int) -> Attribute:
        """Return an accessor's values, with its sparse substitutions applied. The array may be read-only."""
        accessor = self._document.root["accessors"][accessor_index]
        attribute_format = AttributeFormat.from_accessor(accessor)
        if "bufferView" in accessor:
            values = self._read_elements(accessor, accessor["count"], attribute_format)
        else:
            values = np.zeros((accessor["count"], attribute_format.width), attribute_format.dtype)
        if sparse := accessor.get("sparse"):
            index_format = AttributeFormat(sparse["indices"]["componentType"], "SCALAR")
            rows = self._read_elements(sparse["indices"], sparse["count"], index_format)[:, 0]
            values = values.copy()
            values[rows] = self._read_elements(sparse["values"], sparse["count"], attribute_format)
        return Attribute(values, attribute_format)

    def read_primitive(self, primitive: JsonObject) -> PrimitiveArrays:
        """Return the indices and attributes of a primitive that has positions."""
        indices = None
        decoded = {}
        if compression := get_extension(primitive, DRACO_EXTENSION):
            indices, decoded = decode_draco(self._document, compression)
        elif "indices" in primitive:
            indices = self.read_accessor(primitive["indices"]).values[:, 0]
        attributes = {}
        for name, accessor_index in primitive["attributes"].items():
            if name in decoded:
                attribute_format = AttributeFormat.from_accessor(self._document.root["accessors"][accessor_index])
                values = decoded[name].astype(attribute_format.dtype).reshape(-1, attribute_format.width)
                attributes[name] = Attribute(values, attribute_format)
            else:
                attributes[name] = self.read_accessor(accessor_index)
        if indices is None:
            indices = np.arange(len(attributes["POSITION"].values))
        vertex_count = len(attributes["POSITION"].values)
        if len(indices) and indices.max() >= vertex_count:
            raise ValueError(f"a primitive with {vertex_count} vertices has the index {indices.max()}")
        return PrimitiveArrays(indices.astype(np.int64), attributes)

    def _read_elements(self, location: JsonObject, count: int, attribute_format: AttributeFormat) -> np.ndarray:
        view_index = location["bufferView"]
        if view_index not in self._views:
            self._views[view_index] = decode_view(self._document, view_index)
        stride = self._document.root["bufferViews"][view_index].get("byteStride") or attribute_format.element_bytes
        dtype = attribute_format.dtype
        shape = (count, attribute_format.width)
        return np.ndarray(
            shape, dtype, self._views[view_index], location.get("byteOffset", 0), (stride, dtype.itemsize)
        )


class AccessorWriter:
    """Appends accessors to a document. Equal data is stored once."""

    def __init__(self, document: GltfDocument) -> None:
        """Write to `document`."""
        self._document = document
        self._accessor_indices: dict[object, int] = {}

    def add_attribute(self, name: str, attribute: Attribute) -> int:
        """Store the vertex attribute with this semantic, and return its accessor index."""
        return self._add_accessor(attribute, VERTEX_TARGET, has_bounds=name == "POSITION")

    def add_indices(self, indices: IntArray) -> int:
        """Store vertex indices (C,), and return their accessor index."""
        # The largest value of a type means a primitive restart.
        dtype = np.dtype("<u2" if indices.max() < np.iinfo(np.uint16).max else "<u4")
        attribute = Attribute(indices.astype(dtype)[:, None], AttributeFormat(_COMPONENT_TYPES[dtype], "SCALAR"))
        return self._add_accessor(attribute, INDEX_TARGET, has_bounds=False)

    def add_primitive(self, arrays: PrimitiveArrays) -> JsonObject:
        """Store vertex data, and return the `attributes` and `indices` properties of its primitive."""
        attributes = {name: self.add_attribute(name, attribute) for name, attribute in arrays.attributes.items()}
        return {"attributes": attributes, "indices": self.add_indices(arrays.indices)}

    def _add_accessor(self, attribute: Attribute, target: int, has_bounds: bool) -> int:
        key = (attribute.compute_digest(), target, has_bounds)
        if key in self._accessor_indices:
            return self._accessor_indices[key]
        values, attribute_format = attribute
        rows = np.ascontiguousarray(values).view(np.uint8)
        view_properties = {"target": target}
        if target == VERTEX_TARGET and (padding := -rows.shape[1] % ALIGNMENT_BYTES):
            rows = np.pad(rows, ((0, 0), (0, padding)))
            view_properties["byteStride"] = rows.shape[1]
        accessor: JsonObject = {
            "bufferView": self._document.add_view(rows.tobytes(), **view_properties),
            "componentType": attribute_format.component_type,
            "count": len(values),
            "type": attribute_format.type,
        }
        if attribute_format.normalized:
            accessor["normalized"] = True
        if has_bounds:
            accessor |= {"min": values.min(0).tolist(), "max": values.max(0).tolist()}
        self._accessor_indices[key] = self._document.add_element("accessors", accessor)
        return self._accessor_indices[key]


def has_triangles(primitive: JsonObject) -> bool:
    """Return whether the primitive is a triangle list, strip or fan with positions."""
    return primitive.get("mode", TRIANGLES) >= TRIANGLES and "POSITION" in primitive["attributes"]


def get_corner_count(document: GltfDocument, primitive: JsonObject) -> int:
    """Return the number of indices that a primitive with positions declares."""
    return document.root["accessors"][primitive.get("indices", primitive["attributes"]["POSITION"])]["count"]


def triangulate_indices(primitive: JsonObject, indices: IntArray) -> IntArray:
    """Return the (T, 3) triangles that the indices (C,) of a triangle list, strip or fan describe."""
    mode = primitive.get("mode", TRIANGLES)
    if mode == TRIANGLES or get_extension(primitive, DRACO_EXTENSION):
        return indices[: len(indices) // 3 * 3].reshape(-1, 3)
    triangles = np.stack([indices[:-2], indices[1:-1], indices[2:]], axis=1)
    if mode == TRIANGLE_FAN:
        triangles[:, 0] = indices[:1]
    else:
        triangles[1::2] = triangles[1::2, [0, 2, 1]]
    return triangles
