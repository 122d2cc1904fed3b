"""Replacing a part's mesh with one of fewer faces, onto which each instance's appearance is baked."""

from dataclasses import dataclass, replace
from typing import Any

import bpy
import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.worker.tasks import Task

from ..bpy_utils import remeshing
from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.attribute_transfer import extract_faces
from ..bpy_utils.mesh_arrays import AttributeLayer, read_mesh_arrays, write_attribute_layer
from ..extraction.evaluation import count_triangles
from ..instancing import override_nodes
from ..instancing.caps import get_cap_mask
from ..materials.material_slots import get_object_material_keys
from ..progress import ProgressGenerator, ProgressStep, call_worker
from ..storage import queries, schema
from . import objects, relink

MIN_FACE_COUNT = 12  # A box in triangles.
_BISECTION_STEP_COUNT = 60


@dataclass(frozen=True)
class _RetopologyPlan:
    """A new mesh for one mesh datablock. The scene is not modified yet."""

    mesh_data: bpy.types.Mesh
    mesh: Mesh
    targets: list[relink.RelinkTarget]  # One for each distinct appearance.
    representatives: dict[Object, Object]  # For each instance, the target's object that has its appearance.
    cap_mask: np.ndarray  # (F,) whether each new face replaces a cap.
    deviation: float  # In the mesh's coordinates.


def retopologize_parts(
    context: Context, result: Collection, instances: list[Object], max_face_count: int, use_quads: bool
) -> ProgressGenerator[float]:
    """Give all instances of the parts of `instances` a mesh of at most `max_face_count` triangles or quads.

    Returns:
        The largest distance between an old and a new surface, in world units.

    Raises:
        ProgripError: A part cannot be remeshed within the budget or without loss. The scene is unchanged.
    """
    selected_meshes = {get_mesh(obj) for obj in instances}
    part_indices = {queries.get_part_index_and_frame(mesh_data)[0] for mesh_data in selected_meshes}
    part_indices.discard(queries.UNKNOWN_INSTANCE_RECORD.part)
    plans = []
    for mesh_data, users in queries.group_instances_by_mesh(result).items():
        is_selected = mesh_data in selected_meshes or queries.get_part_index_and_frame(mesh_data)[0] in part_indices
        if is_selected and (use_quads or count_triangles(mesh_data) > max_face_count):
            plan = yield from _plan_retopology(context, result, users, max_face_count, use_quads)
            if (face_count := len(plan.mesh.face_sizes)) > max_face_count:
                raise ProgripError(f'"{mesh_data.name}" needs {face_count:,} faces to keep its holes and pieces')
            plans.append(plan)
    if not plans:
        raise ProgripError(f"The selected parts already have at most {max_face_count:,} triangles")
    return _apply_plans(result, plans)


def limit_triangle_count(context: Context, result: Collection, max_triangle_count: int) -> ProgressGenerator[float]:
    """Decimate parts until all instances together show at most `max_triangle_count` triangles, before modifiers.

    Returns:
        The largest distance between an old and a new surface, in world units.

    Raises:
        ProgripError: The budget cannot be met. The scene is unchanged.
    """
    statistics = queries.compute_part_statistics(result)
    instances_by_mesh = queries.group_instances_by_mesh(result)
    meshes = list(instances_by_mesh)
    instance_counts = np.array([statistics[mesh_data.name].instance_count for mesh_data in meshes], np.int64)
    triangle_counts = np.array([count_triangles(mesh_data) for mesh_data in meshes], np.int64)
    # Similar shapes have equal chord errors if their triangle counts are proportional to their sizes.
    sizes = np.array([_compute_world_size(instances[0]) for instances in instances_by_mesh.values()])
    is_pending = np.ones(len(meshes), bool)
    plans = []
    for index in np.argsort(
        sizes
    ).tolist():  # Small parts are the ones that cannot shrink, so large ones make up for it.
        min_counts = np.where(is_pending, triangle_counts.clip(max=MIN_FACE_COUNT), triangle_counts)
        budget = int(allocate_triangles(max_triangle_count, instance_counts, min_counts, triangle_counts, sizes)[index])
        is_pending[index] = False
        if budget < triangle_counts[index]:
            plans.append(
                (yield from _plan_retopology(context, result, instances_by_mesh[meshes[index]], budget, False))
            )
            triangle_counts[index] = len(plans[-1].mesh.face_sizes)
    if (total_count := int(instance_counts @ triangle_counts)) > max_triangle_count:
        raise ProgripError(f"The model needs {total_count:,} triangles, but --max-triangles is {max_triangle_count:,}")
    return _apply_plans(result, plans)


