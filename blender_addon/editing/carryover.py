"""Carrying the user's corrections from a result over to the one that replaces it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from bpy.types import Collection, Context, Object
from mathutils import Matrix

from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.settings import Settings

from ..bpy_utils import datablocks, transforms
from ..bpy_utils.accessors import get_mesh, get_view_layer
from ..extraction.snapshot import SceneSnapshot
from ..options import BuildOptions
from ..progress import ProgressGenerator
from ..storage import pins, queries, schema
from . import merge, near_misses, objects, ownership, solids
from .merge_inputs import PoseToleranceConfig, group_by_motion
from .ownership import Occurrence, Region

POSE_TOLERANCE = 1e-3  # Relative change below which an instance has not been moved.


@dataclass(frozen=True)
class _DetachedInstance:
    obj: Object
    name: str
    parent: Object | None  # Only if that is detached too.
    parent_inverse: Matrix
    world_matrix: FloatArray  # (4, 4) that it will have in the new result.
    claim: Region  # Its source faces, except those that it shares with an instance that is not kept.


@dataclass
class Corrections:
    """What `detach_corrections` has taken out of a result."""

    instances: list[_DetachedInstance] = field(default_factory=list)
    parts: dict[int, schema.PartRecord] = field(default_factory=dict)  # By their index in the old result.
    near_misses: list[schema.NearMissRecord] = field(default_factory=list)
    regions: dict[pins.RegionKey, list[IntArray]] = field(default_factory=dict)


def can_keep_corrections(
    result: Collection, snapshot: SceneSnapshot, settings: Settings, options: BuildOptions
) -> bool:
    """Return whether face indices of `result` hold for a new conversion of `snapshot`, and its objects are plain."""
    record = schema.get_result_record(result)
    has_same_faces = snapshot.instanced_face_count == record["source_faces"] and not record.get("skipped")
    return bool(has_same_faces and record["keeps_cages"] and settings.geometry == "source" and not options.points)


def find_kept_instances(result: Collection) -> list[Object]:
    """Return the instances of pinned parts that still stand for faces of the source."""
    checksum = pins.compute_source_checksum(result)
    return [
        obj
        for mesh_data, instances in queries.group_instances_by_mesh(result).items()
        if pins.get_pin_checksum(result, mesh_data) == checksum
        for obj in instances
        if len(ownership.get_region(obj).faces)
    ]


def describe_lost_edits(result: Collection, snapshot: SceneSnapshot, keeps_corrections: bool) -> list[str]:
    """Name each kind of change that a new conversion of `snapshot`, the result's source, would discard."""
    kept = set(find_kept_instances(result)) if keeps_corrections else set()
    instances = ownership.get_instances(result)
    lost = [obj for obj in instances if obj not in kept]
    sources = schema.get_source_objects(result)
    source_names = tuple(entry["name"] for entry in schema.get_source_entries(result))
    original_names = (*source_names, *(get_mesh(source).name for source in sources))
    source_modifiers = {modifier.name for source in sources for modifier in source.modifiers}
    findings = {
        "corrections": any(pins.get_pin_checksum(result, get_mesh(obj)) for obj in lost),
        "edited parts": ownership.find_edited(result, lost),
        "modifiers": any(each.name not in source_modifiers for obj in lost for each in objects.get_user_modifiers(obj)),
        "names": any(not get_mesh(obj).name.startswith(original_names) for obj in lost),
    }
    record = schema.get_result_record(result)
    if snapshot.instanced_face_count == record["source_faces"] and not record.get("skipped"):
        groups = ownership.group_by_occurrence(snapshot, instances)
        findings["moved copies"] = any(
            obj not in kept and not _is_in_place(obj, occurrence, record["size"])
            for occurrence, regions in groups.items()
            for obj in regions
        )
        covered_count = sum(
            len(np.unique(np.concatenate([each.faces for each in regions.values()]))) for regions in groups.values()
        )
        is_complete = record["keeps_cages"] and all(len(ownership.get_region(obj).faces) for obj in instances)
        is_complete = is_complete and not queries.group_instancers_by_mesh(result)
        findings["deletions"] = is_complete and covered_count < (1 - POSE_TOLERANCE) * record["source_faces"]
    return [kind for kind, is_found in findings.items() if is_found]


