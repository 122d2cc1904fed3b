"""The contents of a Blender mesh as numpy arrays that are independent of the datablock."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import bpy
import numpy as np

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, cross
from progrip_core.geometry.mesh import Mesh

# By attribute data type: the RNA property of an element, its width, and the dtype that Blender copies fastest.
ATTRIBUTE_FORMATS: dict[str, tuple[str, int, type]] = {
    "FLOAT": ("value", 1, np.float32),
    "INT": ("value", 1, np.int32),
    "INT8": ("value", 1, np.int8),
    "BOOLEAN": ("value", 1, np.bool_),
    "FLOAT2": ("vector", 2, np.float32),
    "FLOAT_VECTOR": ("vector", 3, np.float32),
    "FLOAT4": ("vector", 4, np.float32),
    "FLOAT_COLOR": ("color", 4, np.float32),
    "BYTE_COLOR": ("color", 4, np.float32),
    "INT16_2D": ("value", 2, np.int16),
    "INT32_2D": ("value", 2, np.int32),
    "QUATERNION": ("value", 4, np.float32),
    "FLOAT4X4": ("value", 16, np.float32),
}
VERTEX_GROUP = "VERTEX_GROUP"  # Data type of a layer of weights, which are 0 outside the group.
MIN_VERTEX_GROUP_WEIGHT = 1e-30  # Encodes a group member whose weight is 0.
COLOR_DATA_TYPES = ("FLOAT_COLOR", "BYTE_COLOR")
NON_LAYER_ATTRIBUTES = ("position", "material_index", "custom_normal")
PRESERVED_INTERNAL_ATTRIBUTES = (".uv_seam", ".sculpt_face_set", ".sculpt_mask")
AUTOMATIC_NORMAL_TOLERANCE = np.radians(0.5)  # Within this angle, an automatic normal needs no custom normal.
CUSTOM_NORMAL_EPSILON = 1e-4  # Radians; below the resolution at which Blender stores custom normals.


class AttributeLayer(NamedTuple):
    """An attribute or a vertex group."""

    domain: str  # POINT, EDGE, FACE or CORNER
    data_type: str  # An attribute data type, or VERTEX_GROUP.
    values: np.ndarray  # (element count, width), with the dtype in ATTRIBUTE_FORMATS.

    @property
    def is_uv(self) -> bool:
        """Whether the layer is a UV map."""
        return (self.domain, self.data_type) == ("CORNER", "FLOAT2")

    @property
    def is_uv_or_color(self) -> bool:
        """Whether the layer is a UV map or a color attribute, which every export format supports."""
        return self.is_uv or self.data_type in COLOR_DATA_TYPES

    def select_rows(self, rows: IntArray | BoolArray) -> "AttributeLayer":
        """Return the layer of the elements that an index array or a mask selects."""
        return self._replace(values=self.values[rows])


class ActiveLayerNames(NamedTuple):
    """The names of the layers that are edited and rendered; empty where there is none."""

    active_uv: str = ""
    render_uv: str = ""
    active_color: str = ""
    render_color: str = ""


@dataclass(frozen=True, eq=False)
class MeshArrays:
    """A mesh of V vertices, E edges, F faces and C corners, with its attributes."""

    mesh: Mesh
    edges: IntArray  # (E, 2) vertex indices.
    corner_edges: IntArray  # (C,) index of the edge from each corner to the next.
    face_material_indices: IntArray  # (F,) material slot indices.
    normals: FloatArray | None  # (C, 3) float32; None if every face is shaded flat.
    layers: dict[str, AttributeLayer]
    active_layer_names: ActiveLayerNames
    has_automatic_normals: bool = True  # Whether the faces and sharp edges determine the normals.

    @cached_property
    def vertex_corners(self) -> IntArray:
        """(V,) index of the first corner at each vertex, which on a rim is the surface's and not the cap's."""
        corners = np.zeros(len(self.mesh.vertices), np.int64)
        corners[self.mesh.corners[::-1]] = np.arange(len(self.mesh.corners))[::-1]
        return corners

    @cached_property
    def face_area_vectors(self) -> FloatArray:
        """(F, 3) face normals whose length is twice the face area."""
        points = self.mesh.vertices[self.mesh.corners]
        return np.add.reduceat(cross(points, points[self.mesh.next_corners]), self.mesh.face_starts)

    @cached_property
    def vertex_face_counts(self) -> IntArray:
        """(V,) number of faces at each vertex."""
        return np.bincount(self.mesh.corners, minlength=len(self.mesh.vertices))

    @property
    def is_loose_edge(self) -> BoolArray:
        """(E,) whether each edge belongs to no face."""
        return np.bincount(self.corner_edges, minlength=len(self.edges)) == 0

    def flip_faces(self) -> "MeshArrays":
        """Return the mesh with reversed winding and unchanged normals."""
        mesh, order = reverse_winding(self.mesh)
        layers = {
            name: layer.select_rows(order) if layer.domain == "CORNER" else layer for name, layer in self.layers.items()
        }
        normals = None if self.normals is None else self.normals[order]
        corner_edges = self.corner_edges[order[mesh.next_corners]]
        return replace(self, mesh=mesh, corner_edges=corner_edges, normals=normals, layers=layers)

    def compute_digest(self) -> bytes:
        """Return a hash of the geometry, material indices, normals and layers."""
        layer_types = [(name, layer.domain, layer.data_type) for name, layer in self.layers.items()]
        digest = hashlib.sha1(repr((self.active_layer_names, layer_types)).encode())
        mesh = self.mesh
        arrays = [mesh.vertices, mesh.corners, mesh.face_sizes, self.edges, self.face_material_indices, self.normals]
        for array in (*arrays, *(layer.values for layer in self.layers.values())):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.digest()


def reverse_winding(mesh: Mesh) -> tuple[Mesh, IntArray]:
    """Reverse the winding of each face. Its first corner stays first, so quads keep their diagonals.

    Returns:
        The flipped mesh, and (C,) the original index of each of its corners.
    """
    starts = np.repeat(mesh.face_starts, mesh.face_sizes)
    sizes = np.repeat(mesh.face_sizes, mesh.face_sizes)
    order = starts + (starts - np.arange(len(mesh.corners), dtype=np.int64)) % sizes
    tessellation = None if mesh.tessellation is None else order[mesh.tessellation[:, ::-1]]
    return Mesh(mesh.vertices, mesh.corners[order], mesh.face_sizes, tessellation), order


def read_property_array(collection: Any, field: str, width: int, dtype: type) -> np.ndarray:
    """Read one property of every element of an RNA collection, as (element count, width)."""
    values: np.ndarray = np.empty((len(collection), width), dtype)
    collection.foreach_get(field, values.ravel())
    return values


def read_attribute_values(attribute: Any) -> np.ndarray:
    """Read an attribute as (element count, width)."""
    if attribute.data_type == "STRING":  # Strings have no bulk access.
        return np.array([element.value for element in attribute.data]).reshape(-1, 1)
    return read_property_array(attribute.data, *ATTRIBUTE_FORMATS[attribute.data_type])


def read_corner_normals(data: bpy.types.Mesh) -> FloatArray:
    """Read the shading normals as (C, 3) float32."""
    return read_property_array(data.corner_normals, "vector", 3, np.float32)


def read_triangle_corners(data: bpy.types.Mesh) -> tuple[IntArray, IntArray]:
    """Return the (T, 3) corner indices of Blender's tessellation, and the (T,) face of each triangle."""
    face_sizes = _read_face_sizes(data)
    triangle_faces = np.repeat(np.arange(len(face_sizes), dtype=np.int64), face_sizes - 2)
    if len(triangle_faces) == len(face_sizes):
        return np.arange(len(data.loops), dtype=np.int64).reshape(-1, 3), triangle_faces
    return read_property_array(data.loop_triangles, "loops", 3, np.int32).astype(np.int64), triangle_faces


