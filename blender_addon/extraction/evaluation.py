"""Evaluation of objects as the viewport shows them, without modifying them."""

from functools import cache
from typing import Any

import numpy as np
from bpy.types import Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import IntArray
from progrip_core.validation import validate_triangle_count

from ..bpy_utils.mesh_arrays import MeshArrays, read_attribute_values, read_mesh_arrays
from ..bpy_utils.modifiers import get_trailing_per_component_modifiers
from ..bpy_utils.transforms import compute_mean_scale, get_world_matrix
from ..bpy_utils.view_layer import create_visible_duplicates, find_hidden_objects
from ..materials.material_slots import get_object_material_keys
from ..materials.texture_coordinates import add_coordinate_layers, find_used_coordinates
from .snapshot import MeshPlacement, SourceObject

# An empty has no surface, and the depsgraph lists the surface of the others as a separate mesh instance.
IGNORED_INSTANCE_TYPES = ("EMPTY", "CURVE", "FONT", "SURFACE")

EvaluatedMesh = tuple[MeshArrays, MeshPlacement]


def evaluate_objects(context: Any, objects: list[Object], allows_live_modifiers: bool) -> list[EvaluatedMesh]:
    """Read the meshes of objects and of their Geometry Nodes instances.

    Args:
        context: Context whose view layer evaluates the objects.
        objects: Mesh objects, which may be hidden.
        allows_live_modifiers: Whether to omit the modifiers that can be copied to the parts.

    Returns:
        One entry per placement. Placements of the same datablock have the same `MeshArrays` object.
    """
    hidden = find_hidden_objects(context, objects)
    layer_objects = set(context.view_layer.objects)
    live_modifiers = {
        obj: _select_live_modifiers(context, obj, len(objects) > 1) if allows_live_modifiers else () for obj in objects
    }
    collector = _MeshCollector()
    needs_duplicate = [obj for obj in objects if live_modifiers[obj] or obj in hidden]
    with create_visible_duplicates(context, needs_duplicate) as duplicates:
        for obj, duplicate in duplicates.items():
            for name in live_modifiers[obj]:
                duplicate.modifiers.remove(duplicate.modifiers[name])
        depsgraph = context.evaluated_depsgraph_get()
        instancers: dict[Object, SourceObject] = {}
        for obj in objects:
            evaluated: Any = duplicates.get(obj, obj).evaluated_get(depsgraph)
            applied = tuple(modifier.name for modifier in obj.modifiers if modifier.name not in live_modifiers[obj])
            is_hidden = obj in hidden and obj in layer_objects and obj.hide_get()
            source_object = SourceObject(obj.name, get_world_matrix(evaluated), live_modifiers[obj], applied, is_hidden)
            mesh_object = evaluated if applied else obj
            placement = MeshPlacement(source_object, source_object.world_matrix, get_object_material_keys(mesh_object))
            collector.add_mesh(mesh_object.data, obj.data, obj.vertex_groups.keys(), placement)
            if any(obj.modifiers[name].type == "NODES" for name in applied):
                instancers[evaluated.original] = source_object
        for instance in depsgraph.object_instances if instancers else ():
            if instance.is_instance and (instancer := instancers.get(instance.parent.original)):
                collector.add_instance(instance, instancer)
    return collector.meshes


class _MeshCollector:
    """Validates placements, and reads each datablock once."""

    def __init__(self) -> None:
        self.meshes: list[EvaluatedMesh] = []
        self._array_cache: dict[tuple[int, frozenset[str]], MeshArrays] = {}
        self._find_used_coordinates = cache(find_used_coordinates)

    def add_mesh(self, data: Any, texture_space_mesh: Any, group_names: list[str], placement: MeshPlacement) -> None:
        if not len(data.vertices):
            return
        coordinate_types = frozenset[str]().union(*map(self._find_used_coordinates, placement.materials))
        if (key := (data.as_pointer(), coordinate_types)) not in self._array_cache:
            validate_triangle_count(count_triangles(data))
            arrays = read_mesh_arrays(data, group_names)
            self._array_cache[key] = add_coordinate_layers(arrays, texture_space_mesh, coordinate_types)
        arrays = self._array_cache[key]
        if not (np.isfinite(arrays.mesh.vertices).all() and np.isfinite(placement.world_matrix).all()):
            raise ProgripError(f'"{placement.source_object.name}" has coordinates that are not finite numbers')
        if compute_mean_scale(placement.world_matrix) > 0:
            self.meshes.append((arrays, placement))
        elif not placement.is_instance:
            raise ProgripError(f'"{placement.source_object.name}" has a scale of zero')

    def add_instance(self, instance: Any, instancer: SourceObject) -> None:
        obj = instance.object
        if obj.type == "MESH":
            materials = get_object_material_keys(obj)
            placement = MeshPlacement(instancer, get_world_matrix(instance), materials, is_instance=True)
            self.add_mesh(obj.data, obj.data, [], placement)
        elif obj.type not in IGNORED_INSTANCE_TYPES:
            instancer.non_mesh_types.add(obj.type)


def count_triangles(data: Any) -> int:
    """Return the number of triangles in a mesh datablock, without tessellating it."""
    return len(data.loops) - 2 * len(data.polygons)


def has_multiple_components(arrays: MeshArrays) -> bool:
    """Return whether the edge graph is disconnected."""
    return bool(label_components(len(arrays.mesh.vertices), arrays.edges).any())


def label_components(vertex_count: int, edges: IntArray) -> IntArray:
    """Return (V,) the lowest vertex that (E, 2) `edges` connect each to. Uses union-find, as Blender has no SciPy."""
    labels = np.arange(vertex_count, dtype=np.int64)
    while (labels[edges[:, 0]] != labels[edges[:, 1]]).any():
        edge_labels = labels[edges]
        np.minimum.at(labels, edge_labels.max(1), edge_labels.min(1))
        while (labels != labels[labels]).any():
            labels = labels[labels]
    return labels


def _select_live_modifiers(context: Any, obj: Any, has_other_objects: bool) -> tuple[str, ...]:
    """Return the names of the modifiers to copy to the parts instead of applying them."""
    trailing = get_trailing_per_component_modifiers(obj)
    if not trailing:
        return ()
    may_have_loose_instances = (
        has_other_objects
        or len(trailing) < len(obj.modifiers)
        or has_multiple_components(read_mesh_arrays(obj.data, []))
    )
    if not may_have_loose_instances:  # Welded instances can be found only with the modifiers applied.
        return ()
    names = [modifier.name for modifier in trailing]
    clamped_bevels = [name for name in names if _is_clamped_bevel(obj.modifiers[name])]
    if clamped_bevels and _is_clamp_effective(context, obj, clamped_bevels):
        names = names[names.index(clamped_bevels[-1]) + 1 :]
    return tuple(names)


def _is_clamped_bevel(modifier: Any) -> bool:
    return modifier.type == "BEVEL" and modifier.use_clamp_overlap


def _is_clamp_effective(context: Any, obj: Object, bevel_names: list[str]) -> bool:
    """Return whether Clamp Overlap changes the mesh. It limits all components to the narrowest one's width."""
    positions = []
    with create_visible_duplicates(context, [obj]) as duplicates:
        duplicate: Any = duplicates[obj]
        for use_clamp in (True, False):
            for name in bevel_names:
                duplicate.modifiers[name].use_clamp_overlap = use_clamp
            evaluated = duplicate.evaluated_get(context.evaluated_depsgraph_get())
            positions.append(read_attribute_values(evaluated.data.attributes["position"]))
    return not np.array_equal(positions[0], positions[1])
