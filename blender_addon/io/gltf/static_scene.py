"""Conversion of a static scene of meshes to a glTF document, several times faster than Blender's exporter.

It writes the nodes and meshes that the exporter would. Materials are left to the exporter.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import bpy
import numpy as np

from progrip_core import __version__
from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, find_distinct_rows

from ...bpy_utils.compat import get_registered_properties
from ...bpy_utils.custom_properties import RECORD_PROPERTY, select_scalar_properties
from ...bpy_utils.datablocks import DatablockTracker
from ...bpy_utils.mesh_arrays import (
    has_loose_geometry,
    read_attribute_values,
    read_corner_normals,
    read_triangle_corners,
)
from ..export_scene import ExportScene
from ..georeference import Y_UP_TO_Z_UP
from .accessors import AccessorWriter, Attribute, PrimitiveArrays
from .document import GltfDocument, JsonObject
from .pruning import find_pinned_elements, find_unreferenced_elements, prune_document

MaterialKey = tuple[Any, tuple[str, ...]]  # A material, and the UV maps of its mesh, to which its nodes may refer.

_NORMAL_DECIMALS = 4  # as in Blender's exporter, so that float32 noise does not split a vertex
_IGNORED_PROPERTY_PREFIXES = ("cycles", "gltf", "glTF", RECORD_PROPERTY)
_EXPORTER_HOOKS = (
    *("glTF2ExportUserExtension", "glTF2ExportUserExtensions"),
    *("glTF2_pre_export_callback", "glTF2_post_export_callback"),
)
_NODE_DEFAULTS = {"translation": [0, 0, 0], "rotation": [0, 0, 0, 1], "scale": [1, 1, 1]}


def is_static_scene(context: Any) -> bool:
    """Return whether `create_document` can write all that Blender's exporter would write of the active scene."""
    scene = context.scene
    objects = set(scene.objects)
    addons = (sys.modules.get(name) for name in context.preferences.addons.keys())  # noqa: SIM118 (yields no names)
    return (
        not any(hasattr(addon, hook) for addon in addons for hook in _EXPORTER_HOOKS)
        and not bpy.data.actions
        and not any(image.source == "TILED" for image in bpy.data.images)  # The exporter splits meshes by UDIM tile.
        and _has_scalar_properties(scene)
        and all(_is_static_object(obj) and (not obj.parent or obj.parent in objects) for obj in objects)
        and all(map(_is_plain_mesh, {obj.data for obj in objects if obj.data}))
    )


def create_document(context: Any, export_active_scene: Callable[[], GltfDocument]) -> GltfDocument:
    """Return the document of the active scene, for which `is_static_scene` is true.

    Args:
        context: Blender's context.
        export_active_scene: Runs Blender's exporter. It is called, on another scene, only if there are materials.
    """
    scene = context.scene
    objects = list(scene.objects)
    meshes = list(dict.fromkeys(obj.data for obj in objects if obj.data))
    document, material_indices = _export_materials(context, meshes, export_active_scene)
    document.root["asset"] = {"generator": f"ProGRIP {__version__}", "version": "2.0"}
    if notice := scene.get("copyright"):
        document.root["asset"]["copyright"] = str(notice)

    writer = AccessorWriter(document)
    mesh_indices = {}
    for mesh in meshes:
        primitives = _write_primitives(writer, mesh, material_indices)
        mesh_indices[mesh] = document.add_element("meshes", _create_element(mesh) | {"primitives": primitives})
    nodes = {obj: _create_element(obj) | _read_transform(obj) for obj in objects}
    gltf_scene = _create_element(scene)
    for obj, node in nodes.items():
        if obj.data:
            node["mesh"] = mesh_indices[obj.data]
        siblings = nodes[obj.parent].setdefault("children", []) if obj.parent else gltf_scene.setdefault("nodes", [])
        siblings.append(document.add_element("nodes", node))
    document.root["scene"] = document.add_element("scenes", gltf_scene)
    return document


def _is_static_object(obj: Any) -> bool:
    return (
        obj.type in ("MESH", "EMPTY")
        and (obj.type == "MESH") == bool(obj.data)
        and obj.instance_type == "NONE"
        and obj.parent_type == "OBJECT"
        and not (obj.modifiers or obj.constraints or obj.animation_data or obj.rigid_body)
        and all(slot.link == "DATA" for slot in obj.material_slots)
        and _has_scalar_properties(obj)
    )


def _is_plain_mesh(mesh: Any) -> bool:
    return (
        len(mesh.polygons) > 0
        and len(mesh.uv_layers) <= 1
        and not (mesh.shape_keys or mesh.color_attributes or getattr(mesh, "gltf2_variant_mesh_data", None))
        and not any(name.startswith(("_", "KHR_")) for name in mesh.attributes.keys())  # noqa: SIM118
        and _has_scalar_properties(mesh)
        and not has_loose_geometry(mesh)
        and bool(np.isfinite(read_attribute_values(mesh.attributes["position"])).all())
    )


def _read_extras(datablock: Any) -> JsonObject:
    items = (*get_registered_properties(datablock).items(), *datablock.items())
    return {name: value for name, value in items if not name.startswith(_IGNORED_PROPERTY_PREFIXES)}


def _has_scalar_properties(datablock: Any) -> bool:
    extras = _read_extras(datablock)
    is_finite = all(np.isfinite(value) for value in extras.values() if isinstance(value, float))  # as JSON requires
    return is_finite and len(select_scalar_properties(extras)) == len(extras)


def _create_element(datablock: Any) -> JsonObject:
    extras = _read_extras(datablock)
    return {"name": datablock.name} | ({"extras": extras} if extras else {})