def has_loose_geometry(data: bpy.types.Mesh) -> bool:
    """Return whether any edge or vertex belongs to no face."""
    if not len(data.loops):
        return len(data.vertices) > 0
    return any(
        not np.bincount(read_attribute_values(data.attributes[name])[:, 0], minlength=len(elements)).all()
        for name, elements in ((".corner_vert", data.vertices), (".corner_edge", data.edges))
    )


def read_mesh_arrays(data: bpy.types.Mesh, group_names: list[str]) -> MeshArrays:
    """Read a mesh datablock. `group_names` lists its object's vertex groups in order, or is empty to skip them."""
    attributes = {attribute.name: attribute for attribute in data.attributes}

    def read_builtin(name: str, count: int, width: int = 1) -> np.ndarray:
        if count and name in attributes:
            return read_attribute_values(attributes[name])
        return np.zeros((count, width), np.int32)

    vertices = read_builtin("position", len(data.vertices), 3).astype(np.float64)
    corners = read_builtin(".corner_vert", len(data.loops))[:, 0].astype(np.int64)
    face_sizes = _read_face_sizes(data)
    is_triangulated = len(corners) <= 3 * len(face_sizes)
    tessellation = None if is_triangulated else read_property_array(data.loop_triangles, "loops", 3, np.int32)
    layers = {
        name: AttributeLayer(attribute.domain, attribute.data_type, read_attribute_values(attribute))
        for name, attribute in attributes.items()
        if name not in (*NON_LAYER_ATTRIBUTES, *group_names)
        and (not name.startswith(".") or name in PRESERVED_INTERNAL_ATTRIBUTES)
    }
    is_flat_shaded = data.normals_domain == "FACE" and not data.has_custom_normals
    return MeshArrays(
        mesh=Mesh(vertices, corners, face_sizes, tessellation),
        edges=read_builtin(".edge_verts", len(data.edges), 2),
        corner_edges=read_builtin(".corner_edge", len(corners))[:, 0],
        face_material_indices=read_builtin("material_index", len(face_sizes))[:, 0],
        normals=None if is_flat_shaded else read_corner_normals(data),
        layers=layers | _read_vertex_groups(data, group_names),
        active_layer_names=_read_active_layer_names(data),
        has_automatic_normals=not data.has_custom_normals,
    )


