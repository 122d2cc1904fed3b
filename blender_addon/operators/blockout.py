"""The operator that approximates a mesh or one part with a few primitives."""

from typing import Any

from bpy.props import EnumProperty
from bpy.types import Context

from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task

from .. import preferences
from ..editing import blockout
from ..progress import ProgressGenerator, call_worker
from .base import ModalOperator

LANGUAGE_ITEMS = (
    ("csg3d", "Booleans", "Up to 12 boxes and ellipsoids, with live Boolean modifiers"),
    ("shapeassembly", "Cuboids", "Up to 12 cuboids, with their mirrored and repeated copies linked"),
)


class PROGRIP_OT_block_out(ModalOperator):
    """Add a coarse approximation of the active mesh or part, made of a few primitives. The mesh is not changed"""

    bl_idname = "progrip.block_out"
    bl_label = "Block Out"

    # pyrefly: ignore[invalid-annotation]
    language: EnumProperty(name="Language", items=LANGUAGE_ITEMS)

    @classmethod
    def get_poll_error(cls, context: Any) -> str | None:
        """Require Object Mode and an active mesh object."""
        if context.mode != "OBJECT":
            return "Switch to Object Mode first"
        return None if context.active_object and context.active_object.type == "MESH" else "Select a mesh or a part"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Fit a program in the worker, build it, and select the result."""
        any_context: Any = context
        name = any_context.active_object.name
        mesh, frame = blockout.read_upright_mesh(context, any_context.active_object)
        # The weights in the preferences are those of ProGRIP's own network.
        settings = Settings(device=preferences.get_network_settings().device)
        fitted = yield from call_worker("Fitting primitives", Task.FIT_MESH_PROGRAM, mesh, self.language, settings)
        objects = blockout.build_blockout(context, fitted, name, frame)
        for obj in any_context.selected_objects:
            obj.select_set(False)
        for obj in objects:
            obj.select_set(True)
        any_context.view_layer.objects.active = objects[0]
        return (
            f"Added a coarse block-out. It overlaps the shape with an IoU of {fitted.score:.2f}, on 32 x 32 x 32 voxels"
        )
