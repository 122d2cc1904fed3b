"""The state of the Pick Part tool: the surface that the network has seen, the hovered mask and the selection.

It holds names and arrays, and no datablock reference.
"""

import time
from dataclasses import dataclass
from typing import Any, ClassVar

import bpy
import numpy as np
from bpy.app.handlers import persistent
from bpy.types import Context, Object
from bpy_extras import view3d_utils

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.transforms import transform_points
from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task

from .. import worker_client
from ..editing import picking
from ..progress import ProgressGenerator, ProgressStep, call_worker, map_generator, run_to_completion
from ..storage import queries, schema
from .highlight import Highlight, HighlightSurface

POLL_INTERVAL_SECONDS = 0.001
MAX_SKIPPED_HIT_COUNT = 32  # Surfaces of objects that this viewport hides, as in Local View.
RAY_STEP = 1e-4  # Of such an object's size: how far behind its surface the ray continues.
HOVER_COLOR = (0.0, 0.9, 1.0)  # Unlike the orange outline of selected objects.
SELECTION_COLOR = (1.0, 0.1, 0.7)

Hit = tuple[Object, FloatArray]  # An object, and a (3,) point on it in world space.


@dataclass(frozen=True)
class PickSession:
    """One surface that the worker has prepared.

    Attributes:
        key: Identifies it to the worker.
        worker: The process that holds it.
        owner_uid: `session_uid` of the plain object, or of the result whose source it is.
        source_names: The objects whose change makes it obsolete.
        faces: Its range among the faces of the result's source.
        local_to_model: (4, 4) from its coordinates to the worker's.
        surface: Its triangles, in its own coordinates.
        triangle_patches: (T,) the element of a mask that each triangle belongs to.
    """

    key: str
    worker: worker_client.WorkerClient | None
    owner_uid: int
    source_names: frozenset[str]
    faces: range
    local_to_model: FloatArray
    surface: HighlightSurface
    triangle_patches: IntArray


@dataclass(frozen=True)
class Hover:
    """The mask under the pointer."""

    click: dict[str, Any]  # The `object`, `location` and `level` that reproduce it.
    mask: BoolArray  # (Q,)
    highlight: Highlight


class PickState:
    """What the tool shows, and what a click would cut out."""

    session: PickSession | None = None
    hover: Hover | None = None
    clicks: ClassVar[list[dict[str, Any]]] = []  # As in `Hover`, with `subtract`.
    selection_mask: BoolArray | None = None
    selection_highlight: Highlight | None = None
    declined_name = ""  # An object whose first pass failed or was canceled.


def start_session(context: Context, obj: Object, settings: Settings) -> ProgressGenerator[None]:
    """Have the worker make the first pass over the surface of `obj`."""
    PickState.session = None
    clear_selection()
    yield ProgressStep("Reading", 0)
    surface = picking.read_pick_surface(context, obj)
    key, face_patches = yield from call_worker(
        None, Task.PREPARE_PICKING, surface.snapshot.source, surface.object_index, settings
    )
    source_mesh = surface.source_mesh
    mesh = source_mesh.arrays.mesh
    PickState.session = PickSession(
        key,
        worker_client.active_worker,
        (picking.find_result(context, obj) or obj).session_uid,
        frozenset(source.name for source in surface.snapshot.source_objects),
        range(source_mesh.face_offset, source_mesh.face_offset + len(mesh.face_sizes)),
        source_mesh.local_to_model,
        HighlightSurface(mesh.vertices, mesh.triangles),
        face_patches[mesh.triangle_faces].astype(np.int32),
    )


@persistent
def end_session(*_: Any) -> None:
    """Forget the surface, the hovered mask and the selection."""
    PickState.session = None
    PickState.declined_name = ""
    clear_selection()


@persistent
def end_session_on_change(_: Any, depsgraph: Any) -> None:
    """End the session if its source has been moved or edited."""
    if session := PickState.session:
        for update in depsgraph.updates:
            is_changed = update.is_updated_geometry or update.is_updated_transform
            if is_changed and isinstance(update.id, Object) and update.id.name in session.source_names:
                end_session()


