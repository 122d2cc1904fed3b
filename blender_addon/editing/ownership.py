"""Moving source faces between the instances of a result. Those that gain or lose faces are rebuilt from the source."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.worker.tasks import Task

from ..bpy_utils import datablocks
from ..bpy_utils.accessors import get_mesh, get_view_layer
from ..bpy_utils.references import retarget_references
from ..extraction.snapshot import SceneSnapshot, SourceMesh
from ..progress import ProgressGenerator, call_worker
from ..storage import pins, queries, schema
from . import edit_tracking, linking, objects, solids

MIN_SAME_REGION_IOU = 0.7  # Of two sets of source faces, for them to be the same piece of the model.

Occurrence = tuple[SourceMesh, int]  # A source mesh, and the index of one of its placements.


class Region(NamedTuple):
    """Faces of the snapshot's mesh, at one placement of their source mesh."""

    faces: IntArray
    placement: int


@dataclass
class OwnershipPlan:
    """Changes that have not modified the scene yet.

    Attributes:
        new_faces: The source faces that each changed instance will have. One that has none left is deleted.
        claim_indices: For each instance that loses faces, the claim that takes the most.
        specks: Further faces that go to a claim, by its index, because it encloses them.
    """

    new_faces: dict[Object, IntArray] = field(default_factory=dict)
    claim_indices: dict[Object, int] = field(default_factory=dict)
    specks: dict[int, IntArray] = field(default_factory=dict)


def get_region(obj: Object) -> Region:
    """Return the source faces that an instance replaces."""
    record = queries.get_instance_record(obj)
    return Region(record.faces, record.placement)


def get_instances(result: Collection) -> list[Object]:
    """Return the instances of all parts."""
    return [obj for instances in queries.group_instances_by_mesh(result).values() for obj in instances]


def get_occurrence(snapshot: SceneSnapshot, region: Region) -> Occurrence:
    """Return the source mesh and the placement of a region that has faces."""
    return snapshot.get_source_mesh(region.faces), region.placement


def group_by_occurrence(snapshot: SceneSnapshot, instances: Iterable[Object]) -> dict[Occurrence, dict[Object, Region]]:
    """Group the instances that have source faces, each with its region."""
    groups: dict[Occurrence, dict[Object, Region]] = {}
    for obj in instances:
        if len((region := get_region(obj)).faces):
            groups.setdefault(get_occurrence(snapshot, region), {})[obj] = region
    return groups


def count_common_faces(first: IntArray, second: IntArray) -> int:
    """Return the size of the intersection of two sets of faces."""
    return int(np.isin(first, second, kind="table").sum())


def is_same_region(first: IntArray, second: IntArray, min_iou: float = MIN_SAME_REGION_IOU) -> bool:
    """Return whether two sets of source faces are the same piece of the model, up to their borders."""
    if min(len(first), len(second)) <= min_iou * max(len(first), len(second)):
        return False
    common_count = count_common_faces(first, second)
    return common_count > min_iou * (len(first) + len(second) - common_count)


def find_container(owners: dict[Object, Region], faces: IntArray) -> Object:
    """Return the one of `owners` that has the most of `faces`."""
    return max(owners, key=lambda obj: count_common_faces(owners[obj].faces, faces))


def find_edited(result: Collection, instances: list[Object]) -> list[Object]:
    """Return the instances whose shape or materials the user has changed."""
    retopologized = {index for index, part in schema.read_part_records(result).items() if part.is_retopologized}
    edited_meshes = {
        mesh_data
        for mesh_data in set(map(get_mesh, instances))
        if not schema.has_record(mesh_data) or schema.is_mesh_edited(mesh_data)
    }
    unedited = set(edit_tracking.find_unedited(instances))

    def is_edited(obj: Object) -> bool:
        record = queries.get_instance_record(obj)
        # A correction invalidates the digest too, but it pins the part.
        is_stale = record.digest and obj not in unedited and not pins.get_pin_checksum(result, get_mesh(obj))
        return bool(obj.data in edited_meshes or record.part in retopologized or math.isnan(record.error) or is_stale)

    return list(filter(is_edited, instances))


def plan_claims(
    result: Collection, snapshot: SceneSnapshot, claims: list[Region], owners: list[Object]
) -> ProgressGenerator[OwnershipPlan]:
    """Compute what remains of `owners` once the regions `claims` are taken from them."""
    plan = OwnershipPlan()
    edited = set(find_edited(result, owners))
    for occurrence, regions in group_by_occurrence(snapshot, owners).items():
        indices = [
            index
            for index, claim in enumerate(claims)
            if len(claim.faces) and get_occurrence(snapshot, claim) == occurrence
        ]
        if not indices:
            continue
        offset = occurrence[0].face_offset
        is_rigid = [obj in edited or get_mesh(obj).users > 1 for obj in regions]
        changes, best_claims, specks = yield from call_worker(
            "Cutting",
            Task.CARVE_FACE_SETS,
            occurrence[0].arrays.mesh,
            [region.faces - offset for region in regions.values()],
            np.array(is_rigid),
            [claims[index].faces - offset for index in indices],
            _collect_links(list(regions)),
        )
        plan.specks |= {index: faces + offset for index, faces in zip(indices, specks, strict=True) if len(faces)}
        members = list(regions)
        for index, faces in changes.items():
            plan.new_faces[members[index]] = faces + offset
            plan.claim_indices[members[index]] = indices[best_claims[index]]
    return plan


