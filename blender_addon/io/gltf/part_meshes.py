"""Conversion of the meshes of a result in Blender to glTF primitives."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms

from ...bpy_utils import transforms
from ...bpy_utils.mesh_arrays import read_attribute_values, read_corner_normals, read_property_array
from ..result_instances import ResultInstance
from .accessors import AccessorWriter, Attribute
from .document import JsonObject
from .materials import MaterialMapper
from .nodes import BLENDER_TO_GLTF
from .proxy import TEMPLATE_PROPERTY, PrimitiveTemplate, ProxyDocument, get_layer_name, is_color, is_uv_map
from .sharing import CornerAttributes, SharingConfig, write_shared_geometry

_VECTORS_TO_GLTF = BLENDER_TO_GLTF[:3, :3].T.astype(np.float32)  # multiplies row vectors
_POSE_KEY_DECIMALS = 5


class _SlotGeometry(NamedTuple):
    """The triangles of one material slot of a mesh."""

    slot_index: int
    corners: IntArray  # (C,) the Blender corner of each triangle corner
    vertices: IntArray  # (C,)
    positions: Attribute  # C rows
    digest: bytes


class _SharedGeometry(NamedTuple):
    vertices: IntArray  # (C,)
    variants: list[CornerAttributes]
    primitives: list[JsonObject]  # one for each variant


class PartMeshWriter:
    """Writes the primitives of instances, with one set of positions and indices for equal triangles."""

    def __init__(self, depsgraph: Any, proxy: ProxyDocument, materials: MaterialMapper, shares_uvs: bool) -> None:
        """Read objects through `depsgraph`. `shares_uvs` tells whether instances may have another one's UVs."""
        self._depsgraph = depsgraph
        self._proxy = proxy
        self._materials = materials
        self._shares_uvs = shares_uvs
        self._has_tangents = any(name == "TANGENT" for name, _ in proxy.tables)
        self._slot_geometries: dict[Any, list[_SlotGeometry]] = {}  # by Blender mesh
        self._shared_geometries: dict[bytes, _SharedGeometry] = {}
        self._material_indices: dict[Any, int] = {}  # by Blender material

    def write_primitives(
        self, writer: AccessorWriter, instances: Iterable[ResultInstance], config: SharingConfig
    ) -> dict[ResultInstance, list[JsonObject]]:
        """Store the vertex data of all instances, and return the primitives of each."""
        primitives_by_key: dict[object, list[JsonObject]] = {}
        instance_primitives = {}
        for instance in instances:
            obj = instance.obj
            rotation = instance.sampled_pose[:3, :3].round(_POSE_KEY_DECIMALS) if self._has_tangents else np.zeros(0)
            materials = tuple(slot.material for slot in obj.material_slots)
            key = (obj if obj.modifiers else obj.data, materials, *rotation.ravel().tolist())
            if key not in primitives_by_key:
                primitives_by_key[key] = self._read_primitives(instance)
            instance_primitives[instance] = primitives_by_key[key]
        for vertices, variants, primitives in self._shared_geometries.values():
            vertex_data = write_shared_geometry(writer, vertices, variants, config)
            for primitive, properties in zip(primitives, vertex_data, strict=True):
                primitive.update(properties)
        return instance_primitives

    def _read_primitives(self, instance: ResultInstance) -> list[JsonObject]:
        """Return the primitives of an instance, whose vertex data is added later."""
        obj = instance.obj
        if obj.data not in self._slot_geometries:
            self._slot_geometries[obj.data] = _read_slot_geometries(obj.data)
        layers = _CornerLayers(obj.evaluated_get(self._depsgraph).data if obj.modifiers else obj.data)
        primitives = []
        for geometry in self._slot_geometries[obj.data]:
            material = obj.material_slots[geometry.slot_index].material
            template = self._proxy.templates[material[TEMPLATE_PROPERTY]]
            primitive = dict(template.properties)
            if "material" in primitive:
                primitive["material"] = self._get_material_index(primitive["material"], material)
            has_source_uvs = not self._shares_uvs and primitive == template.properties
            attributes = self._read_attributes(instance, layers, geometry, template, has_source_uvs)
            shared = self._shared_geometries.setdefault(geometry.digest, _SharedGeometry(geometry.vertices, [], []))
            shared.variants.append(attributes)
            shared.primitives.append(primitive)
            primitives.append(primitive)
        return primitives

    def _get_material_index(self, source_index: int, material: Any) -> int:
        if material not in self._material_indices:
            imported = self._proxy.imported_materials[material[TEMPLATE_PROPERTY]]
            self._material_indices[material] = self._materials.add_baked_material(source_index, imported, material)
        return self._material_indices[material]

    def _read_attributes(
        self,
        instance: ResultInstance,
        layers: "_CornerLayers",
        geometry: _SlotGeometry,
        template: PrimitiveTemplate,
        has_source_uvs: bool,
    ) -> CornerAttributes:
        corners = geometry.corners
        attributes = {"POSITION": geometry.positions}
        if "NORMAL" in template.formats or instance.is_implicit:
            attributes["NORMAL"] = Attribute.from_floats(
                _normalize_directions(layers.read_normals().take(corners, axis=0))
            )
        for name, attribute_format in template.formats.items():
            if is_color(name):
                colors = layers.read_layer(get_layer_name(name))[corners]
                attributes[name] = Attribute.from_floats(
                    colors.clip(0, 1) if name == "COLOR_0" else colors, attribute_format
                )
            elif is_uv_map(name, template.formats):
                uvs = layers.read_layer(get_layer_name(name)).take(corners, axis=0)
                attributes[name] = Attribute.from_floats(np.stack([uvs[:, 0], 1 - uvs[:, 1]], axis=1))
            elif name == "TANGENT" and not has_source_uvs and "TEXCOORD_0" in template.formats:
                attributes[name] = _create_tangents(layers.compute_tangents()[corners], np.eye(4))
            elif table := self._proxy.tables.get((name, attribute_format)):
                attributes[name] = table.rows.select_rows(layers.read_layer(table.layer_name)[corners, 0])
                if name == "TANGENT":
                    to_part = np.linalg.inv(instance.sampled_pose)
                    attributes[name] = _create_tangents(attributes[name].to_floats(), to_part)
        return attributes


