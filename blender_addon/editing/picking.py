"""Cutting out the part that the user clicked, with its instances, from a plain mesh or from inside a result."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.transforms import transform_points
from progrip_core.result import Result
from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task

from ..bpy_utils import transforms
from ..bpy_utils.accessors import get_mesh, get_scene, get_view_layer
from ..bpy_utils.datablocks import DatablockTracker
from ..extraction.reader import read_snapshot
from ..extraction.snapshot import SceneSnapshot, SourceMesh
from ..instancing.baking import TextureBaker
from ..instancing.config import DEFAULT_INSTANCING_CONFIG
from ..instancing.instances import LocalInstance, ScenePart, collect_scene_parts
from ..instancing.meshes import PreparedInstance, build_part_meshes
from ..instancing.override_nodes import add_override_modifier
from ..instancing.source_faces import compute_replaced_faces
from ..materials.texture_coordinates import MaterialRemapper
from ..options import BuildOptions
from ..progress import ProgressGenerator, ProgressStep, call_worker, map_generator
from ..storage import pins, queries, schema
from ..storage.source_objects import read_validated_source_snapshot
from . import conversion, edit_tracking, near_misses, objects, ownership
from .ownership import Region

MIN_UNCHANGED_IOU = 0.9  # A pick that matches a part of the result this closely only pins it.
BUILDING_STEP = ProgressStep("Building", conversion.INFERENCE_PROGRESS_FRACTION)


class Click(NamedTuple):
    """A point on an object, and what to do with the mask there."""

    obj: Object
    location: FloatArray  # (3,) in world space
    level: int = 0  # 0 is the likeliest part, -1 the next smaller mask, 1 the next larger
    is_subtracted: bool = False


@dataclass(frozen=True)
class PickSurface:
    """The mesh that the network sees: a plain object, or the source that an instance was cut from."""

    snapshot: SceneSnapshot
    source_mesh: SourceMesh

    @property
    def object_index(self) -> int:
        """Its label in `snapshot.source.face_objects`."""
        return self.snapshot.source_meshes.index(self.source_mesh)


def restrict_settings(settings: Settings) -> Settings:
    """Return `settings` without the choices that a search for a selection cannot honor."""
    return replace(settings, geometry="source", find="all", refine=True, link=True)


def find_result(context: Context, obj: Object) -> Collection | None:
    """Return the result that has `obj` as an instance or as a source. An object that the user put in one has none."""
    result = queries.find_owning_result(schema.find_results(get_scene(context)), obj)
    return result if result and (queries.is_generated_object(obj) or obj in schema.get_source_objects(result)) else None


def read_pick_surface(context: Context, obj: Object) -> PickSurface:
    """Read the surface that clicks on `obj` refer to, or raise `ProgripError` if there is none."""
    result = find_result(context, obj)
    if result and obj in schema.get_source_objects(result):
        raise ProgripError("Switch back to the result first")
    if not result:
        return _select_own_surface(read_snapshot(context, [obj], Settings()), obj)
    if not schema.get_result_record(result)["keeps_cages"]:
        raise ProgripError("Parts can be picked only where Shape was Keep Mine")
    snapshot = read_validated_source_snapshot(context, result)
    if not len(faces := queries.get_instance_record(obj).faces):
        raise ProgripError(f'"{obj.name}" has no faces of its own in the source. Use Split Part')
    return PickSurface(snapshot, snapshot.get_source_mesh(faces))


def compute_world_to_model(context: Context, obj: Object, local_to_model: FloatArray) -> FloatArray:
    """Return the (4, 4) matrix that takes a point on `obj`, wherever that has been moved, onto its pick surface."""
    pose = queries.get_instance_record(obj).pose if find_result(context, obj) else np.eye(4)
    return local_to_model @ pose @ np.linalg.inv(transforms.get_world_matrix(obj))


def pick_part(
    context: Context, clicks: list[Click], settings: Settings, options: BuildOptions
) -> ProgressGenerator[list[Object]]:
    """Cut out what `clicks` select, link its instances and pin them.

    Returns:
        The instances of the picked part.

    Raises:
        ProgripError: Nothing can be cut out there. The scene is unchanged.
    """
    settings = restrict_settings(settings)
    options = replace(options, points=False)
    obj = clicks[0].obj
    result = find_result(context, obj)
    picked_indices: list[int] = []

    def cut_selection(surface: PickSurface) -> ProgressGenerator[Result]:
        model_clicks = [_convert_click(context, surface, click, obj) for click in clicks]
        inferred, picked_indices[:] = yield from call_worker(
            None,
            Task.CUT_PICKED_PART,
            surface.snapshot.source,
            surface.object_index,
            model_clicks,
            settings,
            progress_fraction=BUILDING_STEP.fraction,
        )
        return inferred

    if result:
        yield ProgressStep("Reading", 0)
        surface = read_pick_surface(context, obj)
        inferred = yield from cut_selection(surface)
        return (yield from _insert_parts(context, result, surface.snapshot, inferred, picked_indices, options))

    result = yield from conversion.convert_objects(
        context, [obj], lambda snapshot: cut_selection(_select_own_surface(snapshot, obj)), settings, options
    )
    instances = {each: queries.get_instance_record(each).part for each in ownership.get_instances(result)}
    pins.pin_instances(result, [each for each, index in instances.items() if index in picked_indices])
    return [each for each, index in instances.items() if index == picked_indices[0]]


def _select_own_surface(snapshot: SceneSnapshot, obj: Object) -> PickSurface:
    for source_mesh in snapshot.source_meshes:
        if len(source_mesh.arrays.mesh.corners) and not all(each.is_instance for each in source_mesh.placements):
            return PickSurface(snapshot, source_mesh)
    raise ProgripError(f'"{obj.name}" has no faces of its own to pick a part on')


def _convert_click(context: Context, surface: PickSurface, click: Click, first: Object) -> tuple[FloatArray, int, bool]:
    """Return the click in model space. It must be on the same surface as the click on `first`."""
    if click.obj != first:
        result = find_result(context, click.obj)
        faces = queries.get_instance_record(click.obj).faces
        is_in_result = result and result == find_result(context, first) and len(faces)
        if not is_in_result or surface.snapshot.get_source_mesh(faces) is not surface.source_mesh:
            raise ProgripError(f'"{click.obj.name}" and "{first.name}" were not one mesh. Use Merge Parts')
    world_to_model = compute_world_to_model(context, click.obj, surface.source_mesh.local_to_model)
    return transform_points(world_to_model, click.location[None])[0], click.level, click.is_subtracted


def _insert_parts(
    context: Context,
    result: Collection,
    snapshot: SceneSnapshot,
    inferred: Result,
    picked_indices: list[int],
    options: BuildOptions,
) -> ProgressGenerator[list[Object]]:
    """Add some parts of `inferred` to `result`, take their faces from its objects, and return the first's instances."""
    all_parts = {part.index: part for part in collect_scene_parts(snapshot, inferred)}
    parts = [all_parts.pop(index) for index in picked_indices if index in all_parts]
    faces = compute_replaced_faces([*parts, *all_parts.values()])
    regions = {
        (instance, placement): Region(faces[instance], index)
        for part in parts
        for instance in part.local_instances
        for index, placement in enumerate(instance.source_mesh.placements)
    }
    if not parts:
        raise ProgripError("That cannot be cut out under the object's modifiers. Apply them first")
    if existing := _find_existing_part(result, parts[0], faces):
        pins.pin_instances(result, existing)
        return existing

    # A face that the cut crosses stays with its present owner too, since an overlap shows less than a gap.
    unclaimed = [faces[instance] for part in all_parts.values() for instance in part.local_instances]
    unclaimed_faces = np.concatenate([np.zeros(0, np.int64), *unclaimed])
    claims = [region._replace(faces=np.setdiff1d(region.faces, unclaimed_faces)) for region in regions.values()]
    owners = ownership.get_instances(result)
    plan = yield from ownership.plan_claims(result, snapshot, claims, owners)
    ownership.validate_plan(result, plan)
    owner_groups = ownership.group_by_occurrence(snapshot, owners)
    containers = {}
    for key, region in regions.items():
        if not (candidates := owner_groups.get(ownership.get_occurrence(snapshot, region))):
            raise ProgripError("The objects that held a copy of that part have been deleted or joined")
        containers[key] = ownership.find_container(candidates, region.faces)

    tracker = DatablockTracker()
    try:
        prepared_parts = yield from _build_meshes(snapshot, parts, options, tracker)
        for prepared in (each for instances in prepared_parts.values() for each in instances):
            container = containers[prepared.instance.local_instance, prepared.instance.placement]
            objects.validate_origin_change(container, _compute_relative_pose(container, prepared))
    except BaseException:
        tracker.remove_datablocks()
        raise

    yield replace(BUILDING_STEP, is_committed=True)
    new_objects = {}
    part_indices = {}
    for part, instances in prepared_parts.items():
        part_indices[part.index] = part_index = queries.get_next_part_index(result)
        schema.write_part_record(result, part_index, part.part)
        for prepared in instances:
            key = prepared.instance.local_instance, prepared.instance.placement
            new_objects[key] = _create_instance(containers[key], prepared, part_index, regions[key])
    has_caps = any(part.cap_face_count for part in parts)
    edit_tracking.mark_unedited(new_objects.values() if has_caps else ())
    get_view_layer(context).update()
    yield from ownership.apply_plan(context, result, snapshot, plan, [new_objects[key] for key in regions], has_caps)

    pins.pin_instances(result, new_objects.values())
    for part in parts:
        instance = part.local_instances[0]
        name = f"{instance.source_mesh.placements[0].source_object.name} {part.part.name}"
        ownership.give_unique_name(result, new_objects[instance, instance.source_mesh.placements[0]], name)
    for miss in inferred.near_misses:
        if miss.part in part_indices and miss.replaced_part in part_indices:
            pose = np.linalg.solve(snapshot.get_source_mesh(miss.faces).local_to_model, miss.matrix)
            record = schema.NearMissRecord(
                part_indices[miss.part], miss.error, miss.faces, pose, part_indices[miss.replaced_part]
            )
            near_misses.add_near_miss(result, record)
    return [obj for (instance, _), obj in new_objects.items() if instance in parts[0].local_instances]


