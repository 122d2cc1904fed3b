"""The operator that gives a part a new mesh within a face budget."""

from typing import Any

from bpy.props import BoolProperty, IntProperty
from bpy.types import Context, Event

from ..editing import retopology
from ..progress import ProgressGenerator
from ..ui.widgets import format_length
from .base import ModalOperator
from .preconditions import InstanceOperator


class PROGRIP_OT_retopologize_part(InstanceOperator, ModalOperator):
    """Give all copies of the selected parts a lighter mesh, and bake each one's textures onto it"""

    bl_idname = "progrip.retopologize_part"
    bl_label = "Retopologize Part"

    # pyrefly: ignore[invalid-annotation]
    faces: IntProperty(
        name="Faces",
        description="The most faces in one part",
        default=500,
        min=retopology.MIN_FACE_COUNT,
        soft_max=20_000,
        max=1_000_000,
    )
    # pyrefly: ignore[invalid-annotation]
    quads: BoolProperty(name="Quads", description="Make even quads with QuadriFlow, instead of triangles")

    def prompt_user(self, context: Any, event: Event) -> Any:
        """Ask for the budget."""
        return context.window_manager.invoke_props_dialog(self)

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Remesh each selected part with at most `faces` faces."""
        result, selected = self.get_selected_instances(context)
        deviation = yield from retopology.retopologize_parts(context, result, selected, self.faces, self.quads)
        return f"Retopologized. The surface moved at most {format_length(context, deviation)}"
