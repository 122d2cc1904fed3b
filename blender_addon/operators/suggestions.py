"""Operators on the list of suggested links, which are the result's near misses."""

from typing import Any

import bpy
from bpy.props import StringProperty
from bpy.types import Collection, Context

from progrip_core.errors import ProgripError

from ..bpy_utils import view_layer
from ..editing import conversion, near_misses
from ..progress import ProgressGenerator
from ..ui import summary
from ..ui.selection import find_viewport
from ..ui.suggestion_preview import SuggestionState
from ..ui.widgets import format_length, request_redraw
from .base import HIDDEN_UNSAVED_OPTIONS, UNDO_OPTIONS, ModalOperator
from .preconditions import PartsOperator


class SuggestionOperator(PartsOperator):
    """An operator that acts on one near miss."""

    bl_options = UNDO_OPTIONS

    # pyrefly: ignore[invalid-annotation]
    key: StringProperty(name="Suggestion", description="Empty for the nearest", options=HIDDEN_UNSAVED_OPTIONS)

    def get_key(self, result: Collection) -> str:
        """Return `key`, or by default that of the near miss with the smallest error."""
        return self.key or next(iter(near_misses.get_unresolved_near_misses(result)), "")


class PROGRIP_OT_show_near_miss(SuggestionOperator):
    """Go to this suggestion, and draw over it the shape that it would take"""

    bl_idname = "progrip.show_near_miss"
    bl_label = "Show Suggestion"

    def run_blocking(self, context: Any) -> str:
        """Select and frame the objects that hold the near miss, and preview the link."""
        result = self.get_result(context)
        key = self.get_key(result)
        near_miss, mesh_data = near_misses.get_near_miss(result, key)
        if not (containers := near_misses.find_containers(result, near_miss)):
            raise ProgripError(f"The faces of the near miss with key={key!r} have been deleted")
        view_layer.select_objects(context, reversed(containers))
        SuggestionState.shown = (result.name, key)
        SuggestionState.highlight = None
        if viewport := find_viewport(context):
            with context.temp_override(**viewport):
                bpy.ops.view3d.view_selected()
        request_redraw(context, include_viewport=True)
        return f'It would become a copy of "{mesh_data.name}", and move up to {format_length(context, near_miss.error)}'


class PROGRIP_OT_link_near_miss(SuggestionOperator, ModalOperator):
    """Link this copy although it differs by more than the tolerance, or in some detail"""

    bl_idname = "progrip.link_near_miss"
    bl_label = "Accept Suggestion"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Link the near miss."""
        result = self.get_result(context)
        max_error = yield from near_misses.link_near_miss(context, result, self.get_key(result))
        yield from conversion.update_patterns(context, result)
        return f"Linked, moved at most {format_length(context, max_error)}"


class PROGRIP_OT_reject_near_miss(SuggestionOperator):
    """Leave this piece as it is, and do not suggest it again"""

    bl_idname = "progrip.reject_near_miss"
    bl_label = "Reject Suggestion"

    def run_blocking(self, context: Context) -> str:
        """Remove the near miss from the list."""
        result = self.get_result(context)
        near_misses.reject_near_miss(result, self.get_key(result))
        summary.clear_cache()
        request_redraw(context, include_viewport=True)
        return "Rejected the suggestion"
