"""The correction operators, checked against the evaluated geometry that the viewport shows."""

import bpy
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from progrip_blender.bpy_utils import datablocks
from progrip_blender.editing import near_misses
from progrip_blender.storage import queries, schema
from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import (
    create_and_convert_box_model,
    create_box_model,
    get_instance_counts,
    get_instance_groups,
    get_last_result,
    get_mirrored_instances,
    get_world_vertices,
    ops,
    select_objects,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("with_appearance", [False, True])
def test_make_unique_after_mesh_edit_preserves_geometry_and_appearance(with_appearance):
    create_and_convert_box_model(with_appearance=with_appearance)
    first, second = get_instance_groups()[0][:2]
    first.data.vertices[0].co.x += 0.3
    first.data.update()
    before = models.read_visible_corners()
    select_objects(second)
    ops.make_unique()
    assert get_instance_counts() == [4, 1, 1]
    assert not second.modifiers
    models.assert_corners_equal(before, models.read_visible_corners())


@pytest.mark.parametrize("scale", [(1, 1, 1), (-2, 2, 2)])
def test_revert_on_inexact_instances_restores_source_faces(scale):
    create_box_model(dent_depth=0.1).scale = scale
    before = models.read_visible_corners()
    ops.infer(tolerance=2)
    assert get_instance_counts() == [5, 1]
    select_objects(*get_instance_groups()[0])
    ops.revert()
    assert get_instance_counts() == [1] * 6
    models.assert_corners_equal(before, models.read_visible_corners())


def test_apply_mirror_on_two_instances_removes_negative_scale_and_keeps_them_linked():
    before = create_and_convert_box_model()
    select_objects(*get_instance_groups()[0])
    ops.apply_mirror()
    assert get_instance_counts() == [3, 2, 1]
    assert min(factor for obj in models.get_mesh_objects() for factor in obj.scale) == 1
    models.assert_corners_equal(before, models.read_visible_corners())


def test_link_near_miss_without_key_links_the_nearest():
    before = create_and_convert_box_model(dent_depth=0.1)
    assert get_instance_counts()[0] == 4
    assert len(near_misses.get_unresolved_near_misses(get_last_result())) == 1
    ops.link_near_miss()
    assert get_instance_counts() == [5, 1]
    assert not near_misses.get_unresolved_near_misses(get_last_result())
    models.assert_corners_equal(
        before, models.read_visible_corners(), attribute_names=["UVMap", "material"], tolerance=0.12
    )
    ops.revert()
    models.assert_corners_equal(before, models.read_visible_corners())


def test_link_selected_on_unlinked_mirrored_instance_relinks_it():
    before = create_and_convert_box_model()
    unlinked = get_mirrored_instances()[0]
    prototype = get_instance_groups()[0][0]
    select_objects(unlinked)
    ops.apply_mirror()
    select_objects(prototype, unlinked)
    ops.link_selected()
    assert get_instance_counts() == [5, 1]
    models.assert_corners_equal(before, models.read_visible_corners())


def test_set_master_on_dented_instance_makes_it_the_prototype():
    source = create_box_model(dent_depth=0.1)
    dented = get_world_vertices(source)[32:40]
    before = models.read_visible_corners()
    ops.infer(tolerance=2)
    prototype = max(get_instance_groups()[0], key=lambda obj: queries.get_instance_record(obj).error)
    select_objects(prototype)
    ops.set_master()
    assert get_instance_counts() == [5, 1]
    np.testing.assert_allclose(np.sort(get_world_vertices(prototype), 0), np.sort(dented, 0), atol=1e-5)
    errors = sorted(queries.get_instance_record(obj).error for obj in get_instance_groups()[0])
    assert errors[0] < 1e-5 < 0.02 < errors[1]
    models.assert_corners_equal(
        before, models.read_visible_corners(), attribute_names=["UVMap", "material"], tolerance=0.12
    )


def test_corrections_on_renamed_object_keep_user_names_and_update_generated_names():
    create_and_convert_box_model()
    prototype, renamed, default_named = get_instance_groups()[0][:3]
    renamed.name = "Front leg"
    select_objects(renamed, default_named)
    ops.make_unique()
    assert (renamed.name, datablocks.get_base_name(default_named)) == ("Front leg", f"{prototype.data.name} unique")
    select_objects(prototype, renamed, default_named)
    ops.link_selected()
    assert (renamed.name, datablocks.get_base_name(default_named)) == ("Front leg", prototype.data.name)


def test_restore_source_after_corrections_restores_the_file_state():
    create_box_model()
    before = models.capture_file_state()
    ops.infer()
    ops.apply_mirror()
    ops.dissolve()
    ops.show_source()
    ops.restore_source()
    assert models.capture_file_state() == before


def add_shape_key(instances):
    instances[0].shape_key_add()
    return ops.revert, "shape keys"


def animate_mirrored_instance(instances):
    get_mirrored_instances()[0].keyframe_insert("location")
    return ops.apply_mirror, "animated"


def animate_one_instance(instances):
    instances[0].keyframe_insert("location")
    return ops.join, "animated"


def delete_source(instances):
    bpy.data.objects.remove(schema.get_source_objects(get_last_result())[0])
    return ops.revert, "no longer in this file"


def keep_one_part_selected(instances):
    return ops.link_selected, "Select the objects"


@pytest.mark.parametrize(
    "arrange", [add_shape_key, animate_mirrored_instance, animate_one_instance, delete_source, keep_one_part_selected]
)
def test_operator_with_invalid_input_raises_and_changes_nothing(arrange):
    create_and_convert_box_model()
    operator, message = arrange(get_instance_groups()[0])
    before = models.capture_file_state()
    with pytest.raises(RuntimeError, match=message):
        operator()
    assert models.capture_file_state() == before


SETUP_BY_OPERATOR = {
    "make_unique": lambda: select_objects(get_instance_groups()[0][1]),
    "revert": lambda: select_objects(get_instance_groups()[0][1]),
    "apply_mirror": lambda: None,
    "link_near_miss": lambda: None,
    "link_selected": lambda: [
        select_objects(get_instance_groups()[0][1]),
        ops.make_unique(),
        select_objects(get_instance_groups()[0][0], bpy.context.object),
    ],
    "set_master": lambda: select_objects(get_instance_groups()[0][1]),
    "dissolve": lambda: None,
    "replace_part": lambda: select_objects(get_instance_groups()[0][0], get_instance_groups()[-1][0]),
    "show_source": lambda: None,
    "join": lambda: None,
    "restore_source": lambda: None,
    "run_again": lambda: bpy.data.objects.remove(get_instance_groups()[0][-1]),
    "set_granularity": lambda: [ops.pin_part(), bpy.data.objects.remove(get_instance_groups()[-1][0])],
    "merge_parts": lambda: select_objects(get_instance_groups()[0][0], get_instance_groups()[-1][0]),
    "infer": lambda: ops.restore_source(),
}


@pytest.mark.parametrize("name", SETUP_BY_OPERATOR)
def test_operator_in_reopened_file_is_one_undo_step(name, tmp_path):
    create_and_convert_box_model(dent_depth=0.1)
    SETUP_BY_OPERATOR[name]()
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "result.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "result.blend"))
    bpy.ops.ed.undo_push()
    before = models.capture_file_state()
    mesh_uids = {obj.session_uid: obj.data.session_uid for obj in bpy.data.objects if obj.data}
    assert getattr(ops, name)("EXEC_DEFAULT", True) == {"FINISHED"}
    # Blender's undo can crash on an object whose previous mesh was deleted.
    previous_mesh_uids = {mesh_uids[obj.session_uid] for obj in bpy.data.objects if obj.session_uid in mesh_uids}
    assert previous_mesh_uids <= {mesh_data.session_uid for mesh_data in bpy.data.meshes}
    after = models.capture_file_state()
    assert after != before
    bpy.ops.ed.undo()
    assert models.capture_file_state() == before
    bpy.ops.ed.redo()
    assert models.capture_file_state() == after


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["make_unique", "revert", "apply_mirror", "set_master", "dissolve", "join"]),
            st.integers(0, 5),
        ),
        min_size=2,
        max_size=5,
    )
)
def test_corrections_in_any_sequence_preserve_appearance(corrections):
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    before = create_and_convert_box_model()
    for name, index in corrections:
        instances = [obj for group in get_instance_groups() for obj in group]
        select_objects(obj := instances[index % len(instances)])
        if (name != "make_unique" or obj.data.users > 1) and (name != "apply_mirror" or obj.matrix_world.is_negative):
            getattr(ops, name)()
        models.assert_corners_equal(before, models.read_visible_corners())


