"""Conversion of the properties of 3MF triangles to materials, UVs and vertex colors."""

from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import bpy
import numpy as np

from progrip_core.geometry.arrays import IntArray

from ...bpy_utils.compat import enable_shader_nodes
from ...bpy_utils.mesh_arrays import AttributeLayer, write_attribute_layer
from .colors import decode_srgb
from .library import TILE_STYLES, VERTEX_COLOR_MATERIAL_NAME, convert_to_array, import_library

_COLOR_ATTRIBUTE_NAME = "Color"
_WHITE = (255, 255, 255, 255)


class _Property(NamedTuple):
    """The appearance at a triangle's corner."""

    material: Any = None
    uv: tuple[float, float] | None = None
    color: tuple[int, ...] | None = None  # sRGB and alpha, from 0 to 255


class MaterialReader:
    """Creates each material of a model once."""

    def __init__(self, model: Any, scratch_directory: Path) -> None:
        """Read from `model`. Its images pass through `scratch_directory`, and are packed."""
        self._model = model
        self._scratch_directory = scratch_directory
        self._materials: dict[object, Any] = {}
        self.has_dropped_layers = False

    def assign_properties(self, resource: Any, mesh: Any) -> None:
        """Give `mesh`, which has the triangles of the mesh object `resource`, their appearance."""
        rows = convert_to_array(resource.GetAllTriangleProperties(), np.uint32, 4).astype(np.int64)
        default_resource_id, default_property_id, has_default = resource.GetObjectLevelProperty()
        if has_default:
            rows[rows[:, 0] == 0] = (default_resource_id, *[default_property_id] * 3)
        if not rows[:, 0].any():
            return
        keys, corner_keys = np.unique((rows[:, :1] << 32 | rows[:, 1:]).ravel(), return_inverse=True)
        properties = []
        for resource_id in np.unique(keys >> 32).tolist():
            properties += self._read_properties(resource_id, keys[keys >> 32 == resource_id] & 0xFFFFFFFF)

        materials = dict.fromkeys(entry.material for entry in properties)
        slots = {material: index for index, material in enumerate(materials)}
        for material in slots:
            mesh.materials.append(material)
        face_slots = np.array([slots[entry.material] for entry in properties])[corner_keys[::3], None]
        write_attribute_layer(mesh, "material_index", AttributeLayer("FACE", "INT", face_slots))
        if any(entry.uv for entry in properties):
            uvs = np.array([entry.uv or (0, 0) for entry in properties])[corner_keys]
            write_attribute_layer(mesh, mesh.uv_layers.new(name="UVMap").name, AttributeLayer("CORNER", "FLOAT2", uvs))
        if any(entry.color for entry in properties):
            colors = np.array([entry.color or _WHITE for entry in properties], np.float32)[corner_keys] / 255
            attribute = mesh.color_attributes.new(_COLOR_ATTRIBUTE_NAME, "BYTE_COLOR", "CORNER")
            attribute.data.foreach_set("color_srgb", colors.ravel())
            mesh.color_attributes.active_color_name = mesh.color_attributes.default_color_name = _COLOR_ATTRIBUTE_NAME

    def _read_properties(self, resource_id: int, property_ids: IntArray) -> list[_Property]:
        """Read entries of one property group. lib3mf has no bulk access to them."""
        ids = property_ids.tolist()
        if not resource_id:
            return [_Property()] * len(ids)
        model = self._model
        property_type = import_library().PropertyType(model.GetPropertyTypeByID(resource_id)).name
        if property_type == "BaseMaterial":
            group = model.GetBaseMaterialGroupByID(resource_id)
            colors = {index: tuple(bytes(group.GetDisplayColor(index))) for index in ids}
            return [_Property(self._get_plain_material(group.GetName(index), colors[index])) for index in ids]
        if property_type == "Colors":
            group = model.GetColorGroupByID(resource_id)
            material = self._get_vertex_color_material()
            return [_Property(material, color=tuple(bytes(group.GetColor(index)))) for index in ids]
        if property_type == "TexCoord":
            group = model.GetTexture2DGroupByID(resource_id)
            material = self._get_texture_material(group.GetTexture2D())
            return [_Property(material, (uv.U, uv.V)) for uv in map(group.GetTex2Coord, ids)]
        if property_type == "Composite":
            group = model.GetCompositeMaterialsByID(resource_id)
            return [_Property(self._get_composite_material(group, index)) for index in ids]
        group = model.GetMultiPropertyGroupByID(resource_id)
        top_index = group.GetLayerCount() - 1
        self.has_dropped_layers |= top_index > 0
        buffer = [0] * (top_index + 1)  # lib3mf fails to allocate it.
        layer_ids = np.array([group.GetMultiProperty(index, buffer)[top_index] for index in ids])
        return self._read_properties(group.GetLayer(top_index).ResourceID, layer_ids)

    def _get_composite_material(self, group: Any, property_id: int) -> Any:
        bases = group.GetBaseMaterialGroup()
        constituents = group.GetComposite(property_id)
        colors = [list(bytes(bases.GetDisplayColor(constituent.PropertyID))) for constituent in constituents]
        ratios = np.array([constituent.MixingRatio for constituent in constituents])
        color = np.average(colors, axis=0, weights=ratios if ratios.any() else None)
        name = " + ".join(bases.GetName(constituent.PropertyID) for constituent in constituents)
        return self._get_plain_material(name, tuple(color.tolist()))

    def _get_plain_material(self, name: str, color: tuple[float, ...]) -> Any:
        if (name, color) not in self._materials:
            material, shader = self._create_material((name, color), name or "Material")
            material.diffuse_color = (*decode_srgb(np.array(color[:3]) / 255), color[3] / 255)
            shader.inputs["Base Color"].default_value = (*material.diffuse_color[:3], 1)
            shader.inputs["Alpha"].default_value = color[3] / 255
        return self._materials[name, color]

    def _get_vertex_color_material(self) -> Any:
        if VERTEX_COLOR_MATERIAL_NAME not in self._materials:
            _, shader = self._create_material(VERTEX_COLOR_MATERIAL_NAME, VERTEX_COLOR_MATERIAL_NAME)
            _add_color_node(shader, "ShaderNodeVertexColor").layer_name = _COLOR_ATTRIBUTE_NAME
        return self._materials[VERTEX_COLOR_MATERIAL_NAME]

    def _get_texture_material(self, texture: Any) -> Any:
        if (key := texture.GetUniqueResourceID()) not in self._materials:
            library = import_library()
            name = get_texture_name(texture)
            path = self._scratch_directory / f"texture{key}"
            texture.GetAttachment().WriteToFile(str(path))
            image = bpy.data.images.load(str(path))
            image.pack()
            image.name = name.name
            image.filepath_raw = f"//{name.name}"
            _, shader = self._create_material(key, name.stem)
            node = _add_color_node(shader, "ShaderNodeTexImage")
            node.image = image
            tile_style = library.TextureTileStyle(texture.GetTileStyleUV()[0]).name
            node.extension = next(extension for extension, style in TILE_STYLES.items() if style == tile_style)
            node.interpolation = "Closest" if texture.GetFilter() == library.TextureFilter.Nearest else "Linear"
        return self._materials[key]

    def _create_material(self, key: object, name: str) -> tuple[Any, Any]:
        """Return a new material and its Principled BSDF node."""
        material = self._materials[key] = bpy.data.materials.new(name)
        return material, next(node for node in enable_shader_nodes(material).nodes if node.type == "BSDF_PRINCIPLED")


def get_texture_name(texture: Any) -> PurePosixPath:
    """Return the file name of a texture's image."""
    return PurePosixPath(PurePosixPath(unquote(texture.GetAttachment().GetPath())).name)


def _add_color_node(shader: Any, node_type: str) -> Any:
    node = shader.id_data.nodes.new(node_type)
    shader.id_data.links.new(node.outputs["Color"], shader.inputs["Base Color"])
    return node
