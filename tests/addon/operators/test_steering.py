"""Picking, regrouping and running again, on a fused stool whose last leg has a knob."""

import bpy
import numpy as np
import pytest

from progrip_blender.editing import conversion, near_misses
from progrip_blender.options import BuildOptions
from progrip_blender.progress import run_to_completion
from progrip_blender.storage import pins, queries
from progrip_blender.ui import pick_session
from progrip_blender.ui.pick_session import PickState
from progrip_core.settings import Settings
from tests.fixtures import scene_models as models
from tests.fixtures.fused_scenes import STOOL_LEG_POSITIONS, create_fused_stool, read_world_solid
from tests.fixtures.ui_models import (
    edit_faces,
    get_instance_counts,
    get_instance_groups,
    get_last_result,
    get_world_vertices,
    ops,
    select_objects,
)

pytestmark = pytest.mark.slow

LEG_POINTS = [(x + 0.05, y, -0.2) for x, y in STOOL_LEG_POSITIONS]
KNOB_LEG_CLICK = {"name": "", "object": "", "location": LEG_POINTS[3], "level": 0, "subtract": False}
SEAT_POINT = (0, 0, 0.305)


@pytest.fixture(scope="module")
def picked_blend_path(addon, tmp_path_factory):
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    select_objects(create_fused_stool())
    assert ops.pick_part(location=LEG_POINTS[0]) == {"FINISHED"}
    bpy.ops.wm.save_as_mainfile(filepath=str(path := tmp_path_factory.mktemp("picked") / "stool.blend"))
    return str(path)


@pytest.fixture
def stool(picked_blend_path):
    """The three linked legs, the leg with the knob and the seat, after one click and reopening the file."""
    bpy.ops.wm.open_mainfile(filepath=picked_blend_path)
    legs, *others = get_instance_groups()
    knob_leg, seat = sorted((obj for (obj,) in others), key=lambda obj: len(obj.data.polygons))
    return legs, knob_leg, seat


def is_pinned(obj):
    return bool(pins.get_pin_checksum(get_last_result(), obj.data))


def get_suggestions():
    return near_misses.get_unresolved_near_misses(get_last_result())


def assert_solids_cover_the_source():
    solids = [read_world_solid(obj) for obj in models.get_mesh_objects()]
    assert all(solid.is_volume for solid in solids)
    source = read_world_solid(bpy.data.objects["Stool"])
    assert sum(solid.volume for solid in solids) == pytest.approx(source.volume, rel=0.02)
    faces = np.concatenate([queries.get_instance_record(obj).faces for obj in models.get_mesh_objects()])
    assert len(np.unique(faces)) == len(source.faces)


def test_pick_part_before_any_run_links_and_pins_the_legs_and_suggests_the_last(stool):
    legs, knob_leg, seat = stool
    assert get_instance_counts() == [3, 1, 1]
    assert set(bpy.context.selected_objects) == set(legs)
    assert [is_pinned(obj) for obj in (legs[0], knob_leg, seat)] == [True, True, False]
    assert len(get_suggestions()) == 1
    assert_solids_cover_the_source()


def test_pick_part_inside_a_moved_result_cuts_across_its_objects_and_is_one_undo_step(stool):
    legs, _, seat = stool
    edit_faces(legs[0], lambda center: center.z < -0.1)
    ops.split_part()
    assert get_instance_counts() == [3, 3, 1, 1]
    for obj in models.get_mesh_objects():
        obj.location.x += 5
    seat.data.progrip_name = "Seat"
    bpy.ops.ed.undo_push()
    ops.pick_part("EXEC_DEFAULT", True, location=np.add(LEG_POINTS[1], (5, 0, 0)))
    assert get_instance_counts() == [3, 1, 1]
    assert bpy.data.objects["Seat"].data.name == "Seat"
    assert min(get_world_vertices(obj)[:, 0].min() for obj in models.get_mesh_objects()) > 4
    assert_solids_cover_the_source()
    bpy.ops.ed.undo()
    assert get_instance_counts() == [3, 3, 1, 1]


