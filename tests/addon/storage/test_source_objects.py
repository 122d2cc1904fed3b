"""Unlinking, restoring and deleting source objects."""

import bpy
import numpy as np
import pytest

from progrip_blender.storage import schema, source_objects
from tests.fixtures.scene_models import (
    assert_corners_equal,
    capture_file_state,
    convert_with_oracle,
    create_joined_boxes,
    create_object_hierarchy,
    read_visible_corners,
    require_object_property,
)

pytestmark = pytest.mark.usefixtures("scene")


def test_restore_sources_after_reload_restores_file_state(scene, tmp_path):
    sources = create_object_hierarchy(scene)
    before = capture_file_state()
    expected_corners = read_visible_corners()
    convert_with_oracle(sources)
    assert not set(sources) & set(scene.objects)
    assert bpy.data.objects["Whole"].parent.name == "Model root"
    assert bpy.data.objects["Whole"].name in bpy.data.collections["Props"].all_objects
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "file.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "file.blend"))
    assert_corners_equal(expected_corners, read_visible_corners())
    (collection,) = schema.find_results(bpy.context.scene)
    source_objects.restore_sources(bpy.context, collection)
    assert capture_file_state() == before


def test_restore_sources_user_object_is_kept(scene):
    collection = convert_with_oracle([create_joined_boxes()])
    collection.objects.link(bpy.data.objects.new("Mine", None))
    source_objects.restore_sources(bpy.context, collection)
    assert sorted(scene.objects.keys()) == ["Mine", "Model"]


def test_delete_sources_with_proxy_transfers_name(scene):
    sources = create_object_hierarchy(scene)
    before = read_visible_corners()
    source_objects.delete_sources(convert_with_oracle(sources))
    assert_corners_equal(before, read_visible_corners())
    assert set(bpy.data.objects) == set(scene.objects)
    assert bpy.data.objects["Lamp"].parent.parent.name == "Model"


@pytest.mark.parametrize(
    "bone_factor", [1, pytest.param(0.25, marks=require_object_property("parent_bone_head_tail_factor"))]
)
def test_unlink_sources_bone_parent_keeps_world_matrix(bone_factor):
    bpy.ops.object.armature_add(location=(1, 2, 3), rotation=(1, 0, 1))
    model = create_joined_boxes()
    model.parent = bpy.context.object
    model.parent_type = "BONE"
    model.parent_bone = "Bone"
    if bone_factor != 1:
        model.parent_bone_head_tail_factor = bone_factor
    model.parent.scale = 1, 2, 3
    before = capture_file_state()
    expected_corners = read_visible_corners()
    world = model.matrix_world.copy()
    collection = convert_with_oracle([model])
    assert_corners_equal(expected_corners, read_visible_corners())
    np.testing.assert_allclose(
        source_objects.read_source_snapshot(bpy.context, collection).source_objects[0].world_matrix, world, atol=1e-5
    )
    source_objects.restore_sources(bpy.context, collection)
    assert capture_file_state() == before
    assert_corners_equal(expected_corners, read_visible_corners())


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_restore_sources_nested_results_succeeds_in_any_order(order):
    child = create_joined_boxes(name="Child")
    parent = create_joined_boxes(name="Parent")
    child.parent = parent
    child.location.z = 10
    parent.location.z = 10
    before = capture_file_state()
    results = [convert_with_oracle([child]), convert_with_oracle([parent])]
    for index in order:
        source_objects.restore_sources(bpy.context, results[index])
        assert len(read_visible_corners()["position"]) == 8 * 26
    assert capture_file_state() == before
