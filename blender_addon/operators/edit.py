"""Operators that change a part's shape, or convert a result back to plain meshes."""

from dataclasses import replace
from typing import Any

import bpy
import numpy as np
from bpy.props import BoolProperty, FloatProperty, FloatVectorProperty, IntProperty, StringProperty
from bpy.types import Context, Event

from progrip_core.errors import ProgripError
from progrip_core.worker.tasks import Task

from ..bpy_utils import view_layer
from ..editing import implicit_parts, merge, reshape
from ..editing.implicit_parts import ImplicitPart
from ..formatting import format_count
from ..progress import ProgressGenerator, call_worker
from ..storage import queries, source_objects, source_view
from ..ui import summary
from ..ui.properties import PART_FACES_PROPERTY_OPTIONS, get_settings_and_options
from ..ui.selection import get_other_selected_object
from .base import UNDO_OPTIONS, UNSAVED_OPTIONS, ModalOperator
from .preconditions import InstanceOperator, PartsOperator, ResultOperator


class PROGRIP_OT_replace_part(InstanceOperator):
    """Give all copies of the active part the mesh of another object, fitted to their box. They keep their poses"""

    bl_idname = "progrip.replace_part"
    bl_label = "Replace Part"

    # pyrefly: ignore[invalid-annotation]
    donor: StringProperty(name="With", description="Any mesh, or a copy in another result", options=UNSAVED_OPTIONS)
    # pyrefly: ignore[invalid-annotation]
    keep_proportions: BoolProperty(name="Keep Proportions", description="Fit it inside the box without stretching it")

    def invoke(self, context: Any, event: Any) -> Any:
        """Ask for the replacement, unless the selection already identifies it."""
        if get_other_selected_object(context):
            return self.execute(context)
        return context.window_manager.invoke_props_dialog(self)

    def draw(self, context: Any) -> None:
        """Draw the dialog, with an object search field for `donor`."""
        layout: Any = self.layout
        layout.prop_search(self, "donor", context.scene, "objects")
        layout.prop(self, "keep_proportions")

    def run_blocking(self, context: Context) -> str:
        """Replace the active part with the object named `donor`, or by default the other selected object."""
        result, active_object = self.get_active_instance(context)
        replacement = bpy.data.objects.get(self.donor) if self.donor else get_other_selected_object(context)
        if not replacement or replacement.type != "MESH":
            raise ProgripError(f"Choose a mesh to replace the part with, got donor={self.donor!r}")
        reshape.replace_part(context, result, active_object, replacement, self.keep_proportions)
        self.donor = replacement.name  # For the redo panel.
        return f'Replaced "{active_object.data.name}" with "{replacement.name}"'


class ImplicitPartOperator(InstanceOperator, ModalOperator):
    """An operator that changes the scale or the latent of implicit parts, and remeshes them."""

    @classmethod
    def get_poll_error(cls, context: Any) -> str | None:
        """Require the active object to be an instance of an implicit part."""
        if error := super().get_poll_error(context):
            return error
        is_implicit = queries.is_implicit_part(summary.get_active_result(context), context.active_object.data)
        return None if is_implicit else "Only for parts that were made with Shape set to Rebuild"

    def prompt_user(self, context: Any, event: Event) -> Any:
        """Ask for the operator's properties."""
        return context.window_manager.invoke_props_dialog(self)

    def get_selected_part_pair(self, context: Context) -> tuple[ImplicitPart, ImplicitPart]:
        """Return the active part and the other selected part, which may belong to another result."""
        result, active_object = self.get_active_instance(context)
        other_object = get_other_selected_object(context)
        other_result = queries.find_owning_result(summary.get_readable_results(context), other_object)
        if not other_result:
            raise ProgripError("Select a copy of one other rebuilt part too")
        return ImplicitPart.from_instance(result, active_object), ImplicitPart.from_instance(other_result, other_object)

    def remesh_parts(self, context: Context, *parts: ImplicitPart) -> ProgressGenerator[None]:
        """Remesh `parts` with the scene's settings."""
        settings, _ = get_settings_and_options(context)
        return implicit_parts.remesh_implicit_parts(context, list(parts), settings)


