"""Registration of the add-on's classes, properties, handlers, menu entry and command."""

import atexit
from contextlib import ExitStack
from typing import Any

import bpy
from bpy.app.handlers import persistent
from bpy.props import EnumProperty, PointerProperty, StringProperty
from bpy.types import Context

from . import cli, worker_client
from .instancing import override_tracking
from .operators import (
    blockout,
    correct,
    edit,
    files,
    infer,
    inspect,
    patterns,
    pick,
    regroup,
    retopology,
    setup,
    suggestions,
)
from .ui import (
    background,
    exploded_view,
    mesh_batches,
    overlay,
    panels,
    part_list,
    pattern_panel,
    pick_session,
    pick_tool,
    preferences,
    state,
    suggestion_preview,
    summary,
)
from .ui.properties import SceneProperties, get_part_label, set_part_name

_cleanup_stack = ExitStack()
# The bpy wheel crashes or hangs at exit if a script leaves the add-on registered.
atexit.register(_cleanup_stack.close)

CLASSES = (
    SceneProperties,
    preferences.ProgripPreferences,
    setup.PROGRIP_OT_check_setup,
    infer.PROGRIP_OT_find_parts,
    infer.PROGRIP_OT_run_again,
    infer.PROGRIP_OT_set_granularity,
    infer.PROGRIP_OT_find_copies,
    pick.FurtherClick,
    pick.PROGRIP_OT_pick_part,
    pick.PROGRIP_OT_prepare_picking,
    pick.PROGRIP_OT_toggle_pick_tool,
    pick.PROGRIP_OT_pick_hover,
    pick.PROGRIP_OT_pick_click,
    inspect.PROGRIP_OT_color_parts,
    inspect.PROGRIP_OT_show_source,
    inspect.PROGRIP_OT_select_part,
    inspect.PROGRIP_OT_explode,
    inspect.PROGRIP_OT_isolate,
    regroup.PROGRIP_OT_merge_parts,
    regroup.PROGRIP_OT_split_part,
    regroup.PROGRIP_OT_assign_faces,
    suggestions.PROGRIP_OT_show_near_miss,
    suggestions.PROGRIP_OT_link_near_miss,
    suggestions.PROGRIP_OT_reject_near_miss,
    correct.PROGRIP_OT_make_unique,
    correct.PROGRIP_OT_revert,
    correct.PROGRIP_OT_apply_mirror,
    correct.PROGRIP_OT_link_selected,
    correct.PROGRIP_OT_set_master,
    correct.PROGRIP_OT_dissolve,
    correct.PROGRIP_OT_pin_part,
    edit.PROGRIP_OT_replace_part,
    retopology.PROGRIP_OT_retopologize_part,
    edit.PROGRIP_OT_swap_shapes,
    edit.PROGRIP_OT_blend_shapes,
    edit.PROGRIP_OT_resize_part,
    edit.PROGRIP_OT_mesh_again,
    edit.PROGRIP_OT_join,
    edit.PROGRIP_OT_restore_source,
    blockout.PROGRIP_OT_block_out,
    patterns.PROGRIP_OT_find_patterns,
    patterns.PROGRIP_OT_edit_pattern,
    patterns.PROGRIP_OT_make_procedural,
    files.PROGRIP_OT_export,
    files.PROGRIP_OT_export_program,
    files.PROGRIP_OT_import_program,
    part_list.PROGRIP_UL_parts,
    panels.PROGRIP_MT_assign_faces,
    panels.PROGRIP_PT_run,
    panels.PROGRIP_PT_advanced,
    panels.PROGRIP_PT_parts,
    panels.PROGRIP_PT_suggestions,
    pattern_panel.PROGRIP_PT_patterns,
    panels.PROGRIP_PT_correct,
    panels.PROGRIP_PT_edit,
    panels.PROGRIP_PT_files,
)