def _read_face_sizes(data: bpy.types.Mesh) -> IntArray:
    if len(data.loops) == 3 * len(data.polygons):  # `loop_start` is slow to read.
        return np.full(len(data.polygons), 3, np.int64)
    face_starts = read_property_array(data.polygons, "loop_start", 1, np.int32)[:, 0]
    return np.diff(face_starts, append=len(data.loops)).astype(np.int64)


def _read_active_layer_names(data: bpy.types.Mesh) -> ActiveLayerNames:
    return ActiveLayerNames(
        active_uv=data.uv_layers.active.name if data.uv_layers.active else "",
        render_uv=next((uv_map.name for uv_map in data.uv_layers if uv_map.active_render), ""),
        active_color=data.color_attributes.active_color_name or "",
        render_color=data.color_attributes.default_color_name,
    )


def _read_vertex_groups(data: bpy.types.Mesh, names: list[str]) -> dict[str, AttributeLayer]:
    if not names:
        return {}
    # Blender has no bulk access to weights.
    rows = [(member.group, vertex.index, member.weight) for vertex in data.vertices for member in vertex.groups]
    members = np.array(rows).reshape(-1, 3)
    members = members[members[:, 0] < len(names)]
    group_indices, vertex_indices = members[:, :2].astype(np.int64).T
    weights = np.zeros((len(names), len(data.vertices), 1), np.float32)
    weights[group_indices, vertex_indices, 0] = members[:, 2].clip(MIN_VERTEX_GROUP_WEIGHT)
    return {name: AttributeLayer("POINT", VERTEX_GROUP, values) for name, values in zip(names, weights, strict=True)}


def write_attribute_layer(data: bpy.types.Mesh, name: str, layer: AttributeLayer) -> None:
    """Write an attribute, creating it if the mesh has none of that name."""
    attributes: Any = data.attributes
    elements = (attributes.get(name) or attributes.new(name, layer.data_type, layer.domain)).data
    if layer.data_type == "STRING":
        for element, value in zip(elements, layer.values[:, 0].tolist(), strict=True):
            element.value = value
    elif len(layer.values):
        field, _, dtype = ATTRIBUTE_FORMATS[layer.data_type]
        elements.foreach_set(field, np.ascontiguousarray(layer.values, dtype).ravel())


