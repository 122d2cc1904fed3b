"""Per-object operations: reading an instance's geometry, and changing its mesh or origin in isolation.

An instance record is the custom property that ties an object to its part and its source faces (`storage.schema`). An
appearance override is the modifier that restores an instance's own attributes on a shared mesh (`override_nodes`).
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import bpy
import numpy as np
from bpy.types import Collection, Context, Mesh, Object
from mathutils import Matrix

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.settings import Settings

from ..bpy_utils import datablocks, point_instancing, transforms
from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.attribute_transfer import extract_faces, transform_mesh_arrays
from ..bpy_utils.mesh_arrays import MeshArrays, read_mesh_arrays
from ..bpy_utils.parenting import group_children_by_parent
from ..bpy_utils.references import find_references
from ..bpy_utils.view_layer import create_visible_duplicates
from ..extraction.reader import read_snapshot
from ..extraction.reference_usage import describe_user
from ..extraction.snapshot import SceneSnapshot, get_original_winding_arrays
from ..instancing.meshes import create_mesh
from ..instancing.override_nodes import OVERRIDE_MODIFIER_NAME, has_override_modifier
from ..materials.material_slots import MaterialKeys, assign_materials
from ..storage import queries, schema


class EvaluatedGeometry(NamedTuple):
    """A mesh in object coordinates, its materials, and its world matrix (4, 4)."""

    arrays: MeshArrays
    materials: MaterialKeys
    world_matrix: FloatArray


def is_animated(obj: Object) -> bool:
    """Return whether `obj` has animation data or constraints, either of which can override its transform."""
    return bool(obj.animation_data or obj.constraints)


def get_world_scale(obj: Object) -> float:
    """Return the factor that converts lengths from the coordinates of `obj` to world units."""
    return transforms.compute_mean_scale(transforms.get_world_matrix(obj))


def get_user_modifiers(obj: Object) -> list[Any]:
    """Return the modifiers of `obj`, except for the add-on's appearance override."""
    return [modifier for modifier in obj.modifiers if modifier.name != OVERRIDE_MODIFIER_NAME]


def read_instance_arrays(context: Context, instances: list[Object]) -> dict[Object, MeshArrays]:
    """Read each instance's mesh with its appearance override applied, but without the user's modifiers."""
    instance_by_mesh = {get_mesh(obj): obj for obj in instances if not has_override_modifier(obj)}
    shared_arrays = {
        mesh_data: read_mesh_arrays(mesh_data, obj.vertex_groups.keys()) for mesh_data, obj in instance_by_mesh.items()
    }
    with create_visible_duplicates(context, filter(has_override_modifier, instances)) as duplicates:
        for duplicate in duplicates.values():
            for modifier in get_user_modifiers(duplicate):
                duplicate.modifiers.remove(modifier)
        depsgraph = context.evaluated_depsgraph_get()
        overridden_arrays = {
            obj: read_mesh_arrays(get_mesh(duplicate.evaluated_get(depsgraph)), obj.vertex_groups.keys())
            for obj, duplicate in duplicates.items()
        }
    return {obj: overridden_arrays.get(obj) or shared_arrays[get_mesh(obj)] for obj in instances}


def read_evaluated_geometry(context: Context, objects: list[Object]) -> list[EvaluatedGeometry]:
    """Read `objects` with all modifiers applied, with one entry per object or Geometry Nodes instance."""
    snapshot = read_snapshot(context, objects, Settings(geometry="implicit"))  # This mode keeps no modifier live.
    for source in snapshot.source_objects:
        if source.non_mesh_types:
            raise ProgripError(f'The Geometry Nodes of "{source.name}" make more than meshes, which this would lose')
    return [
        EvaluatedGeometry(get_original_winding_arrays(source_mesh), placement.materials, placement.world_matrix)
        for source_mesh in snapshot.source_meshes
        for placement in source_mesh.placements
    ]


def extract_source_geometry(
    snapshot: SceneSnapshot, obj: Object, faces: IntArray | None = None
) -> tuple[MeshArrays, MaterialKeys]:
    """Extract source faces, in the coordinates of an instance.

    Args:
        snapshot: Snapshot of the result's source.
        obj: The instance.
        faces: Indices (F,) into the snapshot's mesh. The default is the faces that `obj` replaced.

    Returns:
        The faces with their attributes, and their materials.
    """
    record = queries.get_instance_record(obj)
    if faces is None:
        faces = record.faces
    if not len(faces):
        raise ProgripError(f'"{obj.name}" has no faces of its own in the source')
    source_mesh = snapshot.get_source_mesh(faces)
    arrays = extract_faces(get_original_winding_arrays(source_mesh), faces - source_mesh.face_offset)
    materials = source_mesh.placements[record.placement].materials
    return transform_mesh_arrays(arrays, np.linalg.inv(record.pose)), materials


