"""Reading objects into a snapshot."""

import bpy
import pytest

from progrip_blender.extraction import reader
from progrip_blender.storage import source_objects
from progrip_core.settings import Settings
from tests.fixtures import scene_evaluation
from tests.fixtures.scene_models import (
    assert_corners_equal,
    capture_file_state,
    convert_with_oracle,
    create_joined_boxes,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


def test_read_snapshot_implicit_geometry_applies_all_modifiers():
    model = create_joined_boxes()
    model.modifiers.new("Round", "SUBSURF")
    assert reader.read_snapshot(bpy.context, [model], Settings(geometry="implicit")).source_objects[
        0
    ].applied_modifiers == ("Round",)


def test_read_snapshot_in_edit_mode_reads_pending_edits():
    model = create_joined_boxes()
    bpy.context.view_layer.objects.active = model
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.select_all(action="SELECT")
    bpy.ops.transform.translate(value=(0, 0, 50))
    convert_with_oracle([model])
    assert read_visible_corners()["position"][:, 2].min() > 40


@pytest.mark.parametrize("is_linked_to_scene", [False, True])
def test_collect_mesh_objects_nested_collection_instances_are_converted_and_restored(
    scene, tmp_path, is_linked_to_scene
):
    inner = scene_evaluation.move_to_new_collection(create_joined_boxes(), "Inner")
    inner.instance_offset = 1, 2, 3
    outer = scene_evaluation.move_to_new_collection(scene_evaluation.instance_collection(inner, (0, 9, 0)), "Outer")
    if is_linked_to_scene:
        scene.collection.children.link(inner)
    instancers = [scene_evaluation.instance_collection(outer, (0, 0, height), "Top") for height in (10, 20)]
    expected_state = capture_file_state()
    expected_corners = read_visible_corners()
    convert_with_oracle(reader.collect_mesh_objects(bpy.context, instancers))
    (result,) = scene_evaluation.reload_file(tmp_path)
    assert_corners_equal(expected_corners, read_visible_corners())
    assert [obj.data.users for obj in bpy.data.collections["Inner"].all_objects] == [4] * 4
    source_objects.restore_sources(bpy.context, result)
    assert capture_file_state() == expected_state