class PROGRIP_OT_swap_shapes(ImplicitPartOperator):
    """Exchange the shapes of two selected rebuilt parts. Each keeps its box and its poses"""

    bl_idname = "progrip.swap_shapes"
    bl_label = "Swap Shapes"

    def prompt_user(self, context: Context, event: Event) -> Any:
        """Start without a dialog, since this operator has no properties."""
        return self.execute(context)

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Exchange the latents of the two selected parts."""
        first, second = self.get_selected_part_pair(context)
        yield from self.remesh_parts(
            context,
            first.replace_record(latent=second.record.latent),
            second.replace_record(latent=first.record.latent),
        )
        return "Swapped the two shapes"


class PROGRIP_OT_blend_shapes(ImplicitPartOperator):
    """Move the shape of the active rebuilt part towards that of the other selected one"""

    bl_idname = "progrip.blend_shapes"
    bl_label = "Blend Shapes"

    # pyrefly: ignore[invalid-annotation]
    share: FloatProperty(
        name="Amount", description="1 takes the other's shape", subtype="FACTOR", default=0.5, min=0, max=1
    )

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Interpolate the active part's latent toward the other part's, by the factor `share`."""
        part, target = self.get_selected_part_pair(context)
        implicit_parts.require_common_decoder([part, target])
        latent = yield from call_worker(
            "Blending", Task.INTERPOLATE_LATENTS, part.record.latent, target.record.latent, self.share
        )
        yield from self.remesh_parts(context, part.replace_record(latent=latent))
        return f"Blended by {self.share:.0%}"


class PROGRIP_OT_resize_part(ImplicitPartOperator):
    """Change the box of the active rebuilt part along its own axes. Its copies keep their scale"""

    bl_idname = "progrip.resize_part"
    bl_label = "Resize Part"

    # pyrefly: ignore[invalid-annotation]
    factors: FloatVectorProperty(
        name="Factor", description="Along each axis", subtype="XYZ", default=(1, 1, 1), min=0.01, max=100
    )

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Multiply the active part's half extents by `factors`."""
        result, active_object = self.get_active_instance(context)
        part = ImplicitPart.from_instance(result, active_object)
        yield from self.remesh_parts(context, part.replace_record(scale=part.record.scale * np.array(self.factors)))
        return f'Resized "{active_object.data.name}"'


class PROGRIP_OT_mesh_again(ImplicitPartOperator):
    """Make the selected rebuilt parts finer or coarser, without searching again"""

    bl_idname = "progrip.mesh_again"
    bl_label = "Mesh Again"

    # pyrefly: ignore[invalid-annotation]
    part_faces: IntProperty(**PART_FACES_PROPERTY_OPTIONS)

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Remesh each selected part with at most `part_faces` triangles."""
        result, selected = self.get_selected_instances(context)
        instance_by_mesh = {obj.data: obj for obj in selected}
        parts = [ImplicitPart.from_instance(result, obj) for obj in instance_by_mesh.values()]
        scene_settings, _ = get_settings_and_options(context)
        settings = replace(scene_settings, part_faces=self.part_faces)
        yield from implicit_parts.remesh_implicit_parts(context, parts, settings, keep_error=True)
        return f"Meshed {format_count(len(parts), 'part')} again"


class PROGRIP_OT_join(PartsOperator, ModalOperator):
    """Turn the result, with all your edits, back into one mesh"""

    bl_idname = "progrip.join"
    bl_label = "Join to One Mesh"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Join the active result, and select the joined object."""
        joined = yield from merge.join_result(context, self.get_result(context))
        view_layer.select_objects(context, [joined])
        return f'Joined into "{joined.name}"'


class PROGRIP_OT_restore_source(ResultOperator):
    """Delete the result, with any edits to it, and put back the objects that it was made from"""

    bl_idname = "progrip.restore_source"
    bl_label = "Restore Source"
    bl_options = UNDO_OPTIONS

    def invoke(self, context: Any, event: Any) -> Any:
        """Ask for confirmation."""
        return context.window_manager.invoke_confirm(self, event, message="The parts will be deleted, with any edits.")

    def run_blocking(self, context: Context) -> str:
        """Replace the active result with its source objects, and select them."""
        view_layer.ensure_object_mode(context)
        result = self.get_result(context)
        source_view.show_result(context, result)
        restored = source_objects.restore_sources(context, result)
        view_layer.select_objects(context, restored)
        return f"Restored {format_count(len(restored), 'object')}"
