"""Extracting a program from a result in the scene, and building a result from a .progrip file."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import bpy
import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core import program_file
from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine
from progrip_core.patterns.detection import detect_patterns
from progrip_core.program import Assembly, Part, Program
from progrip_core.result import MeshedPart, Result
from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task

from ..bpy_utils import datablocks, point_instancing, transforms
from ..bpy_utils.accessors import get_mesh, get_view_layer
from ..bpy_utils.attribute_transfer import transform_mesh_arrays
from ..bpy_utils.mesh_arrays import read_mesh_arrays
from ..extraction.reader import read_snapshot
from ..instancing.builder import build_result_incrementally
from ..instancing.meshes import SHARP_EDGE_ANGLE
from ..instancing.pattern_nodes import has_pattern_modifier, read_generated_matrices
from ..progress import ProgressGenerator, ProgressStep, call_worker, map_generator, run_to_completion
from ..storage import queries, schema, source_objects
from .patterns import find_patterns


@dataclass(frozen=True)
class ProgramIoConfig:
    """Thresholds for importing and extracting programs."""

    min_existence: float = 0.5  # An instance is imported if it more likely exists than not.
    # Two assemblies match if their members' positions agree within this fraction of the empty's display size.
    assembly_position_tolerance: float = 0.01
    assembly_sort_decimals: int = 2  # Positions are rounded for sorting, so that noise does not reorder members.


DEFAULT_CONFIG = ProgramIoConfig()


class _Instance(NamedTuple):
    obj: Object | None  # None for a point instance or a sheared instance; neither can be in an assembly.
    matrix: FloatArray  # (4, 4) from the part's frame to world space.
    error: float


class _PartInstances(NamedTuple):
    prototype: Part  # Only the name, the scale and the geometry are used.
    instances: list[_Instance]


class _AssemblyMember(NamedTuple):
    part_index: int
    instance_index: int
    position: FloatArray  # (3,) in the parent empty's coordinates, divided by its display size.


def extract_program(context: Context, result: Collection, config: ProgramIoConfig = DEFAULT_CONFIG) -> Program:
    """Read the current state of `result` as a program in world space, including all of the user's edits.

    Raises:
        ProgripError: The result has no instances left.
    """
    get_view_layer(context).update()
    hosts = list(filter(has_pattern_modifier, schema.get_result_objects(result)))
    groups = _collect_parts(result, read_generated_matrices(context, hosts))
    if not groups:
        raise ProgripError(f'"{result.name}" has no parts left')
    parts = []
    for prototype, instances in groups:
        matrices = np.array([instance.matrix for instance in instances])
        errors = np.array([instance.error for instance in instances])
        parts.append(_replace_instances(prototype, matrices, errors))
    record = schema.get_result_record(result)
    return detect_patterns(Program(parts, _find_assemblies(groups, config), record["tolerance"], record["decoder"]))


def import_program(
    context: Context, path: Path, settings: Settings, config: ProgramIoConfig = DEFAULT_CONFIG
) -> ProgressGenerator[Collection]:
    """Build the program in the file `path` as a result without a source. `settings` apply to its implicit parts.

    Raises:
        ProgripError: The file is invalid or has no geometry.
    """
    program = _filter_by_existence(program_file.load(path), config)
    decoded_meshes: list[Mesh] = []
    if implicit_parts := [part for part in program.parts if part.mesh is None]:
        implicit_program = replace(program, parts=implicit_parts, assemblies=[], pattern_groups=[])
        decoded_meshes = yield from call_worker("Meshing", Task.MESH_PARTS, implicit_program, settings)
    decoded_iterator = iter(decoded_meshes)
    meshed_parts = [MeshedPart(part, part.mesh or next(decoded_iterator), []) for part in program.parts]
    if not any(len(meshed_part.mesh.corners) for meshed_part in meshed_parts):
        raise ProgripError(f"{path.name} has no part to show")

    result = yield from _build_without_source(context, path.stem, Result(program, meshed_parts))
    for mesh_data in queries.group_instances_by_mesh(result):
        part_index, _ = queries.get_part_index_and_frame(mesh_data)
        part = program.parts[part_index]
        datablocks.rename_mesh_and_users(mesh_data, part.name)
        if part.mesh:
            mesh_data.set_sharp_from_angle(angle=SHARP_EDGE_ANGLE)
    run_to_completion(find_patterns(context, result))
    return result


def _build_without_source(context: Any, name: str, inferred: Result) -> ProgressGenerator[Collection]:
    """Build `inferred`. The builder requires a source, so it gets a placeholder of two bounding box corners."""
    extreme_points = np.concatenate(
        [part.translations + sign * part.scale.max() for part in inferred.program.parts for sign in (-1, 1)]
    )
    temporaries = datablocks.DatablockTracker()
    try:
        placeholder = temporaries.create_object(name, temporaries.track_datablock(bpy.data.meshes.new(name)))
        get_mesh(placeholder).from_pydata([extreme_points.min(0), extreme_points.max(0)], [], [])
        context.collection.objects.link(placeholder)
        fractions = build_result_incrementally(context, read_snapshot(context, [placeholder]), inferred)
        result = yield from map_generator(fractions, lambda fraction: ProgressStep("Building", fraction))
        source_objects.delete_sources(result)
    finally:
        temporaries.remove_datablocks()
    return result


def _filter_by_existence(program: Program, config: ProgramIoConfig) -> Program:
    """Drop unlikely instances and empty parts. That invalidates the assemblies' indices, so they are dropped too."""
    masks = [part.existence >= config.min_existence for part in program.parts]
    if all(len(mask) and mask.all() for mask in masks):
        return program
    parts = [
        _replace_instances(part, part.matrices[mask], part.errors[mask])
        for part, mask in zip(program.parts, masks, strict=True)
        if mask.any()
    ]
    return replace(program, parts=parts, assemblies=[], patterns=[], pattern_groups=[])


