"""Linking objects to one new mesh while preserving each object's appearance."""

from dataclasses import dataclass, field, replace

import bpy
import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import BoolArray, FloatArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.program import Part
from progrip_core.result import SourceCorrespondence
from progrip_core.worker.tasks import Task

from ..bpy_utils import transforms
from ..bpy_utils.attribute_transfer import extract_faces, extract_loose_geometry
from ..bpy_utils.mesh_arrays import MeshArrays
from ..extraction.snapshot import MeshPlacement, SourceMesh, SourceObject
from ..instancing.caps import get_cap_mask
from ..instancing.instances import LocalInstance, ScenePart
from ..instancing.override_nodes import add_override_modifier
from ..instancing.rebuilding import rebuild_part_meshes
from ..materials.material_slots import MaterialKeys, get_object_material_keys
from ..progress import ProgressGenerator, call_worker, run_to_completion
from ..storage import queries, schema
from . import edit_tracking, objects


@dataclass(eq=False)
class RelinkTarget:
    """An object that is about to receive a new mesh.

    Attributes:
        obj: The object.
        arrays: The geometry that supplies its attributes, in the object's current coordinates.
        materials: The materials of `arrays`.
        correspondence: The mapping from the new mesh to `arrays`.
        error: The error to store in its record, in world units.
        pose: Transform (4, 4) from the new mesh's coordinates to the object's current coordinates.
    """

    obj: Object
    arrays: MeshArrays
    materials: MaterialKeys
    correspondence: SourceCorrespondence
    error: float
    pose: FloatArray = field(default_factory=lambda: np.eye(4))


def create_relink_target(obj: Object, arrays: MeshArrays, materials: MaterialKeys, error: float) -> RelinkTarget:
    """Create a target with the identity pose and the identity correspondence."""
    faces = np.arange(len(arrays.mesh.face_sizes), dtype=np.int64)
    corners = np.arange(len(arrays.mesh.corners), dtype=np.int64)
    return RelinkTarget(obj, arrays, materials, SourceCorrespondence(faces, corners), error)


def read_relink_targets(context: Context, instances: list[Object]) -> list[RelinkTarget]:
    """Create a target from the current mesh, appearance and error of each instance."""
    targets = []
    for obj, arrays in objects.read_instance_arrays(context, instances).items():
        if extract_loose_geometry(arrays):
            raise ProgripError(f'"{obj.name}" has loose edges or points, which this would lose. Separate them first')
        error = queries.get_instance_record(obj).error
        targets.append(create_relink_target(obj, _move_caps_last(arrays), get_object_material_keys(obj), error))
    return targets


def update_correspondences(mesh: Mesh, targets: list[RelinkTarget]) -> ProgressGenerator[list[float]]:
    """Set each target's correspondence from `mesh`, and return its distance from `mesh` in world units."""
    posed_meshes = [(target.arrays.mesh, target.pose) for target in targets]
    for target in targets:
        # Unless the faces can match one to one, caps are removed: surface near a rim must not take their attributes.
        surface_faces = np.flatnonzero(~get_cap_mask(target.arrays))
        has_caps = 0 < len(surface_faces) < len(target.arrays.mesh.face_sizes)
        if has_caps and len(target.arrays.mesh.corners) != len(mesh.corners):
            target.arrays = extract_faces(target.arrays, surface_faces)
    surfaces = [(target.arrays.mesh, target.pose) for target in targets]
    correspondences = yield from call_worker("Matching faces", Task.COMPUTE_SOURCE_CORRESPONDENCES, mesh, surfaces)
    for target, correspondence in zip(targets, correspondences, strict=True):
        target.correspondence = correspondence
    return (yield from measure_errors(mesh, targets, posed_meshes))


def measure_errors(
    mesh: Mesh, targets: list[RelinkTarget], posed_meshes: list[tuple[Mesh, FloatArray]]
) -> ProgressGenerator[list[float]]:
    """Measure the distance between `mesh` and one reference mesh per target.

    Args:
        mesh: The new mesh.
        targets: The targets, whose objects supply the conversion to world units.
        posed_meshes: Each reference mesh in its object's coordinates, with the pose (4, 4) of `mesh` in them.

    Returns:
        The distances, in world units.
    """
    errors = yield from call_worker("Measuring", Task.COMPUTE_INSTANCE_ERRORS, mesh, posed_meshes)
    return [error * objects.get_world_scale(target.obj) for target, error in zip(targets, errors, strict=True)]