def detach_corrections(result: Collection, snapshot: SceneSnapshot) -> Corrections:
    """Unlink the kept instances from the scene, so that they survive the deletion of `result`."""
    kept = find_kept_instances(result)
    kept_set = set(kept)
    corrections = Corrections(regions={key: pins.read_regions(result, key) for key in ("rejected", "dissolved")})
    for occurrence, regions in ownership.group_by_occurrence(snapshot, ownership.get_instances(result)).items():
        if kept_set.isdisjoint(regions):
            continue
        correction = _compute_return_motion(result, occurrence, regions)
        other_faces = np.concatenate(
            [np.zeros(0, np.int64), *(regions[obj].faces for obj in regions.keys() - kept_set)]
        )
        for obj in (each for each in regions if each in kept_set):
            claim = regions[obj]._replace(faces=np.setdiff1d(regions[obj].faces, other_faces))
            corrections.instances.append(
                _DetachedInstance(
                    obj,
                    obj.name,
                    obj.parent if obj.parent in kept_set else None,
                    obj.matrix_parent_inverse.copy(),
                    correction @ transforms.get_world_matrix(obj),
                    claim if len(claim.faces) else regions[obj],
                )
            )
    part_indices = {queries.get_part_index_and_frame(get_mesh(obj))[0] for obj in kept}
    corrections.parts = {
        index: part for index, part in schema.read_part_records(result).items() if index in part_indices
    }
    corrections.near_misses = [
        record for record, _ in near_misses.get_unresolved_near_misses(result).values() if record.part in part_indices
    ]
    for obj in kept:
        obj.parent = None
        obj.name = f"ProGRIP {obj.session_uid}"  # The source may need its name back.
        for collection in obj.users_collection:
            collection.objects.unlink(obj)
    return corrections


def restore_corrections(
    context: Context, result: Collection, snapshot: SceneSnapshot, corrections: Corrections
) -> ProgressGenerator[None]:
    """Apply `corrections` to `result`, which was just built from `snapshot`."""
    for key, face_sets in corrections.regions.items():
        pins.add_regions(result, key, face_sets)
    suggestions = list(schema.read_near_miss_records(result).values())
    if corrections.instances:
        part_indices = yield from _attach_instances(context, result, snapshot, corrections)
        suggestions += _retarget_near_misses(result, corrections.near_misses, part_indices)
    schema.get_result_record(result)["near_misses"] = {}
    for record in suggestions:
        near_misses.add_near_miss(result, record)

    for mesh_data in _find_dissolved_parts(result, corrections.regions.get("dissolved", [])):
        if mesh_data in queries.group_instances_by_mesh(result):  # It may have received another dissolved part.
            yield from merge.dissolve_part(context, result, mesh_data)


def _attach_instances(
    context: Context, result: Collection, snapshot: SceneSnapshot, corrections: Corrections
) -> ProgressGenerator[dict[int, int]]:
    """Move the detached instances into `result`, and return the new index of each of their parts."""
    get_view_layer(context).update()
    owners = ownership.get_instances(result)
    plan = yield from ownership.plan_claims(result, snapshot, [each.claim for each in corrections.instances], owners)
    owner_groups = ownership.group_by_occurrence(snapshot, owners)
    proxies = {entry.get("stand_in") for entry in schema.get_source_entries(result)}
    part_indices = {}
    for old_index, part in corrections.parts.items():
        part_indices[old_index] = queries.get_next_part_index(result)
        schema.write_part_record(result, part_indices[old_index], part)
    kept = [each.obj for each in corrections.instances]
    for mesh_data in set(map(get_mesh, kept)):
        stored = mesh_data[schema.PROPERTY_NAME]  # Writing a new record would forget that the mesh was edited.
        stored["part"] = part_indices[stored["part"]]

    for each in corrections.instances:
        container = ownership.find_container(
            owner_groups[ownership.get_occurrence(snapshot, each.claim)], each.claim.faces
        )
        for collection in container.users_collection:
            collection.objects.link(each.obj)
        stays_proxy = container in proxies and len(plan.new_faces.get(container, each.claim.faces))
        if each.parent:
            each.obj.parent = each.parent
            each.obj.matrix_parent_inverse = each.parent_inverse
        else:
            _place_under_parent(each.obj, container if stays_proxy else container.parent, each.world_matrix)
        objects.update_instance_record(each.obj, part=queries.get_part_index_and_frame(get_mesh(each.obj))[0])
    get_view_layer(context).update()
    yield from ownership.apply_plan(context, result, snapshot, plan, kept, any(map(solids.has_caps, kept)))

    pins.pin_instances(result, kept)
    kept_meshes = set(map(get_mesh, kept))
    kept_names = set(map(datablocks.get_base_name, kept_meshes))
    for mesh_data, instances in queries.group_instances_by_mesh(result).items():
        if mesh_data not in kept_meshes and datablocks.get_base_name(mesh_data) in kept_names:
            ownership.give_unique_name(result, instances[0], datablocks.get_base_name(mesh_data))
    for each in corrections.instances:
        each.obj.name = each.name
    return part_indices


