"""Picking, merging, splitting, suggestions and Run Again on modeled meshes, which need no search by the network."""

import bpy
import numpy as np
import pytest

from progrip_blender.editing import conversion, near_misses
from progrip_blender.options import BuildOptions
from progrip_blender.storage import pattern_records, schema
from progrip_blender.ui import suggestion_preview
from progrip_core.geometry.transforms import transform_points
from progrip_core.settings import Settings
from tests.fixtures import pattern_models
from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import (
    create_and_convert_box_model,
    edit_faces,
    get_instance_counts,
    get_instance_groups,
    get_last_result,
    get_world_vertices,
    ops,
    select_objects,
)

pytestmark = pytest.mark.slow


def convert_fence():
    """Return the 10 bolts, the 5 pickets and the rail."""
    pattern_models.create_object(pattern_models.create_fence(5), "Fence")
    ops.infer(find="loose")
    bolts, pickets, (rail,) = get_instance_groups()
    return bolts, pickets, rail


def find_nearest(objects, location):
    return min(objects, key=lambda obj: np.linalg.norm(get_world_vertices(obj).mean(0) - location))


def describe_losses(**settings):
    return conversion.describe_reconversion_losses(bpy.context, get_last_result(), Settings(**settings), BuildOptions())


def get_suggestions():
    return near_misses.get_unresolved_near_misses(get_last_result())


def test_pick_part_on_a_modeled_mesh_takes_whole_components():
    pattern_models.create_object(pattern_models.create_fence(5), "Fence")
    ops.pick_part(location=(0.2, -0.02, 0.5))
    assert get_instance_counts() == [5, 1]
    ops.pick_part(location=(0.4, -0.1, 0.8))
    assert get_instance_counts() == [10, 5, 1]
    assert [len(group[0].data.polygons) for group in get_instance_groups()[1:]] == [12, 12]
    assert pattern_records.read_patterns(get_last_result())


