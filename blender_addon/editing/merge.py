"""Merging several instances of a result into one object."""

from dataclasses import dataclass, field
from typing import Any

import bpy
import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine
from progrip_core.program import REMAINDER_NAME
from progrip_core.worker.tasks import Task

from ..bpy_utils import datablocks, transforms
from ..bpy_utils.accessors import get_mesh, get_view_layer
from ..bpy_utils.modifiers import PER_COMPONENT_MODIFIERS, is_per_component_modifier
from ..bpy_utils.parenting import group_children_by_parent
from ..progress import ProgressGenerator, ProgressStep, call_worker
from ..storage import queries, schema
from . import edit_tracking, objects, solids
from .merge_inputs import MergeInputs, PoseToleranceConfig, group_by_motion, read_merge_inputs
from .mesh_join import WeldConfig, join_meshes, restore_corner_normals

MODIFIER_UI_PROPERTIES = ("is_active", "show_expanded")  # These do not affect a modifier's output.
JOIN_PROGRESS_FRACTION = 0.6  # Writing the normals takes the rest of the progress bar.


@dataclass(frozen=True)
class MergeConfig:
    """Thresholds of `dissolve_part` and `join_result`."""

    pose_tolerance: PoseToleranceConfig = field(default_factory=PoseToleranceConfig)
    weld: WeldConfig = field(default_factory=WeldConfig)


DEFAULT_CONFIG = MergeConfig()


@dataclass(frozen=True)
class _MergePlan:
    """A merge whose geometry has been read, but which has not modified the scene."""

    group: list[Object]
    target: Object  # The object that is highest in the hierarchy. It receives the mesh, and the others are deleted.
    keeps_modifiers: bool  # Modifiers stay live if that does not change the evaluated geometry.
    inputs: MergeInputs


def dissolve_part(
    context: Context, result: Collection, mesh_data: bpy.types.Mesh, config: MergeConfig = DEFAULT_CONFIG
) -> ProgressGenerator[list[Object]]:
    """Merge each instance of `mesh_data` into the neighbor that it was cut from, or else into the remainder.

    Returns:
        The objects that received them. There is one remainder for each set of instances that move together.
    """
    instances_by_mesh = queries.group_instances_by_mesh(result)
    instances = instances_by_mesh.pop(mesh_data)
    instancers = queries.group_instancers_by_mesh(result).get(mesh_data, [])
    candidates = [obj for others in instances_by_mesh.values() for obj in others]
    neighbors = {} if instancers else (yield from _find_cap_neighbors(instances, candidates))
    remainders = {
        find_motion_root(others[0]): others[0]
        for other_mesh, others in instances_by_mesh.items()
        if len(others) == 1 and REMAINDER_NAME in other_mesh.name
    }
    groups: dict[Object, list[Object]] = {}  # By the object that receives them, which is also their first member.
    for obj in (*instances, *instancers):
        receiver = neighbors.get(obj) or remainders.setdefault(find_motion_root(obj), obj)
        members = groups.setdefault(receiver, [receiver])
        if obj != receiver:
            members.append(obj)
    members = [obj for group in groups.values() for obj in group]
    objects.validate_rebuild(result, members, allow_point_instances=True)
    objects.validate_unreferenced(members)

    default_name = f"{_get_model_name(result)} {REMAINDER_NAME}"
    names = [default_name if get_mesh(receiver) == mesh_data else get_mesh(receiver).name for receiver in groups]
    return (yield from merge_groups(context, result, list(groups.values()), names, config))


def merge_groups(
    context: Context,
    result: Collection,
    groups: list[list[Object]],
    names: list[str],
    config: MergeConfig = DEFAULT_CONFIG,
) -> ProgressGenerator[list[Object]]:
    """Merge each group into one of its objects, with a mesh of the corresponding name, and return those objects."""
    plans = []
    for group in groups:
        plans.append((yield from _plan_merge(context, result, group, config)))
    yield ProgressStep("Merging", JOIN_PROGRESS_FRACTION, is_committed=True)
    for plan, name in zip(plans, names, strict=True):
        _apply_merge(context, result, plan, name, None, config)
        _finish_merge(plan)
    return [plan.target for plan in plans]


