"""Operators that correct wrong and missed links."""

from typing import Any

import numpy as np
from bpy.props import BoolProperty, StringProperty
from bpy.types import Context

from progrip_core.errors import ProgripError

from ..bpy_utils import transforms, view_layer
from ..bpy_utils.accessors import get_mesh
from ..editing import conversion, corrections, merge
from ..formatting import format_count
from ..progress import ProgressGenerator, run_to_completion
from ..storage import pins, queries
from ..ui import summary
from ..ui.widgets import format_length
from .base import UNDO_OPTIONS, UNSAVED_OPTIONS, ModalOperator
from .preconditions import InstanceOperator, PartsOperator, get_part_instances


class PROGRIP_OT_make_unique(InstanceOperator):
    """Unlink the selected copies. They keep their present shape, and no longer follow the others"""

    bl_idname = "progrip.make_unique"
    bl_label = "Make Unique"

    def run_blocking(self, context: Context) -> str:
        """Unlink the selected instances whose mesh has other users."""
        result, selected = self.get_selected_instances(context)
        linked = [obj for obj in selected if get_mesh(obj).users > 1]
        if not linked:
            raise ProgripError("Nothing selected is linked")
        corrections.make_instances_unique(context, result, linked)
        run_to_completion(conversion.update_patterns(context, result))
        return f"Unlinked {format_count(len(linked), 'copy', 'copies')}"


class PROGRIP_OT_revert(InstanceOperator, ModalOperator):
    """Unlink the selected copies, and give each the very faces that it had in the source"""

    bl_idname = "progrip.revert"
    bl_label = "Revert to Original"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Restore the source geometry of the selected instances."""
        result, selected = self.get_selected_instances(context)
        yield from corrections.revert_instances(context, result, selected)
        yield from conversion.update_patterns(context, result)
        return f"Reverted {format_count(len(selected), 'copy', 'copies')}"


class PROGRIP_OT_apply_mirror(InstanceOperator):
    """Give the selected mirrored copies a flipped mesh and a positive scale. They look the same"""

    bl_idname = "progrip.apply_mirror"
    bl_label = "Apply Mirror"

    def run_blocking(self, context: Context) -> str:
        """Apply the reflection of the selected instances whose local matrix has one."""
        result, selected = self.get_selected_instances(context)
        mirrored = [obj for obj in selected if transforms.is_reflection(np.array(obj.matrix_basis))]
        if not mirrored:
            raise ProgripError("No selected copy is mirrored")
        corrections.apply_mirror(context, result, mirrored)
        run_to_completion(conversion.update_patterns(context, result))
        return f"Applied the mirror of {format_count(len(mirrored), 'copy', 'copies')}"


class PROGRIP_OT_link_selected(InstanceOperator, ModalOperator):
    """Make the selected objects copies of the active one, each fitted to where it stands and keeping its look"""

    bl_idname = "progrip.link_selected"
    bl_label = "Link Selected"

    def run_steps(self, context: Any) -> ProgressGenerator[str]:
        """Link the selected instances, with the active object as their prototype."""
        result, selected = self.get_selected_instances(context)
        prototype = context.active_object
        if external_objects := {obj for obj in context.selected_objects if obj.type == "MESH"} - set(selected):
            raise ProgripError(f'"{external_objects.pop().name}" is not a part of "{result.name}"')
        unlinked = [obj for obj in selected if obj.data != prototype.data]
        if not unlinked:
            raise ProgripError("Select the objects to link, and last the one whose shape they should take")
        max_error = yield from corrections.link_instances(context, result, prototype, unlinked)
        yield from conversion.update_patterns(context, result)
        return f"Linked {format_count(len(unlinked), 'object')}, moved at most {format_length(context, max_error)}"


class PROGRIP_OT_set_master(InstanceOperator, ModalOperator):
    """Give all copies of this part the shape that the active copy had in the source. This replaces edits to the part"""

    bl_idname = "progrip.set_master"
    bl_label = "Use as Master"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Make the active instance its part's prototype."""
        result, prototype = self.get_active_instance(context)
        max_error = yield from corrections.set_prototype(context, result, prototype)
        yield from conversion.update_patterns(context, result)
        return f"The other copies now lie at most {format_length(context, max_error)} from the source"


class PROGRIP_OT_dissolve(InstanceOperator, ModalOperator):
    """Merge all copies of the active part into what they were cut from, or else into the remainder"""

    bl_idname = "progrip.dissolve"
    bl_label = "Dissolve Part"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Dissolve the active part, and select the objects that received it."""
        result, active_object = self.get_active_instance(context)
        part_name = active_object.data.name
        instances = queries.group_instances_by_mesh(result)[active_object.data]
        face_sets = [queries.get_instance_record(obj).faces for obj in instances]
        receivers = yield from merge.dissolve_part(context, result, active_object.data)
        pins.add_regions(result, "dissolved", face_sets)
        yield from conversion.update_patterns(context, result)
        view_layer.select_objects(context, receivers)
        return f'Dissolved "{part_name}"'


class PROGRIP_OT_pin_part(PartsOperator):
    """Keep this part as it is, with your edits, when you press Run Again or change the granularity"""

    bl_idname = "progrip.pin_part"
    bl_label = "Pin Part"
    bl_options = UNDO_OPTIONS

    # pyrefly: ignore[invalid-annotation]
    part: StringProperty(name="Part", description="Empty for the active object's", options=UNSAVED_OPTIONS)
    # pyrefly: ignore[invalid-annotation]
    pin: BoolProperty(name="Pin", description="Pin the part, or else release it", default=True, options=UNSAVED_OPTIONS)

    def run_blocking(self, context: Context) -> str:
        """Pin or unpin the mesh named `part`, or by default the active object's."""
        result = self.get_result(context)
        instances = get_part_instances(context, result, self.part)
        mesh_data = get_mesh(instances[0])
        if self.pin:
            pins.pin_instances(result, instances)
        else:
            pins.unpin_part(result, mesh_data)
        summary.clear_cache()
        return f'Run Again will {"keep" if self.pin else "replace"} "{mesh_data.name}"'
