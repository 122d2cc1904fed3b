"""Operators that run inference on meshes."""

from typing import Any

import numpy as np
from bpy.props import BoolProperty
from bpy.types import Collection, Context, Event, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import BoolArray, IntArray
from progrip_core.result import Result
from progrip_core.worker.tasks import Task

from ..bpy_utils import view_layer
from ..bpy_utils.mesh_arrays import read_property_array
from ..editing import conversion, ownership
from ..editing.picking import restrict_settings
from ..extraction.reader import collect_mesh_objects
from ..extraction.snapshot import SceneSnapshot
from ..progress import ProgressGenerator, call_worker
from ..storage import pins, queries, source_view
from ..ui import overlay, summary
from ..ui.properties import ConversionProperties, get_settings_and_options
from .base import UNSAVED_OPTIONS, ModalOperator
from .preconditions import ResultOperator


class PROGRIP_OT_find_parts(ConversionProperties, ModalOperator):
    """Rebuild the selected meshes, and those parented under them, as parts with every repeat linked"""

    bl_idname = "progrip.infer"
    bl_label = "Find Parts"

    @classmethod
    def get_poll_error(cls, context: Context) -> str | None:
        """Require a selection."""
        return None if context.selected_objects else "Select a mesh"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Convert the selected meshes and their descendants."""
        sources = collect_mesh_objects(context, context.selected_objects or ())
        if not sources:
            raise ProgripError("There is no mesh among the selected objects or their children")
        settings, options = get_settings_and_options(context, self)
        infer = conversion.create_inference_function(settings)
        result = yield from conversion.convert_objects(context, sources, infer, settings, options)
        return _select_and_summarize(context, result)


class ReconversionOperator(ConversionProperties, ResultOperator, ModalOperator):
    """An operator that replaces the active result with a new conversion of its source."""

    # pyrefly: ignore[invalid-annotation]
    keep_corrections: BoolProperty(
        name="Keep Corrections",
        description="Keep the parts that you picked, corrected or pinned. Turn this off to start over",
        default=True,
        options=UNSAVED_OPTIONS,
    )

    def prompt_user(self, context: Any, event: Event) -> Any:
        """Ask for confirmation if any edit would be lost."""
        settings, options = get_settings_and_options(context, self)
        result = self.get_result(context)
        try:
            losses = conversion.describe_reconversion_losses(context, result, settings, options, self.keep_corrections)
        except ProgripError as error:
            return self.report_failure(str(error))
        if not losses:
            return self.execute(context)
        message = f"This discards your {', '.join(losses)}. Pin a part in the list to keep it."
        return context.window_manager.invoke_confirm(self, event, message=message, confirm_text="Discard")

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Convert the active result's sources again."""
        settings, options = get_settings_and_options(context, self)
        result = self.get_result(context)
        result = yield from conversion.reconvert_result(context, result, settings, options, self.keep_corrections)
        return _select_and_summarize(context, result)


class PROGRIP_OT_run_again(ReconversionOperator):
    """Find parts in the source again, with the present settings. Pinned parts are kept, and edits to others are lost"""

    bl_idname = "progrip.run_again"
    bl_label = "Run Again"


class PROGRIP_OT_set_granularity(ReconversionOperator):
    """Divide the source into larger or smaller parts. Pinned parts are kept, and edits to others are lost"""

    bl_idname = "progrip.set_granularity"
    bl_label = "Change Granularity"

    def run_steps(self, context: Any) -> ProgressGenerator[str]:
        """Convert the sources again, and make `granularity` the scene's setting in the same undo step."""
        granularity = get_settings_and_options(context, self)[0].granularity
        message = yield from super().run_steps(context)
        context.scene.progrip.granularity = granularity
        return message


class PROGRIP_OT_find_copies(ConversionProperties, ModalOperator):
    """Link every place where the shape of the selected faces recurs"""

    bl_idname = "progrip.find_copies"
    bl_label = "Find Copies of Selection"

    @classmethod
    def get_poll_error(cls, context: Context) -> str | None:
        """Require mesh Edit Mode."""
        return None if context.mode == "EDIT_MESH" else "Select some faces in Edit Mode"

    def run_steps(self, context: Any) -> ProgressGenerator[str]:
        """Search for instances of the selected faces, and link them."""
        active_object = context.active_object
        object_name = active_object.name
        if not active_object.data.total_face_sel:
            raise ProgripError(f'No face of "{object_name}" is selected')
        view_layer.ensure_object_mode(context)
        selection_mask = read_property_array(active_object.data.polygons, "select", 1, np.bool_)[:, 0]
        settings, options = get_settings_and_options(context, self)
        settings = restrict_settings(settings)
        instance_count = 0

        def find_instances(snapshot: SceneSnapshot) -> ProgressGenerator[Result]:
            nonlocal instance_count
            faces = _map_selection_to_snapshot(snapshot, object_name, selection_mask)
            inferred = yield from call_worker(None, Task.FIND_SELECTION_INSTANCES, snapshot.source, faces, settings)
            instance_count = max(len(meshed_part.origins) for meshed_part in inferred.built)
            if instance_count == 1:
                raise ProgripError("That shape is nowhere else. A larger tolerance may find it")
            return inferred

        sources = _collect_search_objects(context)
        parent = queries.find_owning_result(summary.get_readable_results(context), active_object)
        first_part_index = queries.get_next_part_index(parent) if parent else 0
        result = yield from conversion.convert_objects(context, sources, find_instances, settings, options)
        found = [
            obj for obj in ownership.get_instances(result) if queries.get_instance_record(obj).part == first_part_index
        ]
        pins.pin_instances(result, found)
        # A source that must stay whole links fewer instances than were found.
        linked_counts = [part.instance_count for part in queries.compute_part_statistics(result).values()]
        return f"Linked {min(instance_count, max(linked_counts))} copies. {_select_and_summarize(context, result)}"


def _map_selection_to_snapshot(snapshot: SceneSnapshot, object_name: str, selection_mask: BoolArray) -> IntArray:
    """Convert a mask (F,) over one object's faces to face indices of the snapshot's combined mesh."""
    source_mesh = next(
        source_mesh
        for source_mesh in snapshot.source_meshes
        for placement in source_mesh.placements
        if placement.source_object.name == object_name and not placement.is_instance
    )
    if len(source_mesh.arrays.mesh.face_sizes) != len(selection_mask):
        raise ProgripError(
            f'The modifiers of "{object_name}" make other faces than those you selected. Apply them first'
        )
    return np.flatnonzero(selection_mask) + source_mesh.face_offset


def _collect_search_objects(context: Any) -> list[Object]:
    """Return the selected meshes or, inside a result, the active part's instances and every unlinked object."""
    active_object = context.active_object
    result = queries.find_owning_result(summary.get_readable_results(context), active_object)
    if not result or source_view.is_source_shown(result):
        selected_meshes = [obj for obj in context.selected_objects if obj.type == "MESH"]
        return list(dict.fromkeys([active_object, *selected_meshes]))
    return [
        obj
        for mesh_data, instances in queries.group_instances_by_mesh(result).items()
        if len(instances) == 1 or mesh_data == active_object.data
        for obj in instances
    ]


def _select_and_summarize(context: Context, result: Collection) -> str:
    """Select the part with the most instances, show the part colors, and return the result's summary text."""
    largest_group = max(queries.group_instances_by_mesh(result).values(), key=len, default=[])
    view_layer.select_objects(context, largest_group)
    overlay.set_mode("parts")
    summary.clear_cache()
    return summary.get_result_summary(context, result).text
