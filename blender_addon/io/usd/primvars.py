"""Conversion of primvars to Blender attributes, which the instancing stage transfers, and back."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, find_distinct_rows, normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points

from ...bpy_utils.mesh_arrays import AttributeLayer, MeshArrays
from .openusd import Sdf, UsdGeom, Vt
from .specs import TOPOLOGY_ATTRIBUTES, write_attribute

DOMAINS = {"vertex": "POINT", "varying": "POINT", "uniform": "FACE", "faceVarying": "CORNER"}  # By interpolation.
DIRECTIONAL_ROLES = ("Point", "Vector", "Normal")  # The values of these roles follow the prim's transform.
NORMAL_ATTRIBUTES = ("normals", "primvars:normals")  # In order of increasing precedence.
FLOAT_DATA_TYPES = {1: "FLOAT", 2: "FLOAT2", 3: "FLOAT_VECTOR", 4: "FLOAT_COLOR"}  # By width.


@dataclass(frozen=True)
class PrimvarConfig:
    """Tolerances for restoring the interpolation of a primvar that Blender stores on corners."""

    uv_tolerance: float = 1e-6  # Float32 rounding of interpolated UVs.
    normal_tolerance: float = 2e-3  # Blender quantizes each corner's custom normal separately.


DEFAULT_CONFIG = PrimvarConfig()


class PrimvarValues(NamedTuple):
    """The contents of one primvar of a part."""

    values: Any  # A Vt array.
    indices: IntArray | None
    interpolation: str


@dataclass(frozen=True, eq=False)
class SourcePrimvar:
    """A primvar or the normals attribute of a source mesh."""

    attribute: Any
    values: Any
    indices: IntArray | None
    interpolation: str
    element_size: int

    @property
    def is_normal(self) -> bool:
        """Whether it holds the shading normals."""
        return self.attribute.GetName() in NORMAL_ATTRIBUTES

    @property
    def is_directional(self) -> bool:
        """Whether its values in a part depend on the part's pose, and are not converted by the instancing stage."""
        return not self.is_normal and self.attribute.GetTypeName().role in DIRECTIONAL_ROLES

    @cached_property
    def layer_name(self) -> str:
        """The name of its Blender attribute."""
        return format_layer_name(self.attribute.GetName())

    @cached_property
    def table(self) -> np.ndarray:
        """(N, element size, ...) distinct or repeated values. Values that are not numbers are Python objects."""
        is_numeric = hasattr(self.values, "FromNumpy")
        values = np.array(self.values) if is_numeric else np.fromiter(self.values, object)
        return values.reshape(-1, self.element_size, *values.shape[1:])

    @cached_property
    def data_type(self) -> str:
        """The Blender data type. INT stores indices into `table`, for the types that Blender cannot interpolate."""
        width = self.table[0].size
        role = self.attribute.GetTypeName().role
        is_float = self.table.dtype.kind == "f" and self.element_size == 1 and self.table.ndim <= 3
        if not is_float or (self.table.dtype == np.float64 and role != "TextureCoordinate"):
            return "INT"
        if role == "Color":
            return "FLOAT_COLOR"
        return FLOAT_DATA_TYPES[width] if width < 4 else "INT"

    def has_element_count(self, element_count: int) -> bool:
        """Return whether it has a valid value for each of exactly `element_count` elements."""
        if not self.attribute.GetTypeName().isArray or len(self.values) % self.element_size:
            return False
        if self.indices is None:
            return len(self.table) == element_count
        return len(self.indices) == element_count and 0 <= self.indices.min() <= self.indices.max() < len(self.table)

    def encode_layer(self, mesh: Mesh) -> AttributeLayer:
        """Return the Blender attribute. UVs and normals are expanded to the corners of the source `mesh`."""
        rows = np.arange(len(self.table), dtype=np.int64) if self.indices is None else self.indices
        domain = DOMAINS[self.interpolation]
        if self.is_normal or self.data_type == "FLOAT2":
            rows = rows[_get_corner_elements(mesh, domain)]
            domain = "CORNER"
        if self.data_type == "INT" and not self.is_normal:
            # The first row with each value, so that instances with equal values get equal attributes.
            first_rows, inverse = find_distinct_rows(self.table)
            return AttributeLayer(domain, "INT", first_rows[inverse][rows, None].astype(np.int32))
        values = self.table[rows].reshape(len(rows), -1).astype(np.float32)
        if self.data_type == "FLOAT_COLOR":
            values = np.pad(values, [(0, 0), (0, 4 - values.shape[1])], constant_values=1)
        return AttributeLayer(domain, self.data_type, values)

    def decode_layer(
        self, arrays: MeshArrays, pose: FloatArray, config: PrimvarConfig = DEFAULT_CONFIG
    ) -> PrimvarValues:
        """Return the primvar of a part with these `arrays`, at a (4, 4) `pose` in the source's coordinates."""
        values = get_corner_normals(arrays) if self.is_normal else arrays.layers[self.layer_name].values
        interpolation = self.interpolation
        if self.is_normal or self.data_type == "FLOAT2":
            tolerance = config.normal_tolerance if self.is_normal else config.uv_tolerance
            values, interpolation = _reduce_corner_values(values, arrays.mesh, interpolation, tolerance)
        if self.data_type == "INT" and not self.is_normal:
            table = self.table[values[:, 0]]
        else:
            table = values[:, : self.table[0].size].reshape(-1, *self.table.shape[1:])
        if self.is_directional:
            role = self.attribute.GetTypeName().role
            table = _transform_to_part(table.reshape(-1, 3), role, pose).reshape(table.shape)
        indices = None
        if self.indices is not None:
            first_rows, indices = find_distinct_rows(table)
            table = table[first_rows]
        flat_values = np.ascontiguousarray(table.reshape(-1, *table.shape[2:]), self.table.dtype)
        array_type = type(self.values)
        is_numeric = flat_values.dtype != object
        array = array_type.FromNumpy(flat_values) if is_numeric else array_type(flat_values.tolist())
        return PrimvarValues(array, indices, interpolation)