@pytest.mark.parametrize(("arguments", "message"), [({"object": "Nothing"}, "object="), ({}, "Choose a mesh")])
def test_pick_part_without_a_mesh_fails(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        ops.pick_part(**arguments)


def test_merge_parts_with_a_picket_and_one_bolt_merges_each_picket_with_both_of_its_bolts():
    bolts, pickets, _ = convert_fence()
    pickets[0].data.progrip_name = "Picket"
    before = models.read_visible_corners()
    select_objects(find_nearest(pickets, (0.2, 0, 0.5)), find_nearest(bolts, (0.2, 0, 0.2)))
    ops.merge_parts()
    assert get_instance_counts() == [5, 1]
    assert get_instance_groups()[0][0].data.name == "Picket"
    models.assert_corners_equal(before, models.read_visible_corners())
    ops.run_again(find="loose")
    assert get_instance_counts() == [5, 1]
    ops.run_again(find="loose", keep_corrections=False)
    assert get_instance_counts() == [10, 5, 1]


def test_merge_parts_with_a_single_part_takes_all_instances_that_touch_it():
    _, pickets, rail = convert_fence()
    select_objects(rail, pickets[0])
    ops.merge_parts()
    assert get_instance_counts() == [10, 1]


def test_merge_parts_with_one_object_fails():
    select_objects(convert_fence()[2])
    with pytest.raises(RuntimeError, match="each part to merge"):
        ops.merge_parts()


def test_split_part_keeps_edits_and_the_appearance_of_each_instance():
    create_and_convert_box_model()
    box = get_instance_groups()[0][0]
    box.data.vertices[0].co.z += 0.2
    before = models.read_visible_corners()
    bpy.context.scene.progrip.cap = False
    first_center = box.matrix_world @ box.data.polygons[0].center
    edit_faces(box, lambda center: center == first_center)
    ops.split_part()
    assert get_instance_counts() == [5, 5, 1]
    models.assert_corners_equal(before, models.read_visible_corners())
    ops.run_again(find="loose")
    assert get_instance_counts() == [5, 5, 1]
    models.assert_corners_equal(before, models.read_visible_corners())


@pytest.mark.parametrize(("is_selected", "message"), [(True, "not all"), (False, "No face")])
def test_split_part_with_all_or_no_faces_fails(is_selected, message):
    edit_faces(convert_fence()[2], lambda _: is_selected)
    with pytest.raises(RuntimeError, match=message):
        ops.split_part()
    assert get_instance_counts() == [10, 5, 1]


def test_suggestion_is_previewed_and_once_rejected_does_not_return():
    create_and_convert_box_model(dent_depth=0.1)
    ((record, _),) = get_suggestions().values()
    ops.show_near_miss()
    preview = suggestion_preview.create_preview(bpy.context)
    center = transform_points(preview.world_matrix, preview.surface.vertices).mean(0)
    source = schema.get_source_objects(get_last_result())[0]
    np.testing.assert_allclose(center, get_world_vertices(source)[32:40].mean(0), atol=record.error)
    ops.reject_near_miss()
    assert suggestion_preview.create_preview(bpy.context) is None
    for _ in range(2):
        ops.run_again(find="loose")
        assert (get_instance_counts(), get_suggestions()) == ([4, 1], {})


def test_run_again_keeps_an_accepted_suggestion_until_the_source_changes():
    create_and_convert_box_model(dent_depth=0.1)
    ops.link_near_miss()
    assert describe_losses() == []
    assert describe_losses(geometry="implicit") == ["corrections"]
    ops.run_again(find="loose")
    assert get_instance_counts() == [5, 1]
    schema.get_source_objects(get_last_result())[0].data.vertices[40].co.z += 0.1
    assert describe_losses() == ["corrections"]
    ops.run_again(find="loose")
    assert get_instance_counts() == [4, 1]


def test_run_again_dissolves_a_dissolved_part_again():
    select_objects(convert_fence()[0][0])
    ops.dissolve()
    ops.run_again(find="loose")
    assert get_instance_counts() == [5, 1]


def test_run_again_returns_pinned_parts_with_a_model_that_was_moved_as_a_whole():
    fence = pattern_models.create_object(pattern_models.create_fence(5), "Fence")
    fence.parent = models.add_scene_object("Garden", None)
    fence.parent.location = (1, 2, 3)
    before = models.read_visible_corners()
    ops.infer(find="loose")
    ops.pin_part()
    bpy.data.objects["Fence root"].location.x += 4
    ops.run_again(find="loose")
    models.assert_corners_equal(before, models.read_visible_corners())
    assert {obj.parent.name for obj in get_instance_groups()[0]} <= set(bpy.context.scene.objects.keys())


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda obj: setattr(obj.data.vertices[0], "co", (9, 9, 9)), "edited parts"),
        (lambda obj: setattr(obj, "location", (9, 9, 9)), "moved copies"),
        (lambda obj: setattr(obj.data, "progrip_name", "Bolt"), "names"),
        (lambda obj: obj.modifiers.new("Bevel", "BEVEL"), "modifiers"),
    ],
)
def test_describe_reconversion_losses_names_an_edit_unless_its_part_is_pinned(edit, expected):
    bolts, _, _ = convert_fence()
    edit(bolts[0])
    assert describe_losses() == [expected]
    ops.pin_part(part=bolts[0].data.name)
    assert describe_losses() == []
    ops.pin_part(part=bolts[0].data.name, pin=False)
    bpy.data.objects.remove(bolts[1])
    assert describe_losses() == [expected, "deletions"]


@pytest.mark.parametrize("name", ["split_part", "assign_faces"])
def test_operator_on_selected_faces_is_one_undo_step(name):
    _, pickets, _ = convert_fence()
    bpy.ops.ed.undo_push()
    edit_faces(pickets[0], lambda center: center.y > 0.019)
    bpy.ops.ed.undo_push()
    before = models.capture_file_state()
    getattr(ops, name)("EXEC_DEFAULT", True)
    after = models.capture_file_state()
    assert after != before
    bpy.ops.ed.undo()
    assert bpy.context.mode == "EDIT_MESH"
    assert get_instance_counts() == [10, 5, 1]
    bpy.ops.ed.redo()
    assert models.capture_file_state() == after