def _find_existing_part(result: Collection, part: ScenePart, faces: dict[LocalInstance, IntArray]) -> list[Object]:
    """Return the instances of a part of `result` that already has all instances of `part`, or else none."""
    for instances in queries.group_instances_by_mesh(result).values():
        existing = [queries.get_instance_record(obj).faces for obj in instances]
        if all(
            any(ownership.is_same_region(faces[instance], other, MIN_UNCHANGED_IOU) for other in existing)
            for instance in part.local_instances
        ):
            return instances
    return []


def _build_meshes(
    snapshot: SceneSnapshot, parts: list[ScenePart], options: BuildOptions, tracker: DatablockTracker
) -> ProgressGenerator[dict[ScenePart, list[PreparedInstance]]]:
    baker = TextureBaker(snapshot.source_meshes, tracker, DEFAULT_INSTANCING_CONFIG)
    remapper = MaterialRemapper(tracker)
    yield from (BUILDING_STEP for _ in baker.bake_images(parts, options.uvs))
    prepared = {}
    for part in parts:
        steps = build_part_meshes(part, part.part.name, options, tracker, remapper, baker)
        prepared[part] = yield from map_generator(steps, lambda _: BUILDING_STEP)
    return prepared


def _compute_relative_pose(container: Object, prepared: PreparedInstance) -> FloatArray:
    return np.linalg.solve(queries.get_instance_record(container).pose, prepared.pose)


def _create_instance(container: Object, prepared: PreparedInstance, part_index: int, region: Region) -> Object:
    """Create an object with the parent, collections and modifiers of the instance that it is cut from."""
    schema.write_mesh_record(prepared.mesh_data, part_index, prepared.part_to_mesh)
    obj = objects.duplicate_object(container, get_mesh(container).name)
    objects.assign_mesh(obj, prepared.mesh_data, prepared.materials)
    if prepared.override_node_group:
        add_override_modifier(obj, prepared.override_node_group, prepared.override_index)
        obj.modifiers.move(len(obj.modifiers) - 1, 0)  # It must precede the user's modifiers.
    objects.move_origin(obj, _compute_relative_pose(container, prepared))
    objects.update_instance_record(obj, part=part_index, error=prepared.instance.error, faces=region.faces, digest="")
    return obj
