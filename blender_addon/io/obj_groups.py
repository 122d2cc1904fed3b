"""Import of OBJ files with the names of their groups."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bpy
import numpy as np

from progrip_core.geometry.arrays import FloatArray, find_distinct_rows

from ..bpy_utils.mesh_arrays import read_attribute_values
from .preflight.common import PreflightResult
from .two_sided_faces import validate_keeping_back_faces

GROUPS_PROPERTY = "obj_groups"  # On an object: the names of its groups, which all output formats can store.


@dataclass(frozen=True)
class ObjGroupConfig:
    """Limits on the import of groups."""

    max_vertex_group_count: int = 64  # For one object. Extraction stores a weight for every vertex in every group.


DEFAULT_CONFIG = ObjGroupConfig()


def import_obj(preflight: PreflightResult, config: ObjGroupConfig = DEFAULT_CONFIG) -> set[Any]:
    """Import each group as an object, and return the importer's status.

    Where that would cut a surface or lose object names, groups become vertex groups.
    """
    path = preflight.path
    if preflight.group_count > 1 and len(preflight.object_names) <= 1:
        status = _run_importer(path, use_split_groups=True)
        if not _do_meshes_share_boundaries():
            for name in preflight.object_names:
                _parent_objects_to_empty(name)
            return status
        data = bpy.data
        data.batch_remove([*data.objects, *data.meshes, *data.curves, *data.materials, *data.images])
    status = _run_importer(path, import_vertex_groups=preflight.group_count > 0)
    for obj in bpy.data.objects:
        names = obj.vertex_groups.keys()
        if names and names != [obj.name]:
            obj[GROUPS_PROPERTY] = ", ".join(names)
        if len(names) > config.max_vertex_group_count:
            preflight.notes.append(f'"{obj.name}" has {len(names):,} OBJ groups. Only their names are kept.')
        if not 1 < len(names) <= config.max_vertex_group_count:
            obj.vertex_groups.clear()
    return status


def _run_importer(path: Path, **options: Any) -> set[Any]:
    status = bpy.ops.wm.obj_import(filepath=str(path), validate_meshes=False, **options)
    for mesh in bpy.data.meshes:
        validate_keeping_back_faces(mesh)
    return status


def _parent_objects_to_empty(name: str) -> None:
    scene: Any = bpy.context.scene
    empty = bpy.data.objects.new(name, None)
    for obj in scene.objects:
        obj.parent = empty
    scene.collection.objects.link(empty)


def _do_meshes_share_boundaries() -> bool:
    """Return whether a surface continues from one mesh into another. Closed meshes that touch do not count."""
    segments = [_read_boundary_segments(mesh) for mesh in bpy.data.meshes if mesh.polygons]
    if len(segments) < 2:
        return False
    positions = np.concatenate(segments).reshape(-1, 3) + 0  # Adding 0 turns -0 into 0, which has other bytes.
    if not len(positions):
        return False
    _, position_ids = find_distinct_rows(positions)
    edges = np.sort(position_ids.reshape(-1, 2), axis=1)
    mesh_indices = np.repeat(np.arange(len(segments)), list(map(len, segments)))
    # An edge that occurs twice in one mesh is a seam of unmerged vertices.
    mesh_edges, counts = np.unique(np.column_stack([edges, mesh_indices]), axis=0, return_counts=True)
    open_edges = mesh_edges[counts == 1, :2]
    return bool((open_edges[1:] == open_edges[:-1]).all(1).any())


def _read_boundary_segments(mesh: Any) -> FloatArray:
    """Return the (E, 2, 3) end points of the edges that have one face."""
    corner_edges = read_attribute_values(mesh.attributes[".corner_edge"])[:, 0]
    is_boundary = np.bincount(corner_edges, minlength=len(mesh.edges)) == 1
    edges = read_attribute_values(mesh.attributes[".edge_verts"])[is_boundary]
    return read_attribute_values(mesh.attributes["position"])[edges]
