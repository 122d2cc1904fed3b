"""Pick Part: the operator that cuts a part out, and those that the viewport tool binds to its events."""

from typing import Any

import bpy
import numpy as np
from bpy.props import BoolProperty, CollectionProperty, FloatVectorProperty, IntProperty, StringProperty
from bpy.types import Context, Object, PropertyGroup
from mathutils import Vector

from progrip_core.errors import ProgripError

from ..bpy_utils import view_layer
from ..editing import conversion, ownership, picking
from ..formatting import format_count
from ..progress import ProgressGenerator
from ..storage import queries
from ..ui import overlay, pick_session, pick_tool, summary
from ..ui.pick_session import PickState
from ..ui.properties import get_settings_and_options
from ..ui.state import JobState
from ..ui.widgets import request_redraw
from .base import NO_UNDO_OPTIONS, UNSAVED_OPTIONS, BlockingOperator, ModalOperator

INTERNAL_OPTIONS: Any = {"INTERNAL"}


class ClickProperties:
    """Mixin that declares one click."""

    # pyrefly: ignore[invalid-annotation]
    location: FloatVectorProperty(
        name="Location", description="A point on the part, in world space", subtype="XYZ", options=UNSAVED_OPTIONS
    )
    # pyrefly: ignore[invalid-annotation]
    level: IntProperty(
        name="Level",
        description="0 is the likeliest part, -1 the next smaller, 1 the next larger",
        options=UNSAVED_OPTIONS,
    )
    # pyrefly: ignore[invalid-annotation]
    object: StringProperty(
        name="Object",
        description="The object that was clicked. Empty for the active one, or the nearest of its result",
        options=UNSAVED_OPTIONS,
    )


class FurtherClick(ClickProperties, PropertyGroup):
    """A click that changes the selection of the first."""

    # pyrefly: ignore[invalid-annotation]
    subtract: BoolProperty(name="Subtract", description="Remove this mask from the selection, instead of adding it")


class PROGRIP_OT_pick_part(ClickProperties, ModalOperator):
    """Cut out the part at a point of the surface, and link its copies"""

    bl_idname = "progrip.pick_part"
    bl_label = "Cut Out Part"
    bl_options = ModalOperator.bl_options | INTERNAL_OPTIONS  # The search menu could not give it a location.

    # pyrefly: ignore[invalid-annotation]
    clicks: CollectionProperty(type=FurtherClick, name="Further Clicks", options=UNSAVED_OPTIONS)

    @classmethod
    def get_poll_error(cls, context: Context) -> str | None:
        """Require Object Mode."""
        return None if context.mode == "OBJECT" else "Leave Edit Mode first"

    def run_steps(self, context: Any) -> ProgressGenerator[str]:
        """Cut out what the clicks select, and select its instances."""
        context.view_layer.update()
        clicks = [
            _read_click(context, self, False),
            *(_read_click(context, each, each.subtract) for each in self.clicks),
        ]
        instances = yield from picking.pick_part(context, clicks, *get_settings_and_options(context))
        if not instances:
            return "Nothing was cut out. The notes of the result say why"
        result: Any = picking.find_result(context, instances[0])
        yield from conversion.update_patterns(context, result)
        view_layer.select_objects(context, instances)
        overlay.set_mode("parts")
        summary.clear_cache()
        pick_session.clear_selection()
        if len(instances) == 1:
            return "Cut the part out. No other copy of it was found"
        return f"Cut out and linked {format_count(len(instances), 'copy', 'copies')}"


