"""The proxy: a document with only the convertible meshes, in a form that Blender imports without loss.

Its nodes and materials have custom properties that identify their sources. A vertex attribute that Blender cannot
store, or would interpolate, is replaced by an integer layer that indexes a table of its distinct values.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import bpy
import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, find_distinct_rows
from progrip_core.geometry.transforms import make_affine, transform_points

from ...bpy_utils.mesh_arrays import AttributeLayer, read_attribute_values, write_attribute_layer
from .accessors import (
    AccessorReader,
    AccessorWriter,
    Attribute,
    AttributeFormat,
    PrimitiveArrays,
    has_triangles,
    triangulate_indices,
)
from .compression import DRACO_EXTENSION
from .config import GltfConfig
from .document import GltfDocument, JsonObject, compute_json_key, get_extension, remove_extension
from .materials import MaterialMapper, protect_uv_map
from .nodes import SceneNode, add_node, read_instance_matrices
from .pruning import VARIANTS_EXTENSION, find_texture_infos
from .selection import get_node_name

NODE_PROPERTY = "progrip_gltf_node"  # on an object: the index of its source node
TEMPLATE_PROPERTY = "progrip_gltf_template"  # on a material: the index of its PrimitiveTemplate

_MAX_UV_MAPS = 8  # Blender's limit
_TRIANGLE_HASH_FACTORS = np.array([1, 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)

TableKey = tuple[str, AttributeFormat]


class PrimitiveTemplate(NamedTuple):
    """Everything about a source primitive except its vertex data."""

    properties: JsonObject  # material, extras and extensions
    formats: dict[str, AttributeFormat]  # by attribute semantic
    is_bakeable: bool  # False if it must keep its UVs


class AttributeTable(NamedTuple):
    """The distinct values of an attribute, and the integer layer that indexes them."""

    layer_name: str
    rows: Attribute


@dataclass(eq=False)
class ProxyMesh:
    """A source mesh, with its triangle primitives in order."""

    proxy_index: int
    origin: FloatArray  # (3,) subtracted from its positions
    bounds: FloatArray  # (2, 3) after that subtraction
    primitives: list[PrimitiveArrays]  # triangle lists without unused vertices
    table_rows: dict[TableKey, IntArray] = field(default_factory=dict)  # (V,) over the vertices of all primitives

    def compute_geometry_key(self) -> tuple[bytes, ...]:
        """Return a key that is equal for meshes with the same triangles in the same primitives."""
        return tuple(
            attributes["POSITION"].select_rows(indices).compute_digest() for indices, attributes in self.primitives
        )


class ProxyDocument:
    """The proxy of a source document, and the data that relates a Blender scene back to that source.

    Attributes:
        document: The document for Blender's importer.
        origin: (3,) the point of the source scene that is the proxy's origin, in glTF's axes.
        meshes: By source mesh index.
        templates: The distinct templates; each has one proxy material.
        tables: The tables of the attributes that are stored as indices.
        imported_materials: The Blender material of each template index, after `complete_import`.
    """

    def __init__(
        self,
        source: GltfDocument,
        scene_nodes: list[SceneNode],
        materials: MaterialMapper,
        pinned_materials: set[int],
        config: GltfConfig,
    ) -> None:
        """Build the proxy of `scene_nodes`. Animated materials are among `pinned_materials`, and are never baked."""
        self.document = GltfDocument()
        self.meshes: dict[int, ProxyMesh] = {}
        self.templates: list[PrimitiveTemplate] = []
        self.imported_materials: dict[int, Any] = {}
        self._source = source
        self._materials = materials
        self._pinned_materials = pinned_materials
        self._config = config
        self._reader = AccessorReader(source)
        self._writer = AccessorWriter(self.document)
        self._template_indices: dict[str, int] = {}
        self._distinct_meshes: dict[object, ProxyMesh | None] = {}
        for mesh_index in dict.fromkeys(source.root["nodes"][node.node_index]["mesh"] for node in scene_nodes):
            self._add_mesh(mesh_index)
        self.tables = self._create_tables()
        self.origin = self._add_nodes(scene_nodes)

    def complete_import(self) -> None:
        """Add to the imported materials and meshes what the proxy cannot express, such as the table indices."""
        self._complete_materials()
        self._complete_meshes()

    def _complete_materials(self) -> None:
        self.imported_materials = {material[TEMPLATE_PROPERTY]: material for material in bpy.data.materials}
        pass_indices: dict[str, int] = {}
        for template_index, material in self.imported_materials.items():
            properties, formats, is_bakeable = self.templates[template_index]
            if not is_bakeable:
                protect_uv_map(material)
            # Baking merges the materials that look equal to Blender, so the pass index marks invisible differences.
            shading_key = self._materials.compute_shading_key(properties.get("material"))
            key = compute_json_key([properties | {"material": shading_key}, formats])
            material.pass_index = pass_indices.setdefault(key, len(pass_indices))

    def _complete_meshes(self) -> None:
        objects: list[Any] = [obj for obj in bpy.data.objects if NODE_PROPERTY in obj]
        for data, node_index in {obj.data: obj[NODE_PROPERTY] for obj in objects}.items():
            mesh = self.meshes[self._source.root["nodes"][node_index]["mesh"]]
            color_names = sorted({name for _, attributes in mesh.primitives for name in attributes if is_color(name)})
            corner_vertices = read_attribute_values(data.attributes[".corner_vert"])[:, 0]
            for name in color_names:
                if layer := data.attributes.get(get_layer_name(name)):
                    data.attributes.remove(layer)
                colors = np.concatenate([_read_colors(attributes, name) for _, attributes in mesh.primitives])
                layer = AttributeLayer("CORNER", "FLOAT_COLOR", colors[corner_vertices])
                write_attribute_layer(data, get_layer_name(name), layer)
            if color_names:
                data.color_attributes.active_color_name = get_layer_name(color_names[0])
                data.color_attributes.default_color_name = get_layer_name(color_names[0])
            for key, rows in mesh.table_rows.items():
                layer = AttributeLayer("CORNER", "INT", rows[corner_vertices, None].astype(np.int32))
                write_attribute_layer(data, self.tables[key].layer_name, layer)

    def _add_mesh(self, mesh_index: int) -> None:
        """Add a source mesh. Those with equal primitives share a proxy mesh, which is then imported once."""
        mesh = self._source.root["meshes"][mesh_index]
        primitives = [
            (primitive, self._reader.read_primitive(primitive))
            for primitive in mesh["primitives"]
            if has_triangles(primitive)
        ]
        key = tuple(
            (compute_json_key(_get_properties(primitive)), primitive.get("mode"), arrays.compute_digest())
            for primitive, arrays in primitives
        )
        if key not in self._distinct_meshes:
            self._distinct_meshes[key] = self._create_mesh(mesh.get("name") or f"Mesh_{mesh_index}", primitives)
        if proxy_mesh := self._distinct_meshes[key]:
            self.meshes[mesh_index] = proxy_mesh

    def _create_mesh(self, mesh_name: str, sources: list[tuple[JsonObject, PrimitiveArrays]]) -> ProxyMesh | None:
        primitives = []
        template_indices = []
        for primitive, source_arrays in sources:
            arrays = _normalize_topology(primitive, source_arrays)
            if len(arrays.indices):
                primitives.append(arrays)
                template_indices.append(self._add_template(primitive, arrays))
        if not primitives:
            return None
        positions = [attributes["POSITION"].to_floats() for _, attributes in primitives]
        bounds = _compute_bounds(np.concatenate(positions))
        origin = self._select_origin(bounds)
        proxy_primitives = []
        for (indices, attributes), points, template_index in zip(primitives, positions, template_indices, strict=True):
            imported = {
                name: Attribute.from_floats(attribute.to_floats())
                for name, attribute in attributes.items()
                if name in ("NORMAL", "COLOR_0") or is_uv_map(name, attributes)
            }
            imported["POSITION"] = Attribute.from_floats(points - origin)
            vertex_data = self._writer.add_primitive(PrimitiveArrays(indices, imported))
            proxy_primitives.append(vertex_data | {"material": template_index})
        proxy_index = self.document.add_element("meshes", {"name": mesh_name, "primitives": proxy_primitives})
        return ProxyMesh(proxy_index, origin, bounds - origin, primitives)

    def _add_template(self, primitive: JsonObject, arrays: PrimitiveArrays) -> int:
        properties = _get_properties(primitive)
        formats = {name: attribute.format for name, attribute in arrays.attributes.items()}
        key = compute_json_key([properties, formats])
        if key not in self._template_indices:
            self._template_indices[key] = len(self.templates)
            is_bakeable = self._is_bakeable(primitive)
            material = self._materials.create_proxy_material(self.document, primitive.get("material"), is_bakeable)
            self.document.add_element("materials", material | {"extras": {TEMPLATE_PROPERTY: len(self.templates)}})
            self.templates.append(PrimitiveTemplate(properties, formats, is_bakeable))
        return self._template_indices[key]

    def _is_bakeable(self, primitive: JsonObject) -> bool:
        """Return whether the primitive's UVs serve only the textures that baking would replace."""
        mappings = (get_extension(primitive, VARIANTS_EXTENSION) or {}).get("mappings", [])
        variant_materials = [self._source.root["materials"][mapping["material"]] for mapping in mappings]
        return self._materials.is_bakeable(primitive.get("material")) and not (
            primitive.get("material") in self._pinned_materials
            or any(any(find_texture_infos(material)) for material in variant_materials)
            or get_extension(primitive, "EXT_mesh_features")
        )

    def _create_tables(self) -> dict[TableKey, AttributeTable]:
        users: dict[TableKey, list[tuple[ProxyMesh, int, np.ndarray]]] = {}  # with the offset of the first vertex
        for mesh in dict.fromkeys(self.meshes.values()):
            offset = 0
            for _, attributes in mesh.primitives:
                for name, attribute in attributes.items():
                    if not (name in ("POSITION", "NORMAL") or is_color(name) or is_uv_map(name, attributes)):
                        users.setdefault((name, attribute.format), []).append((mesh, offset, attribute.values))
                offset += len(attributes["POSITION"].values)
        tables = {}
        for key, blocks in users.items():
            values = np.concatenate([block for _, _, block in blocks])
            first_rows, rows = find_distinct_rows(values)
            tables[key] = AttributeTable(f"gltf_attribute_{len(tables)}", Attribute(values[first_rows], key[1]))
            for mesh, offset, block in blocks:
                if key not in mesh.table_rows:
                    vertex_count = sum(len(attributes["POSITION"].values) for _, attributes in mesh.primitives)
                    mesh.table_rows[key] = np.zeros(vertex_count, np.int64)
                mesh.table_rows[key][offset : offset + len(block)] = rows[: len(block)]
                rows = rows[len(block) :]
        return tables

    def _add_nodes(self, scene_nodes: list[SceneNode]) -> FloatArray:
        """Add a root node for each placement of a mesh, and return the origin that was subtracted from them."""
        placements = []
        for node_index, world_matrix, _ in scene_nodes:
            node = self._source.root["nodes"][node_index]
            if mesh := self.meshes.get(node["mesh"]):
                for instance_matrix in filter(np.linalg.det, read_instance_matrices(self._reader, node)):
                    matrix = world_matrix @ instance_matrix @ make_affine(np.eye(3), mesh.origin)
                    placements.append((node_index, mesh, matrix))
        points = [transform_points(matrix, mesh.bounds) for _, mesh, matrix in placements]
        origin = self._select_origin(_compute_bounds(np.concatenate(points))) if points else np.zeros(3)
        roots = []
        for node_index, mesh, matrix in placements:
            name = get_node_name(self._source, node_index)
            node = {"name": name, "mesh": mesh.proxy_index, "extras": {NODE_PROPERTY: node_index}}
            roots.append(add_node(self.document, node, make_affine(matrix[:3, :3], matrix[:3, 3] - origin)))
        self.document.root |= {"scene": 0, "scenes": [{"nodes": roots}]}
        return origin

    def _select_origin(self, bounds: FloatArray) -> FloatArray:
        """Return the center of (2, 3) bounds if float32 would lose their precision, or else zero."""
        center = bounds.mean(0)
        is_far = np.abs(center).max() > self._config.max_origin_distance * np.ptp(bounds, axis=0).max()
        return center if is_far else np.zeros(3)


