"""Temporary scene changes that preserve instancing during an export.

Blender's exporters share a mesh only between objects without modifiers or object-linked materials, and in USD only
between collection instances. Such objects are replaced by proxies, which hold their names and children until the
export ends.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import bpy
import numpy as np
from bpy.types import Mesh, Object
from mathutils import Matrix

from progrip_core.geometry.arrays import FloatArray

from ..bpy_utils import transforms
from ..bpy_utils.custom_properties import copy_custom_properties, get_custom_property_names
from ..bpy_utils.datablocks import DatablockTracker, copy_properties
from ..bpy_utils.mesh_arrays import read_mesh_arrays
from ..bpy_utils.parenting import (
    FollowerMap,
    detach_from_parent,
    group_children_by_parent,
    reattach_to_parent,
    replace_parent,
)
from ..bpy_utils.point_instancing import get_instanced_collections
from ..bpy_utils.view_layer import create_visible_duplicates, find_hidden_objects
from ..extraction.validation import get_validation_error
from ..materials.material_slots import get_material_keys
from ..materials.texture_coordinates import COORDINATE_ATTRIBUTE_NAMES, ORIGINAL_MATERIAL_PROPERTY
from ..storage import schema
from . import animation, shape_keys
from .visibility import find_invisible_objects

MeshInstances = list[tuple[Mesh, FloatArray]]  # each with a (4, 4) matrix in the instancer's local space


@dataclass(frozen=True)
class ExportCounts:
    """The contents of an exported file."""

    objects: int  # objects with faces
    meshes: int  # distinct meshes
    unshared: int  # additional meshes for instances that are linked in Blender but differ in appearance
    notes: tuple[str, ...] = ()  # on objects that the format does not hold as they appear


class ExportScene:
    """The objects to export, and the reversible operations on them."""

    def __init__(self, context: Any, objects: Iterable[Object], undo_stack: ExitStack) -> None:
        """Prepare to export `objects`. Closing `undo_stack` reverts every change."""
        self._context = context
        self._undo_stack = undo_stack
        self._objects: dict[Any, None] = dict.fromkeys(objects)  # an ordered set
        self._is_whole_scene = self._objects.keys() == set(context.scene.objects)
        # Entered first, so that names are restored last, after the proxies that hold them are removed.
        self._rename_stack = undo_stack.enter_context(ExitStack())
        self._tracker = DatablockTracker()
        undo_stack.callback(self._tracker.remove_datablocks)
        self._children = group_children_by_parent()
        self._pinned_objects = _find_pinned_objects(self._objects)
        self._meshes_by_key: dict[object, Mesh] = {}
        self._original_meshes: dict[Mesh, object] = {}  # for each baked mesh
        self.hidden_objects: set[Object] = set()  # exported as visible, and then marked as hidden in the file

    def reveal_hidden_objects(self) -> None:
        """Make hidden objects visible, since exporters omit them or do not evaluate them."""
        self.hidden_objects = find_invisible_objects(self._context.view_layer, self._objects)
        for obj in self.hidden_objects:
            self._is_whole_scene = False  # A new scene has no hidden collections.
            for name in ("hide_viewport", "hide_render"):
                if getattr(obj, name) and obj not in self._pinned_objects:  # A member's instances stay hidden.
                    self._set_temporarily(obj, name, False)

    def bake_shape_keys(self) -> None:
        """Apply modifiers to each shape key of the objects that have both."""
        for obj in [obj for obj in self._objects if obj.type == "MESH" and obj not in self._pinned_objects]:
            if shape_keys.has_shape_keys_and_modifiers(obj) and (
                baked := shape_keys.bake_shape_keys(self._context, obj, self._tracker)
            ):
                self._replace_object(obj, baked)

    def remove_records(self) -> None:
        """Remove the add-on's own custom properties, since the exporters write all of them."""
        backup = self._tracker.create_object("ProGRIP records")
        for index, datablock in enumerate([*bpy.data.objects, *bpy.data.meshes, *bpy.data.materials]):
            for name in (schema.PROPERTY_NAME, ORIGINAL_MATERIAL_PROPERTY):
                if name in datablock:
                    backup[f"{index} {name}"] = datablock[name]
                    self._undo_stack.callback(datablock.__setitem__, name, backup[f"{index} {name}"])
                    del datablock[name]

    def extend_frame_range(self) -> None:
        """Make the active scene's frame range, to which exporters limit animation, include all keyframes."""
        scene = self._context.scene
        if frame_range := animation.compute_frame_range(scene.objects):
            self._set_temporarily(scene, "frame_start", min(scene.frame_start, frame_range[0]))
            self._set_temporarily(scene, "frame_end", max(scene.frame_end, frame_range[1]))

    def share_meshes(self, keep_attributes: bool) -> ExportCounts:
        """Bake modifiers and materials into one mesh for each group of objects that evaluate identically.

        Args:
            keep_attributes: Whether the format stores attributes other than UVs and colors.
        """
        mesh_objects = [obj for obj in self._objects if obj.type == "MESH"]
        bake_targets = [obj for obj in mesh_objects if _needs_baking(obj) and self._can_replace(obj)]
        instancers = [
            obj for obj in self._objects if get_instanced_collections(obj) and obj not in self._pinned_objects
        ]
        hidden_objects = find_hidden_objects(self._context, bake_targets + instancers)
        with create_visible_duplicates(self._context, hidden_objects) as duplicates:
            depsgraph = self._context.evaluated_depsgraph_get()
            # A baked mesh that equals its original reuses the original.
            target_meshes = {obj.data for obj in bake_targets}
            plain_users = {
                obj.data: obj for obj in mesh_objects if obj.data in target_meshes and not _needs_baking(obj)
            }
            for mesh, obj in plain_users.items():
                self._meshes_by_key[_compute_mesh_key(obj, keep_attributes)] = mesh
            evaluated_objects = {obj: duplicates.get(obj, obj).evaluated_get(depsgraph) for obj in bake_targets}
            baked_meshes: dict[Object, Mesh | None] = {
                obj: self._bake_mesh(evaluated, obj.data, keep_attributes)
                for obj, evaluated in evaluated_objects.items()
            }
            evaluated_objects |= {obj: duplicates.get(obj, obj).evaluated_get(depsgraph) for obj in instancers}
            node_instances = self._bake_node_instances(depsgraph, evaluated_objects, keep_attributes)

        for obj in filter(node_instances.get, instancers):
            baked_meshes[obj] = None
            self._exclude_prototypes(obj)
        for obj, mesh in baked_meshes.items():
            instances = node_instances.get(obj, [])
            if instances is None:
                continue
            proxy = self._replace_with_proxy(obj, mesh)
            for instance_mesh, matrix in instances:
                instance = self._tracker.create_object(instance_mesh.name, instance_mesh)
                self._add_child(instance, proxy, matrix)
                if proxy in self.hidden_objects:
                    self.hidden_objects.add(instance)
        return self._count_meshes()

    def create_collection_instances(self) -> None:
        """Replace linked duplicates with instances of a collection that holds their mesh."""
        candidates = [
            obj for obj in self._objects if obj.type == "MESH" and not _needs_baking(obj) and self._can_replace(obj)
        ]
        user_counts = Counter(obj.data for obj in candidates)
        prototypes = {}
        for obj in candidates:
            mesh = obj.data
            if user_counts[mesh] == 1:
                continue
            if mesh not in prototypes:
                prototypes[mesh] = self._tracker.track_datablock(bpy.data.collections.new(mesh.name))
                prototypes[mesh].objects.link(self._tracker.create_object(f"{mesh.name} mesh", mesh))
            proxy = self._replace_with_proxy(obj, None)
            proxy.instance_type = "COLLECTION"
            proxy.instance_collection = prototypes[mesh]

    def split_shears(self) -> None:
        """Insert an empty above each object whose parent inverse has a shear, which exporters or importers drop."""
        for obj in [obj for obj in self._objects if obj.parent and obj.parent_type == "OBJECT" and not obj.library]:
            basis = np.array(obj.matrix_basis)
            local_matrix = np.array(obj.matrix_parent_inverse) @ basis
            if transforms.compute_mean_scale(local_matrix) > 0 and transforms.has_shear(local_matrix):
                empty, rotation = self._add_shear_parent(obj, obj.parent, local_matrix)
                self._undo_stack.callback(setattr, obj, "matrix_parent_inverse", obj.matrix_parent_inverse.copy())
                self._undo_stack.callback(setattr, obj, "parent", obj.parent)
                obj.parent = empty
                obj.matrix_parent_inverse = Matrix((rotation @ np.linalg.inv(basis)).tolist())

    def activate_scene(self) -> None:
        """Switch to a scene with only the exported objects, since the glTF exporter's filters take quadratic time."""
        if self._is_whole_scene:
            return
        self._include_ancestors()
        self._detach_excluded_children()
        window = self._context.window
        original = self._context.scene
        scene = bpy.data.scenes.new(original.name)
        self._undo_stack.callback(bpy.data.scenes.remove, scene)
        copy_properties(original, scene, ("frame_start", "frame_end", "frame_current", "world"))
        copy_properties(original.render, scene.render, ("fps", "fps_base", "resolution_x", "resolution_y"))
        copy_properties(original.unit_settings, scene.unit_settings, ("system", "scale_length"))
        copy_custom_properties(original, scene, get_custom_property_names(original))
        for obj in self._objects:
            scene.collection.objects.link(obj)
        self._undo_stack.callback(setattr, window, "view_layer", window.view_layer)
        self._undo_stack.callback(setattr, window, "scene", original)
        scene.view_layers[0].update()  # before the switch, which evaluates without updating `matrix_world`
        window.scene = scene

    def _include_ancestors(self) -> None:
        """Add excluded ancestors as empties with their transform and animation. Armatures stay, for their bones."""
        while excluded_parents := {obj.parent for obj in self._objects if obj.parent} - self._objects.keys():
            for parent in excluded_parents:
                self._objects[parent] = None
                if parent.type != "ARMATURE" and not parent.library:
                    self._replace_with_proxy(parent, None)

    def _detach_excluded_children(self) -> None:
        followers: FollowerMap = {}
        for obj in [obj for obj in bpy.data.objects if obj.parent in self._objects and obj not in self._objects]:
            if not obj.library and obj.parent_type in ("OBJECT", "BONE"):
                detach_from_parent(obj, followers)
                self._undo_stack.callback(reattach_to_parent, obj)
        for follower in followers.values():
            self._tracker.track_datablock(follower)

    def _exclude_prototypes(self, instancer: Object) -> None:
        """Omit the hidden objects that `instancer` instances, since its instances replace them."""
        collections = get_instanced_collections(instancer)
        for obj in self.hidden_objects & {obj for collection in collections for obj in collection.all_objects}:
            self.hidden_objects.remove(obj)
            del self._objects[obj]

    def _count_meshes(self) -> ExportCounts:
        meshes = [obj.data for obj in self._objects if obj.type == "MESH" and len(obj.data.polygons)]
        distinct_meshes = set(meshes)
        original_meshes = {self._original_meshes.get(mesh, mesh) for mesh in distinct_meshes}
        return ExportCounts(len(meshes), len(distinct_meshes), len(distinct_meshes) - len(original_meshes))

    def _can_replace(self, obj: Object) -> bool:
        return obj not in self._pinned_objects and not get_validation_error(obj)

    def _bake_mesh(self, evaluated: Any, original_mesh: Any, keep_attributes: bool) -> Mesh | None:
        """Return a shared copy of an evaluated object's mesh, or None if it has no vertices."""
        if not len(evaluated.data.vertices):
            return None
        key = _compute_mesh_key(evaluated, keep_attributes)
        if key not in self._meshes_by_key:
            mesh = self._tracker.track_datablock(evaluated.data.copy())
            mesh.name = original_mesh.name
            for index, slot in enumerate(evaluated.material_slots[: len(mesh.materials)]):
                mesh.materials[index] = slot.material and slot.material.original
            self._meshes_by_key[key] = mesh
            self._original_meshes[mesh] = original_mesh.original
        return self._meshes_by_key[key]

    def _bake_node_instances(
        self, depsgraph: Any, evaluated_objects: dict[Object, Object], keep_attributes: bool
    ) -> dict[Object, MeshInstances | None]:
        """Return the instances of each object's Geometry Nodes, or None if they include more than meshes."""
        instancers = {
            evaluated: obj
            for obj, evaluated in evaluated_objects.items()
            if any(modifier.type == "NODES" for modifier in obj.modifiers)
        }
        if not instancers:
            return {}
        node_instances: dict[Object, MeshInstances | None] = {}
        baked_meshes: dict[object, Mesh | None] = {}
        for instance in depsgraph.object_instances:
            instancer = instancers.get(instance.parent) if instance.is_instance else None
            evaluated = instance.object
            if not instancer or evaluated.type == "EMPTY":
                continue
            if evaluated.type != "MESH":
                node_instances[instancer] = None
            elif (instances := node_instances.setdefault(instancer, [])) is not None:
                key = (evaluated.data.as_pointer(), _get_material_key(evaluated))
                if key not in baked_meshes:
                    baked_meshes[key] = self._bake_mesh(evaluated, evaluated.data, keep_attributes)
                if mesh := baked_meshes[key]:
                    instances.append((mesh, np.linalg.solve(instance.parent.matrix_world, instance.matrix_world)))
        return node_instances

    def _set_temporarily(self, owner: Any, name: str, value: Any) -> None:
        self._undo_stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _replace_with_proxy(self, obj: Object, mesh: Mesh | None) -> Object:
        return self._replace_object(obj, self._tracker.create_proxy(obj, f"ProGRIP proxy {obj.session_uid}", mesh))

    def _replace_object(self, obj: Object, proxy: Object) -> Object:
        name = obj.name
        if not self._tracker.is_tracked(obj):
            self._rename_stack.callback(setattr, obj, "name", name)
        obj.name = f"ProGRIP {obj.session_uid}"
        proxy.name = name
        if obj in self.hidden_objects:
            self.hidden_objects.remove(obj)
            self.hidden_objects.add(proxy)
        self._children[proxy] = self._children.pop(obj, [])
        for child in self._children[proxy]:
            self._undo_stack.callback(replace_parent, child, obj)
            replace_parent(child, proxy)
        del self._objects[obj]
        self._include_object(proxy)
        return proxy

    def _add_shear_parent(self, obj: Object, parent: Object, matrix: FloatArray) -> tuple[Object, FloatArray]:
        """Factor a sheared (4, 4) matrix. Return a new empty with the outer factor, and the remaining rotation."""
        outer, rotation = transforms.split_shear(matrix)
        empty = self._tracker.create_object(f"{obj.name} stretch")
        self._add_child(empty, parent, outer)
        return empty, rotation

    def _add_child(self, obj: Object, parent: Object, matrix: FloatArray) -> None:
        if transforms.has_shear(matrix):
            parent, matrix = self._add_shear_parent(obj, parent, matrix)
        obj.parent = parent
        transforms.set_matrix_basis(obj, matrix)
        self._include_object(obj)

    def _include_object(self, obj: Object) -> None:
        self._objects[obj] = None
        self._is_whole_scene = False
        if obj.parent:
            self._children.setdefault(obj.parent, []).append(obj)