def clear_selection() -> None:
    """Forget the hovered mask and the selection."""
    PickState.hover = None
    PickState.clicks = []
    PickState.selection_mask = None
    PickState.selection_highlight = None


def is_session_valid() -> bool:
    """Return whether there is a session whose worker is ready, and whose object or result is still in use."""
    session = PickState.session
    if not (session and session.worker and session.worker is worker_client.active_worker and session.worker.is_ready):
        return False
    scene: Any = bpy.context.scene
    owners = (*filter(None, map(scene.objects.get, session.source_names)), *schema.find_results(scene))
    return any(owner.session_uid == session.owner_uid for owner in owners)


def covers_object(context: Context, obj: Object) -> bool:
    """Return whether points on `obj` lie on the session's surface."""
    session = PickState.session
    result = picking.find_result(context, obj)
    if not (session and is_session_valid() and (result or obj).session_uid == session.owner_uid):
        return False
    faces = queries.get_instance_record(obj).faces
    return not result or (len(faces) > 0 and int(faces[0]) in session.faces)


def cast_pointer_ray(context: Any, event: Any) -> Hit | None:
    """Return the mesh object under the pointer with the point that is hit, or None."""
    pointer = event.mouse_region_x, event.mouse_region_y
    origin = view3d_utils.region_2d_to_origin_3d(context.region, context.region_data, pointer)
    direction = view3d_utils.region_2d_to_vector_3d(context.region, context.region_data, pointer)
    depsgraph = context.evaluated_depsgraph_get()
    for _ in range(MAX_SKIPPED_HIT_COUNT):
        is_hit, location, _, _, obj, _ = context.scene.ray_cast(depsgraph, origin, direction)
        if not is_hit:
            break
        if obj.type == "MESH" and obj.original.visible_get(viewport=context.space_data):
            return obj.original, np.array(location, np.float64)
        origin = location + direction * RAY_STEP * max(obj.dimensions)
    return None


def update_hover(context: Any, hit: Hit | None, step: int) -> None:
    """Highlight the mask at `hit`, which the session must cover, `step` levels from the present one."""
    previous = PickState.hover
    session = PickState.session
    PickState.hover = None
    if hit and session:
        obj, location = hit
        world_to_model = picking.compute_world_to_model(context, obj, session.local_to_model)
        point = transform_points(world_to_model, location[None])[0]
        # The level persists while the pointer stays on the highlighted mask.
        previous_mask, level = (previous.mask, previous.click["level"]) if previous else (None, 0)
        steps = call_worker(None, Task.COMPUTE_HOVER_MASK, session.key, point, level + step, previous_mask)
        if not (answer := run_to_completion(map_generator(steps, lambda _: time.sleep(POLL_INTERVAL_SECONDS)))):
            end_session()
            return
        mask, level = answer
        click = {"object": obj.name, "location": tuple(location), "level": level}
        local_to_world = np.linalg.solve(world_to_model, session.local_to_model)
        PickState.hover = Hover(click, mask, _create_highlight(session, mask, local_to_world, HOVER_COLOR))
    if context.area and (previous or PickState.hover):
        context.area.tag_redraw()


def add_hover_to_selection(is_subtracted: bool) -> None:
    """Add the hovered mask to the selection, or subtract it if there is one."""
    hover = PickState.hover
    selection = PickState.selection_mask
    if not (hover and PickState.session) or (is_subtracted and selection is None):
        return
    selection = hover.mask if selection is None else np.where(hover.mask, not is_subtracted, selection)
    if not selection.any():
        clear_selection()
        return
    PickState.clicks = [*PickState.clicks, hover.click | {"subtract": is_subtracted}]
    PickState.selection_mask = selection
    world_matrix = hover.highlight.world_matrix
    PickState.selection_highlight = _create_highlight(PickState.session, selection, world_matrix, SELECTION_COLOR)


def _create_highlight(
    session: PickSession, mask: BoolArray, world_matrix: FloatArray, color: tuple[float, float, float]
) -> Highlight:
    triangles = session.surface.triangles.compress(mask.take(session.triangle_patches), 0)
    return Highlight(session.surface, triangles, world_matrix, color)
