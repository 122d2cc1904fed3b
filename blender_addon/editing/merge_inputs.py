"""The geometry that a merge joins: the source's own faces for unedited instances, and a union for edited solids."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.geometry.arrays import FloatArray

from ..bpy_utils import point_instancing, transforms
from ..bpy_utils.accessors import get_mesh
from ..extraction.snapshot import SceneSnapshot
from ..instancing.caps import get_cap_mask
from ..instancing.pattern_nodes import has_pattern_modifier
from ..materials.material_slots import get_object_material_keys
from ..progress import ProgressGenerator
from ..storage import queries, schema, source_objects
from . import edit_tracking, objects, solids
from .objects import EvaluatedGeometry


@dataclass(frozen=True)
class PoseToleranceConfig:
    """Differences below which two instances have not moved relative to each other. Blender's transforms are float32."""

    linear: float = 1e-4  # In each entry of the linear map, relative to its scale.
    translation: float = 1e-4  # Fraction of the model's size.


@dataclass(frozen=True)
class MergeInputs:
    """Geometries to join, and the instances among their objects that the source's own faces replace."""

    geometries: list[EvaluatedGeometry]
    restored: set[Object]


def read_merge_inputs(
    context: Context, result: Collection, group: list[Object], apply_modifiers: bool, config: PoseToleranceConfig
) -> ProgressGenerator[MergeInputs]:
    """Read the geometry of the objects in `group`. The scene is not modified."""
    candidates = [obj for obj in group if not (apply_modifiers and objects.get_user_modifiers(obj))]
    unedited = edit_tracking.find_unedited(candidates)
    clusters = []
    geometries = []
    if unedited and schema.get_source_objects(result):
        snapshot = source_objects.read_source_snapshot(context, result)
        if snapshot.instanced_face_count == schema.get_result_record(result)["source_faces"]:
            clusters = _find_unmoved_clusters(result, snapshot, unedited, config)
            geometries = yield from _read_source_geometries(snapshot, clusters)
    restored = {obj for cluster in clusters for obj in cluster}
    others = [obj for obj in group if obj not in restored]

    # Replace Part leaves a solid without caps, whose error is not measured.
    replaced = [obj for obj in others if _is_replaced(obj)] if any(map(solids.has_caps, group)) else []
    operands = _read_geometries(context, replaced, apply_modifiers)
    geometries += _read_geometries(context, [obj for obj in others if obj not in replaced], apply_modifiers)
    uncapped = []
    for geometry in geometries:
        (operands if get_cap_mask(geometry.arrays).any() else uncapped).append(geometry)
    if len(operands) > 1:
        operands = [(yield from solids.unite_geometries(context, operands))]
    return MergeInputs(operands + uncapped, restored)


def group_by_motion(result: Collection, instances: list[Object], config: PoseToleranceConfig) -> list[list[Object]]:
    """Group the instances that have not moved relative to one another since they were built."""
    model_size = schema.get_result_record(result)["size"]
    groups: list[list[Object]] = []
    matrices: FloatArray = np.zeros((0, 3, 4))
    for obj in instances:
        matrix = transforms.get_world_matrix(obj) @ np.linalg.inv(queries.get_instance_record(obj).pose)
        tolerances = [config.linear * transforms.compute_mean_scale(matrix)] * 3 + [config.translation * model_size]
        matches = np.flatnonzero((np.abs(matrices - matrix[:3]) <= tolerances).all((1, 2)))
        if len(matches):
            groups[matches[0]].append(obj)
        else:
            groups.append([obj])
            matrices = np.append(matrices, matrix[None, :3], 0)
    return groups


def _find_unmoved_clusters(
    result: Collection, snapshot: SceneSnapshot, instances: list[Object], config: PoseToleranceConfig
) -> list[list[Object]]:
    """Return, for each placement of a source mesh, its instances that cover the most faces and moved as one."""
    by_placement: dict[Any, list[Object]] = {}
    face_counts = {}
    for obj in instances:
        record = queries.get_instance_record(obj)
        if len(record.faces):
            by_placement.setdefault((snapshot.get_source_mesh(record.faces), record.placement), []).append(obj)
            face_counts[obj] = len(record.faces)
    return [
        max(group_by_motion(result, members, config), key=lambda cluster: sum(map(face_counts.__getitem__, cluster)))
        for members in by_placement.values()
    ]


def _read_source_geometries(
    snapshot: SceneSnapshot, clusters: list[list[Object]]
) -> ProgressGenerator[list[EvaluatedGeometry]]:
    """Return the source faces of each cluster, capped where they border any other instance."""
    faces_by_object = {
        max(cluster, key=solids.has_caps): np.unique(
            np.concatenate([queries.get_instance_record(obj).faces for obj in cluster])
        )
        for cluster in clusters
    }
    source_solids = yield from solids.extract_source_solids(snapshot, faces_by_object)
    return [
        EvaluatedGeometry(arrays, materials, transforms.get_world_matrix(obj))
        for obj, (arrays, materials) in source_solids.items()
    ]


def _is_replaced(obj: Object) -> bool:
    record = queries.get_instance_record(obj)
    return math.isnan(record.error) and len(record.faces) > 0


def _read_geometries(context: Context, group: list[Object], apply_modifiers: bool) -> list[EvaluatedGeometry]:
    """Read the geometry of `group`, evaluating only the objects that have modifiers to apply."""
    evaluated_objects = [
        obj
        for obj in group
        if apply_modifiers
        and objects.get_user_modifiers(obj)
        and (len(get_mesh(obj).polygons) or point_instancing.get_instancer_prototype(obj) or has_pattern_modifier(obj))
    ]
    unevaluated_objects = [obj for obj in group if obj not in evaluated_objects]
    geometries = [
        EvaluatedGeometry(arrays, get_object_material_keys(obj), transforms.get_world_matrix(obj))
        for obj, arrays in objects.read_instance_arrays(context, unevaluated_objects).items()
    ]
    if evaluated_objects:
        geometries += objects.read_evaluated_geometry(context, evaluated_objects)
    return geometries
