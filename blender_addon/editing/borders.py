"""Corrections from a selection of one part's faces: splitting the part, and moving its border with a neighbor."""

from dataclasses import replace

import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.result import SourceCorrespondence
from progrip_core.worker.tasks import Task

from ..bpy_utils import datablocks
from ..bpy_utils.accessors import get_mesh, get_view_layer
from ..bpy_utils.attribute_transfer import create_mesh_arrays, extract_faces, transfer_attributes
from ..bpy_utils.mesh_arrays import MeshArrays, read_mesh_arrays
from ..extraction.snapshot import SceneSnapshot
from ..instancing.caps import add_cap_attributes, get_cap_mask
from ..instancing.config import DEFAULT_INSTANCING_CONFIG
from ..progress import ProgressGenerator, ProgressStep, call_worker
from ..storage import pins, queries, schema
from ..storage.source_objects import read_validated_source_snapshot
from . import edit_tracking, objects, ownership, relink, solids
from .ownership import Region

COMMIT_STEP = ProgressStep("Building", 0.8, is_committed=True)

Solid = tuple[Mesh, SourceCorrespondence, int]  # As `Task.CLOSE_FACE_SETS` returns them.


def split_part(
    context: Context, result: Collection, active: Object, is_selected: BoolArray, cap: bool
) -> ProgressGenerator[list[Object]]:
    """Move some faces of a part to a new part, in each instance. Edits and each instance's appearance are kept.

    Args:
        context: Blender's context.
        result: The result that owns the part.
        active: An instance of the part.
        is_selected: (F,) the faces of its mesh to move. Each cap goes with the surface beside it.
        cap: Whether to close the new cut.

    Returns:
        The new instances, first that which was cut from `active`.
    """
    mesh_data = get_mesh(active)
    instances = sorted(queries.group_instances_by_mesh(result)[mesh_data], key=lambda obj: obj != active)
    objects.validate_rebuild(result, instances)
    instance_arrays = objects.read_instance_arrays(context, instances)
    targets = relink.read_relink_targets(context, instances)
    mesh = instance_arrays[active].mesh
    is_cap = get_cap_mask(instance_arrays[active])
    is_selected = yield from _select_caps_by_surface(mesh, is_selected, is_cap)
    if is_selected.all() or not is_selected.any():
        raise ProgripError(f'Select some of the faces of "{mesh_data.name}", but not all')
    face_sets = [np.flatnonzero(is_selected), np.flatnonzero(~is_selected)]
    closed: list[Solid | None] = [None, None]
    if cap:
        closed = yield from call_worker("Closing cuts", Task.CLOSE_FACE_SETS, mesh, face_sets)
    source_faces = {obj: (np.zeros(0, np.int64),) * 2 for obj in instances}
    if schema.get_source_objects(result):
        source_faces = yield from _split_source_faces(
            read_validated_source_snapshot(context, result), instances, is_selected
        )

    yield COMMIT_STEP
    name = datablocks.get_base_name(mesh_data)
    _, frame = queries.get_part_index_and_frame(mesh_data)
    is_edited = bool(ownership.find_edited(result, instances))
    unedited = set(edit_tracking.find_unedited(instances))
    new_instances = [objects.duplicate_object(obj, name) for obj in instances]
    for side, side_objects in enumerate((new_instances, instances)):
        side_arrays = [_extract_side(instance_arrays[obj], face_sets[side], closed[side]) for obj in instances]
        side_mesh = side_arrays[0].mesh
        can_move_origins = side_objects is new_instances and not any(map(objects.is_animated, instances))
        origin = _find_origin(side_mesh, closed[side]) if can_move_origins else np.zeros(3)
        side_targets = []
        for obj, arrays, target in zip(side_objects, side_arrays, targets, strict=True):
            objects.update_instance_record(obj, faces=source_faces[target.obj][side])
            side_targets.append(relink.create_relink_target(obj, arrays, target.materials, target.error))
            side_targets[-1].pose = make_affine(np.eye(3), origin)
        part_index = queries.get_next_part_index(result)
        schema.write_part_record(result, part_index, schema.PartRecord(name, np.zeros(3), None))
        centered = replace(side_mesh, vertices=side_mesh.vertices - origin)
        relink.relink_objects(name, centered, part_index, frame, side_targets)
        edit_tracking.mark_unedited(obj for obj, old in zip(side_objects, instances, strict=True) if old in unedited)
        pins.pin_instances(result, side_objects)
        for obj in side_objects if is_edited else ():
            schema.mark_mesh_edited(get_mesh(obj))
    ownership.give_unique_name(result, new_instances[0], name)
    get_mesh(active).name = name
    get_view_layer(context).update()
    return new_instances