def join_result(
    context: Context, result: Collection, config: MergeConfig = DEFAULT_CONFIG
) -> ProgressGenerator[Object]:
    """Merge all generated meshes of `result` into one object, and return it. The source can still be restored."""
    group = [
        obj for obj in schema.get_result_objects(result) if obj.type == "MESH" and queries.is_generated_object(obj)
    ]
    if not group:
        raise ProgripError(f'"{result.name}" is empty')
    if len({find_motion_root(obj) for obj in group}) > 1:
        raise ProgripError("Some parts are animated or constrained apart from the others, and one mesh cannot do that")
    objects.validate_rebuild(result, group, allow_point_instances=True)
    objects.validate_unreferenced(group)

    group.sort(key=lambda obj: -len(get_mesh(obj).polygons))
    plan = yield from _plan_merge(context, result, group, config)
    sources = schema.get_source_objects(result)
    origin = transforms.get_world_matrix(sources[0])[:3, 3] if len(sources) == 1 else np.zeros(3)
    name = _get_model_name(result)
    for source in sources:
        if source.name == name:
            source.name = f"{name} source"  # Restoring the source restores its name.
    _apply_merge(context, result, plan, name, origin, config)
    yield ProgressStep("Shading", JOIN_PROGRESS_FRACTION, is_committed=True)
    _finish_merge(plan)
    return plan.target


def _find_cap_neighbors(instances: list[Object], candidates: list[Object]) -> ProgressGenerator[dict[Object, Object]]:
    """Return the candidate nearest to most of each instance's cap area, unless it moves apart from the instance."""
    if not solids.has_caps(instances[0]):
        return {}
    candidates = list(filter(solids.has_caps, candidates))
    candidate_caps = list(map(solids.read_world_caps, candidates))
    instance_caps = list(map(solids.read_world_caps, instances))
    face_candidates = np.repeat(np.arange(len(candidates)), [len(caps.face_sizes) for caps in candidate_caps])
    if not (len(face_candidates) and len(instance_caps[0].face_sizes)):
        return {}
    nearest_faces = yield from call_worker(
        "Finding neighbors", Task.FIND_NEAREST_FACES, *map(Mesh.concatenate, (instance_caps, candidate_caps))
    )
    neighbors = {}
    for obj, caps, faces in zip(instances, instance_caps, np.split(nearest_faces, len(instances)), strict=True):
        neighbor = candidates[np.bincount(face_candidates[faces[caps.triangle_faces]], caps.triangle_areas).argmax()]
        if find_motion_root(neighbor) == find_motion_root(obj):
            neighbors[obj] = neighbor
    return neighbors


def _plan_merge(
    context: Context, result: Collection, group: list[Object], config: MergeConfig
) -> ProgressGenerator[_MergePlan]:
    get_view_layer(context).update()
    target = min(group, key=lambda obj: sum(ancestor in group for ancestor in _get_ancestors(obj)))
    keeps_modifiers = _can_keep_modifiers(target, group)
    inputs = yield from read_merge_inputs(context, result, group, not keeps_modifiers, config.pose_tolerance)
    return _MergePlan(group, target, keeps_modifiers, inputs)


def _apply_merge(
    context: Context, result: Collection, plan: _MergePlan, name: str, origin: FloatArray | None, config: MergeConfig
) -> None:
    """Give the target the joined mesh, and delete the other objects. `_finish_merge` must follow.

    Args:
        context: Blender's context.
        result: The result that owns the objects.
        plan: The objects and their geometry.
        name: Name of the merged mesh.
        origin: World position (3,) for the target's origin. Passing it also aligns the axes with the world's.
        config: Thresholds.
    """
    group = plan.group
    target = plan.target
    pose = np.eye(4) if origin is None else _compute_world_aligned_pose(target, origin)
    errors = [0.0 if obj in plan.inputs.restored else queries.get_instance_record(obj).error for obj in group]
    error = float(np.fmax.reduce(errors))

    # Modifiers stay live only on parts that were separate components in the source, so those have no cuts to weld.
    has_live_modifiers = plan.keeps_modifiers and objects.get_user_modifiers(target)
    local_error = None if has_live_modifiers else float(np.nan_to_num(error)) / objects.get_world_scale(target)
    world_to_mesh = np.linalg.inv(transforms.get_world_matrix(target) @ pose)
    mesh_data = join_meshes(context, plan.inputs.geometries, world_to_mesh, local_error, config.weld)
    source_faces = _merge_source_faces(result, group, config)

    others = [obj for obj in group if obj != target]
    ancestors = {ancestor for obj in others for ancestor in _get_ancestors(obj)} - set(others)
    objects.remove_objects(others, new_parent=target)
    objects.assign_mesh(target, mesh_data)
    objects.move_origin(target, pose)
    if not plan.keeps_modifiers:
        target.modifiers.clear()
    part_index = queries.register_part(result, mesh_data, np.eye(4))
    objects.update_instance_record(target, part=part_index, error=error, faces=source_faces)
    _remove_childless_empties(result, ancestors)
    datablocks.rename_mesh_and_users(mesh_data, name)


