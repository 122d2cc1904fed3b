"""Joining geometries into one Blender mesh, preserving their attributes and welding the cuts between them."""

from dataclasses import dataclass, replace
from typing import Any

import bmesh
import bpy
import numpy as np
from bpy.types import Mesh

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine

from ..bpy_utils.attribute_transfer import transform_mesh_arrays
from ..bpy_utils.datablocks import DatablockTracker
from ..bpy_utils.mesh_arrays import (
    AttributeLayer,
    read_attribute_values,
    read_corner_normals,
    read_mesh_arrays,
    write_attribute_layer,
    write_corner_normals,
)
from ..instancing.meshes import create_mesh
from ..materials.material_slots import get_material_keys
from .objects import EvaluatedGeometry

# Temporary attributes: the input geometry of each vertex, and the normal of each corner.
INPUT_INDEX_ATTRIBUTE = "ProGRIP input index"
NORMAL_ATTRIBUTE = "ProGRIP normal"


@dataclass(frozen=True)
class WeldConfig:
    """Bounds on the distance within which boundary vertices are welded."""

    min_relative_distance: float = 1e-5  # Fraction of the mesh's size; covers float32 rounding.
    error_factor: float = 2  # Both sides of a cut can be displaced by the instance error.
    short_edge_quantile: float = 0.05  # Defines a short boundary edge, ignoring a few slivers.
    short_edge_divisor: float = 3  # Keeps the distance well below a short edge, so that no edge collapses.


DEFAULT_CONFIG = WeldConfig()


def join_meshes(
    context: Any,
    geometries: list[EvaluatedGeometry],
    world_to_mesh: FloatArray,
    weld_error: float | None = None,
    config: WeldConfig = DEFAULT_CONFIG,
) -> Mesh:
    """Join geometries into a new mesh.

    Args:
        context: Blender's context.
        geometries: The inputs.
        world_to_mesh: Transform (4, 4) from world space to the new mesh's coordinates.
        weld_error: Maximum displacement of the inputs' boundaries, in the new mesh's units. None disables welding.
        config: Bounds on the weld distance.

    Returns:
        The mesh. Custom normals are slow to write, so they stay in an attribute until `restore_corner_normals`.
    """
    temporaries = DatablockTracker()
    input_objects: list[Any] = []
    has_normals = any(geometry.arrays.normals is not None for geometry in geometries)
    has_automatic_normals = True
    try:
        for index, (arrays, materials, world_matrix) in enumerate(geometries):
            index_layer = AttributeLayer("POINT", "INT", np.full((len(arrays.mesh.vertices), 1), index))
            tagged = replace(arrays, layers=arrays.layers | {INPUT_INDEX_ATTRIBUTE: index_layer})
            transformed = transform_mesh_arrays(tagged, world_to_mesh @ world_matrix)
            mesh_data = create_mesh("ProGRIP join", replace(transformed, normals=None), materials)
            temporaries.track_datablock(mesh_data)
            if has_normals:
                normals = read_corner_normals(mesh_data) if transformed.normals is None else transformed.normals
                write_attribute_layer(mesh_data, NORMAL_ATTRIBUTE, AttributeLayer("CORNER", "FLOAT_VECTOR", normals))
            has_automatic_normals &= transformed.has_automatic_normals
            obj = temporaries.create_object("ProGRIP join", mesh_data)
            context.scene.collection.objects.link(obj)
            input_objects.append(obj)
        context.view_layer.update()
        if len(input_objects) > 1:
            with context.temp_override(active_object=input_objects[0], selected_editable_objects=input_objects):
                bpy.ops.object.join()
        joined: Any = input_objects[0].data.copy()
    finally:
        temporaries.remove_datablocks()

    is_welded = weld_error is not None and _weld_boundaries(joined, weld_error, config)
    joined.attributes.remove(joined.attributes[INPUT_INDEX_ATTRIBUTE])
    if has_automatic_normals and not is_welded and NORMAL_ATTRIBUTE in joined.attributes:
        joined.attributes.remove(joined.attributes[NORMAL_ATTRIBUTE])  # Blender computes the same normals.
    return joined


def join_geometries(context: Any, geometries: list[EvaluatedGeometry]) -> EvaluatedGeometry:
    """Join geometries without welding, in world axes at the first one's origin, and leave no datablock behind."""
    world_matrix = make_affine(np.eye(3), geometries[0].world_matrix[:3, 3])
    temporaries = DatablockTracker()
    try:
        mesh_data = temporaries.track_datablock(join_meshes(context, geometries, np.linalg.inv(world_matrix)))
        group_names = temporaries.create_object("ProGRIP join", mesh_data).vertex_groups.keys()
        arrays = read_mesh_arrays(mesh_data, group_names)
        materials = get_material_keys(mesh_data.materials)
    finally:
        temporaries.remove_datablocks()
    if normal_layer := arrays.layers.pop(NORMAL_ATTRIBUTE, None):
        arrays = replace(arrays, normals=normal_layer.values, has_automatic_normals=False)
    return EvaluatedGeometry(arrays, materials, world_matrix)


def restore_corner_normals(mesh_data: Any) -> None:
    """Convert the normals that `join_meshes` left in an attribute of `mesh_data` to custom normals."""
    if attribute := mesh_data.attributes.get(NORMAL_ATTRIBUTE):
        normals = read_attribute_values(attribute)
        mesh_data.attributes.remove(attribute)
        write_corner_normals(mesh_data, normals)


def _weld_boundaries(mesh_data: Mesh, error: float, config: WeldConfig) -> bool:
    """Weld nearby boundary vertices that come from different inputs, and return whether there were any."""
    arrays = read_mesh_arrays(mesh_data, [])
    edge_face_counts = np.bincount(arrays.corner_edges, minlength=len(arrays.edges))
    boundary_edges = arrays.edges[edge_face_counts == 1]
    if not len(boundary_edges):
        return False
    edge_lengths = np.linalg.norm(np.diff(arrays.mesh.vertices[boundary_edges], axis=1), axis=2)
    short_edge_length = np.quantile(edge_lengths, config.short_edge_quantile)
    weld_distance = min(config.error_factor * error, short_edge_length / config.short_edge_divisor)
    weld_distance = max(config.min_relative_distance * arrays.mesh.size, weld_distance)

    # BMesh has no bulk access, so only the boundary vertices are visited.
    edit_mesh: Any = bmesh.new()
    edit_mesh.from_mesh(mesh_data)
    edit_mesh.verts.ensure_lookup_table()
    index_layer = edit_mesh.verts.layers.int[INPUT_INDEX_ATTRIBUTE]
    boundary_vertices = [edit_mesh.verts[index] for index in np.unique(boundary_edges).tolist()]
    doubles = bmesh.ops.find_doubles(edit_mesh, verts=boundary_vertices, dist=float(weld_distance))["targetmap"]
    weld_map = {vertex: target for vertex, target in doubles.items() if vertex[index_layer] != target[index_layer]}
    if weld_map:
        bmesh.ops.weld_verts(edit_mesh, targetmap=weld_map)
        edit_mesh.to_mesh(mesh_data)
    edit_mesh.free()
    return bool(weld_map)