def _find_pinned_objects(objects: Iterable[Object]) -> set[Object]:
    """Return the objects that a proxy cannot replace: members of instanced collections, and vertex parents."""
    roots = {obj.instance_collection for obj in objects if obj.instance_collection}
    collections = {collection for root in roots for collection in (root, *root.children_recursive)}
    members = {obj for collection in collections for obj in collection.objects}
    return members | {obj.parent for obj in bpy.data.objects if obj.parent and obj.parent_type.startswith("VERTEX")}


def _needs_baking(obj: Object) -> bool:
    return bool(obj.modifiers) or any(slot.link == "OBJECT" for slot in obj.material_slots)


def _get_material_key(obj: Object) -> object:
    return get_material_keys(slot.material for slot in obj.material_slots)


def _compute_mesh_key(obj: Any, keep_attributes: bool) -> object:
    """Return a hashable key of the mesh data and materials that an exported file would store."""
    arrays = read_mesh_arrays(obj.data, [])
    exported_layers = {
        name: layer
        for name, layer in sorted(arrays.layers.items())
        # Only shader nodes read the texture coordinate attributes.
        if (keep_attributes or layer.is_uv_or_color or name.startswith("_"))  # glTF's prefix for custom attributes
        and name not in COORDINATE_ATTRIBUTE_NAMES.values()
    }
    return replace(arrays, layers=exported_layers).compute_digest(), _get_material_key(obj)