def _finish_merge(plan: _MergePlan) -> None:
    restore_corner_normals(get_mesh(plan.target))
    if len(plan.inputs.restored) == len(plan.group):
        edit_tracking.mark_unedited([plan.target])


def _get_model_name(result: Collection) -> str:
    return result.name.removesuffix(" parts")


def _can_keep_modifiers(target: Object, group: list[Object]) -> bool:
    """Return whether the modifiers of `target` act on each component separately, and all of `group` have the same."""
    if not all(map(is_per_component_modifier, objects.get_user_modifiers(target))):
        return False
    target_settings = _read_modifier_settings(target)
    return all(_read_modifier_settings(obj) == target_settings for obj in group)


def _read_modifier_settings(obj: Object) -> list[dict[str, Any]]:
    """Read the scalar settings of each user modifier, with lengths in world units to four significant digits."""
    stack_settings = []
    for modifier in objects.get_user_modifiers(obj):
        settings = {
            rna_property.identifier: getattr(modifier, rna_property.identifier)
            for rna_property in modifier.bl_rna.properties
            if not (rna_property.is_readonly or getattr(rna_property, "is_array", 0))
            and rna_property.identifier not in MODIFIER_UI_PROPERTIES
        }
        for length_name in PER_COMPONENT_MODIFIERS.get(modifier.type, ()):
            settings[length_name] = f"{settings[length_name] * objects.get_world_scale(obj):.4g}"
        stack_settings.append(settings)
    return stack_settings


def _compute_world_aligned_pose(obj: Object, origin: FloatArray) -> FloatArray:
    """Return the local pose (4, 4) of world-aligned axes at `origin`, or the identity if `obj` cannot take it."""
    if objects.is_animated(obj):
        return np.eye(4)
    aligned_matrix = make_affine(np.eye(3) * objects.get_world_scale(obj), origin)
    pose = np.linalg.solve(transforms.get_world_matrix(obj), aligned_matrix)
    return np.eye(4) if transforms.has_shear(np.array(obj.matrix_basis) @ pose) else pose


def _merge_source_faces(result: Collection, group: list[Object], config: MergeConfig) -> IntArray:
    """Return the union of the source faces of `group`, or no faces if no single pose maps them to the source."""
    if len(schema.get_source_objects(result)) == 1 and len(group_by_motion(result, group, config.pose_tolerance)) == 1:
        return np.unique(np.concatenate([queries.get_instance_record(obj).faces for obj in group]))
    return queries.UNKNOWN_INSTANCE_RECORD.faces


def _get_ancestors(obj: Object) -> list[Object]:
    return [obj.parent, *_get_ancestors(obj.parent)] if obj.parent else []


def find_motion_root(obj: Object) -> Object | None:
    """Return `obj` or its nearest ancestor that can move relative to its own parent, or None if none can."""
    for candidate in (obj, *_get_ancestors(obj)):
        if objects.is_animated(candidate) or candidate.parent_type != "OBJECT":
            return candidate
    return None


def _remove_childless_empties(result: Collection, candidates: set[Object]) -> None:
    """Delete the generated assembly empties among `candidates` that have no children left."""
    proxies = {entry.get("stand_in") for entry in schema.get_result_record(result)["sources"].values()}
    unused = candidates - proxies - set(group_children_by_parent())
    bpy.data.batch_remove([obj for obj in unused if obj.type == "EMPTY" and schema.has_record(obj)])
