"""The panels of the 3D viewport's sidebar tab."""

from operator import itemgetter
from typing import Any

from bpy.types import Collection, Menu, Object, Panel

from ..storage import queries, schema, source_view
from . import background, part_list, pick_tool, summary
from .exploded_view import DEFAULT_EXPLODE_AMOUNT
from .overlay import COLOR_MODES, OverlayState
from .state import JobState
from .suggestion_preview import SuggestionState
from .widgets import draw_operator_grid, draw_wrapped_label, format_length

MAX_NEAR_MISS_ROWS = 8  # Those with the smallest errors; resolving one reveals the next.
MAX_NOTE_COUNT = 3
RUN_BUTTON_SCALE = 1.5
SHAPE_LABEL_WIDTH_FRACTION = 0.22
ADVANCED_PROPERTY_NAMES = (
    "find",
    "uvs",
    "smallest_part",
    "stretch",
    "inside_out",
    "cap",
    "flip_mirrored",
    "points",
    "refine",
)
APPEARANCE_OVERRIDE_NOTE = (
    "Some copies keep their own UVs by a modifier. Blender's own glTF exporter needs Apply Modifiers for that."
)
BLOCKOUT_NOTE = "Coarse: a few primitives for the active mesh or part. Detail below 1/30 of its length is lost."
NEWER_SCHEMA_NOTE = "A result here is from a newer ProGRIP. Update the add-on"


class SidebarPanel(Panel):
    """Base class of the panels in the ProGRIP tab."""

    bl_space_type = "VIEW_3D"
    bl_region_type = "UI"
    bl_category = "ProGRIP"


class ResultPanel(SidebarPanel):
    """Base class of the panels that require a result."""

    @classmethod
    def poll(cls, context: Any) -> bool:
        """Return whether the scene has a readable result."""
        return bool(summary.get_active_result(context))


class PROGRIP_PT_run(SidebarPanel):
    """Main settings, and the button that starts a conversion."""

    bl_idname = "PROGRIP_PT_run"
    bl_label = "ProGRIP"

    def draw(self, context: Any) -> None:
        """Draw the settings, the run button or the progress bar, and any errors."""
        layout: Any = self.layout
        background.request_warm_up()
        result = summary.get_active_result(context)
        offers_rerun = bool(result) and _should_offer_rerun(result, context.selected_objects)
        self._draw_settings(layout, context.scene.progrip)
        if offers_rerun and context.mode == "OBJECT":
            layout.prop(context.window_manager, "progrip_granularity", slider=True)
        else:
            layout.prop(context.scene.progrip, "granularity", slider=True)
        self._draw_run_button(layout, offers_rerun)
        if context.mode == "OBJECT":
            self._draw_pick_button(context, layout)
        if context.mode == "EDIT_MESH":
            layout.operator("progrip.find_copies", icon="VIEWZOOM")
        if JobState.error_message:
            draw_wrapped_label(context, layout.box(), JobState.error_message, "ERROR")
        if len(summary.get_readable_results(context)) < len(schema.find_results(context.scene)):
            draw_wrapped_label(context, layout.box(), NEWER_SCHEMA_NOTE, "ERROR")

    def _draw_settings(self, layout: Any, properties: Any) -> None:
        column = layout.column()
        column.enabled = not JobState.running_operator
        split = column.split(factor=SHAPE_LABEL_WIDTH_FRACTION)
        split.label(text="Shape")
        split.row().prop(properties, "geometry", expand=True)
        if properties.geometry == "implicit":
            column.prop(properties, "part_faces")
        column.prop(properties, "link")
        row = column.row(align=True)
        row.active = properties.link
        if properties.automatic_tolerance:
            row.prop(properties, "automatic_tolerance", text="Automatic Tolerance")
        else:
            row.prop(properties, "automatic_tolerance", text="")
            row.prop(properties, "tolerance", slider=False)

    def _draw_run_button(self, layout: Any, offers_rerun: bool) -> None:
        row = layout.row()
        row.scale_y = RUN_BUTTON_SCALE
        if JobState.running_operator:
            row.progress(factor=JobState.progress.fraction, text=f"{JobState.progress.stage} (Esc cancels)")
        elif offers_rerun:
            row.operator("progrip.run_again", icon="FILE_REFRESH")
        else:
            row.operator("progrip.infer", icon="LINKED")

    def _draw_pick_button(self, context: Any, layout: Any) -> None:
        is_active = pick_tool.is_tool_active(context)
        layout.operator("progrip.toggle_pick_tool", icon="EYEDROPPER", depress=is_active)
        if is_active:
            column = layout.column(align=True)
            for line in pick_tool.get_usage_lines(context):
                draw_wrapped_label(context, column, line)


