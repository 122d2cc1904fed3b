"""Conversion of instance groups into the parts of a `Result`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from progrip_core.exact.assemblies import AssemblyConfig, find_assemblies
from progrip_core.exact.components import InstanceGroup, MatchedInstance
from progrip_core.exact.near_misses import NearMissMatch
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine
from progrip_core.program import REMAINDER_NAME, Program, generate_part_names, make_canonical_part
from progrip_core.result import MeshedPart, NearMiss, Result, SourceCorrespondence


def build_group_result(
    mesh: Mesh, groups: list[InstanceGroup], near_misses: list[NearMissMatch], tolerance: float, config: AssemblyConfig
) -> Result:
    """Build one part of `mesh` for each group, with its assemblies and near misses. `tolerance` is in model units."""
    meshed_parts = [_build_part(mesh, group) for group in groups]
    parts = [meshed_part.part for meshed_part in meshed_parts]
    part_indices = {group: index for index, group in enumerate(groups)}
    reported_misses = []
    for match in near_misses:
        if (index := part_indices.get(match.group)) is not None:
            part_to_prototype = make_affine(np.eye(3), -match.group.prototype.center) @ parts[index].matrices[0]
            matrix = make_affine(np.eye(3), match.component.center) @ match.matrix @ part_to_prototype
            reported_misses.append(NearMiss(index, matrix, match.error, match.component.faces))
    notes = []
    if flipped_count := sum(instance.is_flipped for group in groups for instance in group.instances):
        notes.append(f"Turned {flipped_count} inside-out {'copy' if flipped_count == 1 else 'copies'} right side out.")
    max_error = max((instance.error for group in groups for instance in group.instances), default=0.0)
    is_chord_error = max_error > tolerance and tolerance > 0
    if is_chord_error:
        notes.append(f"Copies of a curved surface were tessellated differently, and moved by up to {max_error:.2g}.")
    assemblies = find_assemblies(parts, tolerance, config)
    program = Program(parts, assemblies, float(max_error) if is_chord_error else tolerance)
    return Result(program, meshed_parts, reported_misses, notes)


def build_remainder(mesh: Mesh, faces: IntArray) -> MeshedPart:
    """Build an axis-aligned part with one instance from the (N,) `faces` of `mesh`."""
    remainder_mesh = mesh.select_faces(faces)
    part = make_canonical_part(REMAINDER_NAME, remainder_mesh, np.eye(4)[None], np.zeros(1), np.eye(3))
    return MeshedPart(part, part.mesh or remainder_mesh, [SourceCorrespondence(faces, mesh.get_face_corners(faces))])


def merge_results(primary: Result, others: Sequence[Result], remainders: list[MeshedPart]) -> Result:
    """Concatenate results on disjoint faces, append `remainders`, and name all parts."""
    results = [primary, *others]
    meshed_parts: list[MeshedPart] = []
    near_misses = []
    assemblies = []
    for result in results:
        offset = len(meshed_parts)
        near_misses += [_offset_near_miss(near_miss, offset) for near_miss in result.near_misses]
        assemblies += [replace(assembly, parts=assembly.parts + offset) for assembly in result.program.assemblies]
        meshed_parts += result.built
    meshed_parts += remainders
    names = generate_part_names([meshed_part.part for meshed_part in meshed_parts])
    meshed_parts = [
        replace(meshed_part, part=replace(meshed_part.part, name=name))
        for meshed_part, name in zip(meshed_parts, names, strict=True)
    ]
    notes = [note for result in (*others, primary) for note in result.notes]
    tolerance = max(result.program.tolerance for result in results)
    program = Program([meshed_part.part for meshed_part in meshed_parts], assemblies, tolerance)
    return Result(program, meshed_parts, near_misses, notes)


def _build_part(mesh: Mesh, group: InstanceGroup) -> MeshedPart:
    part_mesh = mesh.select_faces(group.prototype.faces)
    part_mesh = replace(part_mesh, vertices=part_mesh.vertices - group.prototype.center)
    matrices = np.array([instance.matrix for instance in group.instances])
    matrices[:, :3, 3] += [instance.component.center for instance in group.instances]
    errors = np.array([instance.error for instance in group.instances])
    part = make_canonical_part("Part", part_mesh, matrices, errors, group.axes)
    return MeshedPart(part, part.mesh or part_mesh, [_map_to_source(instance) for instance in group.instances])


def _map_to_source(instance: MatchedInstance) -> SourceCorrespondence:
    """Convert the instance's correspondence from component indices to source indices."""
    component = instance.component
    local = instance.correspondence
    return SourceCorrespondence(component.faces[local.faces], component.corners[local.corners], local.weights)


def _offset_near_miss(near_miss: NearMiss, offset: int) -> NearMiss:
    replaced_part = None if near_miss.replaced_part is None else near_miss.replaced_part + offset
    return replace(near_miss, part=near_miss.part + offset, replaced_part=replaced_part)
