"""Corrections of wrong and missed links. Each function raises any `ProgripError` before it modifies the scene."""

from dataclasses import replace

import numpy as np
from bpy.types import Collection, Context, Mesh, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.worker.tasks import Task

from ..bpy_utils import datablocks, transforms
from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.attribute_transfer import transform_mesh_arrays
from ..bpy_utils.mesh_arrays import MeshArrays, reverse_winding
from ..extraction.snapshot import SceneSnapshot
from ..instancing.override_nodes import has_override_modifier
from ..materials.material_slots import MaterialKeys, get_object_material_keys
from ..progress import ProgressGenerator, call_worker
from ..storage import pins, queries
from ..storage.source_objects import read_validated_source_snapshot
from . import edit_tracking, objects, relink, solids


def make_instances_unique(context: Context, result: Collection, instances: list[Object]) -> None:
    """Give each instance a single-user copy of its current mesh, with its appearance override applied."""
    objects.validate_rebuild(result, filter(has_override_modifier, instances))
    unedited = edit_tracking.find_unedited(instances)
    for obj, arrays in objects.read_instance_arrays(context, instances).items():
        shared_mesh = get_mesh(obj)
        name = f"{datablocks.get_base_name(shared_mesh)} unique"
        implicit_record = queries.get_implicit_part_record(result, shared_mesh)
        _, frame = queries.get_part_index_and_frame(shared_mesh)
        materials = get_object_material_keys(obj)
        if has_override_modifier(obj):
            objects.assign_unique_mesh(result, obj, arrays, materials, name)
        else:
            unique_mesh = shared_mesh.copy()
            unique_mesh.name = name
            objects.assign_mesh(obj, unique_mesh, materials)
        objects.update_instance_record(obj, part=queries.register_part(result, get_mesh(obj), frame, implicit_record))
    edit_tracking.mark_unedited(unedited)
    pins.pin_instances(result, instances)


def revert_instances(context: Context, result: Collection, instances: list[Object]) -> ProgressGenerator[None]:
    """Give each instance a single-user mesh of the source faces that it replaced, with caps if it has any."""
    objects.validate_rebuild(result, instances)
    snapshot = read_validated_source_snapshot(context, result)
    source_geometry = yield from _extract_replaced_geometry(snapshot, instances)
    for obj, (arrays, materials) in source_geometry.items():
        name = f"{datablocks.get_base_name(get_mesh(obj))} original"
        objects.assign_unique_mesh(result, obj, arrays, materials, name, error=0.0)
    edit_tracking.mark_unedited(obj for obj in instances if queries.get_instance_record(obj).digest)
    pins.pin_instances(result, instances)


def apply_mirror(context: Context, result: Collection, instances: list[Object]) -> None:
    """Move each instance's reflection from its scale into its mesh. Instances of one part share the new mesh."""
    objects.validate_rebuild(result, instances)
    objects.validate_unreferenced(instances)
    targets_by_mesh: dict[Mesh, list[relink.RelinkTarget]] = {}
    for target in relink.read_relink_targets(context, instances):
        targets = targets_by_mesh.setdefault(get_mesh(target.obj), [])
        target.pose = targets[0].pose if targets else _get_scale_reflection(target.obj)
        objects.validate_origin_change(target.obj, target.pose)
        targets.append(target)

    unedited = edit_tracking.find_unedited(instances)
    for mesh_data, targets in targets_by_mesh.items():
        part_index, frame = relink.get_inherited_index_and_frame(result, mesh_data)
        reflection = targets[0].pose
        _, corner_order = reverse_winding(targets[0].arrays.mesh)
        for target in targets:
            target.correspondence = replace(target.correspondence, corners=corner_order)
        reflected_mesh = transform_mesh_arrays(targets[0].arrays, reflection).mesh
        relink.relink_objects(f"{mesh_data.name} mirrored", reflected_mesh, part_index, reflection @ frame, targets)
    edit_tracking.mark_unedited(unedited)
    pins.pin_instances(result, instances)


