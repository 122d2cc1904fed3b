"""The part list, the exploded view, Isolate and the work that the panel starts."""

from types import SimpleNamespace

import bpy
import numpy as np
import pytest
from mathutils import Euler, Matrix

from progrip_blender import worker_client
from progrip_blender.ui import background, exploded_view, overlay, summary
from progrip_blender.ui.selection import find_viewport, sort_by_visibility
from tests.fixtures import pattern_models
from tests.fixtures.ui_models import get_instance_groups, get_last_result, get_world_vertices, ops

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("addon", "scene")]


def convert_fence(**settings):
    pattern_models.create_object(pattern_models.create_fence(5), "dsample_1 fence")
    ops.infer(find="loose", **settings)


def read_world_matrices():
    bpy.context.view_layer.update()
    return {obj.name: obj.matrix_world.copy() for obj in bpy.context.scene.objects}


def test_part_list_after_a_run_has_own_names_and_a_color_for_each_unlinked_part():
    convert_fence(link=False)
    assert overlay.OverlayState.mode == "parts"
    result_summary = summary.get_result_summary(bpy.context, get_last_result())
    assert len(set(result_summary.part_colors.values())) == len(set(result_summary.part_labels.values())) == 16
    assert all(name == f"dsample_1 fence {bpy.data.meshes[name].progrip_name}" for name in result_summary.part_labels)


def test_explode_spreads_the_drawn_instances_and_moves_no_object():
    convert_fence()
    before = read_world_matrices()
    ops.explode(amount=1)
    assert bpy.context.scene.progrip.explode == 1
    offsets = np.array([instance.offset for instance in exploded_view.compute_exploded_instances(bpy.context)])
    assert len(offsets) == 16
    np.testing.assert_allclose(offsets[:, 0].max(), 0.5, atol=1e-5)
    assert read_world_matrices() == before


def test_isolate_shows_one_part_follows_the_list_and_ends():
    convert_fence()
    bolts, pickets, _ = get_instance_groups()
    before = read_world_matrices()
    space = find_viewport(bpy.context)["area"].spaces.active

    def get_shown_objects():
        bpy.context.view_layer.update()
        return {obj for obj in bpy.context.scene.objects if obj.type == "MESH" and obj.visible_get(viewport=space)}

    ops.isolate(part=pickets[0].data.name)
    assert get_shown_objects() == set(pickets)
    ops.select_part(part=bolts[0].data.name)
    assert get_shown_objects() == set(bolts)
    ops.isolate(isolate=False)
    assert len(get_shown_objects()) == 16
    assert read_world_matrices() == before


@pytest.mark.parametrize(("eye", "expected_x"), [((0.05, -5, 0.5), 0.0), ((0.05, 5, 0.5), 0.8)])
def test_sort_by_visibility_starts_with_an_instance_that_nothing_hides(eye, expected_x):
    convert_fence()
    _, pickets, (rail,) = get_instance_groups()
    rail.location.x -= 1.5  # From behind, it now hides all pickets but the last.
    pickets.sort(key=lambda obj: obj.matrix_world.translation.x)
    rotation = Euler((np.pi / 2, 0, np.pi * (eye[1] > 0))).to_matrix().to_4x4()
    view_matrix = (Matrix.Translation(eye) @ rotation).inverted()
    projection = Matrix([(1, 0, 0, 0), (0, 1, 0, 0), (0, 0, -1, -0.2), (0, 0, -1, 0)])
    view = SimpleNamespace(view_matrix=view_matrix, perspective_matrix=projection @ view_matrix, is_perspective=True)
    bpy.context.view_layer.update()
    first = sort_by_visibility(bpy.context, view, pickets)[0]
    assert get_world_vertices(first)[:, 0].mean() == pytest.approx(expected_x, abs=1e-5)


def test_warm_up_starts_the_worker_that_the_next_run_uses():
    worker_client.stop()
    background.warm_up_worker()
    worker = worker_client.active_worker
    convert_fence()
    assert worker_client.active_worker is worker
    assert (worker.scratch_directory / "warm_up.answer").exists()
