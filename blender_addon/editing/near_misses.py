"""Linking near misses: regions of the source that resemble a part, but failed the link test."""

from dataclasses import dataclass

import numpy as np
from bpy.types import Collection, Context, Mesh, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.worker.tasks import Task

from ..bpy_utils import view_layer
from ..bpy_utils.accessors import get_mesh, get_view_layer
from ..bpy_utils.attribute_transfer import extract_faces
from ..extraction.snapshot import SceneSnapshot
from ..progress import ProgressGenerator, call_worker
from ..storage import pins, queries, schema
from ..storage.source_objects import read_validated_source_snapshot
from . import objects, ownership, relink


@dataclass(frozen=True)
class NearMissLinkConfig:
    """Thresholds of `link_near_miss`."""

    # An object contains a near miss if they share more than this fraction of the smaller one's source faces. On a
    # fused mesh, adjacent instances also share a boundary strip with it, and must not be cut.
    min_overlap_fraction: float = 0.25


DEFAULT_CONFIG = NearMissLinkConfig()


def get_unresolved_near_misses(result: Collection) -> dict[str, tuple[schema.NearMissRecord, Mesh]]:
    """Return each near miss whose parts still exist, with the mesh to link to, by key in ascending order of error."""
    meshes_by_part = get_meshes_by_part(result)
    records = sorted(schema.read_near_miss_records(result).items(), key=lambda item: item[1].error)
    return {
        key: (record, meshes_by_part[record.part])
        for key, record in records
        if record.part in meshes_by_part and (record.replaced_part is None or record.replaced_part in meshes_by_part)
    }


def get_meshes_by_part(result: Collection) -> dict[int, Mesh]:
    """Return the first mesh of each part that has an instance, by part index."""
    # A part can have several meshes. Reversing lets the first one win.
    return {
        queries.get_part_index_and_frame(mesh_data)[0]: mesh_data
        for mesh_data in reversed(queries.group_instances_by_mesh(result))
    }


def get_near_miss(result: Collection, key: str) -> tuple[schema.NearMissRecord, Mesh]:
    """Return one entry of `get_unresolved_near_misses`, or raise `ProgripError`."""
    near_misses = get_unresolved_near_misses(result)
    if key not in near_misses:
        raise ProgripError(f"The near miss with key={key!r} has been dealt with, or its part is gone")
    return near_misses[key]


def add_near_miss(result: Collection, near_miss: schema.NearMissRecord) -> None:
    """Record a near miss, unless the user has rejected its region."""
    if not any(ownership.is_same_region(near_miss.faces, faces) for faces in pins.read_regions(result, "rejected")):
        stored = schema.get_result_record(result)["near_misses"]
        stored[str(1 + max(map(int, stored.keys()), default=-1))] = schema.encode_near_miss_record(near_miss)


def reject_near_miss(result: Collection, key: str) -> None:
    """Forget a near miss, and do not suggest its region again. If it is a whole part, that is pinned as it is."""
    near_miss, _ = get_near_miss(result, key)
    if near_miss.replaced_part is not None:
        pins.pin_instances(result, find_containers(result, near_miss))
    pins.add_regions(result, "rejected", [near_miss.faces])
    del schema.get_result_record(result)["near_misses"][key]


def compute_relative_pose(near_miss: schema.NearMissRecord, mesh_data: Mesh, obj: Object) -> FloatArray:
    """Return the (4, 4) pose that `near_miss` gives `mesh_data`, in the coordinates of its container `obj`."""
    _, frame = queries.get_part_index_and_frame(mesh_data)
    return np.linalg.solve(queries.get_instance_record(obj).pose, near_miss.pose @ np.linalg.inv(frame))


def link_near_miss(
    context: Context, result: Collection, key: str, config: NearMissLinkConfig = DEFAULT_CONFIG
) -> ProgressGenerator[float]:
    """Replace a near miss with instances of its part. Unless it is a whole part, it is cut out of its objects.

    Args:
        context: Blender's context.
        result: The result that recorded the near miss.
        key: A key of `get_unresolved_near_misses(result)`.
        config: Thresholds.

    Returns:
        The error of the new instances, in world units.

    Raises:
        ProgripError: The near miss cannot be linked. The scene is unchanged.
    """
    near_miss, mesh_data = get_near_miss(result, key)
    containers = find_containers(result, near_miss, config)
    if not containers or any(obj.data == mesh_data for obj in containers):
        raise ProgripError(f"The faces of the near miss with key={key!r} have been deleted, or linked already")
    objects.validate_rebuild(result, containers)

    existing_targets = relink.read_relink_targets(context, queries.group_instances_by_mesh(result)[mesh_data])
    link_containers = _cut_out_of_objects if near_miss.replaced_part is None else _replace_objects
    linked_objects = yield from link_containers(context, result, near_miss, mesh_data, containers, existing_targets)
    del schema.get_result_record(result)["near_misses"][key]
    pins.pin_instances(result, linked_objects)
    view_layer.select_objects(context, linked_objects)
    return near_miss.error