def allocate_triangles(
    total_count: int, instance_counts: IntArray, min_counts: IntArray, max_counts: IntArray, weights: FloatArray
) -> IntArray:
    """Return counts (P,) within their bounds and proportional to `weights`, whose instances fill `total_count`."""
    if instance_counts @ max_counts <= total_count:
        return max_counts
    relative_weights = weights / weights.max()
    lower = 0.0
    upper = float((max_counts / relative_weights.clip(1e-9)).max())
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (lower + upper) / 2
        if instance_counts @ np.floor(middle * relative_weights).clip(min_counts, max_counts) <= total_count:
            lower = middle
        else:
            upper = middle
    return np.floor(lower * relative_weights).clip(min_counts, max_counts).astype(np.int64)


def _compute_world_size(obj: Object) -> float:
    area = read_mesh_arrays(get_mesh(obj), []).mesh.triangle_areas.sum()
    return float(np.sqrt(area)) * objects.get_world_scale(obj)


def _plan_retopology(
    context: Context, result: Collection, instances: list[Object], max_face_count: int, use_quads: bool
) -> ProgressGenerator[_RetopologyPlan]:
    yield ProgressStep("Remeshing", 0)
    mesh_data = get_mesh(instances[0])
    objects.validate_rebuild(result, instances, allow_point_instances=True)
    first_by_appearance: dict[object, Object] = {}
    representatives = {
        obj: first_by_appearance.setdefault(
            (override_nodes.read_override_reference(obj), get_object_material_keys(obj)), obj
        )
        for obj in instances
    }
    targets = relink.read_relink_targets(context, list(first_by_appearance.values()))
    old_mesh = targets[0].arrays.mesh
    old_cap_mask = get_cap_mask(targets[0].arrays)
    if not old_mesh.triangle_areas.any():
        raise ProgripError(f'"{mesh_data.name}" has no area to remesh')
    remesh = remeshing.remesh_with_quads if use_quads else remeshing.decimate_mesh
    mesh = remesh(context, old_mesh, max_face_count)
    if not mesh.triangle_areas.any():
        raise ProgripError(f'{max_face_count:,} faces would leave nothing of "{mesh_data.name}"')

    (deviation,) = yield from call_worker("Measuring", Task.COMPUTE_INSTANCE_ERRORS, mesh, [(old_mesh, np.eye(4))])
    cap_mask = np.zeros(len(mesh.face_sizes), bool)
    if old_cap_mask.any() and not old_cap_mask.all():
        cap_mask = old_cap_mask[(yield from call_worker("Matching faces", Task.FIND_NEAREST_FACES, mesh, old_mesh))]
        for target in targets:  # The surface near a rim must not take the attributes of a cap.
            target.arrays = extract_faces(target.arrays, np.flatnonzero(~old_cap_mask))
    surfaces = [(targets[0].arrays.mesh, np.eye(4))]
    (correspondence,) = yield from call_worker("Matching faces", Task.COMPUTE_SOURCE_CORRESPONDENCES, mesh, surfaces)
    targets = [replace(target, correspondence=correspondence) for target in targets]
    return _RetopologyPlan(mesh_data, mesh, targets, representatives, cap_mask, deviation)


def _apply_plans(result: Collection, plans: list[_RetopologyPlan]) -> float:
    """Assign the new meshes, and return the largest deviation in world units."""
    max_deviation = 0.0
    new_indices: dict[object, int] = {}  # The meshes of one part stay one part.
    for plan in plans:
        name = plan.mesh_data.name
        old_index, frame = queries.get_part_index_and_frame(plan.mesh_data)
        if (key := plan.mesh_data if old_index < 0 else old_index) not in new_indices:
            new_indices[key] = queries.get_next_part_index(result)
            schema.write_part_record(result, new_indices[key], schema.PartRecord(name, np.zeros(3), None, True))
        part_index = new_indices[key]
        relink.relink_objects(name, plan.mesh, part_index, frame, plan.targets, shade_by_angle=True)
        for obj, representative in plan.representatives.items():
            if obj != representative:
                _copy_mesh_and_appearance(representative, obj)
            deviation = plan.deviation * objects.get_world_scale(obj)
            objects.update_instance_record(
                obj, part=part_index, error=queries.get_instance_record(obj).error + deviation
            )
            max_deviation = max(max_deviation, deviation)
        for mesh_data in dict.fromkeys(get_mesh(target.obj) for target in plan.targets):
            mesh_data.name = name  # Available now that the previous mesh is discarded.
            if plan.cap_mask.any():
                cap_layer = AttributeLayer("FACE", "BOOLEAN", plan.cap_mask[:, None])
                write_attribute_layer(mesh_data, schema.CAP_ATTRIBUTE_NAME, cap_layer)
    return max_deviation


def _copy_mesh_and_appearance(source: Object, target: Object) -> None:
    objects.assign_mesh(target, get_mesh(source), get_object_material_keys(source))
    if reference := override_nodes.read_override_reference(source):
        modifier: Any = source.modifiers[override_nodes.OVERRIDE_MODIFIER_NAME]
        override_nodes.add_override_modifier(target, modifier.node_group, reference.override_index)
        target.modifiers.move(len(target.modifiers) - 1, 0)  # It must precede the user's modifiers.