def _read_transform(obj: Any) -> JsonObject:
    """Return a node's translation, rotation and scale, with Y up."""
    matrix = obj.matrix_parent_inverse @ obj.matrix_basis if obj.parent else obj.matrix_basis
    location, rotation, scale = matrix.decompose()
    rotation.normalize()
    transform = {
        "translation": [location.x, location.z, -location.y],
        "rotation": [rotation.x, rotation.z, -rotation.y, rotation.w],
        "scale": [scale.x, scale.z, scale.y],
    }
    return {name: values for name, values in transform.items() if values != _NODE_DEFAULTS[name]}


def _get_material_keys(mesh: Any) -> list[MaterialKey]:
    """Return the key of each material slot. A mesh without slots has one without a material."""
    uv_names = tuple(mesh.uv_layers.keys())
    return [(material, uv_names) for material in mesh.materials or [None]]


def _read_face_slots(mesh: Any) -> IntArray:
    """Return the (F,) material slot that each face is rendered with."""
    if len(mesh.materials) < 2 or "material_index" not in mesh.attributes:
        return np.zeros(len(mesh.polygons), np.int64)
    return read_attribute_values(mesh.attributes["material_index"])[:, 0].clip(0, len(mesh.materials) - 1)


def _export_materials(
    context: Any, meshes: list[Any], export_active_scene: Callable[[], GltfDocument]
) -> tuple[GltfDocument, dict[MaterialKey, int]]:
    """Export one triangle for each material in use. Return a document of only the materials, and their indices."""
    materials_by_uv_names: dict[tuple[str, ...], dict[Any, None]] = {}
    for mesh in (mesh for mesh in meshes if mesh.materials):
        keys = _get_material_keys(mesh)
        for material, uv_names in (keys[slot] for slot in np.unique(_read_face_slots(mesh))):
            if material:
                materials_by_uv_names.setdefault(uv_names, {})[material] = None
    if not materials_by_uv_names:
        return GltfDocument(), {}

    with ExitStack() as undo_stack:
        tracker = DatablockTracker()
        undo_stack.callback(tracker.remove_datablocks)
        samples = [_create_sample(tracker, list(materials), uv) for uv, materials in materials_by_uv_names.items()]
        keys_by_name = {sample.name: _get_material_keys(sample.data) for sample in samples}
        ExportScene(context, samples, undo_stack).activate_scene()
        document = export_active_scene()
    material_indices = {
        key: primitive["material"]
        for node in document.get_elements("nodes")
        for key, primitive in zip(
            keys_by_name[node["name"]], document.root["meshes"][node["mesh"]]["primitives"], strict=True
        )
    }
    unreferenced = find_unreferenced_elements(document)
    pinned = find_pinned_elements(document)
    pinned["materials"] = set(range(len(document.get_elements("materials"))))
    del document.root["scenes"], document.root["nodes"]
    prune_document(document, unreferenced, pinned)
    return document, material_indices


def _create_sample(tracker: DatablockTracker, materials: list[Any], uv_names: tuple[str, ...]) -> Any:
    """Create an object with one triangle for each material."""
    mesh: Any = tracker.track_datablock(bpy.data.meshes.new("ProGRIP materials"))
    corners = np.arange(3 * len(materials)).reshape(-1, 3)
    mesh.from_pydata(np.tile(np.eye(3), (len(materials), 1)).tolist(), [], corners.tolist())
    mesh.polygons.foreach_set("material_index", range(len(materials)))
    for material in materials:
        mesh.materials.append(material)
    for name in uv_names:
        mesh.uv_layers.new(name=name)
    return tracker.create_object(mesh.name, mesh)


def _write_primitives(writer: AccessorWriter, mesh: Any, material_indices: dict[MaterialKey, int]) -> list[JsonObject]:
    """Store one primitive for each material slot in use."""
    positions = _convert_to_y_up(read_attribute_values(mesh.attributes["position"]))
    corner_vertices = read_attribute_values(mesh.attributes[".corner_vert"])
    corner_values = {"NORMAL": _read_unit_normals(mesh)}
    for uv_name in mesh.uv_layers.keys():  # noqa: SIM118
        uvs = read_attribute_values(mesh.attributes[uv_name])
        corner_values["TEXCOORD_0"] = np.column_stack([uvs[:, 0], 1 - uvs[:, 1]])
    corner_keys = np.hstack([corner_vertices, *(values.view(np.int32) for values in corner_values.values())])

    triangles, triangle_faces = read_triangle_corners(mesh)
    triangle_slots = _read_face_slots(mesh)[triangle_faces]
    material_keys = _get_material_keys(mesh)
    primitives = []
    for slot in np.unique(triangle_slots):
        corners = triangles[triangle_slots == slot].ravel()
        first_rows, indices = find_distinct_rows(corner_keys.take(corners, axis=0))
        vertex_corners = corners[first_rows]
        attributes = {"POSITION": Attribute.from_floats(positions[corner_vertices[vertex_corners, 0]])}
        attributes |= {name: Attribute.from_floats(values[vertex_corners]) for name, values in corner_values.items()}
        primitives.append(writer.add_primitive(PrimitiveArrays(indices, attributes)))
        if material_keys[slot] in material_indices:
            primitives[-1]["material"] = material_indices[material_keys[slot]]
    return primitives


def _read_unit_normals(mesh: Any) -> FloatArray:
    """Return (C, 3) float32 normals with Y up. Those of degenerate faces point up."""
    normals = _convert_to_y_up(read_corner_normals(mesh)).round(_NORMAL_DECIMALS) + 0  # Adding 0 turns -0 into 0.
    normals[~(compute_norms(normals) > 0)] = (0, 1, 0)
    return normals / compute_norms(normals)[:, None]


def _convert_to_y_up(vectors: FloatArray) -> FloatArray:
    return vectors @ Y_UP_TO_Z_UP.astype(np.float32)
