"""Closed geometry for the parts of a fused mesh: source faces with caps, and the union of parts."""

from dataclasses import replace

import numpy as np
from bpy.types import Context, Object

from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.worker.tasks import Task

from ..bpy_utils import transforms
from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.attribute_transfer import create_mesh_arrays, transfer_attributes, transform_mesh_arrays
from ..bpy_utils.mesh_arrays import AttributeLayer, MeshArrays, read_mesh_arrays
from ..extraction.snapshot import SceneSnapshot, SourceMesh, get_original_winding_arrays
from ..instancing.caps import add_cap_attributes, get_cap_mask
from ..instancing.config import DEFAULT_INSTANCING_CONFIG
from ..materials.material_slots import MaterialKeys
from ..progress import ProgressGenerator, call_worker
from ..storage import queries, schema
from . import objects
from .mesh_join import join_geometries
from .objects import EvaluatedGeometry

OPERAND_ATTRIBUTE = "ProGRIP operand"  # Temporary: the input of a union that each face belongs to.


def has_caps(obj: Object) -> bool:
    """Return whether `obj` was cut from a fused mesh and closed."""
    return schema.CAP_ATTRIBUTE_NAME in get_mesh(obj).attributes


def read_world_caps(obj: Object) -> Mesh:
    """Return the caps of `obj` in world space."""
    arrays = read_mesh_arrays(get_mesh(obj), [])
    caps = create_mesh_arrays(arrays.mesh.select_faces(np.flatnonzero(get_cap_mask(arrays))))
    return transform_mesh_arrays(caps, transforms.get_world_matrix(obj)).mesh


def extract_source_solids(
    snapshot: SceneSnapshot, faces_by_object: dict[Object, IntArray], always_cap: bool = False
) -> ProgressGenerator[dict[Object, tuple[MeshArrays, MaterialKeys]]]:
    """Return the given source faces of each instance, in its coordinates, capped if it has caps or `always_cap`."""
    geometry = {}
    capped_objects: dict[SourceMesh, list[Object]] = {}
    for obj, faces in faces_by_object.items():
        source_mesh = snapshot.get_source_mesh(faces) if len(faces) and (always_cap or has_caps(obj)) else None
        if source_mesh and len(faces) < len(source_mesh.arrays.mesh.face_sizes):
            capped_objects.setdefault(source_mesh, []).append(obj)
        else:
            geometry[obj] = objects.extract_source_geometry(snapshot, obj, faces)

    for source_mesh, instances in capped_objects.items():
        source = get_original_winding_arrays(source_mesh)
        face_sets = [faces_by_object[obj] - source_mesh.face_offset for obj in instances]
        solids = yield from call_worker("Closing cuts", Task.CLOSE_FACE_SETS, source.mesh, face_sets)
        for obj, (mesh, correspondence, cap_face_count) in zip(instances, solids, strict=True):
            arrays = transfer_attributes(source, correspondence, create_mesh_arrays(mesh), np.eye(4))
            if cap_face_count:
                arrays = add_cap_attributes(arrays, cap_face_count, DEFAULT_INSTANCING_CONFIG)
            record = queries.get_instance_record(obj)
            materials = source_mesh.placements[record.placement].materials
            geometry[obj] = transform_mesh_arrays(arrays, np.linalg.inv(record.pose)), materials
    return geometry


def extract_source_surroundings(
    snapshot: SceneSnapshot, obj: Object, ring_count: int = 2
) -> tuple[MeshArrays, MaterialKeys]:
    """Return an instance's source faces with `ring_count` rings of its neighbors', which another rim may overlap."""
    faces = queries.get_instance_record(obj).faces
    if source_mesh := snapshot.get_source_mesh(faces):
        mesh = source_mesh.arrays.mesh
        faces = faces - source_mesh.face_offset
        for _ in range(ring_count):
            faces = np.unique(mesh.corner_faces[np.isin(mesh.corners, mesh.corners[mesh.get_face_corners(faces)])])
        faces = faces + source_mesh.face_offset
    return objects.extract_source_geometry(snapshot, obj, faces)


def unite_geometries(context: Context, operands: list[EvaluatedGeometry]) -> ProgressGenerator[EvaluatedGeometry]:
    """Return the boolean union of the closed `operands`, with their attributes. Open ones are included unchanged."""
    tagged = [operand._replace(arrays=_tag_operand(operand.arrays, index)) for index, operand in enumerate(operands)]
    joined = join_geometries(context, tagged)
    layers = dict(joined.arrays.layers)
    face_operands = layers.pop(OPERAND_ATTRIBUTE).values[:, 0].astype(np.int64)
    source = replace(joined.arrays, layers=layers)
    mesh, correspondence = yield from call_worker(
        "Joining solids", Task.COMPUTE_SOLID_UNION, source.mesh, face_operands, get_cap_mask(source)
    )
    return joined._replace(arrays=transfer_attributes(source, correspondence, create_mesh_arrays(mesh), np.eye(4)))


def _tag_operand(arrays: MeshArrays, index: int) -> MeshArrays:
    layer = AttributeLayer("FACE", "INT", np.full((len(arrays.mesh.face_sizes), 1), index, np.int32))
    return replace(arrays, layers=arrays.layers | {OPERAND_ATTRIBUTE: layer})