def _collect_links(instances: list[Object]) -> list[tuple[IntArray, FloatArray]]:
    """Return the (M,) indices and the (M, 4, 4) source poses of each group of `instances` that shares a mesh."""
    groups: dict[object, list[int]] = {}
    for index, obj in enumerate(instances):
        groups.setdefault(obj.data, []).append(index)
    poses = np.array([queries.get_instance_record(obj).pose for obj in instances])
    return [(np.array(indices), poses[indices]) for indices in groups.values() if len(indices) > 1]


def validate_plan(result: Collection, plan: OwnershipPlan) -> None:
    """Raise `ProgripError` if rebuilding or deleting the plan's instances would lose some of the user's work."""
    objects.validate_rebuild(result, plan.new_faces)
    if edited := find_edited(result, list(plan.new_faces)):
        raise ProgripError(
            f'"{edited[0].name}" has been edited, and this would rebuild it from the source. '
            "Use Split Part and Merge Parts, which keep edits, or press Revert to Original first"
        )


def apply_plan(
    context: Context,
    result: Collection,
    snapshot: SceneSnapshot,
    plan: OwnershipPlan,
    claimants: list[Object],
    cap: bool,
) -> ProgressGenerator[None]:
    """Rebuild or delete the plan's instances. Instances of one part stay linked if they change alike.

    Args:
        context: Blender's context.
        result: The result that owns the instances.
        snapshot: Snapshot of its source.
        plan: The changes.
        claimants: The new owner of each claim. It inherits the children and users of an instance that is deleted.
        cap: Whether to close the cuts of instances that have no caps yet.
    """
    new_faces = {obj: faces for obj, faces in plan.new_faces.items() if len(faces)}
    for index, specks in plan.specks.items():
        if (claimant := claimants[index]) in new_faces:
            new_faces[claimant] = np.union1d(new_faces[claimant], specks)
        else:
            objects.update_instance_record(claimant, faces=np.union1d(get_region(claimant).faces, specks))
    geometry = yield from solids.extract_source_solids(snapshot, new_faces, always_cap=cap)
    # Deletions come first, so that they never delete the previous mesh of an object that remains: see `discard_mesh`.
    successors = {obj: claimants[index] for obj, index in plan.claim_indices.items() if obj not in new_faces}
    _replace_instances(result, successors)
    siblings: dict[str, list[Object]] = {}
    for obj in new_faces:
        siblings.setdefault(get_mesh(obj).name, []).append(obj)
    pinned = [obj for obj in new_faces if pins.get_pin_checksum(result, get_mesh(obj))]
    for name, instances in siblings.items():
        slack = max(queries.get_instance_record(obj).error for obj in instances)
        is_tracked = cap or any(queries.get_instance_record(obj).digest for obj in instances)
        for obj in instances:
            objects.assign_unique_mesh(result, obj, *geometry[obj], name, faces=new_faces[obj], error=0.0)
        edit_tracking.mark_unedited(instances if is_tracked else ())
        if len(instances) > 1:
            instances.sort(key=lambda obj: -len(new_faces[obj]))
            yield from linking.link_matching_instances(context, result, {obj: [np.eye(4)] for obj in instances}, slack)
    pins.pin_instances(result, pinned)
    get_view_layer(context).update()


def _replace_instances(result: Collection, successors: dict[Object, Object]) -> None:
    """Delete each key of `successors`, and let its value take its children, its users and its role as a proxy."""
    for entry in schema.get_source_entries(result):
        if entry.get("stand_in") in successors:
            entry["stand_in"] = successors[entry["stand_in"]]
    retarget_references(successors, set(successors))
    for obj, successor in successors.items():
        objects.remove_objects([obj], new_parent=successor)


def give_unique_name(result: Collection, instance: Object, name: str) -> None:
    """Name the part of `instance` `name`, with another number at its end if another part has it."""

    def remove_leading_zeros(text: str) -> str:
        return re.sub(r" 0+(\d+)$", r" \1", text)

    mesh_data = get_mesh(instance)
    others = (other for other in queries.group_instances_by_mesh(result) if other != mesh_data)
    used_names = {remove_leading_zeros(datablocks.get_base_name(other)) for other in others}
    stem = re.sub(r" \d+$", "", name)
    candidates = chain([name], (f"{stem} {number}" for number in count(2)))
    unique_name = next(candidate for candidate in candidates if remove_leading_zeros(candidate) not in used_names)
    if unique_name != mesh_data.name:
        datablocks.rename_mesh_and_users(mesh_data, unique_name)
