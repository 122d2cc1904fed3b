"""The script that window_driver.py runs in Blender: a generator advanced by a timer, so that the event loop runs."""

import importlib
import json
import subprocess
import sys
import time
import traceback
from pathlib import Path

import bpy
import numpy as np
from bpy_extras.view3d_utils import location_3d_to_region_2d, region_2d_to_origin_3d, region_2d_to_vector_3d
from mathutils import Euler, Vector

CONFIG = json.loads(sys.argv[-1])
ADDON = "bl_ext.user_default.progrip"
report = {"blender": bpy.app.version_string, "passed": [], "workers": []}
time_slices = []  # (CPU seconds, wall seconds, end time) of each call to a job's `modal`.


def import_addon_module(name):
    return importlib.import_module(f"{ADDON}.{name}")


def get_job_state():
    return import_addon_module("ui.state").JobState


def get_viewport_context():
    window = bpy.context.window_manager.windows[0]
    area = next(area for area in window.screen.areas if area.type == "VIEW_3D")
    return {
        "window": window,
        "area": area,
        "region": next(region for region in area.regions if region.type == "WINDOW"),
    }


def invoke_operator(operator, **properties):
    """Invoke `operator` as its button does."""
    with bpy.context.temp_override(**get_viewport_context()):
        return operator("INVOKE_DEFAULT", True, **properties)


def execute_operator(operator, **properties):
    with bpy.context.temp_override(**get_viewport_context()):
        return operator("EXEC_DEFAULT", True, **properties)