def test_pick_part_with_an_added_click_cuts_out_a_part_that_occurs_once(stool):
    ops.pick_part(location=SEAT_POINT, clicks=[KNOB_LEG_CLICK])
    assert get_instance_counts() == [3, 1]
    assert np.ptp(get_world_vertices(bpy.context.object)[:, 2]) > 0.6
    assert_solids_cover_the_source()


def test_pick_part_on_an_edited_object_fails_and_changes_nothing(stool):
    _, knob_leg, _ = stool
    knob_leg.data.vertices[0].co.z += 0.01
    mesh_names = bpy.data.meshes.keys()
    with pytest.raises(RuntimeError, match="has been edited"):
        ops.pick_part(location=SEAT_POINT, clicks=[KNOB_LEG_CLICK])
    assert bpy.data.meshes.keys() == mesh_names


def test_pick_session_adds_and_subtracts_the_hovered_masks(stool):
    legs, knob_leg, seat = stool
    context = bpy.context
    run_to_completion(pick_session.start_session(context, seat, Settings()))
    assert pick_session.covers_object(context, legs[0])

    def click(obj, location, is_subtracted):
        pick_session.update_hover(context, (obj, np.array(location)), 0)
        pick_session.add_hover_to_selection(is_subtracted)
        highlight = PickState.selection_highlight
        return highlight.surface.vertices[highlight.triangles.ravel(), 2].min()

    assert click(seat, SEAT_POINT, False) > 0.1
    assert click(knob_leg, LEG_POINTS[3], False) < -0.3
    assert click(knob_leg, LEG_POINTS[3], True) > 0.1
    assert [each["subtract"] for each in PickState.clicks] == [False, False, True]


def test_split_part_and_merge_parts_act_on_all_instances_and_keep_solids(stool):
    legs, _, _ = stool
    edit_faces(legs[0], lambda center: center.z < -0.1)
    ops.split_part()
    feet = bpy.context.selected_objects
    assert len(feet) == 3
    assert max(get_world_vertices(obj)[:, 2].max() for obj in feet) < -0.07
    assert_solids_cover_the_source()

    select_objects(legs[0], bpy.context.object)
    ops.merge_parts()
    assert get_instance_counts() == [3, 1, 1]
    assert_solids_cover_the_source()


def test_assign_faces_moves_the_border_at_every_leg_in_both_directions(stool):
    legs, _, seat = stool
    edit_faces(legs[1], lambda center: center.z > 0.05)
    ops.assign_faces()
    assert get_instance_counts() == [3, 1, 1]
    np.testing.assert_allclose([get_world_vertices(obj)[:, 2].max() for obj in legs], 0.05, atol=0.03)
    assert_solids_cover_the_source()

    position = legs[2].matrix_world.translation.xy
    edit_faces(seat, lambda center: center.z < 0.13 and (center.xy - position).length < 0.15)
    ops.assign_faces(part=legs[0].data.name)
    assert get_instance_counts() == [3, 1, 1]
    np.testing.assert_allclose([get_world_vertices(obj)[:, 2].max() for obj in legs], 0.13, atol=0.03)
    assert_solids_cover_the_source()


def test_set_granularity_keeps_picked_parts_with_their_edits_and_suggestions(stool):
    legs, _, _ = stool
    legs[0].data.progrip_name = "Leg"
    legs[0].data.vertices[0].co.z += 0.001
    expected = [get_world_vertices(obj) for obj in legs]
    assert conversion.describe_reconversion_losses(bpy.context, get_last_result(), Settings(), BuildOptions()) == []
    ops.set_granularity(granularity=0.4)
    assert bpy.context.scene.progrip.granularity == pytest.approx(0.4)
    assert get_instance_counts() == [3, 1, 1]
    assert set(get_instance_groups()[0]) == set(legs)
    assert (legs[0].data.name, is_pinned(legs[0]), len(get_suggestions())) == ("Leg", True, 1)
    np.testing.assert_allclose([get_world_vertices(obj) for obj in legs], expected, atol=1e-6)
    assert_solids_cover_the_source()