def _replace_objects(
    context: Context,
    result: Collection,
    near_miss: schema.NearMissRecord,
    mesh_data: Mesh,
    containers: list[Object],
    existing_targets: list[relink.RelinkTarget],
) -> ProgressGenerator[list[Object]]:
    """Link each container as a whole to `mesh_data`, which `existing_targets` use, and return the containers."""
    new_targets = relink.read_relink_targets(context, containers)
    for target in new_targets:
        target.pose = _compute_pose(near_miss, mesh_data, target.obj)
        target.error = near_miss.error
    yield from relink.update_correspondences(existing_targets[0].arrays.mesh, new_targets)
    relink.relink_to_part(result, mesh_data, existing_targets, new_targets)
    return containers


def _cut_out_of_objects(
    context: Context,
    result: Collection,
    near_miss: schema.NearMissRecord,
    mesh_data: Mesh,
    containers: list[Object],
    existing_targets: list[relink.RelinkTarget],
) -> ProgressGenerator[list[Object]]:
    """Move the near miss from `containers` to new instances of `mesh_data`, and return those."""
    snapshot = read_validated_source_snapshot(context, result)
    remaining_faces = {}
    for container in relink.read_relink_targets(context, containers):
        remaining_faces[container] = yield from _find_remaining_faces(snapshot, container, near_miss.faces)
    new_targets = _create_targets(snapshot, near_miss, mesh_data, containers)
    yield from relink.update_correspondences(existing_targets[0].arrays.mesh, new_targets)

    # Nothing above has modified the scene.
    for target in new_targets:
        target.obj = objects.duplicate_object(target.obj, mesh_data.name)
        objects.update_instance_record(target.obj, faces=near_miss.faces)
    relink.relink_to_part(result, mesh_data, existing_targets, new_targets)
    get_view_layer(context).update()
    for container, faces in remaining_faces.items():
        obj = container.obj
        if len(faces):
            source_faces = np.setdiff1d(queries.get_instance_record(obj).faces, near_miss.faces)
            arrays = extract_faces(container.arrays, faces)
            objects.assign_unique_mesh(result, obj, arrays, container.materials, get_mesh(obj).name, faces=source_faces)
        else:
            objects.remove_objects([obj], new_parent=new_targets[0].obj)
    return [target.obj for target in new_targets]


def find_containers(
    result: Collection, near_miss: schema.NearMissRecord, config: NearMissLinkConfig = DEFAULT_CONFIG
) -> list[Object]:
    """Return the instances that hold the faces of `near_miss`, in ascending order of overlap."""
    source_faces = near_miss.faces
    instances = [
        obj
        for mesh_data, group in queries.group_instances_by_mesh(result).items()
        if near_miss.replaced_part in (None, queries.get_part_index_and_frame(mesh_data)[0])
        for obj in group
    ]
    overlap_counts = {}
    for obj in instances:
        instance_faces = queries.get_instance_record(obj).faces
        overlap_count = np.isin(instance_faces, source_faces).sum()
        if overlap_count > config.min_overlap_fraction * min(len(source_faces), len(instance_faces)):
            overlap_counts[obj] = overlap_count
    return sorted(overlap_counts, key=overlap_counts.__getitem__)


def _find_remaining_faces(
    snapshot: SceneSnapshot, container: relink.RelinkTarget, removed_source_faces: IntArray
) -> ProgressGenerator[IntArray]:
    """Return the indices of the faces of `container` whose nearest source face is not removed."""
    source_faces = queries.get_instance_record(container.obj).faces
    source_arrays, _ = objects.extract_source_geometry(snapshot, container.obj)
    nearest = yield from call_worker("Cutting", Task.FIND_NEAREST_FACES, container.arrays.mesh, source_arrays.mesh)
    return np.flatnonzero(~np.isin(source_faces[nearest], removed_source_faces))


def _create_targets(
    snapshot: SceneSnapshot, near_miss: schema.NearMissRecord, mesh_data: Mesh, containers: list[Object]
) -> list[relink.RelinkTarget]:
    """Create one target per placement of the source mesh, in the coordinates of its last container."""
    container_by_placement = {queries.get_instance_record(obj).placement: obj for obj in containers}
    targets = []
    for obj in container_by_placement.values():
        arrays, materials = objects.extract_source_geometry(snapshot, obj, near_miss.faces)
        target = relink.create_relink_target(obj, arrays, materials, near_miss.error)
        target.pose = _compute_pose(near_miss, mesh_data, obj)
        targets.append(target)
    return targets


def _compute_pose(near_miss: schema.NearMissRecord, mesh_data: Mesh, obj: Object) -> FloatArray:
    """Return the (4, 4) pose of `mesh_data` in the coordinates of `obj`. Raise `ProgripError` if it cannot take it."""
    pose = compute_relative_pose(near_miss, mesh_data, obj)
    objects.validate_origin_change(obj, pose)
    return pose