def link_instances(
    context: Context, result: Collection, prototype: Object, instances: list[Object]
) -> ProgressGenerator[float]:
    """Register the mesh of `prototype` to each of `instances`, and link them to it.

    Returns:
        The maximum displacement of any surface point, in world units.
    """
    objects.validate_rebuild(result, [prototype], allow_point_instances=True)
    objects.validate_rebuild(result, instances)
    mesh_data = get_mesh(prototype)
    existing_targets = relink.read_relink_targets(context, queries.group_instances_by_mesh(result)[mesh_data])
    new_targets = relink.read_relink_targets(context, instances)
    prototype_mesh = existing_targets[0].arrays.mesh

    target_meshes = [target.arrays.mesh for target in new_targets]
    poses = yield from call_worker("Fitting", Task.FIT_INSTANCE_POSES, prototype_mesh, target_meshes)
    for target, pose in zip(new_targets, poses, strict=True):
        if pose is None:
            raise ProgripError(f'"{target.obj.name}" is nothing like "{prototype.name}". Replace Part can still do it')
        target.pose = pose
    displacements = yield from relink.update_correspondences(prototype_mesh, new_targets)
    for target, displacement in zip(new_targets, displacements, strict=True):
        target.error += displacement
    relink.relink_to_part(result, mesh_data, existing_targets, new_targets)
    pins.pin_instances(result, [prototype])
    return max(displacements)


def set_prototype(context: Context, result: Collection, prototype: Object) -> ProgressGenerator[float]:
    """Replace the mesh of a part with the source faces of its instance `prototype`.

    Returns:
        The maximum distance of the part's instances from the source afterward, in world units.
    """
    mesh_data = get_mesh(prototype)
    instances = sorted(queries.group_instances_by_mesh(result)[mesh_data], key=lambda obj: obj != prototype)
    objects.validate_rebuild(result, instances, allow_point_instances=True)
    snapshot = read_validated_source_snapshot(context, result)
    targets = relink.read_relink_targets(context, instances)
    measurable = [obj for obj in instances if obj == prototype or len(queries.get_instance_record(obj).faces)]
    source_geometry = yield from _extract_replaced_geometry(snapshot, measurable)
    arrays, materials = source_geometry[prototype]

    (correspondence,) = yield from call_worker(
        "Fitting", Task.COMPUTE_SOURCE_CORRESPONDENCES, arrays.mesh, [(targets[0].arrays.mesh, np.eye(4))]
    )
    for target in targets:
        target.correspondence = correspondence
    if correspondence.weights is not None:
        # The topology differs, so attributes must be interpolated, and the source has the most accurate ones.
        for target in targets:
            if target.obj != prototype and target.obj in source_geometry and solids.has_caps(target.obj):
                target.arrays, target.materials = solids.extract_source_surroundings(snapshot, target.obj)
            else:
                target.arrays, target.materials = source_geometry.get(target.obj, (target.arrays, target.materials))
        yield from relink.update_correspondences(arrays.mesh, targets)
        targets[0] = relink.create_relink_target(prototype, arrays, materials, error=0.0)

    measurable_targets = [target for target in targets if target.obj in source_geometry]
    source_meshes = [(source_geometry[target.obj][0].mesh, np.eye(4)) for target in measurable_targets]
    errors = yield from relink.measure_errors(arrays.mesh, measurable_targets, source_meshes)
    for target, error in zip(measurable_targets, errors, strict=True):
        target.error = error

    part_index, frame = queries.get_part_index_and_frame(mesh_data)
    if queries.is_implicit_part(result, mesh_data):
        part_index = queries.UNKNOWN_INSTANCE_RECORD.part  # The latent does not describe the source faces.
    relink.relink_objects(mesh_data.name, arrays.mesh, part_index, frame, targets)
    pins.pin_instances(result, [prototype])
    return max(errors)


def _extract_replaced_geometry(
    snapshot: SceneSnapshot, instances: list[Object]
) -> ProgressGenerator[dict[Object, tuple[MeshArrays, MaterialKeys]]]:
    return solids.extract_source_solids(snapshot, {obj: queries.get_instance_record(obj).faces for obj in instances})


def _get_scale_reflection(obj: Object) -> FloatArray:
    """Return the diagonal matrix (4, 4) of the signs of the local scale of `obj`."""
    _, _, scale = transforms.decompose_matrix(np.array(obj.matrix_basis, np.float64))
    return np.diag([*np.sign(scale), 1.0])
