"""The Pick Part tool of the 3D viewport's toolbar."""

from typing import Any

import bpy
from bpy.types import WorkSpaceTool

from .pick_session import PickState
from .state import JobState

USAGE_LINES = (
    "Click: cut out the highlighted part",
    "Wheel: smaller or larger",
    "Shift, Ctrl + click: add, subtract",
)
SELECTION_USAGE_LINES = ("Click or Enter: cut out the selection", "Shift, Ctrl + click: add, subtract", "Esc: clear it")


class PickPartTool(WorkSpaceTool):
    """Binds the pointer, the wheel, Enter and Esc to the operators of `operators.pick`."""

    bl_space_type = "VIEW_3D"
    bl_context_mode = "OBJECT"
    bl_idname = "progrip.pick_tool"
    bl_label = "Pick Part"
    bl_description = "Click a part of a mesh to cut it out and link its copies"
    bl_icon = "ops.paint.weight_sample"
    bl_cursor = "EYEDROPPER"
    bl_keymap = (
        ("progrip.pick_hover", {"type": "MOUSEMOVE", "value": "ANY", "any": True}, None),
        ("progrip.pick_hover", {"type": "WHEELUPMOUSE", "value": "PRESS", "any": True}, {"properties": [("step", 1)]}),
        (
            "progrip.pick_hover",
            {"type": "WHEELDOWNMOUSE", "value": "PRESS", "any": True},
            {"properties": [("step", -1)]},
        ),
        ("progrip.pick_click", {"type": "LEFTMOUSE", "value": "PRESS"}, None),
        ("progrip.pick_click", {"type": "LEFTMOUSE", "value": "PRESS", "shift": True}, None),
        ("progrip.pick_click", {"type": "LEFTMOUSE", "value": "PRESS", "ctrl": True}, None),
        ("progrip.pick_click", {"type": "RET", "value": "PRESS"}, None),
        ("progrip.pick_click", {"type": "ESC", "value": "PRESS"}, None),
    )


def is_tool_active(context: Any) -> bool:
    """Return whether Pick Part is the workspace's tool."""
    tool = context.mode == "OBJECT" and context.workspace and context.workspace.tools.from_space_view3d_mode("OBJECT")
    return bool(tool) and tool.idname == PickPartTool.bl_idname


def get_usage_lines(context: Any) -> tuple[str, ...]:
    """Return what the tool's events do at present."""
    if context.scene.progrip.explode:
        return ("Turn Explode off to pick a part",)
    return SELECTION_USAGE_LINES if PickState.clicks else USAGE_LINES


def draw_highlights() -> None:
    """Draw the selection and the hovered mask. This is a POST_VIEW draw handler of the 3D viewport."""
    context: Any = bpy.context
    if not PickState.session or context.scene.progrip.explode or not is_tool_active(context):
        return
    if PickState.hover and not JobState.running_operator:
        PickState.hover.highlight.draw(context)
    if PickState.selection_highlight:
        PickState.selection_highlight.draw(context)
