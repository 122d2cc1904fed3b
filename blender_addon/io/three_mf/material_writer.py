"""Conversion of base colors, base color images and vertex colors to the properties of 3MF triangles."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import bpy
import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray, find_distinct_rows

from ...bpy_utils.compat import uses_shader_nodes
from ...bpy_utils.mesh_arrays import read_attribute_values, read_property_array
from ...bpy_utils.node_builder import iterate_nodes
from ...materials.textures import ImageTexture, find_bakeable_textures
from ..images import get_image_path
from .colors import encode_srgb, quantize_colors
from .library import TILE_STYLES, convert_to_structures, import_library
from .metadata import format_text

_TEXTURE_RELATIONSHIP = "http://schemas.microsoft.com/3dmanufacturing/2013/01/3dtexture"
_SIGNATURES = {b"\x89PNG": ("PNG", ".png"), b"\xff\xd8\xff": ("JPEG", ".jpg")}  # the only types that 3MF allows
_SHADER_TYPES = ("BSDF_PRINCIPLED", "BSDF_DIFFUSE", "EMISSION")
_BASE_COLOR_INPUTS = ("BSDF_PRINCIPLED Base Color", "BSDF_DIFFUSE Color", "EMISSION Color")
_DEFAULT_COLOR = (0.8, 0.8, 0.8, 1.0)  # of a face without a material in Blender


class _PropertyGroup(NamedTuple):
    """A group of colors or UVs, and the property ID of each value in it."""

    resource: Any
    property_ids: dict[object, int]


class MaterialWriter:
    """Adds each material, color and image to a model once."""

    def __init__(self, model: Any, scratch_directory: Path) -> None:
        """Write to `model`. Images pass through `scratch_directory`."""
        self._model = model
        self._scratch_directory = scratch_directory
        self._library = import_library()
        self._groups: dict[object, _PropertyGroup] = {}
        self._attachments: dict[Any, tuple[Any, str]] = {}
        self._attachment_names: set[str] = set()

    def compute_properties(
        self, mesh: Any, materials: list[Any], triangles: IntArray, faces: IntArray
    ) -> IntArray | None:
        """Return (T, 4) each triangle's resource ID and its corners' property IDs, or None if the mesh has no color.

        Args:
            mesh: An evaluated mesh.
            materials: The material of each slot, or None.
            triangles: (T, 3) corner indices.
            faces: (T,) the face of each triangle.
        """
        materials = materials or [None]
        if not (any(materials) or mesh.color_attributes):
            return None
        slots = np.zeros(len(faces), np.int64)
        if "material_index" in mesh.attributes:
            slots = read_attribute_values(mesh.attributes["material_index"])[faces, 0].clip(0, len(materials) - 1)
        properties = np.zeros((len(triangles), 4), np.int64)
        for slot in np.unique(slots):
            rows = slots == slot
            group, property_ids = self._add_corners(mesh, materials[slot], triangles[rows].ravel())
            properties[rows, 0] = group.resource.GetUniqueResourceID()
            properties[rows, 1:] = property_ids.reshape(-1, 3)
        return properties

    def _add_corners(self, mesh: Any, material: Any, corners: IntArray) -> tuple[_PropertyGroup, IntArray]:
        """Return the group that holds the appearance of (C,) corners, and their (C,) property IDs."""
        uv_name = next((uv_map.name for uv_map in mesh.uv_layers if uv_map.active_render), "")
        if texture := next(filter(_is_base_color, find_bakeable_textures(material, uv_name)), None):
            uvs = read_attribute_values(mesh.attributes[uv_name])[corners] @ texture.mapping[:2, :2].T
            group = self._get_texture_group(texture.node)
            return group, _add_values(
                group,
                np.nan_to_num(uvs + texture.mapping[:2, 3]),
                lambda row: group.resource.AddTex2Coord(self._library.Tex2Coord(*row)),
            )
        if attribute := _find_color_attribute(mesh, material):
            if attribute.domain == "POINT":
                corners = read_attribute_values(mesh.attributes[".corner_vert"])[corners, 0]
            colors = quantize_colors(read_property_array(attribute.data, "color_srgb", 4, np.float32)[corners])
            group = self._get_group("colors", self._model.AddColorGroup)
            return group, _add_values(group, colors, lambda row: group.resource.AddColor(self._library.Color(*row)))
        group = self._get_group("materials", self._model.AddBaseMaterialGroup)
        if material not in group.property_ids:
            (color,) = convert_to_structures(self._library.Color, _read_base_color(material)[None], np.uint8)
            name = format_text(material.name) if material else "Default"
            group.property_ids[material] = group.resource.AddMaterial(name, color)
        return group, np.full(len(corners), group.property_ids[material], np.int64)

    def _get_group(self, key: object, create_resource: Any) -> _PropertyGroup:
        if key not in self._groups:
            self._groups[key] = _PropertyGroup(create_resource(), {})
        return self._groups[key]

    def _get_texture_group(self, node: Any) -> _PropertyGroup:
        def create_resource() -> Any:
            library = self._library
            attachment, content_type = self._get_attachment(node.image)
            texture = self._model.AddTexture2DFromAttachment(attachment)
            texture.SetContentType(library.TextureType[content_type])
            texture.SetTileStyleUV(*[library.TextureTileStyle[TILE_STYLES[node.extension]]] * 2)
            texture.SetFilter(library.TextureFilter["Nearest" if node.interpolation == "Closest" else "Auto"])
            return self._model.AddTexture2DGroup(texture)

        return self._get_group((node.image, node.extension, node.interpolation == "Closest"), create_resource)

    def _get_attachment(self, image: Any) -> tuple[Any, str]:
        """Return the package part of an image, and the name of its content type."""
        if image not in self._attachments:
            path = self._scratch_directory / f"image{len(self._attachments)}.png"
            data = _encode_image(image, path)
            content_type, extension = next(value for key, value in _SIGNATURES.items() if data.startswith(key))
            stem = PureWindowsPath(image.filepath.removeprefix("//") or image.name).stem
            name = re.sub(r"[^\w-]", "_", stem, flags=re.ASCII)
            while name.lower() in self._attachment_names:  # Part names are case-insensitive.
                name += f"_{len(self._attachments)}"
            self._attachment_names.add(name.lower())
            attachment = self._model.AddAttachment(f"/3D/Textures/{name}{extension}", _TEXTURE_RELATIONSHIP)
            path.write_bytes(data)
            attachment.ReadFromFile(str(path))
            self._attachments[image] = attachment, content_type
        return self._attachments[image]


def _add_values(group: _PropertyGroup, values: np.ndarray, add_value: Any) -> IntArray:
    """Return the (N,) property IDs of the rows of `values`. lib3mf adds new ones only one at a time."""
    first_rows, inverse = find_distinct_rows(values)
    rows = list(map(tuple, values[first_rows].tolist()))
    group.property_ids.update({row: add_value(row) for row in rows if row not in group.property_ids})
    return np.array([group.property_ids[row] for row in rows], np.int64)[inverse]


def _is_base_color(texture: ImageTexture) -> bool:
    return any(name in _BASE_COLOR_INPUTS for name in texture.downstream_inputs)


def _find_shader(material: Any) -> Any:
    nodes = iterate_nodes(material.node_tree) if uses_shader_nodes(material) else ()
    return next((node for node in nodes if node.type in _SHADER_TYPES and node.outputs[0].is_linked), None)


def _find_color_attribute(mesh: Any, material: Any) -> Any:
    """Return the color attribute that a material reads, or the rendered one if there is no material."""
    attributes = mesh.color_attributes
    default = attributes.get(attributes.default_color_name) or next(iter(attributes), None)
    if not material:
        return default
    for node in iterate_nodes(material.node_tree) if uses_shader_nodes(material) else ():
        if node.type == "VERTEX_COLOR" and node.outputs["Color"].is_linked:
            return attributes.get(node.layer_name) if node.layer_name else default
        if node.type == "ATTRIBUTE" and node.outputs["Color"].is_linked and node.attribute_name in attributes:
            return attributes[node.attribute_name]
    return None


def _read_base_color(material: Any) -> np.ndarray:
    """Return (4,) uint8 sRGB and alpha."""
    color: FloatArray = np.array(material.diffuse_color if material else _DEFAULT_COLOR)
    if shader := material and _find_shader(material):
        color[:3] = (shader.inputs.get("Base Color") or shader.inputs["Color"]).default_value[:3]
        color[3] = shader.inputs["Alpha"].default_value if "Alpha" in shader.inputs else 1
    return quantize_colors(np.append(encode_srgb(color[:3]), color[3]))


def _encode_image(image: Any, scratch_path: Path) -> bytes:
    """Return the bytes of an image's PNG or JPEG file, or else of a new PNG of its pixels."""
    if not image.is_dirty and (image.packed_file or image.source == "FILE"):
        data = image.packed_file.data if image.packed_file else get_image_path(image).read_bytes()
        if data.startswith(tuple(_SIGNATURES)):
            return data
    pixels = np.empty(len(image.pixels), np.float32)
    image.pixels.foreach_get(pixels)
    duplicate: Any = bpy.data.images.new(image.name, *image.size, alpha=True, float_buffer=image.is_float)
    try:
        duplicate.pixels.foreach_set(pixels)
        duplicate.file_format = "PNG"
        duplicate.save(filepath=str(scratch_path))
    finally:
        bpy.data.images.remove(duplicate)
    return scratch_path.read_bytes()