def assign_faces(
    context: Context, result: Collection, active: Object, is_selected: BoolArray, part_name: str
) -> ProgressGenerator[list[Object]]:
    """Give some faces of a part to a neighboring part, at each instance of whichever of the two has more.

    Args:
        context: Blender's context.
        result: The result that owns the parts.
        active: An instance of the part that loses the faces.
        is_selected: (F,) those faces of its mesh.
        part_name: The mesh of the part that gains them, or "" for the nearest.

    Returns:
        The instances that gained faces.
    """
    snapshot = read_validated_source_snapshot(context, result)
    ownership.validate_plan(result, ownership.OwnershipPlan({active: np.zeros(0, np.int64)}))
    selected_faces, _ = (yield from _split_source_faces(snapshot, [active], is_selected))[active]
    if not len(selected_faces):
        raise ProgripError(f'The selected faces of "{active.name}" are caps, or are not in the source')
    selection = Region(selected_faces, ownership.get_region(active).placement)
    instances_by_mesh = queries.group_instances_by_mesh(result)
    donors = instances_by_mesh.pop(get_mesh(active))
    others = [obj for instances in instances_by_mesh.values() for obj in instances]
    candidates = [obj for obj in others if part_name in ("", get_mesh(obj).name)]
    if not (nearest := (yield from _find_nearest_owners(snapshot, [selection], candidates))):
        raise ProgripError(f"No other part{f' named {part_name!r}' if part_name else ''} was cut from the same mesh")
    receiver = nearest[0]
    receivers = instances_by_mesh[get_mesh(receiver)]

    # An unlinked neighbor stands for any neighbor, such as the separate feet of four linked legs.
    if len(receivers) > len(donors):
        regions = yield from _repeat_region(snapshot, selection, active, receiver, receivers)
        claimants = list(regions)
    else:
        regions = yield from _repeat_region(snapshot, selection, active, active, donors)
        candidates = receivers if len(receivers) > 1 or part_name else others
        claimants = yield from _find_nearest_owners(snapshot, list(regions.values()), candidates)
    claims = list(regions.values())
    if len(claimants) < len(claims):
        raise ProgripError(f'Some copies of "{get_mesh(active).name}" have no such neighbor in their own mesh')
    owners = [obj for obj in (*donors, *others) if obj not in claimants]
    plan = yield from ownership.plan_claims(result, snapshot, claims, owners)
    for claimant, claim in zip(claimants, claims, strict=True):
        faces = plan.new_faces.get(claimant, ownership.get_region(claimant).faces)
        plan.new_faces[claimant] = np.union1d(faces, claim.faces)
    ownership.validate_plan(result, plan)

    yield COMMIT_STEP
    changed = [obj for obj, faces in plan.new_faces.items() if len(faces)]
    yield from ownership.apply_plan(context, result, snapshot, plan, claimants, solids.has_caps(active))
    pins.pin_instances(result, [obj for obj in changed if obj in claimants or get_mesh(obj).users > 1])
    return list(dict.fromkeys(claimants))


def _select_caps_by_surface(mesh: Mesh, is_selected: BoolArray, is_cap: BoolArray) -> ProgressGenerator[BoolArray]:
    """Return the (F,) selection with each cap like its nearest surface face, since hidden caps are hard to select."""
    if is_cap.all() or not is_cap.any():
        return is_selected
    surface_faces = np.flatnonzero(~is_cap)
    nearest = yield from call_worker(
        "Cutting", Task.FIND_NEAREST_FACES, mesh.select_faces(np.flatnonzero(is_cap)), mesh.select_faces(surface_faces)
    )
    is_selected = is_selected.copy()
    is_selected[is_cap] = is_selected[surface_faces[nearest]]
    return is_selected


def _find_origin(mesh: Mesh, solid: Solid | None) -> FloatArray:
    """Return the (3,) center of the new cut, which is the joint, or without one the center of the mesh's box."""
    points = mesh.vertices[mesh.corners[-3 * solid[2] :]] if solid and solid[2] else mesh.vertices
    return (points.min(0) + points.max(0)) / 2


