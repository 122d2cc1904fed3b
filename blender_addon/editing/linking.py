"""Linking objects that a correction has rebuilt one by one, as far as they still have the same shape."""

import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.geometry.arrays import FloatArray, compute_norms
from progrip_core.geometry.mesh import Mesh
from progrip_core.worker.tasks import Task

from ..bpy_utils import datablocks, transforms
from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.references import find_references
from ..instancing.caps import get_cap_mask
from ..progress import ProgressGenerator, call_worker
from ..storage import schema
from . import edit_tracking, objects, relink

MAX_PROTOTYPE_COUNT = 4  # Bounds the time if few of the objects match.
BORDER_EDGE_COUNT = 2  # Cuts follow whole faces, so two borders that agree can be this many edges apart.
MAX_BORDER_FRACTION = 0.02  # Of the model's size. It bounds that allowance on a coarse mesh.


def link_matching_instances(
    context: Context, result: Collection, frames: dict[Object, list[FloatArray]], slack: float
) -> ProgressGenerator[None]:
    """Link those of some unlinked objects whose surfaces match, without their caps.

    Args:
        context: Blender's context.
        result: The result that owns the objects.
        frames: For each object, the same number of (4, 4) frames in its coordinates. Mapping a frame of one object
            onto the corresponding frame of another is a candidate for their relative pose.
        slack: How far surfaces may differ beyond the result's tolerance, in world units.
    """
    record = schema.get_result_record(result)
    unedited = edit_tracking.find_unedited(frames)
    referenced = {reference.target for reference in find_references(list(frames))}
    pending = relink.read_relink_targets(context, list(frames))
    for _ in range(MAX_PROTOTYPE_COUNT):
        if len(pending) < 2:
            break
        prototype, *others = pending
        scale = objects.get_world_scale(prototype.obj)
        border_width = min(_measure_border_width(prototype) * scale, MAX_BORDER_FRACTION * record["size"])
        inverse_frames = np.linalg.inv(frames[prototype.obj])
        candidates = [(_extract_surface(other), list(frames[other.obj] @ inverse_frames)) for other in others]
        max_error = (record["tolerance"] + slack + border_width) / scale
        fits = yield from call_worker(
            "Fitting", Task.MATCH_SURFACES, _extract_surface(prototype), candidates, max_error
        )
        matches = []
        for other, fit in zip(others, fits, strict=True):
            if fit and (transforms.is_identity(fit[0]) or _can_move_origin(other.obj, fit[0], referenced)):
                other.pose = fit[0]
                other.error += fit[1] * objects.get_world_scale(other.obj)
                matches.append(other)
        pending = [other for other in others if other not in matches]
        if matches:
            name = datablocks.get_base_name(get_mesh(prototype.obj))
            yield from relink.update_correspondences(prototype.arrays.mesh, matches)
            relink.relink_to_part(result, get_mesh(prototype.obj), [prototype], matches)
            if len(pending) + len(matches) + 1 == len(frames):
                get_mesh(prototype.obj).name = name
    edit_tracking.mark_unedited(unedited)


def _extract_surface(target: relink.RelinkTarget) -> Mesh:
    is_cap = get_cap_mask(target.arrays)
    return target.arrays.mesh.select_faces(np.flatnonzero(~is_cap | is_cap.all()))


def _measure_border_width(target: relink.RelinkTarget) -> float:
    """Return how far two cuts along one line can differ on this tessellation, or 0 if the mesh was not cut."""
    if not get_cap_mask(target.arrays).any():
        return 0.0
    edge_lengths = compute_norms(np.diff(target.arrays.mesh.vertices[target.arrays.edges], axis=1)[:, 0])
    return BORDER_EDGE_COUNT * float(np.median(edge_lengths))


def _can_move_origin(obj: Object, pose: FloatArray, referenced: set[Object]) -> bool:
    has_shear = transforms.has_shear(np.array(obj.matrix_basis) @ pose)
    return not (has_shear or objects.is_animated(obj) or obj in referenced)