def is_color(name: str) -> bool:
    """Return whether an attribute semantic is a vertex color."""
    return name.startswith("COLOR_")


def is_uv_map(name: str, attribute_names: Container[str]) -> bool:
    """Return whether Blender imports an attribute as a UV map, given the semantics of its whole primitive."""
    prefix, _, number = name.partition("_")
    if prefix != "TEXCOORD" or int(number) >= _MAX_UV_MAPS:
        return False
    return all(f"TEXCOORD_{index}" in attribute_names for index in range(int(number)))


def get_layer_name(name: str) -> str:
    """Return the name that Blender's importer gives to a COLOR_n or TEXCOORD_n attribute."""
    number = int(name.partition("_")[2])
    return ("Color" if is_color(name) else "UVMap") + (f".{number:03}" if number else "")


def _get_properties(primitive: JsonObject) -> JsonObject:
    """Return a primitive without its vertex data."""
    properties = {key: value for key, value in primitive.items() if key not in ("attributes", "indices", "mode")}
    remove_extension(properties, DRACO_EXTENSION)
    return properties


def _read_colors(attributes: dict[str, Attribute], name: str) -> FloatArray:
    """Return (V, 4) float32 colors; white if the attribute is absent."""
    colors = np.ones((len(attributes["POSITION"].values), 4), np.float32)
    if name in attributes:
        colors[:, : attributes[name].format.width] = attributes[name].to_floats()
    return colors