def convert_linked_duplicates(**options):
    """Convert two objects that share one mesh, and return their visible corners before the conversion."""
    first = create_box_model(dent_depth=0.1)
    second = first.copy()
    second.location.z = 6
    bpy.context.scene.collection.objects.link(second)
    select_objects(first, second)
    expected = models.read_visible_corners()
    ops.infer(find="loose", **options)
    return expected


@pytest.mark.parametrize(
    ("operator", "expected_counts"),
    [("revert", [7, 2, 1]), ("set_master", [8, 2]), ("link_near_miss", [10, 1, 1])],
)
def test_corrections_with_linked_duplicate_sources_succeed(operator, expected_counts):
    expected = convert_linked_duplicates()
    assert get_instance_counts() == [8, 2]
    select_objects(get_instance_groups()[0][-1])
    assert getattr(ops, operator)() == {"FINISHED"}
    assert get_instance_counts() == expected_counts
    models.assert_corners_equal(
        expected, models.read_visible_corners(), attribute_names=["UVMap", "material"], tolerance=0.12
    )


def test_infer_inside_result_with_linked_duplicate_sources_succeeds():
    expected = convert_linked_duplicates(smallest_part=50)
    assert get_instance_counts() == [2]
    select_objects(*get_instance_groups()[0])
    ops.infer(find="loose", smallest_part=0)
    assert get_instance_counts() == [8, 2]
    select_objects(*get_instance_groups()[0])
    ops.revert()
    models.assert_corners_equal(expected, models.read_visible_corners())


def test_revert_with_edited_linked_duplicate_source_raises():
    convert_linked_duplicates()
    schema.get_source_objects(get_last_result())[0].data.clear_geometry()
    schema.get_source_objects(get_last_result())[0].data.from_pydata(models.BOX_VERTICES.tolist(), [], models.BOX_FACES)
    select_objects(get_instance_groups()[0][0])
    with pytest.raises(RuntimeError, match="has been edited since"):
        ops.revert()