def _replace_instances(part: Part, matrices: FloatArray, errors: FloatArray) -> Part:
    return Part.from_matrices(part.name, part.scale, matrices, errors, part.latent, part.mesh)


def _collect_parts(result: Collection, generated_matrices: dict[Object, list[FloatArray]]) -> list[_PartInstances]:
    """Group the instances of `result` by geometry, with those that procedural patterns generate from its objects."""
    groups = []
    groups_by_part_index: dict[int, list[_PartInstances]] = defaultdict(list)
    instancers_by_mesh = queries.group_instancers_by_mesh(result)
    for mesh_data, instance_objects in queries.group_instances_by_mesh(result).items():
        prototype, frame = _read_prototype(result, mesh_data)
        instances = []
        instancers = instancers_by_mesh.get(mesh_data, [])
        for instance in _read_instances(instance_objects, instancers, generated_matrices, frame):
            if transforms.has_shear(instance.matrix):
                groups.append(_bake_shear(mesh_data, frame, instance))
            else:
                instances.append(instance)
        if not instances:
            continue
        # A part has one mesh per appearance variant and handedness. Those with equal geometry are merged again.
        part_index, _ = queries.get_part_index_and_frame(mesh_data)
        variants = groups_by_part_index[part_index]
        if match := next((group for group in variants if _have_equal_geometry(group.prototype, prototype)), None):
            match.instances.extend(instances)
        else:
            variants.append(_PartInstances(prototype, instances))
            groups.append(variants[-1])
    return groups


def _read_instances(
    instance_objects: list[Object],
    instancers: list[Object],
    generated_matrices: dict[Object, list[FloatArray]],
    frame: FloatArray,
) -> list[_Instance]:
    """Read the objects and point instances of one mesh, skipping those with zero scale."""
    instances = [
        _Instance(obj, transforms.get_world_matrix(obj) @ frame, queries.get_instance_record(obj).error)
        for obj in instance_objects
    ]
    for obj in instance_objects:
        instances += [_Instance(None, matrix @ frame, math.nan) for matrix in generated_matrices.get(obj, ())]
    for instancer in instancers:
        matrices = transforms.get_world_matrix(instancer) @ point_instancing.read_instance_matrices(instancer) @ frame
        instances += [_Instance(None, matrix, instances[0].error) for matrix in matrices]
    return [instance for instance in instances if transforms.compute_mean_scale(instance.matrix) > 0]


def _read_prototype(result: Collection, mesh_data: bpy.types.Mesh) -> tuple[Part, FloatArray]:
    """Return `mesh_data` as a part without instances, and the transform (4, 4) from its frame to the mesh's."""
    _, frame = queries.get_part_index_and_frame(mesh_data)
    if record := queries.get_implicit_part_record(result, mesh_data):
        return _create_prototype(mesh_data.name, record.scale, latent=record.latent), frame
    prototype, centering_offset = _read_centered_prototype(mesh_data, np.linalg.inv(frame))
    return prototype, frame @ centering_offset