def press_key(name, position=None, **modifiers):
    area = get_viewport_context()["area"]
    window = get_viewport_context()["window"]
    x, y = position or (area.x + area.width // 3, area.y + area.height // 2)
    window.event_simulate("MOUSEMOVE", "NOTHING", x=x, y=y)
    yield
    for value in ("PRESS", "RELEASE"):
        window.event_simulate(name, value, x=x, y=y, **modifiers)
    yield
    yield


def wait_until(condition, timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition not met within timeout_seconds={timeout_seconds}"
        yield


def wait_for_job():
    yield from wait_until(lambda: not get_viewport_context()["window"].modal_operators)
    if worker := import_addon_module("worker_client").active_worker:
        report["workers"].append(worker.process.pid)


def save_screenshot(name):
    for _ in range(2):
        get_viewport_context()["area"].tag_redraw()
        yield
    area = get_viewport_context()["area"]
    height = get_viewport_context()["window"].height
    box = area.x, height - area.y - area.height, area.x + area.width, height - area.y
    screenshot_script = (
        f"import sys; from PIL import ImageGrab; ImageGrab.grab({box}).quantize(256, 2).save(sys.argv[1])"
    )
    subprocess.run(
        [CONFIG["driver"], "-c", screenshot_script, Path(CONFIG["output_directory"], f"{name}.png")], check=True
    )  # Blender's is black


def move_pointer(position):
    get_viewport_context()["window"].event_simulate("MOUSEMOVE", "NOTHING", x=position[0], y=position[1])
    yield
    yield


def find_pointer_position(objects):
    """Return the window coordinates of a pixel that shows one of `objects`, near the middle of what is seen of it."""
    context = get_viewport_context()
    region, view = context["region"], context["area"].spaces.active.region_3d
    depsgraph = bpy.context.evaluated_depsgraph_get()

    def is_showing(obj, pixel):
        ray = region_2d_to_origin_3d(region, view, pixel), region_2d_to_vector_3d(region, view, pixel)
        return bpy.context.scene.ray_cast(depsgraph, *ray)[4] == obj

    for obj in objects:
        faces = obj.data.polygons[:][:: 1 + len(obj.data.polygons) // 200]
        pixels = np.rint([location_3d_to_region_2d(region, view, obj.matrix_world @ face.center) for face in faces])
        offsets = ((1, 0), (-1, 0), (0, 1), (0, -1))
        pixels = [pixel for pixel in pixels if all(is_showing(obj, pixel + offset) for offset in offsets)]
        if pixels:
            middle = np.mean(pixels, axis=0)[0], np.quantile(pixels, 0.7, axis=0)[1]
            x, y = min(pixels, key=lambda pixel: np.linalg.norm((pixel - middle) * (3, 1)))
            return region.x + int(x), region.y + int(y)
    raise AssertionError("none of the objects is visible")


def scroll_sidebar(key):
    """Press PAGE_UP or PAGE_DOWN over the sidebar."""
    sidebar = next(region for region in get_viewport_context()["area"].regions if region.type == "UI")
    yield from press_key(key, (sidebar.x + 4, sidebar.y + sidebar.height // 2))


def get_active_result():
    return import_addon_module("ui.summary").get_active_result(bpy.context)


def capture_scene_state():
    """The names in the file, and each object's vertices."""
    vertices = {}
    for obj in (obj for obj in bpy.context.scene.objects if obj.type == "MESH"):
        vertices[obj.name] = np.empty(3 * len(obj.data.vertices), np.float32)
        obj.data.vertices.foreach_get("co", vertices[obj.name])
    names = [blocks.keys() for blocks in (bpy.data.objects, bpy.data.meshes, bpy.data.collections)]
    return names, {name: values.tobytes() for name, values in vertices.items()}


def instrument_modal_timing():
    operator_class = import_addon_module("operators.base").ModalOperator
    modal = operator_class.modal

    def timed_modal(self, context, event):
        start_time = time.thread_time(), time.monotonic()
        outcome = modal(self, context, event)
        time_slices.append((time.thread_time() - start_time[0], time.monotonic() - start_time[1], time.monotonic()))
        return outcome

    operator_class.modal = timed_modal


def install_addon():
    bpy.context.preferences.system.viewport_aa = "OFF"  # Xvfb renders on the CPU.
    yield from press_key("ESC")  # the splash screen
    execute_operator(
        bpy.ops.extensions.package_install_files, filepath=CONFIG["zip"], repo="user_default", enable_on_install=True
    )
    bpy.context.preferences.addons[ADDON].preferences.python = CONFIG["python"]
    instrument_modal_timing()
    invoke_operator(bpy.ops.progrip.check_setup)
    yield from wait_for_job()
    assert not get_job_state().error_message, get_job_state().error_message
    assert "torch" not in sys.modules

    bpy.data.batch_remove(bpy.data.objects[:])
    importer = bpy.ops.wm.obj_import if CONFIG["mesh"].endswith(".obj") else bpy.ops.import_scene.gltf
    execute_operator(importer, filepath=CONFIG["mesh"])
    bpy.context.view_layer.objects.active.name = Path(CONFIG["mesh"]).stem
    bpy.data.orphans_purge()
    report["triangles"] = len(bpy.context.view_layer.objects.active.data.loop_triangles)
    space = get_viewport_context()["area"].spaces.active
    space.show_region_ui, space.show_region_toolbar, space.show_gizmo = True, False, False
    space.overlay.show_cursor = space.overlay.show_text = space.overlay.show_object_origins = False
    space.region_3d.view_rotation = Euler((1.1, 0, 2.2)).to_quaternion()
    bpy.context.preferences.view.smooth_view = 0
    yield from press_key("HOME")
    view = space.region_3d  # The sidebar covers the right of the viewport.
    view.view_location += view.view_rotation @ Vector((0.12 * view.view_distance, 0, 0))
    sidebar = next(region for region in get_viewport_context()["area"].regions if region.type == "UI")
    sidebar.active_panel_category = "ProGRIP"
    execute_operator(bpy.ops.ed.undo_push)
    yield from save_screenshot("before")
    yield from wait_until(lambda: import_addon_module("ui.background").BackgroundState.is_warm_up_requested, 30)


def start_inference():
    """Start a run, and wait until the worker has it. The worker is cold, so the run lasts even on a small mesh."""
    import_addon_module("worker_client").stop()
    invoke_operator(bpy.ops.progrip.infer)
    yield from wait_until(lambda: get_job_state().progress.allows_user_edits)


def check_cancel():
    before = capture_scene_state()
    yield from start_inference()
    start_time = time.monotonic()
    get_viewport_context()["window"].event_simulate("ESC", "PRESS")
    yield from wait_for_job()
    report["seconds to cancel"] = round(time_slices[-1][2] - start_time, 3)
    assert "Cancelled" in get_job_state().error_message
    assert capture_scene_state() == before


def check_killed_worker():
    before = capture_scene_state()
    yield from start_inference()
    import_addon_module("worker_client").active_worker.process.kill()
    yield from wait_for_job()
    assert "worker process stopped" in get_job_state().error_message
    assert capture_scene_state() == before
    yield from press_key("ESC")  # the report


def check_undo_during_job():
    before = capture_scene_state()
    execute_operator(bpy.ops.ed.undo_push)  # a step that changes nothing, for the undo to revert
    yield from start_inference()
    yield from press_key("Z", ctrl=True)
    yield from wait_for_job()
    assert "undo" in get_job_state().error_message
    assert capture_scene_state() == before


def check_load_during_job():
    before = capture_scene_state()
    path = str(Path(bpy.app.tempdir, "saved.blend"))
    execute_operator(bpy.ops.wm.save_as_mainfile, filepath=path)
    yield from start_inference()
    bpy.ops.wm.open_mainfile(filepath=path)
    yield
    yield from wait_for_job()
    assert "another file" in get_job_state().error_message
    assert capture_scene_state() == before


def check_deleted_source():
    yield from start_inference()
    execute_operator(bpy.ops.object.delete)
    before = capture_scene_state()
    yield from wait_for_job()
    assert "deleted" in get_job_state().error_message
    assert capture_scene_state() == before
    yield from press_key("ESC")
    yield from press_key("Z", ctrl=True)


def check_inference():
    before = capture_scene_state()
    import_addon_module("worker_client").stop()
    for attempt in ("first", "second"):
        time_slices.clear()
        start_time = time.monotonic()
        invoke_operator(bpy.ops.progrip.infer)
        yield from wait_until(
            lambda: (
                get_job_state().progress.stage not in ("Starting", "Reading") or not get_job_state().running_operator
            )
        )
        report[f"seconds until the {attempt} run is under way"] = round(time.monotonic() - start_time, 2)
        if attempt == "first":
            yield from wait_until(
                lambda: get_job_state().progress.fraction > 0.3 or not get_job_state().running_operator
            )
            yield from save_screenshot("running")
        yield from wait_for_job()
        assert not get_job_state().error_message, get_job_state().error_message
        report[f"seconds for the {attempt} run"] = round(time.monotonic() - start_time, 1)
        report[f"longest block in the {attempt} run, CPU and clock"] = np.max(time_slices, axis=0)[:2].round(3).tolist()
        if attempt == "first":
            yield from press_key("Z", ctrl=True)
            assert capture_scene_state() == before
    assert len(bpy.context.selected_objects) > 1


def check_overlays():
    before = capture_scene_state()
    for mode in ("parts", "error", "none"):
        invoke_operator(bpy.ops.progrip.colour, mode=mode)
        yield from wait_for_job()
        assert import_addon_module("ui.overlay").OverlayState.mode == mode
        yield from save_screenshot(mode)
    assert capture_scene_state() == before


def check_views():
    before = capture_scene_state()
    invoke_operator(bpy.ops.progrip.explode)
    yield from save_screenshot("exploded")
    yield from press_key("Z", ctrl=True)
    assert bpy.context.scene.progrip.explode == 0

    space = get_viewport_context()["area"].spaces.active
    invoke_operator(bpy.ops.progrip.isolate)
    yield from save_screenshot("isolated")
    shown = {obj for obj in bpy.context.scene.objects if obj.visible_get(viewport=space)}
    assert shown == set(bpy.context.selected_objects)
    invoke_operator(bpy.ops.progrip.isolate, isolate=False)
    yield
    assert not space.local_view
    if import_addon_module("editing.near_misses").get_unresolved_near_misses(get_active_result()):
        part_name = bpy.context.view_layer.objects.active.data.name
        view = space.region_3d.view_location.copy(), space.region_3d.view_distance
        invoke_operator(bpy.ops.progrip.show_near_miss)
        yield from save_screenshot("suggestion")
        assert import_addon_module("ui.suggestion_preview").SuggestionState.highlight
        space.region_3d.view_location, space.region_3d.view_distance = view
        yield
        invoke_operator(bpy.ops.progrip.select_part, part=part_name)
    assert capture_scene_state() == before


def check_pattern():
    summaries = import_addon_module("ui.pattern_panel").get_pattern_summaries(get_active_result())
    row = max((entry for entry in summaries if entry.pattern.kind == "row"), key=lambda entry: entry.pattern.count)
    before = capture_scene_state()
    invoke_operator(bpy.ops.progrip.colour, mode="parts")
    yield from wait_for_job()
    invoke_operator(bpy.ops.progrip.edit_pattern, pattern=row.index, count=row.pattern.count + 4)
    added_count = len(bpy.data.objects) - len(before[0][0])
    assert added_count > 0
    assert added_count % 4 == 0
    yield from scroll_sidebar("PAGE_DOWN")
    yield from save_screenshot("pattern")
    yield from scroll_sidebar("PAGE_UP")
    yield from press_key("Z", ctrl=True)
    assert capture_scene_state() == before


def check_picking():
    state = import_addon_module("ui.pick_session").PickState
    invoke_operator(bpy.ops.progrip.select_part)
    position = find_pointer_position([bpy.context.view_layer.objects.active, *bpy.context.selected_objects])
    unlinked = [obj for obj in bpy.context.scene.objects if obj.type == "MESH" and obj.data.users == 1]
    other_position = find_pointer_position(sorted(unlinked, key=lambda obj: -len(obj.data.polygons)))
    execute_operator(bpy.ops.progrip.restore_source)
    invoke_operator(bpy.ops.progrip.toggle_pick_tool)
    before = capture_scene_state()

    def hover_after_first_pass(pointer):
        yield from move_pointer(pointer)
        yield from wait_for_job()
        yield from move_pointer((pointer[0] + 1, pointer[1]))
        assert state.hover, get_job_state().error_message

    yield from hover_after_first_pass(position)
    yield from save_screenshot("hover")
    triangle_count = len(state.hover.highlight.triangles)
    yield from press_key("WHEELUPMOUSE", position)
    assert state.hover.click["level"] == 1
    assert len(state.hover.highlight.triangles) > triangle_count
    yield from press_key("WHEELDOWNMOUSE", position)
    assert state.hover.click["level"] == 0

    yield from press_key("LEFTMOUSE", position, shift=True)
    selected_count = state.selection_mask.sum()
    yield from press_key("LEFTMOUSE", other_position, shift=True)
    assert state.selection_mask.sum() > selected_count
    yield from press_key("LEFTMOUSE", position, ctrl=True)
    assert [click["subtract"] for click in state.clicks] == [False, False, True]
    yield from save_screenshot("selection")
    yield from press_key("ESC", position)
    assert not state.clicks
    assert capture_scene_state() == before

    yield from press_key("LEFTMOUSE", position)
    yield from wait_for_job()
    assert len(bpy.context.selected_objects) > 1, get_job_state().error_message
    picked = capture_scene_state()
    yield from hover_after_first_pass(other_position)
    yield from save_screenshot("picked")
    yield from press_key("LEFTMOUSE", other_position, shift=True)
    yield from press_key("RET", other_position)
    yield from wait_for_job()
    assert capture_scene_state() != picked, get_job_state().error_message
    invoke_operator(bpy.ops.progrip.toggle_pick_tool)
    yield from press_key("Z", ctrl=True)
    assert capture_scene_state() == picked
    yield from press_key("Z", ctrl=True)
    assert capture_scene_state() == before
    yield from press_key("Z", ctrl=True, shift=True)
    assert capture_scene_state() == picked


def check_slider():
    before = capture_scene_state()
    picked_names = [obj.name for obj in bpy.context.selected_objects]
    result_uid = get_active_result().session_uid
    for value in (0.6, 0.7, 0.8):  # A drag runs once, when it rests.
        bpy.context.window_manager.progrip_granularity = value
        yield
    yield from wait_until(lambda: get_job_state().running_operator, 30)
    yield from wait_for_job()
    assert not get_job_state().error_message, get_job_state().error_message
    assert get_active_result().session_uid != result_uid
    assert abs(bpy.context.scene.progrip.granularity - 0.8) < 1e-6
    assert all(capture_scene_state()[1][name] == before[1][name] for name in picked_names)
    yield from save_screenshot("granularity")
    yield from press_key("Z", ctrl=True)
    assert capture_scene_state() == before
    assert bpy.context.window_manager.progrip_granularity == 0.5


def check_edit_and_undo():
    active = bpy.context.view_layer.objects.active
    before = capture_scene_state()
    names = [obj.name for obj in bpy.context.selected_objects]
    assert all(bpy.data.objects[name].data == active.data for name in names)
    yield from press_key("TAB")
    yield from press_key("A")
    execute_operator(bpy.ops.transform.shrink_fatten, value=0.2 * min(active.dimensions))
    yield from press_key("TAB")
    edited = capture_scene_state()
    assert {name for name, vertices in edited[1].items() if vertices != before[1][name]} == set(names)
    yield from save_screenshot("edited")
    for operator in (bpy.ops.progrip.make_unique, bpy.ops.progrip.set_master, bpy.ops.progrip.join):
        invoke_operator(operator)
        yield from wait_for_job()
        assert capture_scene_state() != edited
        yield from press_key("Z", ctrl=True)
        assert capture_scene_state() == edited
    invoke_operator(bpy.ops.progrip.run_again)  # which asks first, because of the edit
    yield
    yield
    assert not get_job_state().running_operator
    yield from save_screenshot("confirm")
    get_viewport_context()["window"].event_simulate("RET", "PRESS")
    yield from wait_until(lambda: get_job_state().running_operator, 30)
    yield from wait_for_job()
    assert capture_scene_state()[1] == before[1]


def run_session():
    try:
        fault_scenarios = (
            check_cancel,
            check_killed_worker,
            check_undo_during_job,
            check_load_during_job,
            check_deleted_source,
        )
        result_scenarios = (
            check_overlays,
            check_views,
            check_pattern,
            check_edit_and_undo,
            check_picking,
            check_slider,
        )
        yield from install_addon()
        for scenario in (*fault_scenarios, check_inference, *result_scenarios):
            if scenario.__name__ in (CONFIG["only"] or [scenario.__name__]):
                if scenario in result_scenarios and not get_active_result():
                    invoke_operator(bpy.ops.progrip.infer)
                    yield from wait_for_job()
                yield from scenario()
                report["passed"].append(scenario.__name__)
    except Exception:
        report["failure"] = traceback.format_exc()
        yield from save_screenshot("failure")
    Path(CONFIG["output_directory"], "report.json").write_text(json.dumps(report))
    bpy.context.preferences.view.use_save_prompt = False
    execute_operator(bpy.ops.wm.quit_blender)


STEPS = run_session()
bpy.app.timers.register(lambda: None if next(STEPS, "end") else 0.05, first_interval=1, persistent=True)