def assign_mesh(obj: Object, mesh_data: Mesh, materials: MaterialKeys | None = None) -> None:
    """Assign `mesh_data` to `obj`, remove its appearance override, and discard its previous mesh if that is unused.

    An object that was named after its mesh is renamed after the new one. A name that the user chose is kept.
    """
    previous_mesh = get_mesh(obj)
    obj.data = mesh_data
    if datablocks.get_base_name(obj) == datablocks.get_base_name(previous_mesh) != datablocks.get_base_name(mesh_data):
        obj.name = datablocks.get_base_name(mesh_data)
    if has_override_modifier(obj):
        obj.modifiers.remove(obj.modifiers[OVERRIDE_MODIFIER_NAME])
    for slot in obj.material_slots:
        slot.link = "DATA"
    if materials:
        assign_materials(obj, materials)
    if previous_mesh != mesh_data and not previous_mesh.users:
        datablocks.discard_mesh(previous_mesh)


def assign_unique_mesh(
    result: Collection, obj: Object, arrays: MeshArrays, materials: MaterialKeys, name: str, **record_changes: Any
) -> None:
    """Make `obj` the only instance of a new part with the mesh `arrays`, and apply `record_changes` to its record."""
    _, frame = queries.get_part_index_and_frame(get_mesh(obj))
    mesh_data = create_mesh(name, arrays, materials)
    assign_mesh(obj, mesh_data)
    mesh_data.name = name  # The previous mesh may have held this name until it was discarded.
    update_instance_record(obj, part=queries.register_part(result, mesh_data, frame), **record_changes)


def update_instance_record(obj: Object, **changes: Any) -> None:
    """Overwrite the given fields of the instance record of `obj`."""
    schema.write_instance_record(obj, replace(queries.get_instance_record(obj), **changes))


def validate_rebuild(result: Collection, instances: Iterable[Object], allow_point_instances: bool = False) -> None:
    """Check that the meshes of `instances` can be replaced without losing data.

    Raises:
        ProgripError: An instance has shape keys, or is instanced on points and `allow_point_instances` is false.
    """
    point_prototypes = {
        point_instancing.get_instancer_prototype(instancer)
        for instancers in queries.group_instancers_by_mesh(result).values()
        for instancer in instancers
    }
    for obj in instances:
        if get_mesh(obj).shape_keys:
            raise ProgripError(f'"{obj.name}" has shape keys, which this would lose. Apply or remove them first')
        if obj in point_prototypes and not allow_point_instances:
            raise ProgripError(f'"{obj.name}" is instanced on points. Run Again without that to correct it')


def validate_unreferenced(objects: list[Object]) -> None:
    """Raise `ProgripError` if another datablock would be affected by deleting `objects` or moving their origins."""
    if references := find_references(objects, set(objects)):
        user = describe_user(references[0])
        raise ProgripError(f'"{references[0].target.name}" is a target of {user}. Clear that first')


def validate_origin_change(obj: Object, pose: FloatArray) -> None:
    """Raise `ProgripError` unless `move_origin` can apply `pose` (4, 4) to `obj`."""
    if transforms.is_identity(pose):
        return
    if is_animated(obj):
        raise ProgripError(f'"{obj.name}" is animated or constrained, so its origin and axes cannot change')
    if transforms.has_shear(np.array(obj.matrix_basis) @ pose):
        raise ProgripError(f'"{obj.name}" is scaled unevenly. Apply its scale first')


def move_origin(obj: Object, pose: FloatArray) -> None:
    """Move the origin and axes of `obj` to `pose` (4, 4), in its own coordinates. Its children do not move."""
    if transforms.is_identity(pose):
        return
    basis = np.array(obj.matrix_basis, np.float64) @ pose
    transforms.clear_delta_transforms(obj)
    transforms.set_matrix_basis(obj, basis)
    for child in obj.children:
        child.matrix_parent_inverse = Matrix(np.linalg.solve(pose, np.array(child.matrix_parent_inverse)).tolist())
    update_instance_record(obj, pose=queries.get_instance_record(obj).pose @ pose)


def duplicate_object(obj: Object, name: str) -> Object:
    """Return a linked duplicate of `obj` in the same collections."""
    duplicate = obj.copy()
    for collection in obj.users_collection:
        collection.objects.link(duplicate)
    duplicate.name = name
    return duplicate


def remove_objects(objects: list[Object], new_parent: Object) -> None:
    """Delete `objects` and any mesh that only they use.

    Their children keep their world matrices and move to `new_parent`, which must not be among `objects`.
    """
    removed = set(objects)
    children_by_parent = group_children_by_parent()
    for obj in objects:
        for child in children_by_parent.get(obj, ()):
            if child in removed:
                continue
            basis_to_world = transforms.get_world_matrix(obj) @ np.array(child.matrix_parent_inverse)
            parent_inverse = np.linalg.solve(transforms.get_world_matrix(new_parent), basis_to_world)
            child.parent = new_parent
            child.matrix_parent_inverse = Matrix(parent_inverse.tolist())
    meshes = {obj.data for obj in objects if obj.data}
    bpy.data.batch_remove(objects)
    bpy.data.batch_remove([mesh_data for mesh_data in meshes if not mesh_data.users])
