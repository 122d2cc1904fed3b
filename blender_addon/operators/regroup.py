"""Operators that change which faces belong to which part."""

from typing import Any

import numpy as np
from bpy.props import StringProperty
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import BoolArray

from ..bpy_utils import view_layer
from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.mesh_arrays import read_property_array
from ..editing import borders, conversion, part_merge
from ..formatting import format_count
from ..progress import ProgressGenerator
from ..storage import queries
from ..ui import summary
from .base import UNSAVED_OPTIONS, ModalOperator
from .preconditions import InstanceOperator


class PROGRIP_OT_merge_parts(InstanceOperator, ModalOperator):
    """Make one part of the selected copies, and of all other copies that meet in the same way"""

    bl_idname = "progrip.merge_parts"
    bl_label = "Merge Parts"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Merge the parts of the selected instances, and select the merged objects."""
        result, selected = self.get_selected_instances(context)
        merged = yield from part_merge.merge_parts(context, result, selected)
        yield from conversion.update_patterns(context, result)
        view_layer.select_objects(context, merged)
        mesh_count = format_count(len({obj.data for obj in merged}), "part")
        return f"Merged into {format_count(len(merged), 'object')} of {mesh_count}"


class FaceSelectionOperator(InstanceOperator, ModalOperator):
    """An operator that acts on the faces of an instance that are selected in Edit Mode."""

    @classmethod
    def get_poll_error(cls, context: Any) -> str | None:
        """Require Edit Mode on an instance."""
        if context.mode != "EDIT_MESH" or not queries.is_generated_object(context.active_object):
            return "Select some faces of a part in Edit Mode"
        return None if summary.get_active_result(context) else "This object is in no result"

    def read_face_selection(self, context: Any) -> tuple[Collection, Object, BoolArray]:
        """Leave Edit Mode, and return the active result, the active instance and its (F,) selected faces."""
        if not context.active_object.data.total_face_sel:
            raise ProgripError(f'No face of "{context.active_object.name}" is selected')
        view_layer.ensure_object_mode(context)
        result, active_object = self.get_active_instance(context)
        return result, active_object, read_property_array(active_object.data.polygons, "select", 1, np.bool_)[:, 0]


class PROGRIP_OT_split_part(FaceSelectionOperator):
    """Make the selected faces a part of their own, in every copy"""

    bl_idname = "progrip.split_part"
    bl_label = "Split Part"

    def run_steps(self, context: Any) -> ProgressGenerator[str]:
        """Split the active part, and select the new instances."""
        result, active_object, is_selected = self.read_face_selection(context)
        instances = yield from borders.split_part(
            context, result, active_object, is_selected, context.scene.progrip.cap
        )
        yield from conversion.update_patterns(context, result)
        view_layer.select_objects(context, instances)
        return f'Split off "{get_mesh(instances[0]).name}" in {format_count(len(instances), "copy", "copies")}'


class PROGRIP_OT_assign_faces(FaceSelectionOperator):
    """Move a border: give the selected faces to another part, at every copy"""

    bl_idname = "progrip.assign_faces"
    bl_label = "Assign Selected Faces"

    # pyrefly: ignore[invalid-annotation]
    part: StringProperty(name="Part", description="Empty for the one beside the selection", options=UNSAVED_OPTIONS)

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Assign the faces to the mesh named `part`, and select the instances that gained faces."""
        result, active_object, is_selected = self.read_face_selection(context)
        instances = yield from borders.assign_faces(context, result, active_object, is_selected, self.part)
        yield from conversion.update_patterns(context, result)
        view_layer.select_objects(context, instances)
        return f'Assigned the faces to "{get_mesh(instances[0]).name}" in {format_count(len(instances), "object")}'
