"""Merging a nested result, which was inferred from the instances of a parent result, into that parent."""

import re
from dataclasses import dataclass
from typing import Any

import bpy
import numpy as np
from bpy.types import Collection, Context, Mesh
from mathutils import Matrix

from progrip_core.geometry.arrays import IntArray
from progrip_core.program import REMAINDER_NAME
from progrip_core.worker.tasks import Task

from ..bpy_utils import datablocks, transforms
from ..bpy_utils.accessors import get_view_layer
from ..bpy_utils.parenting import group_children_by_parent
from ..bpy_utils.references import find_references
from ..extraction.snapshot import SceneSnapshot, SourceObject, get_original_winding_arrays
from ..progress import ProgressGenerator, call_worker
from ..storage import queries, schema, source_objects
from . import edit_tracking, objects


@dataclass(frozen=True)
class FaceProvenance:
    """The link from an instance that is about to be split to the parent result's source.

    Attributes:
        record: The instance's record in the parent result.
        nearest_faces: For each of `record.faces`, the nearest face of the instance, as an index into the nested
            snapshot's mesh. Empty if the source is unavailable.
        is_unedited: Whether the instance still represents those faces; see `edit_tracking`.
    """

    record: schema.InstanceRecord
    nearest_faces: IntArray
    is_unedited: bool


def compute_face_provenance(
    context: Context, parent: Collection, snapshot: SceneSnapshot
) -> ProgressGenerator[dict[SourceObject, FaceProvenance]]:
    """Compute the provenance of each instance of `parent` that `snapshot` holds."""
    has_source = bool(schema.get_source_objects(parent))
    parent_snapshot = source_objects.read_validated_source_snapshot(context, parent) if has_source else None
    provenance = {}
    for source_mesh in snapshot.source_meshes:
        for source_object in {placement.source_object for placement in source_mesh.placements}:
            obj = bpy.data.objects[source_object.name]
            record = queries.get_instance_record(obj)
            nearest_faces = np.zeros(0, np.int64)
            if parent_snapshot and len(record.faces):
                original_arrays, _ = objects.extract_source_geometry(parent_snapshot, obj)
                instance_mesh = get_original_winding_arrays(source_mesh).mesh
                nearest_faces = yield from call_worker(
                    "Building", Task.FIND_NEAREST_FACES, original_arrays.mesh, instance_mesh
                )
            is_unedited = bool(edit_tracking.find_unedited([obj])) and not objects.get_user_modifiers(obj)
            provenance[source_object] = FaceProvenance(record, nearest_faces + source_mesh.face_offset, is_unedited)
    return provenance


def merge_into_parent(
    context: Context,
    parent: Collection,
    nested: Collection,
    snapshot: SceneSnapshot,
    provenance: dict[SourceObject, FaceProvenance],
) -> None:
    """Move the parts of `nested` into `parent`, as if the first inference had found them, and delete `nested`.

    Args:
        context: Blender's context.
        parent: The result whose instances were converted.
        nested: The result that was built from them.
        snapshot: The snapshot that `nested` was built from.
        provenance: The output of `compute_face_provenance` for `snapshot`.
    """
    new_names = _transfer_records(parent, nested, snapshot, provenance)
    unused_proxies = _transfer_proxies(parent, nested)
    source_objects.delete_sources(nested)
    _transfer_objects(parent, nested)
    get_view_layer(context).update()
    _collapse_empties([obj for obj in unused_proxies if obj and obj.type == "EMPTY"])
    for mesh_data, name in new_names.items():
        datablocks.rename_mesh_and_users(mesh_data, name)


def _transfer_records(
    parent: Collection, nested: Collection, snapshot: SceneSnapshot, provenance: dict[SourceObject, FaceProvenance]
) -> dict[Mesh, str]:
    """Rewrite the records of `nested` relative to the parent's source. Return the new name of each mesh."""
    part_offset = queries.get_next_part_index(parent)
    for part_index, part in schema.read_part_records(nested).items():
        schema.write_part_record(parent, part_offset + part_index, part)

    new_names = {}
    unedited = []
    for mesh_data, instances in queries.group_instances_by_mesh(nested).items():
        nested_index, frame = queries.get_part_index_and_frame(mesh_data)
        part_index = part_offset + nested_index
        schema.write_mesh_record(mesh_data, part_index, frame)
        for obj in instances:
            record = queries.get_instance_record(obj)
            if len(record.faces):
                source_object = snapshot.get_source_mesh(record.faces).placements[record.placement].source_object
            else:  # It stayed whole, and has the name of its source.
                source_object = next(source for source in snapshot.source_objects if source.name == obj.name)
            schema.write_instance_record(obj, _compose_records(provenance[source_object], record, part_index))
            if provenance[source_object].is_unedited and not queries.is_implicit_part(parent, mesh_data):
                unedited.append(obj)
            if mesh_data.name.startswith(f"{source_object.name} "):
                model_name = re.sub(rf" {REMAINDER_NAME}.*", "", source_object.name)
                new_names[mesh_data] = model_name + mesh_data.name.removeprefix(source_object.name)
    edit_tracking.mark_unedited(unedited)
    return new_names


def _compose_records(
    provenance: FaceProvenance, nested_record: schema.InstanceRecord, part_index: int
) -> schema.InstanceRecord:
    """Chain two records. The sum of their errors bounds the distance to the parent's source."""
    parent_record = provenance.record
    faces = provenance.nearest_faces
    if len(faces):
        faces = parent_record.faces[np.isin(faces, nested_record.faces)]
    error = parent_record.error + nested_record.error
    pose = parent_record.pose @ nested_record.pose
    return schema.InstanceRecord(part_index, error, faces, pose, parent_record.placement)


def _transfer_proxies(parent: Collection, nested: Collection) -> list[Any]:
    """Replace each proxy of `parent` that was converted with its own proxy. Return the other proxies of `nested`."""
    nested_entries = schema.get_result_record(nested)["sources"].values()
    proxies_by_source = {entry["object"]: entry.get("stand_in") for entry in nested_entries}
    for entry in schema.get_result_record(parent)["sources"].values():
        if entry.get("stand_in") in proxies_by_source:
            entry["stand_in"] = proxies_by_source.pop(entry["stand_in"])
    return list(proxies_by_source.values())


def _transfer_objects(parent: Collection, nested: Collection) -> None:
    """Link the objects of each collection of `nested` to the collection above it, and delete the collections."""
    enclosing_collections = {
        child: collection for collection in queries.get_nested_collections(parent) for child in collection.children
    }
    nested_collections = schema.get_result_collections(nested)
    for collection in nested_collections:
        for obj in collection.objects:
            enclosing_collections.get(collection, parent).objects.link(obj)
    bpy.data.batch_remove(nested_collections)


def _collapse_empties(empties: list[Any]) -> None:
    """Delete each static, uniformly scaled, unreferenced empty, and move its children to its parent."""
    children_by_parent = group_children_by_parent()
    referenced = {reference.target for reference in find_references(empties)}
    for empty in empties:
        empty_basis = np.array(empty.matrix_basis, np.float64)
        if objects.is_animated(empty) or empty in referenced or not transforms.is_similarity(empty_basis):
            continue
        for child in children_by_parent.get(empty, ()):
            child_basis = empty_basis @ np.array(child.matrix_parent_inverse) @ np.array(child.matrix_basis)
            child.parent = empty.parent
            child.matrix_parent_inverse = Matrix(empty.matrix_parent_inverse)
            transforms.set_matrix_basis(child, child_basis)
        bpy.data.objects.remove(empty)