def get_inherited_index_and_frame(result: Collection, mesh_data: bpy.types.Mesh) -> tuple[int, FloatArray]:
    """Return the part index and the frame (4, 4) for a mesh that replaces `mesh_data`.

    An edited implicit mesh no longer matches its latent, so its replacement is detached from the part record.
    """
    part_index, frame = queries.get_part_index_and_frame(mesh_data)
    if queries.is_implicit_part(result, mesh_data) and schema.is_mesh_edited(mesh_data):
        return queries.UNKNOWN_INSTANCE_RECORD.part, frame
    return part_index, frame


def relink_to_part(
    result: Collection, mesh_data: bpy.types.Mesh, existing_targets: list[RelinkTarget], new_targets: list[RelinkTarget]
) -> None:
    """Rebuild the part of `mesh_data`, whose present instances are `existing_targets`, with `new_targets` added."""
    unedited = edit_tracking.find_unedited(target.obj for target in existing_targets)
    part_index, frame = get_inherited_index_and_frame(result, mesh_data)
    relink_objects(mesh_data.name, existing_targets[0].arrays.mesh, part_index, frame, existing_targets + new_targets)
    edit_tracking.mark_unedited(unedited)


def relink_objects(
    name: str, mesh: Mesh, part_index: int, frame: FloatArray, targets: list[RelinkTarget], shade_by_angle: bool = False
) -> None:
    """Create a Blender mesh, and assign it to all `targets` with the appearance overrides that they need.

    Args:
        name: Name of the new mesh.
        mesh: Its geometry.
        part_index: Its part in the result.
        frame: Transform (4, 4) from the part's frame to the coordinates of `mesh`.
        targets: The objects to link.
        shade_by_angle: Mark sharp edges by dihedral angle, instead of transferring the targets' shading.
    """
    for target in targets:
        objects.validate_origin_change(target.obj, target.pose)
    objects.validate_unreferenced([target.obj for target in targets if not transforms.is_identity(target.pose)])
    scene_part = _create_scene_part(name, mesh, part_index, targets, shade_by_angle)
    assignments = run_to_completion(rebuild_part_meshes(scene_part, name))
    for assignment in assignments:
        target = targets[assignment.instance.local_instance.index]
        obj = target.obj
        objects.assign_mesh(obj, assignment.mesh_data, assignment.materials)
        if assignment.override_node_group:
            add_override_modifier(obj, assignment.override_node_group, assignment.override_index)
            obj.modifiers.move(len(obj.modifiers) - 1, 0)  # It must precede the user's modifiers.
        objects.move_origin(obj, target.pose)
        objects.update_instance_record(obj, part=part_index, error=target.error)
    for mesh_data in dict.fromkeys(assignment.mesh_data for assignment in assignments):
        schema.write_mesh_record(mesh_data, part_index, frame)
        mesh_data.name = name


def _create_scene_part(
    name: str, mesh: Mesh, part_index: int, targets: list[RelinkTarget], shade_by_angle: bool
) -> ScenePart:
    """Adapt `targets` to the input of the mesh builder, with one source mesh per target."""
    identity = np.eye(4)
    source_object = SourceObject(name, identity, (), (), False)
    is_resampled = any(target.correspondence.weights is not None for target in targets)
    cap_face_count = int(_find_cap_triangles(targets[0].arrays).sum()) if is_resampled and not shade_by_angle else 0
    instances = []
    for index, target in enumerate(targets):
        layers = dict(target.arrays.layers)
        if cap_face_count:  # The builder marks the same caps in all instances, whereas resampled marks would differ.
            layers.pop(schema.CAP_ATTRIBUTE_NAME, None)
        placement = MeshPlacement(source_object, identity, target.materials)
        source_mesh = SourceMesh(replace(target.arrays, layers=layers), identity, [placement], 0, 0)
        instances.append(LocalInstance(index, source_mesh, target.correspondence, target.pose, target.error, False))
    # The builder treats a part without a mesh as implicit, and shades it by angle.
    part = Part.from_matrices(name, np.zeros(3), identity[None], np.zeros(1), mesh=None if shade_by_angle else mesh)
    return ScenePart(part_index, part, mesh, instances, cap_face_count)


def _find_cap_triangles(arrays: MeshArrays) -> BoolArray:
    """Return (F,) the caps that are triangles. The mesh builder treats one that an edit made a polygon as surface."""
    return get_cap_mask(arrays) & (arrays.mesh.face_sizes == 3)


def _move_caps_last(arrays: MeshArrays) -> MeshArrays:
    """Restore the face order that the mesh builder requires, which an edit can change."""
    order = np.argsort(_find_cap_triangles(arrays), kind="stable")
    return extract_faces(arrays, order) if (np.diff(order) < 0).any() else arrays
