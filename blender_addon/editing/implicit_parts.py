"""Editing the scale and the latent of implicit parts, and remeshing them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import bpy
import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.program import Part, Program
from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task

from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.attribute_transfer import create_mesh_arrays, transform_mesh_arrays
from ..progress import ProgressGenerator, call_worker
from ..storage import queries, schema
from . import objects, relink


@dataclass(frozen=True)
class ImplicitPart:
    """An implicit part in the scene, with the record (scale and latent) to decode for it."""

    result: Collection
    mesh_data: bpy.types.Mesh
    record: schema.PartRecord

    @classmethod
    def from_instance(cls, result: Collection, obj: Object) -> Self:
        """Read the part of the instance `obj`, with its stored record.

        Raises:
            ProgripError: The part is not implicit, or its mesh has been edited since it was decoded.
        """
        mesh_data = get_mesh(obj)
        if record := queries.get_implicit_part_record(result, mesh_data):
            return cls(result, mesh_data, record)
        if queries.is_implicit_part(result, mesh_data):
            raise ProgripError(f'"{obj.name}" has been edited by hand, and meshing it again would lose that')
        raise ProgripError(f'"{obj.name}" is not a rebuilt part. Run with Shape set to Rebuild')

    def replace_record(self, **changes: Any) -> Self:
        """Return a copy with the given fields of `record` replaced. The scene is not modified."""
        return replace(self, record=replace(self.record, **changes))


def require_common_decoder(parts: list[ImplicitPart]) -> str:
    """Return the decoder fingerprint that `parts` share, or raise `ProgripError` if they have several."""
    fingerprints = {schema.get_result_record(part.result)["decoder"] for part in parts}
    if len(fingerprints) > 1:
        names = " and ".join(f'"{part.mesh_data.name}"' for part in parts)
        raise ProgripError(f"{names} were made with different weights, so their shapes cannot be mixed")
    return fingerprints.pop()


def remesh_implicit_parts(
    context: Context, parts: list[ImplicitPart], settings: Settings, keep_error: bool = False
) -> ProgressGenerator[None]:
    """Decode each part's record, and replace its mesh. Attributes are transferred from the current mesh.

    Args:
        context: Blender's context.
        parts: The parts, with their new records.
        settings: The weights, the device and the triangle budget.
        keep_error: Keep each instance's stored error, instead of marking it as not measured.
    """
    program_parts = [
        Part.from_matrices(part.record.name, part.record.scale, np.eye(4)[None], np.zeros(1), part.record.latent)
        for part in parts
    ]
    program = Program(program_parts, decoder=require_common_decoder(parts))
    decoded_meshes = yield from call_worker("Meshing", Task.MESH_PARTS, program, settings)

    # Every part is validated before any is modified.
    pending = []
    for part, decoded_mesh in zip(parts, decoded_meshes, strict=True):
        if not len(decoded_mesh.corners):
            raise ProgripError(f'That would leave nothing of "{part.mesh_data.name}"')
        _, frame = queries.get_part_index_and_frame(part.mesh_data)
        mesh = transform_mesh_arrays(create_mesh_arrays(decoded_mesh), frame).mesh
        targets = yield from _create_targets(context, part, mesh, frame, keep_error)
        pending.append((part, mesh, frame, targets))
    for part, mesh, frame, targets in pending:
        part_index = queries.get_next_part_index(part.result)
        schema.write_part_record(part.result, part_index, part.record)
        relink.relink_objects(part.mesh_data.name, mesh, part_index, frame, targets, shade_by_angle=True)


def _create_targets(
    context: Context, part: ImplicitPart, mesh: Mesh, frame: FloatArray, keep_error: bool
) -> ProgressGenerator[list[relink.RelinkTarget]]:
    """Create a target for each instance of `part`, with the correspondence from `mesh` to its current mesh."""
    instances = queries.group_instances_by_mesh(part.result)[part.mesh_data]
    objects.validate_rebuild(part.result, instances, allow_point_instances=True)
    targets = relink.read_relink_targets(context, instances)
    current_scale = ImplicitPart.from_instance(part.result, instances[0]).record.scale
    new_to_current = frame @ np.diag([*current_scale / part.record.scale, 1]) @ np.linalg.inv(frame)
    (correspondence,) = yield from call_worker(
        "Painting", Task.COMPUTE_SOURCE_CORRESPONDENCES, mesh, [(targets[0].arrays.mesh, new_to_current)]
    )
    return [
        replace(target, correspondence=correspondence, error=target.error if keep_error else math.nan)
        for target in targets
    ]
