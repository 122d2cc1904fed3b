"""The operators that run inference."""

import bpy
import numpy as np
import pytest

from progrip_blender import worker_client
from progrip_blender.storage import schema
from tests.fixtures import scene_models as models
from tests.fixtures.fused_scenes import compute_cap_area
from tests.fixtures.ui_models import (
    create_and_convert_box_model,
    create_box_model,
    create_stool,
    create_welded_table,
    get_instance_counts,
    get_instance_groups,
    get_last_result,
    get_summary_text,
    ops,
    select_objects,
    select_one_leg,
)

pytestmark = pytest.mark.slow


def test_infer_on_joined_boxes_links_instances_and_unlinks_the_source():
    before = create_and_convert_box_model()
    assert get_instance_counts() == [5, 1]
    assert get_summary_text() == "6 objects from 2 parts, 68% fewer faces, nothing moved"
    assert schema.get_source_objects(get_last_result())[0].name not in bpy.context.scene.objects
    models.assert_corners_equal(before, models.read_visible_corners())


def test_infer_without_link_yields_one_object_per_component():
    before = create_and_convert_box_model(dent_depth=0.1, link=False, tolerance=2)
    assert get_instance_counts() == [1] * 6
    assert get_summary_text() == "6 objects, nothing linked, nothing moved"
    models.assert_corners_equal(before, models.read_visible_corners())


def test_infer_on_empty_converts_its_child_meshes():
    source = create_box_model()
    empty = models.add_scene_object("Group")
    source.parent = empty
    select_objects(empty)
    ops.infer()
    assert get_instance_counts() == [5, 1]


def test_infer_result_in_edit_mode_propagates_edits_to_all_instances():
    create_and_convert_box_model()
    instances = get_instance_groups()[0]
    select_objects(instances[0])
    sizes = [max(obj.dimensions) for obj in instances]
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.select_all(action="SELECT")
    bpy.ops.transform.resize(value=(2, 2, 2))
    bpy.ops.object.mode_set(mode="OBJECT")
    np.testing.assert_allclose([max(obj.dimensions) for obj in instances], 2 * np.array(sizes), 1e-4)
    assert {abs(factor) for obj in instances for factor in obj.scale} == {1}


def test_infer_without_selected_mesh_raises():
    select_objects(models.add_scene_object("Nothing"))
    with pytest.raises(RuntimeError, match="no mesh among"):
        ops.infer()


def test_run_again_with_scene_tolerance_applies_it_and_reuses_the_worker():
    create_and_convert_box_model(dent_depth=0.1)
    worker = worker_client.active_worker
    assert get_instance_counts()[0] == 4
    bpy.context.scene.progrip.automatic_tolerance = False
    bpy.context.scene.progrip.tolerance = 2
    ops.run_again()
    assert get_instance_counts() == [5, 1]
    assert worker_client.active_worker is worker
    assert [result.name for result in schema.find_results(bpy.context.scene)] == ["Model parts"]


def test_infer_with_explicit_arguments_does_not_persist_them():
    create_and_convert_box_model(dent_depth=0.1, tolerance=2)
    ops.restore_source()
    ops.infer()
    assert get_instance_counts()[0] == 4


@pytest.mark.parametrize("in_result", [False, True])
def test_find_copies_on_welded_leg_links_all_legs(in_result):
    obj = create_welded_table()
    before = models.read_visible_corners()
    if in_result:
        ops.infer(find="loose")
        obj = get_instance_groups()[0][0]
    select_one_leg(obj)
    ops.find_copies()
    assert get_instance_counts() == [4, 1]
    assert len(schema.find_results(bpy.context.scene)) == 1
    models.assert_corners_equal(before, models.read_visible_corners())
    select_objects(get_instance_groups()[0][2])
    ops.revert()
    models.assert_corners_equal(before, models.read_visible_corners())
    ops.restore_source()
    assert [obj.name for obj in bpy.data.objects] == ["Table"]


def test_find_copies_on_fused_mesh_supports_revert_and_join():
    obj = create_stool()
    # Rotated against the voxel grid, so that no two legs get the same topology.
    obj.data.transform(models.create_random_pose(7).tolist())
    obj.data.remesh_voxel_size = 0.025
    bpy.ops.object.voxel_remesh()
    obj.data.transform(np.linalg.inv(models.create_random_pose(7)).tolist())
    area = sum(face.area for face in obj.data.polygons)
    face_count = len(obj.data.polygons)
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.select_all(action="DESELECT")
    bpy.ops.object.mode_set(mode="OBJECT")
    select_one_leg(obj)
    selected_area = sum(face.area for face in obj.data.polygons if face.select)
    ops.find_copies(tolerance=2)
    assert get_instance_counts() == [4, 1]
    select_objects(leg := get_instance_groups()[0][2])
    ops.revert()
    leg_area = sum(face.area for face in leg.data.polygons) - compute_cap_area(leg)
    assert selected_area * 0.99 < leg_area < selected_area * 1.1
    ops.join()
    assert len(bpy.context.object.data.polygons) == face_count
    assert sum(face.area for face in bpy.context.object.data.polygons) == pytest.approx(area, rel=1e-5)


def test_infer_on_remainder_extends_its_result():
    before = create_and_convert_box_model(dent_depth=0.1, smallest_part=50)
    ops.infer(find="loose")
    assert get_instance_counts()[0] == 4
    assert [result.name for result in schema.find_results(bpy.context.scene)] == ["Model parts"]
    models.assert_corners_equal(before, models.read_visible_corners())
