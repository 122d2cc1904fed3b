"""Operators that change how a result is displayed or selected."""

from typing import Any

import bpy
from bpy.props import BoolProperty, EnumProperty, FloatProperty, StringProperty
from bpy.types import Context

from progrip_core.errors import ProgripError

from ..formatting import format_count
from ..progress import ProgressGenerator
from ..storage import source_view
from ..ui import overlay
from ..ui.exploded_view import DEFAULT_EXPLODE_AMOUNT
from ..ui.overlay import COLOR_MODES
from ..ui.selection import find_viewport, select_part_instances
from ..ui.widgets import format_length, request_redraw
from .base import NO_UNDO_OPTIONS, UNDO_OPTIONS, UNSAVED_OPTIONS, ModalOperator
from .preconditions import PartsOperator, ResultOperator, get_part_instances


class PROGRIP_OT_color_parts(PartsOperator, ModalOperator):
    """Set the viewport overlay's mode"""

    bl_idname = "progrip.colour"
    bl_label = "Color Parts"
    bl_options = NO_UNDO_OPTIONS  # The overlay modifies no datablock.

    # pyrefly: ignore[invalid-annotation]
    mode: EnumProperty(name="Color", items=[(mode, *texts) for mode, texts in COLOR_MODES.items()], default="parts")

    @classmethod
    def description(cls, context: Any, properties: Any) -> str:
        """Return the tooltip of the button's mode."""
        return COLOR_MODES[properties.mode][1]

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Switch to `mode`, first measuring the vertex errors if it displays them."""
        message = COLOR_MODES[self.mode][1]
        if self.mode == "error":
            max_error = yield from overlay.measure_vertex_errors(context, self.get_result(context))
            message = f"The furthest vertex lies {format_length(context, max_error)} from the source"
        else:
            overlay.set_mode(self.mode)
        request_redraw(context, include_viewport=True)
        return message


class PROGRIP_OT_show_source(ResultOperator):
    """Switch between the result and the mesh that it was made from. The other one is kept in the file"""

    bl_idname = "progrip.show_source"
    bl_label = "Switch Source and Result"
    bl_options = UNDO_OPTIONS

    # pyrefly: ignore[invalid-annotation]
    source: BoolProperty(name="Source", description="Show the source, or else the result", default=True)

    def run_blocking(self, context: Context) -> str:
        """Show the source or the result, according to `source`."""
        result = self.get_result(context)
        if self.source:
            source_view.show_source(context, result)
            return "Showing the source"
        source_view.show_result(context, result)
        return "Showing the result"


class PROGRIP_OT_select_part(PartsOperator):
    """Select all copies of a part"""

    bl_idname = "progrip.select_part"
    bl_label = "Select Copies"

    # pyrefly: ignore[invalid-annotation]
    part: StringProperty(name="Part", description="Empty for the active object's", options=UNSAVED_OPTIONS)

    def run_blocking(self, context: Context) -> str:
        """Select the instances of the mesh named `part`, or by default of the active object's mesh."""
        result = self.get_result(context)
        selected = select_part_instances(context, result, get_part_instances(context, result, self.part)[0].data)
        return f"Selected {format_count(len(selected), 'object')}"


class PROGRIP_OT_explode(PartsOperator):
    """Draw the parts pulled apart, to see the cuts and what is hidden. No object moves"""

    bl_idname = "progrip.explode"
    bl_label = "Explode"
    bl_options = UNDO_OPTIONS

    # pyrefly: ignore[invalid-annotation]
    amount: FloatProperty(
        name="Amount", description="0 ends the exploded view", default=DEFAULT_EXPLODE_AMOUNT, min=0, max=3
    )

    def run_blocking(self, context: Any) -> str:
        """Set the scene's `explode` property."""
        context.scene.progrip.explode = self.amount
        return "Showing the parts pulled apart" if self.amount else "Showing the parts in place"


class PROGRIP_OT_isolate(PartsOperator):
    """Show only the copies of one part, in Local View. Click a row to switch parts, and this again to see all"""

    bl_idname = "progrip.isolate"
    bl_label = "Isolate"
    bl_options = UNDO_OPTIONS

    # pyrefly: ignore[invalid-annotation]
    part: StringProperty(name="Part", description="Empty for the active object's", options=UNSAVED_OPTIONS)
    # pyrefly: ignore[invalid-annotation]
    isolate: BoolProperty(name="Isolate", description="Or else show all again", default=True, options=UNSAVED_OPTIONS)

    def run_blocking(self, context: Any) -> str:
        """Enter Local View with the instances of `part`, or leave it."""
        if not (viewport := find_viewport(context)):
            raise ProgripError("There is no 3D viewport to isolate a part in")
        if self.isolate:
            result = self.get_result(context)
            select_part_instances(context, result, get_part_instances(context, result, self.part)[0].data)
        if bool(viewport["area"].spaces.active.local_view) != self.isolate:
            with context.temp_override(**viewport):
                bpy.ops.view3d.localview(frame_selected=False)
        return "Showing one part" if self.isolate else "Showing all objects"