def _compute_bounds(points: FloatArray) -> FloatArray:
    return np.array([points.min(0), points.max(0)], np.float64)


def _normalize_topology(primitive: JsonObject, arrays: PrimitiveArrays) -> PrimitiveArrays:
    """Return a triangle list that Blender imports with the same vertices and faces.

    Blender deletes a triangle on the same vertices as an earlier one, such as its back side, so it gets its own.
    """
    triangles = triangulate_indices(primitive, arrays.indices)
    triangles = triangles[(triangles != triangles[:, [1, 2, 0]]).all(1)]
    is_repeated = np.ones(len(triangles), bool)
    # A hash collision only costs three vertices.
    hashes = np.sort(triangles, axis=1).astype(np.uint64) @ _TRIANGLE_HASH_FACTORS
    is_repeated[np.unique(hashes, return_index=True)[1]] = False
    is_used = np.zeros(len(arrays.attributes["POSITION"].values), bool)
    is_used[triangles] = True
    vertices = np.concatenate([np.flatnonzero(is_used), triangles[is_repeated].ravel()])
    triangles = (np.cumsum(is_used, dtype=np.int64) - 1)[triangles]
    triangles[is_repeated] = np.arange(is_used.sum(), len(vertices)).reshape(-1, 3)
    attributes = {name: attribute.select_rows(vertices) for name, attribute in arrays.attributes.items()}
    return PrimitiveArrays(triangles.ravel(), attributes)