class PROGRIP_OT_prepare_picking(ModalOperator):
    """Run the network over an object once, so that Pick Part can follow the pointer"""

    bl_idname = "progrip.prepare_picking"
    bl_label = "Prepare Picking"
    bl_options = NO_UNDO_OPTIONS | INTERNAL_OPTIONS

    # pyrefly: ignore[invalid-annotation]
    object: StringProperty(name="Object", description="A mesh, or an instance of a result", options=UNSAVED_OPTIONS)

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Start a session on the surface of `object`."""
        PickState.declined_name = self.object  # Unless this finishes, hovering does not start it again.
        yield from pick_session.start_session(
            context, _get_mesh_object(self.object), get_settings_and_options(context)[0]
        )
        PickState.declined_name = ""
        return "Point at a part"


class PROGRIP_OT_toggle_pick_tool(BlockingOperator):
    """Point at a mesh to highlight a part, and click to cut it out and link its copies. Press this again to stop"""

    bl_idname = "progrip.toggle_pick_tool"
    bl_label = "Pick Part"
    bl_options = NO_UNDO_OPTIONS

    @classmethod
    def get_poll_error(cls, context: Any) -> str | None:
        """Require a 3D viewport in Object Mode."""
        is_in_viewport = context.area and context.area.type == "VIEW_3D"
        return None if is_in_viewport and context.mode == "OBJECT" else "Only in a 3D viewport, in Object Mode"

    def run_blocking(self, context: Context) -> str:
        """Switch between the Pick Part tool and Select Box."""
        was_active = pick_tool.is_tool_active(context)
        pick_session.clear_selection()
        PickState.declined_name = ""
        bpy.ops.wm.tool_set_by_id(name="builtin.select_box" if was_active else pick_tool.PickPartTool.bl_idname)
        request_redraw(context, include_viewport=True)
        return "Stopped picking" if was_active else "Point at a part"


class ToolOperator(BlockingOperator):
    """An operator that handles one event of the Pick Part tool."""

    bl_options = INTERNAL_OPTIONS

    @classmethod
    def poll(cls, context: Any) -> bool:
        """Require a viewport that draws the objects where they are."""
        is_idle = not JobState.running_operator and not context.scene.progrip.explode
        return is_idle and context.mode == "OBJECT" and context.region_data is not None

    def invoke(self, context: Any, event: Any) -> Any:
        """Call `handle_event`, and let the event through if that does not consume it."""
        try:
            is_consumed = self.handle_event(context, event)
        except ProgripError as error:
            pick_session.end_session()
            return self.report_failure(str(error))
        return {"FINISHED"} if is_consumed else {"PASS_THROUGH"}

    def handle_event(self, context: Any, event: Any) -> bool:
        """React to `event`, and return whether it was consumed."""
        raise NotImplementedError


class PROGRIP_OT_pick_hover(ToolOperator):
    """Highlight the part under the pointer, or step to its next smaller or larger mask"""

    bl_idname = "progrip.pick_hover"
    bl_label = "Smaller or Larger"

    # pyrefly: ignore[invalid-annotation]
    step: IntProperty(name="Step", description="The change of the mask's level", options=UNSAVED_OPTIONS)

    def handle_event(self, context: Any, event: Any) -> bool:
        """Update the highlight. The first time that the pointer is on the selected model, make the first pass."""
        hit = pick_session.cast_pointer_ray(context, event)
        if hit and not pick_session.covers_object(context, hit[0]):
            if not pick_session.is_session_valid() and _is_chosen_model(context, hit[0]):
                bpy.ops.progrip.prepare_picking("INVOKE_DEFAULT", object=hit[0].name)  # pyrefly: ignore[missing-attribute]
            hit = None
        pick_session.update_hover(context, hit, self.step)
        return bool(hit and self.step)  # Beside the model, the wheel zooms.


class PROGRIP_OT_pick_click(ToolOperator):
    """Cut out what is highlighted. With Shift, add it to a selection, and with Ctrl, subtract it"""

    bl_idname = "progrip.pick_click"
    bl_label = "Cut Out"

    def handle_event(self, context: Any, event: Any) -> bool:
        """Change the selection, or start the operator that cuts it out."""
        operators: Any = bpy.ops.progrip  # pyrefly: ignore[missing-attribute]
        if event.type == "ESC":
            had_selection = bool(PickState.clicks)
            pick_session.clear_selection()
            context.area.tag_redraw()
            return had_selection
        if event.type == "LEFTMOUSE" and (event.shift or event.ctrl or not PickState.clicks):
            if not (hit := pick_session.cast_pointer_ray(context, event)):
                return False
            if not pick_session.covers_object(context, hit[0]):
                operators.prepare_picking("INVOKE_DEFAULT", object=hit[0].name)
                return True
            pick_session.update_hover(context, hit, 0)
            pick_session.add_hover_to_selection(is_subtracted=event.ctrl)
            if event.shift or event.ctrl:
                return True
        if not PickState.clicks:
            return False
        first, *others = PickState.clicks
        pick_session.clear_selection()
        further = [{"name": "", **click} for click in others]
        # The second argument lets the nested operator push its undo step.
        operators.pick_part(
            "INVOKE_DEFAULT",
            True,
            object=first["object"],
            location=first["location"],
            level=first["level"],
            clicks=further,
        )
        return True


def _is_chosen_model(context: Context, obj: Object) -> bool:
    """Return whether `obj` is selected or in the active result, and its first pass was not canceled or refused."""
    is_in_active_result = (result := picking.find_result(context, obj)) and result == summary.get_active_result(context)
    declined = bpy.data.objects.get(PickState.declined_name)
    if declined and (declined == obj or (result and result == picking.find_result(context, declined))):
        return False
    return bool(obj.select_get() or is_in_active_result)


def _get_mesh_object(name: str) -> Object:
    obj = bpy.data.objects.get(name)
    if not obj or obj.type != "MESH":
        raise ProgripError(f"Choose a mesh to pick a part on, got object={name!r}")
    return obj


def _read_click(context: Any, properties: Any, is_subtracted: bool) -> picking.Click:
    location: Any = Vector(properties.location)
    if not np.isfinite(location).all():
        raise ProgripError(f"location must be finite, got {tuple(location)}")
    obj = _get_mesh_object(properties.object or getattr(context.active_object, "name", ""))
    result = picking.find_result(context, obj)
    if not properties.object and result and queries.is_generated_object(obj):
        instances = [each for each in ownership.get_instances(result) if each.visible_get()]
        obj = min(instances, key=lambda each: _measure_distance(each, location), default=obj)
    return picking.Click(obj, np.array(location, np.float64), properties.level, is_subtracted)


def _measure_distance(obj: Object, location: Vector) -> float:
    is_found, point, _, _ = obj.closest_point_on_mesh(obj.matrix_world.inverted_safe() @ location)
    return (obj.matrix_world @ point - location).length if is_found else np.inf