@persistent
def _invalidate_caches(*_: Any) -> None:
    summary.clear_cache()
    pattern_panel.clear_cache()
    overlay.OverlayState.gpu_batches = None
    exploded_view.ExplodedViewState.batches = None
    suggestion_preview.SuggestionState.highlight = None


@persistent
def _reset_ui_state(*_: Any) -> None:
    _invalidate_caches()
    overlay.set_mode("none")
    suggestion_preview.SuggestionState.shown = None
    pick_session.end_session()
    mesh_batches.clear_cache()
    background.cancel_timers()


EVENTS_BY_HANDLER = {
    state.interrupt_job_on_undo: ("undo_pre", "redo_pre"),
    state.interrupt_job_on_load: ("load_pre",),
    _invalidate_caches: ("depsgraph_update_post", "frame_change_post", "undo_post", "redo_post"),
    _reset_ui_state: ("load_post",),
    mesh_batches.clear_cache: ("frame_change_post", "undo_post", "redo_post"),
    mesh_batches.clear_cache_on_change: ("depsgraph_update_post",),
    pick_session.end_session: ("undo_post", "redo_post"),
    pick_session.end_session_on_change: ("depsgraph_update_post",),
    override_tracking.track_edits: ("depsgraph_update_post",),
    override_tracking.reset_tracking: ("load_post", "undo_post", "redo_post"),
}

# In the order of drawing. The exploded view covers what precedes it.
DRAW_HANDLERS = (
    overlay.draw_overlay,
    pick_tool.draw_highlights,
    suggestion_preview.draw_preview,
    exploded_view.draw_exploded_view,
)


def _draw_import_menu_entry(menu: Any, context: Context) -> None:
    menu.layout.operator(files.PROGRIP_OT_import_program.bl_idname, text="ProGRIP Parts (.progrip)")


def register() -> None:
    """Register everything, pushing the inverse of each step onto the cleanup stack."""
    types: Any = bpy.types
    add_cleanup = _cleanup_stack.callback
    for cls in CLASSES:
        bpy.utils.register_class(cls)
        add_cleanup(bpy.utils.unregister_class, cls)

    types.Scene.progrip = PointerProperty(type=SceneProperties)
    add_cleanup(delattr, types.Scene, "progrip")
    types.Scene.progrip_pattern_keep = EnumProperty(**pattern_panel.KEEP_PROPERTY_OPTIONS)
    add_cleanup(delattr, types.Scene, "progrip_pattern_keep")
    types.Mesh.progrip_name = StringProperty(name="Part", get=get_part_label, set=set_part_name)
    add_cleanup(delattr, types.Mesh, "progrip_name")
    types.WindowManager.progrip_granularity = background.create_granularity_slider()
    add_cleanup(delattr, types.WindowManager, "progrip_granularity")

    for handler, events in EVENTS_BY_HANDLER.items():
        for event in events:
            handlers = getattr(bpy.app.handlers, event)
            handlers.append(handler)
            add_cleanup(handlers.remove, handler)

    types.TOPBAR_MT_file_import.append(_draw_import_menu_entry)
    add_cleanup(types.TOPBAR_MT_file_import.remove, _draw_import_menu_entry)
    for draw in DRAW_HANDLERS:
        draw_handle = types.SpaceView3D.draw_handler_add(draw, (), "WINDOW", "POST_VIEW")
        add_cleanup(types.SpaceView3D.draw_handler_remove, draw_handle, "WINDOW")
    bpy.utils.register_tool(pick_tool.PickPartTool, separator=True)
    add_cleanup(bpy.utils.unregister_tool, pick_tool.PickPartTool)
    command_handle = bpy.utils.register_cli_command("progrip", cli.main)
    add_cleanup(bpy.utils.unregister_cli_command, command_handle)
    add_cleanup(worker_client.stop)


def unregister() -> None:
    """Interrupt any running job, and undo `register` in reverse order."""
    if state.JobState.running_operator:
        state.JobState.running_operator.interrupt("ProGRIP was switched off")
    _reset_ui_state()
    _cleanup_stack.close()