class _CornerLayers:
    """The per-corner data of a Blender mesh, each read once for all of its material slots."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._layers: dict[str, np.ndarray] = {}
        self._normals: FloatArray | None = None
        self._tangents: FloatArray | None = None

    def read_layer(self, name: str) -> np.ndarray:
        if name not in self._layers:
            self._layers[name] = read_attribute_values(self._data.attributes[name])
        return self._layers[name]

    def read_normals(self) -> FloatArray:
        """Return (C, 3) normals in glTF's axes."""
        if self._normals is None:
            self._normals = read_corner_normals(self._data) @ _VECTORS_TO_GLTF
        return self._normals

    def compute_tangents(self) -> FloatArray:
        """Return the (C, 4) MikkTSpace tangents of the first UV map, in glTF's axes."""
        if self._tangents is None:
            self._data.calc_tangents(uvmap=get_layer_name("TEXCOORD_0"))
            directions = read_property_array(self._data.loops, "tangent", 3, np.float32) @ _VECTORS_TO_GLTF
            signs = read_property_array(self._data.loops, "bitangent_sign", 1, np.float32)
            self._tangents = np.hstack([directions, signs])
        return self._tangents


def _read_slot_geometries(data: Any) -> list[_SlotGeometry]:
    triangles = read_property_array(data.loop_triangles, "loops", 3, np.int32)
    triangle_slots = np.zeros(len(triangles), np.int32)
    if "material_index" in data.attributes:
        triangle_faces = read_property_array(data.loop_triangle_polygons, "value", 1, np.int32)[:, 0]
        triangle_slots = read_attribute_values(data.attributes["material_index"])[triangle_faces, 0]
    corner_vertices = read_attribute_values(data.attributes[".corner_vert"])[:, 0].astype(np.int64)
    positions = Attribute.from_floats(read_attribute_values(data.attributes["position"]) @ _VECTORS_TO_GLTF)
    geometries = []
    for slot_index in np.flatnonzero(np.bincount(triangle_slots)).tolist():
        corners = triangles[triangle_slots == slot_index].ravel().astype(np.int64)
        corner_positions = positions.select_rows(corner_vertices[corners])
        digest = corner_positions.compute_digest()
        geometries.append(_SlotGeometry(slot_index, corners, corner_vertices[corners], corner_positions, digest))
    return geometries


def _create_tangents(tangents: FloatArray, matrix: FloatArray) -> Attribute:
    """Transform (C, 4) tangents by a (4, 4) matrix. A reflection reverses their handedness."""
    transformed = np.empty_like(tangents)
    transformed[:, :3] = _normalize_directions(tangents[:, :3] @ matrix[:3, :3].T.astype(np.float32))
    transformed[:, 3] = np.copysign(1, tangents[:, 3]) * (-1 if transforms.is_reflection(matrix) else 1)
    return Attribute.from_floats(transformed)


def _normalize_directions(vectors: FloatArray) -> FloatArray:
    """Return (C, 3) unit vectors, which glTF requires even on degenerate faces."""
    lengths = compute_norms(vectors)
    is_degenerate = ~(lengths > 0)
    lengths[is_degenerate] = 1
    directions = vectors / lengths[:, None]
    directions[is_degenerate] = (0, 1, 0)
    return directions
