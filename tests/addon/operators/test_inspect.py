"""The overlay, the source toggle and the part list."""

import bpy
import pytest

from progrip_blender.storage import queries
from progrip_blender.ui import overlay
from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import (
    create_and_convert_box_model,
    get_instance_groups,
    get_last_result,
    ops,
    select_objects,
)

pytestmark = pytest.mark.slow


def test_part_list_on_click_and_rename_updates_all_instances():
    create_and_convert_box_model()
    boxes, (pyramid,) = get_instance_groups()
    select_objects(pyramid)
    bpy.context.scene.progrip.part = bpy.data.meshes.find(boxes[0].data.name)
    assert set(bpy.context.selected_objects) == set(boxes)
    boxes[0].data.progrip_name = "Leg"
    assert sorted(obj.name for obj in boxes) == ["Leg", "Leg.001", "Leg.002", "Leg.003", "Leg.004"]
    ops.select_part(part=pyramid.data.name)
    assert bpy.context.selected_objects == [pyramid]
    assert queries.compute_part_statistics(get_last_result())["Leg"].face_count == 7


def test_color_parts_in_each_mode_colors_instances_and_changes_nothing():
    create_and_convert_box_model(dent_depth=0.1, tolerance=2)
    before = models.capture_file_state()
    ops.colour(mode="parts")
    colors = [color for *_, color in overlay.iter_colored_meshes(bpy.context)]
    assert sorted(map(colors.count, set(colors))) == [1, 5]
    ops.colour(mode="error")
    max_red_values = sorted(color[:, 0].max() for *_, color in overlay.iter_colored_meshes(bpy.context))
    assert max_red_values[-1] == pytest.approx(overlay.ERROR_COLOR_RAMP[-1, 0])
    assert max_red_values[-2] < 0.1
    assert 0 < overlay.OverlayState.error_scale <= 0.1
    assert models.capture_file_state() == before


def test_show_source_toggled_keeps_only_one_side_in_the_scene(tmp_path):
    create_and_convert_box_model()
    get_instance_groups()[0][1].hide_set(True)
    before = models.capture_file_state()
    ops.show_source(source=True)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "shown.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "shown.blend"))
    assert [obj.name for obj in bpy.context.scene.objects] == ["Model"]
    assert not ops.make_unique.poll()
    with pytest.raises(RuntimeError, match="Use Run Again"):
        ops.infer()
    ops.show_source(source=False)
    assert models.capture_file_state() == before
    assert [obj.hide_get() for obj in get_instance_groups()[0]] == [False, True, False, False, False]
