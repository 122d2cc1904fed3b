"""Transfer of a PLY file's face properties and textures, which Blender's importer discards, to the imported mesh."""

from pathlib import Path
from typing import Any

import bpy
import numpy as np

from progrip_core.geometry.arrays import IntArray

from ..bpy_utils.compat import enable_shader_nodes
from ..bpy_utils.mesh_arrays import AttributeLayer, read_property_array, write_attribute_layer
from .preflight.ply_elements import PlyColumn

_COLOR_CHANNELS = ("red", "green", "blue", "alpha")


def add_face_properties(mesh: Any, face_columns: dict[str, PlyColumn], notes: list[str]) -> None:
    """Write UVs, colors, texture indices and scalar properties, and append a note for each other list property."""
    columns = {name.removeprefix("diffuse_"): column for name, column in face_columns.items()}
    indices = columns.pop("vertex_indices" if "vertex_indices" in columns else "vertex_index")
    rows = _match_faces(mesh, indices)
    face_sizes = read_property_array(mesh.polygons, "loop_total", 1, np.int32)[:, 0]
    corner_rows = np.repeat(rows, face_sizes)

    if "texcoord" in columns:
        values, lengths = columns.pop("texcoord")
        face_starts = np.cumsum(face_sizes, dtype=np.int64) - face_sizes
        offsets = 2 * (np.arange(len(corner_rows), dtype=np.int64) - np.repeat(face_starts, face_sizes))
        has_uv = offsets + 1 < lengths[corner_rows]  # An untextured face may have an empty list.
        uvs = np.zeros((len(corner_rows), 2))
        uvs[has_uv] = values[((np.cumsum(lengths) - lengths)[corner_rows] + offsets)[has_uv, None] + np.arange(2)]
        write_attribute_layer(mesh, mesh.uv_layers.new(name="UVMap").name, AttributeLayer("CORNER", "FLOAT2", uvs))

    if all(channel in columns for channel in _COLOR_CHANNELS[:3]):
        colors = np.ones((len(corner_rows), 4), np.float32)
        for index, channel in enumerate(_COLOR_CHANNELS):
            if channel in columns:
                values = columns.pop(channel).values
                colors[:, index] = values[corner_rows] / (1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
        attribute = mesh.color_attributes.new("Col", "BYTE_COLOR", "CORNER")
        attribute.data.foreach_set("color_srgb", colors.ravel())
        if len(mesh.color_attributes) == 1:
            mesh.color_attributes.active_color_name = attribute.name
            mesh.color_attributes.default_color_name = attribute.name

    for name, (values, lengths) in columns.items():
        if (lengths != 1).any():
            notes.append(f'The face property "{name}" is a list, which Blender cannot store.')
            continue
        is_texture_index = name == "texnumber"
        attribute_name = "material_index" if is_texture_index else f"face_{name}" if name in mesh.attributes else name
        face_values = values[rows, None].clip(0) if is_texture_index else values[rows, None]
        data_type = "FLOAT" if values.dtype.kind == "f" else "INT"
        write_attribute_layer(mesh, attribute_name, AttributeLayer("FACE", data_type, face_values))


def add_texture_materials(mesh: Any, texture_paths: list[Path]) -> None:
    """Append one material for each texture, with the image as its base color."""
    for path in texture_paths:
        image = bpy.data.images.new(path.name, 1, 1)
        image.source = "FILE"
        image.filepath = str(path)
        material = bpy.data.materials.new(path.stem)
        tree = enable_shader_nodes(material)
        texture_node = tree.nodes.new("ShaderNodeTexImage")
        texture_node.image = image
        shader_node = next(node for node in tree.nodes if node.type == "BSDF_PRINCIPLED")
        tree.links.new(texture_node.outputs["Color"], shader_node.inputs["Base Color"])
        mesh.materials.append(material)


def _match_faces(mesh: Any, indices: PlyColumn) -> IntArray:
    """Return the file's row for each face. The importer keeps vertex indices, but drops invalid faces."""
    if len(mesh.polygons) == len(indices.lengths):
        return np.arange(len(mesh.polygons), dtype=np.int64)
    face_starts = read_property_array(mesh.polygons, "loop_start", 1, np.int32)
    face_keys = read_property_array(mesh.loops, "vertex_index", 1, np.int32)[face_starts + np.arange(3), 0]
    rows = np.flatnonzero(indices.lengths >= 3)
    row_keys = indices.values[(np.cumsum(indices.lengths) - indices.lengths)[rows, None] + np.arange(3)]
    keys = np.concatenate([row_keys, face_keys]).astype(np.int64)
    _, first_indices, key_indices = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return rows[first_indices[key_indices.ravel()[len(rows) :]]]