def write_mesh_arrays(data: bpy.types.Mesh, arrays: MeshArrays) -> None:
    """Fill an empty mesh datablock with everything except the normals."""
    mesh = arrays.mesh
    data.vertices.add(len(mesh.vertices))
    data.edges.add(len(arrays.edges))
    data.loops.add(len(mesh.corners))
    data.polygons.add(len(mesh.face_sizes))
    data.polygons.foreach_set("loop_start", mesh.face_starts.astype(np.int32))
    builtins = {
        "position": AttributeLayer("POINT", "FLOAT_VECTOR", mesh.vertices),
        ".edge_verts": AttributeLayer("EDGE", "INT32_2D", arrays.edges),
        ".corner_vert": AttributeLayer("CORNER", "INT", mesh.corners),
        ".corner_edge": AttributeLayer("CORNER", "INT", arrays.corner_edges),
    }
    if arrays.face_material_indices.any():
        builtins["material_index"] = AttributeLayer("FACE", "INT", arrays.face_material_indices)
    groups = {name: layer.values[:, 0] for name, layer in arrays.layers.items() if layer.data_type == VERTEX_GROUP}
    for name, layer in (builtins | arrays.layers).items():
        if name not in groups and len(layer.values):
            write_attribute_layer(data, name, layer)
    _write_active_layer_names(data, arrays.active_layer_names)
    if groups:
        _write_vertex_groups(data, groups)
    data.update()


def write_corner_normals(data: bpy.types.Mesh, normals: FloatArray, max_outlier_fraction: float = 0) -> None:
    """Store custom normals, unless the mesh's current normals already match.

    Args:
        data: Mesh with C corners.
        normals: (C, 3) unit normals. Non-finite rows keep the current normal.
        max_outlier_fraction: Fraction of the corners that may exceed AUTOMATIC_NORMAL_TOLERANCE in a match.
    """
    current_normals = read_corner_normals(data)
    deviations = compute_norms(current_normals - normals)
    if not (is_finite := np.isfinite(deviations)).all():
        normals = np.where(is_finite[:, None], normals, current_normals)
        deviations = np.where(is_finite, deviations, 0)
    if np.count_nonzero(deviations > AUTOMATIC_NORMAL_TOLERANCE) > max_outlier_fraction * len(deviations):
        # Blender reads tuples twice as fast as array rows. A zero vector selects the automatic normal.
        is_custom = (deviations > CUSTOM_NORMAL_EPSILON) | data.has_custom_normals
        rows = np.empty(len(normals), object)
        rows.fill((0.0, 0.0, 0.0))
        rows[is_custom] = normals[is_custom].astype(np.float32, order="C").view("f4,f4,f4").ravel()
        data.normals_split_custom_set(rows.tolist())


def _write_active_layer_names(data: bpy.types.Mesh, names: ActiveLayerNames) -> None:
    if names.active_uv in data.uv_layers:
        data.uv_layers.active = data.uv_layers[names.active_uv]
    if names.render_uv in data.uv_layers:
        data.uv_layers[names.render_uv].active_render = True
    if names.active_color in data.color_attributes:
        data.color_attributes.active_color_name = names.active_color
    if names.render_color in data.color_attributes:
        data.color_attributes.default_color_name = names.render_color


def _write_vertex_groups(data: bpy.types.Mesh, groups: dict[str, FloatArray]) -> None:
    # Vertex groups are stored in the mesh, but their API is on the object.
    temporary_object = bpy.data.objects.new("ProGRIP weights", data)
    for name, weights in groups.items():
        group = temporary_object.vertex_groups.new(name=name)
        order = np.argsort(weights)
        distinct_weights, starts = np.unique(weights[order], return_index=True)
        for weight, vertices in zip(distinct_weights.tolist(), np.split(order, starts[1:]), strict=True):
            if weight > 0:
                group.add(vertices.tolist(), weight if weight > 2 * MIN_VERTEX_GROUP_WEIGHT else 0.0, "REPLACE")
    bpy.data.objects.remove(temporary_object)