class PROGRIP_PT_advanced(SidebarPanel):
    """Less common conversion settings."""

    bl_idname = "PROGRIP_PT_advanced"
    bl_parent_id = PROGRIP_PT_run.bl_idname
    bl_label = "Advanced"
    bl_options = {"DEFAULT_CLOSED"}  # noqa: RUF012

    def draw(self, context: Any) -> None:
        """Draw one row per setting, and the buttons that add a block-out."""
        layout: Any = self.layout
        column = layout.column()
        column.enabled = not JobState.running_operator
        for name in ADVANCED_PROPERTY_NAMES:
            column.prop(context.scene.progrip, name)
        layout.separator()
        layout.label(text="Block Out")
        layout.row(align=True).operator_enum("progrip.block_out", "language")
        draw_wrapped_label(context, layout, BLOCKOUT_NOTE)


class PROGRIP_PT_parts(ResultPanel):
    """Summary and part list of the active result."""

    bl_idname = "PROGRIP_PT_parts"
    bl_label = "Parts"

    def draw(self, context: Any) -> None:
        """Draw the summary, the source toggle, the overlay modes, the part list and the notes."""
        layout: Any = self.layout
        result = summary.get_active_result(context)
        is_source_shown = source_view.is_source_shown(result)
        draw_wrapped_label(context, layout, summary.get_result_summary(context, result).text)
        if schema.get_source_objects(result):
            row = layout.row(align=True)
            row.operator("progrip.show_source", text="Source", depress=is_source_shown).source = True
            row.operator("progrip.show_source", text="Result", depress=not is_source_shown).source = False
        if is_source_shown:
            return

        row = layout.row(align=True)
        for mode, (label, _) in COLOR_MODES.items():
            row.operator("progrip.colour", text=label, depress=mode == OverlayState.mode).mode = mode
        if OverlayState.mode == "error":
            max_error = format_length(context, OverlayState.error_scale)
            draw_wrapped_label(context, layout, f"Blue: not moved. Red: {max_error}")
        self._draw_view_buttons(context, layout)
        part_list.draw_part_list(context, layout)
        for note in schema.read_notes(result)[:MAX_NOTE_COUNT]:
            draw_wrapped_label(context, layout, note, "INFO")

    def _draw_view_buttons(self, context: Any, layout: Any) -> None:
        column = layout.column(align=True)
        row = column.row(align=True)
        is_exploded = context.scene.progrip.explode > 0
        row.operator("progrip.explode", depress=is_exploded).amount = 0 if is_exploded else DEFAULT_EXPLODE_AMOUNT
        is_isolated = bool(getattr(context.space_data, "local_view", None))
        row.operator("progrip.isolate", depress=is_isolated).isolate = not is_isolated
        if is_exploded:
            column.prop(context.scene.progrip, "explode", text="Distance", slider=True)


class PROGRIP_PT_correct(ResultPanel):
    """Corrections of wrong and missed links."""

    bl_idname = "PROGRIP_PT_correct"
    bl_label = "Correct"

    def draw(self, context: Any) -> None:
        """Draw the operators that regroup faces, then those that change links."""
        layout: Any = self.layout
        column = layout.column(align=True)
        draw_operator_grid(column, "merge_parts", "split_part")
        row = column.row(align=True)
        row.operator("progrip.assign_faces")
        row.menu(PROGRIP_MT_assign_faces.bl_idname, text="", icon="DOWNARROW_HLT")
        draw_operator_grid(layout, "make_unique", "revert", "link_selected", "set_master", "apply_mirror", "dissolve")
        if context.mode != "EDIT_MESH":
            layout.operator("progrip.find_copies", icon="VIEWZOOM")