def _place_under_parent(obj: Object, parent: Object | None, world_matrix: FloatArray) -> None:
    """Give `obj` a parent and a (4, 4) world matrix, and keep its local transform if there is a parent."""
    obj.parent = parent
    if parent:
        basis_to_world = world_matrix @ np.linalg.inv(np.array(obj.matrix_basis, np.float64))
        parent_inverse = np.linalg.solve(transforms.get_world_matrix(parent), basis_to_world)
        obj.matrix_parent_inverse = Matrix(parent_inverse.tolist())
    elif not objects.is_animated(obj):
        transforms.clear_delta_transforms(obj)
        transforms.set_matrix_basis(obj, world_matrix)


def _retarget_near_misses(
    result: Collection, records: list[schema.NearMissRecord], part_indices: dict[int, int]
) -> list[schema.NearMissRecord]:
    """Return those of the kept parts' near misses that `result` has an unlinked region for, with its part indices."""
    unlinked = {
        queries.get_part_index_and_frame(mesh_data)[0]: ownership.get_region(instances[0]).faces
        for mesh_data, instances in queries.group_instances_by_mesh(result).items()
        if len(instances) == 1
    }
    retargeted = []
    for record in records:
        matches = (index for index, faces in unlinked.items() if ownership.is_same_region(faces, record.faces))
        replaced_part = None if record.replaced_part is None else next(matches, None)
        if record.replaced_part is None or replaced_part is not None:
            retargeted.append(replace(record, part=part_indices[record.part], replaced_part=replaced_part))
    return retargeted


def _find_dissolved_parts(result: Collection, face_sets: list[IntArray]) -> list[Any]:
    """Return the meshes of the unpinned parts all of whose instances the user has dissolved before."""
    return [
        mesh_data
        for mesh_data, instances in (queries.group_instances_by_mesh(result) if face_sets else {}).items()
        if not pins.get_pin_checksum(result, mesh_data)
        and all(
            any(ownership.is_same_region(ownership.get_region(obj).faces, faces) for faces in face_sets)
            for obj in instances
        )
    ]


def _compute_source_frame(obj: Object) -> FloatArray:
    """Return the (4, 4) world matrix that the source mesh would need to lie under `obj` as it did when built."""
    return transforms.get_world_matrix(obj) @ np.linalg.inv(queries.get_instance_record(obj).pose)


def _is_in_place(obj: Object, occurrence: Occurrence, model_size: float) -> bool:
    source_mesh, placement = occurrence
    motion = _compute_source_frame(obj) @ np.linalg.inv(source_mesh.placements[placement].world_matrix)
    location = transforms.get_world_matrix(obj)[:, 3]
    is_unrotated = np.allclose(motion[:3, :3], np.eye(3), atol=POSE_TOLERANCE)
    return bool(is_unrotated and np.abs(motion @ location - location).max() <= POSE_TOLERANCE * model_size)


def _compute_return_motion(result: Collection, occurrence: Occurrence, regions: dict[Object, Region]) -> FloatArray:
    """Return the (4, 4) motion that takes a model which was moved as a whole back to its source, or the identity."""
    model_size = schema.get_result_record(result)["size"]
    if any(_is_in_place(obj, occurrence, model_size) for obj in regions):
        return np.eye(4)
    clusters = group_by_motion(result, list(regions), PoseToleranceConfig())
    largest = max(clusters, key=lambda cluster: sum(len(regions[obj].faces) for obj in cluster))
    return occurrence[0].placements[occurrence[1]].world_matrix @ np.linalg.inv(_compute_source_frame(largest[0]))