def format_layer_name(name: str) -> str:
    """Return a Blender attribute name for a USD name, which may be longer than Blender allows or reserved by it."""
    return f"usd {zlib.crc32(name.encode()):08x}"


def count_elements(prim: Any, time: Any) -> dict[str, int]:
    """Return the number of elements of a mesh prim for each interpolation except constant."""
    point_count, face_count, corner_count = (len(prim.GetAttribute(name).Get(time)) for name in TOPOLOGY_ATTRIBUTES)
    return {"vertex": point_count, "varying": point_count, "uniform": face_count, "faceVarying": corner_count}


def list_primvars(prim: Any, time: Any) -> list[SourcePrimvar]:
    """Return the normals attribute and the primvars of a mesh prim that have a value at `time`."""
    primvars = []
    mesh = UsdGeom.Mesh(prim)
    if normals := mesh.GetNormalsAttr().Get(time):
        primvars.append(SourcePrimvar(mesh.GetNormalsAttr(), normals, None, mesh.GetNormalsInterpolation(), 1))
    for primvar in UsdGeom.PrimvarsAPI(prim).GetPrimvarsWithAuthoredValues():
        values = primvar.Get(time)
        if values is None or (primvar.GetTypeName().isArray and not len(values)):
            continue
        indices = np.array(primvar.GetIndices(time), np.int64) if primvar.IsIndexed() else None
        interpolation = primvar.GetInterpolation()
        primvars.append(SourcePrimvar(primvar.GetAttr(), values, indices, interpolation, primvar.GetElementSize()))
    return primvars


def write_primvar(mesh_spec: Any, name: str, type_name: Any, primvar: PrimvarValues) -> None:
    """Set the values, indices and interpolation of a primvar spec, which is created if absent."""
    attribute = write_attribute(mesh_spec, name, type_name, primvar.values)
    attribute.SetInfo("interpolation", primvar.interpolation)
    if primvar.indices is not None:
        write_attribute(mesh_spec, f"{name}:indices", Sdf.ValueTypeNames.IntArray, create_int_array(primvar.indices))


def create_int_array(values: IntArray) -> Any:
    """Return (N,) integers as a Vt.IntArray."""
    return Vt.IntArray.FromNumpy(np.ascontiguousarray(values, np.int32))


def get_corner_normals(arrays: MeshArrays) -> FloatArray:
    """Return (C, 3) float32 shading normals, also for a flat-shaded mesh."""
    if arrays.normals is not None:
        return arrays.normals
    return normalize_vectors(arrays.face_area_vectors)[arrays.mesh.corner_faces].astype(np.float32)


def _get_corner_elements(mesh: Mesh, domain: str) -> IntArray:
    """Return (C,) the index of each corner's element in `domain`."""
    if domain == "CORNER":
        return np.arange(len(mesh.corners), dtype=np.int64)
    return mesh.corners if domain == "POINT" else mesh.corner_faces


def _reduce_corner_values(
    values: FloatArray, mesh: Mesh, interpolation: str, tolerance: float
) -> tuple[FloatArray, str]:
    """Return (C, width) corner values with `interpolation` if they agree within each element, or as faceVarying."""
    domain = DOMAINS[interpolation]
    elements = _get_corner_elements(mesh, domain)
    element_count = len(mesh.vertices) if domain == "POINT" else elements.max() + 1
    reduced = np.zeros((element_count, values.shape[1]), values.dtype)
    reduced[elements] = values
    return (
        (reduced, interpolation) if np.abs(reduced[elements] - values).max() <= tolerance else (values, "faceVarying")
    )


def _transform_to_part(values: FloatArray, role: str, pose: FloatArray) -> FloatArray:
    """Map (N, 3) values of a directional role from the source's coordinates to those of a part at a (4, 4) `pose`."""
    if role == "Point":
        return transform_points(np.linalg.inv(pose), values)
    if role == "Vector":
        return values @ np.linalg.inv(pose[:3, :3]).T
    return normalize_vectors(values @ pose[:3, :3]) * np.linalg.norm(values, axis=1, keepdims=True)