def _bake_shear(mesh_data: bpy.types.Mesh, frame: FloatArray, instance: _Instance) -> _PartInstances:
    """Make a sheared instance a separate part with a transformed mesh, since a pose cannot represent shear."""
    outer_matrix, inner_rotation = transforms.split_shear(instance.matrix)
    prototype, centering_offset = _read_centered_prototype(mesh_data, inner_rotation @ np.linalg.inv(frame))
    return _PartInstances(prototype, [_Instance(None, outer_matrix @ centering_offset, instance.error)])


def _read_centered_prototype(mesh_data: bpy.types.Mesh, matrix: FloatArray) -> tuple[Part, FloatArray]:
    """Transform a mesh by `matrix` and center it. Return the part, and the translation (4, 4) back to its center."""
    mesh = transform_mesh_arrays(read_mesh_arrays(mesh_data, []), matrix).mesh
    lower = mesh.vertices.min(0)
    upper = mesh.vertices.max(0)
    center = (lower + upper) / 2
    centered_mesh = replace(mesh, vertices=mesh.vertices - center)
    return _create_prototype(mesh_data.name, (upper - lower) / 2, mesh=centered_mesh), make_affine(np.eye(3), center)


def _create_prototype(name: str, scale: FloatArray, latent: FloatArray | None = None, mesh: Mesh | None = None) -> Part:
    return Part.from_matrices(name, scale, np.zeros((0, 4, 4)), np.zeros(0), latent, mesh)


def _have_equal_geometry(first: Part, second: Part) -> bool:
    """Compare two meshes of one part. Implicit ones share the part's latent, so they are always equal."""
    if first.mesh is None or second.mesh is None:
        return first.mesh is second.mesh
    tolerance = transforms.FLOAT32_TOLERANCE * first.mesh.size
    return (
        np.array_equal(first.mesh.corners, second.mesh.corners)
        and first.mesh.vertices.shape == second.mesh.vertices.shape
        and np.allclose(first.mesh.vertices, second.mesh.vertices, rtol=0, atol=tolerance)
    )


def _find_assemblies(groups: list[_PartInstances], config: ProgramIoConfig) -> list[Assembly]:
    """Find the sets of empties whose children are the same parts at the same relative positions."""
    members_by_empty = _group_members_by_empty(groups)
    clusters: list[list[Object]] = []
    for empty, members in members_by_empty.items():
        members.sort(
            key=lambda member: (member.part_index, np.round(member.position, config.assembly_sort_decimals).tolist())
        )
        matches = (cluster for cluster in clusters if _have_equal_layout(members_by_empty[cluster[0]], members, config))
        if match := next(matches, None):
            match.append(empty)
        elif len(members) > 1:
            clusters.append([empty])

    assemblies = []
    for empties in clusters:
        if len(empties) > 1:
            matrices = np.array([transforms.get_world_matrix(empty) for empty in empties])
            part_indices = np.array([member.part_index for member in members_by_empty[empties[0]]], np.int64)
            instance_indices = [[member.instance_index for member in members_by_empty[empty]] for empty in empties]
            assemblies.append(Assembly(empties[0].name, matrices, part_indices, np.array(instance_indices, np.int64)))
    return assemblies


def _group_members_by_empty(groups: list[_PartInstances]) -> dict[Object, list[_AssemblyMember]]:
    members_by_empty = defaultdict(list)
    for part_index, group in enumerate(groups):
        for instance_index, instance in enumerate(group.instances):
            parent = instance.obj.parent if instance.obj else None
            if not parent or parent.type != "EMPTY":
                continue
            parent_matrix = transforms.get_world_matrix(parent)
            if not transforms.has_shear(parent_matrix):
                position = np.linalg.solve(parent_matrix, instance.matrix)[:3, 3] / parent.empty_display_size
                members_by_empty[parent].append(_AssemblyMember(part_index, instance_index, position))
    return members_by_empty


def _have_equal_layout(first: list[_AssemblyMember], second: list[_AssemblyMember], config: ProgramIoConfig) -> bool:
    if [member.part_index for member in first] != [member.part_index for member in second]:
        return False
    first_positions = [member.position for member in first]
    second_positions = [member.position for member in second]
    return np.allclose(first_positions, second_positions, atol=config.assembly_position_tolerance)
