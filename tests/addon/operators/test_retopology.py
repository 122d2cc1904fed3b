"""Retopologize Part."""

import bpy
import numpy as np
import pytest

from progrip_blender.editing.retopology import allocate_triangles
from progrip_blender.storage import queries
from tests.fixtures import pattern_models
from tests.fixtures.fused_scenes import read_world_solid
from tests.fixtures.scene_models import capture_file_state
from tests.fixtures.textured_posts import POST_TRIANGLE_COUNT, assert_posts_keep_colors, create_textured_posts
from tests.fixtures.ui_models import get_instance_counts, get_instance_groups, ops, select_objects

pytestmark = pytest.mark.slow


def convert_and_select_instance():
    ops.infer(find="loose")
    select_objects(get_instance_groups()[0][0])


@pytest.mark.parametrize(("quads", "face_size"), [(False, 3), (True, 4)])
def test_retopologize_part_meets_budget_and_keeps_each_instances_colors(quads, face_size, tmp_path):
    create_textured_posts()
    convert_and_select_instance()
    assert ops.retopologize_part(faces=150, quads=quads) == {"FINISHED"}
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "posts.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "posts.blend"))

    (instances,) = get_instance_groups()
    assert len(instances) == len(bpy.context.scene.objects) == 3
    polygons = instances[0].data.polygons
    assert 100 <= len(polygons) <= 150
    assert {polygon.loop_total for polygon in polygons} == {face_size}
    assert read_world_solid(instances[0]).is_volume
    assert read_world_solid(instances[0]).volume == pytest.approx(4 / 3 * np.pi * 0.2 * 0.3 * 0.8, rel=0.15)
    assert all(0 < queries.get_instance_record(obj).error < 0.1 for obj in instances)
    assert_posts_keep_colors()
    ops.edit_pattern(count=4)
    assert get_instance_counts() == [4]


def test_retopologize_part_undo_restores_mesh():
    create_textured_posts()
    convert_and_select_instance()
    bpy.ops.ed.undo_push()
    ops.retopologize_part("EXEC_DEFAULT", True, faces=50)
    bpy.ops.ed.undo()
    assert assert_posts_keep_colors() == 3 * POST_TRIANGLE_COUNT


def test_retopologize_part_impossible_request_changes_nothing():
    pattern_models.create_object(pattern_models.create_fence(3))
    convert_and_select_instance()
    data = bpy.context.object.data
    data.polygons[0].flip()
    expected_state = capture_file_state()
    with pytest.raises(RuntimeError, match="already have"):
        ops.retopologize_part(faces=1000)
    with pytest.raises(RuntimeError, match="manifold"):
        ops.retopologize_part(faces=100, quads=True)
    assert capture_file_state() == expected_state


def test_allocate_triangles_is_proportional_within_bounds():
    counts = allocate_triangles(
        1000, np.array([4, 1, 1, 2]), np.full(4, 12), np.array([900, 900, 20, 900]), np.array([1, 4, 9, 0.01])
    )
    assert counts.tolist() == [119, 479, 20, 12]