class PROGRIP_MT_assign_faces(Menu):
    """Choose the part that gets the selected faces."""

    bl_idname = "PROGRIP_MT_assign_faces"
    bl_label = "Assign Selected Faces To"

    def draw(self, context: Any) -> None:
        """Draw an entry for each part except the active one."""
        layout: Any = self.layout
        labels = summary.get_result_summary(context, summary.get_active_result(context)).part_labels
        for name, label in sorted(labels.items(), key=itemgetter(1)):
            if name != getattr(getattr(context.active_object, "data", None), "name", ""):
                layout.operator("progrip.assign_faces", text=label, translate=False).part = name


class PROGRIP_PT_suggestions(ResultPanel):
    """The links that failed the test, for the user to decide."""

    bl_idname = "PROGRIP_PT_suggestions"
    bl_label = "Suggested Links"

    @classmethod
    def poll(cls, context: Any) -> bool:
        """Return whether the active result has a suggestion."""
        result = summary.get_active_result(context)
        return bool(result and summary.get_result_summary(context, result).near_miss_labels)

    def draw(self, context: Any) -> None:
        """Draw a row for each suggestion, with buttons to look at it, to accept it and to reject it."""
        layout: Any = self.layout
        result = summary.get_active_result(context)
        labels = summary.get_result_summary(context, result).near_miss_labels
        column = layout.column(align=True)
        for key, label in list(labels.items())[:MAX_NEAR_MISS_ROWS]:
            row = column.row(align=True)
            is_shown = SuggestionState.shown == (result.name, key)
            row.operator("progrip.show_near_miss", text=label, translate=False, depress=is_shown).key = key
            row.operator("progrip.link_near_miss", text="", icon="CHECKMARK").key = key
            row.operator("progrip.reject_near_miss", text="", icon="X").key = key
        if len(labels) > MAX_NEAR_MISS_ROWS:
            layout.label(text=f"{len(labels) - MAX_NEAR_MISS_ROWS:,} more follow these")


class PROGRIP_PT_edit(ResultPanel):
    """Shape edits, and conversion back to a single mesh."""

    bl_idname = "PROGRIP_PT_edit"
    bl_label = "Edit"

    def draw(self, context: Any) -> None:
        """Draw the edit operators. Those that need latents appear only for implicit results."""
        layout: Any = self.layout
        draw_operator_grid(layout, "replace_part", "retopologize_part")
        if schema.get_result_record(summary.get_active_result(context))["decoder"]:
            draw_operator_grid(layout, "swap_shapes", "blend_shapes", "resize_part", "mesh_again")
        draw_operator_grid(layout, "join", "restore_source")


class PROGRIP_PT_files(SidebarPanel):
    """Import and export."""

    bl_idname = "PROGRIP_PT_files"
    bl_label = "Files"

    def draw(self, context: Any) -> None:
        """Draw the file operators."""
        layout: Any = self.layout
        layout.operator("progrip.export", text="Export glTF, FBX, USD or 3MF", icon="EXPORT")
        result = summary.get_active_result(context)
        if result and summary.get_result_summary(context, result).has_appearance_overrides:
            draw_wrapped_label(context, layout, APPEARANCE_OVERRIDE_NOTE, "INFO")
        draw_operator_grid(layout, "import_program", "export_program")


def _should_offer_rerun(result: Collection, selected_objects: list[Object]) -> bool:
    """Return whether `result` has sources, and the selection holds only those and generated objects."""
    sources = set(schema.get_source_objects(result))
    return bool(sources) and all(queries.is_generated_object(obj) or obj in sources for obj in selected_objects)