def _extract_side(arrays: MeshArrays, faces: IntArray, solid: Solid | None) -> MeshArrays:
    if not (solid and solid[2]):
        return extract_faces(arrays, faces)
    mesh, correspondence, cap_face_count = solid
    closed = transfer_attributes(arrays, correspondence, create_mesh_arrays(mesh), np.eye(4))
    return add_cap_attributes(closed, cap_face_count, DEFAULT_INSTANCING_CONFIG)


def _split_source_faces(
    snapshot: SceneSnapshot, instances: list[Object], is_selected: BoolArray
) -> ProgressGenerator[dict[Object, tuple[IntArray, IntArray]]]:
    """Return each instance's source faces on the (F,) selected faces of its mesh, and those on the other faces."""
    arrays = read_mesh_arrays(get_mesh(instances[0]), [])
    surface_faces = np.flatnonzero(~get_cap_mask(arrays))
    faces = {obj: ownership.get_region(obj).faces for obj in instances}
    originals = [objects.extract_source_geometry(snapshot, obj)[0].mesh for obj in instances if len(faces[obj])]
    is_on_selection = np.zeros(0, bool)
    if originals:
        nearest = yield from call_worker(
            "Cutting", Task.FIND_NEAREST_FACES, Mesh.concatenate(originals), arrays.mesh.select_faces(surface_faces)
        )
        is_on_selection = is_selected[surface_faces[nearest]]
    masks = np.split(is_on_selection, np.cumsum([len(each) for each in faces.values()], dtype=np.int64)[:-1])
    return {obj: (faces[obj][mask], faces[obj][~mask]) for obj, mask in zip(instances, masks, strict=True)}


def _find_nearest_owners(
    snapshot: SceneSnapshot, regions: list[Region], candidates: list[Object]
) -> ProgressGenerator[list[Object]]:
    """Return the candidate beside each region, or nothing if some region's source mesh has no candidate."""
    nearest: dict[int, Object] = {}
    for occurrence, owners in ownership.group_by_occurrence(snapshot, candidates).items():
        offset = occurrence[0].face_offset
        queries_by_index = {
            index: region.faces - offset
            for index, region in enumerate(regions)
            if ownership.get_occurrence(snapshot, region) == occurrence
        }
        if queries_by_index:
            face_sets = [region.faces - offset for region in owners.values()]
            indices = yield from call_worker(
                "Finding neighbors",
                Task.FIND_NEAREST_FACE_SETS,
                occurrence[0].arrays.mesh,
                list(queries_by_index.values()),
                face_sets,
            )
            nearest |= zip(queries_by_index, map(list(owners).__getitem__, indices), strict=True)
    return [nearest[index] for index in range(len(regions))] if len(nearest) == len(regions) else []


def _repeat_region(
    snapshot: SceneSnapshot, region: Region, owner: Object, reference: Object, instances: list[Object]
) -> ProgressGenerator[dict[Object, Region]]:
    """Return the faces that lie to each of `instances` as `region`, which `owner` holds, lies to `reference`."""
    source_mesh = snapshot.get_source_mesh(region.faces)
    reference_record = queries.get_instance_record(reference)
    template_faces = np.union1d(ownership.get_region(owner).faces, reference_record.faces)
    template = source_mesh.arrays.mesh.select_faces(template_faces - source_mesh.face_offset)
    template = replace(template, vertices=transform_points(np.linalg.inv(reference_record.pose), template.vertices))
    max_error = np.fmax.reduce([0.0, *(queries.get_instance_record(obj).error for obj in instances)])
    max_distance = 2 * float(max_error) / objects.get_world_scale(reference) + 1e-3 * template.size

    regions = {reference: region}
    others = [obj for obj in instances if obj != reference]
    for (other_mesh, placement), members in ownership.group_by_occurrence(snapshot, others).items():
        poses: list[FloatArray] = [queries.get_instance_record(obj).pose for obj in members]
        face_sets = yield from call_worker(
            "Matching faces",
            Task.TRANSFER_FACE_MASK,
            template,
            np.isin(template_faces, region.faces),
            other_mesh.arrays.mesh,
            poses,
            max_distance,
        )
        regions |= {
            obj: Region(faces + other_mesh.face_offset, placement)
            for obj, faces in zip(members, face_sets, strict=True)
            if len(faces)
        }
    return regions
