"""Per-instance attributes survive Blender's own rename and join."""

from pathlib import Path

import bpy
import pytest

from progrip_blender.instancing import override_nodes
from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import select_objects

pytestmark = pytest.mark.usefixtures("addon", "scene")

RELEASED_RESULT = Path(__file__).parents[2] / "fixtures" / "released" / "per_instance_uvs.blend"
ATTRIBUTE_NAMES = ["UVMap", "Paint", "Wear"]


def convert_boxes():
    """Return the corners of a model whose instances differ in three attributes, and the instances."""
    model = models.create_joined_boxes()
    models.add_random_attribute(model, "UVMap", "FLOAT2", "CORNER")
    models.add_random_attribute(model, "Paint", "FLOAT_COLOR", "POINT")
    models.add_random_attribute(model, "Wear", "FLOAT", "FACE")
    expected = models.read_visible_corners()
    models.convert_with_oracle([model])
    bpy.context.view_layer.update()
    return expected, models.get_mesh_objects()


def join_objects(objects, active):
    select_objects(*objects)
    bpy.context.view_layer.objects.active = active
    bpy.ops.object.join()


@pytest.mark.parametrize("old_name", ATTRIBUTE_NAMES)
@pytest.mark.parametrize("new_name", ["Atlas", "a name that is too long to be part of a hidden name"])
def test_track_edits_after_rename_keeps_each_instance_values(old_name, new_name):
    expected, instances = convert_boxes()
    instances[0].data.attributes[old_name].name = new_name
    instances[0].data.update_tag()  # Only the setter of a UV map's name does this itself.
    expected[new_name] = expected.pop(old_name)
    actual = models.read_visible_corners()
    assert old_name not in actual
    models.assert_corners_equal(expected, actual)


def test_track_edits_after_rename_in_edit_mode_keeps_uvs():
    expected, instances = convert_boxes()
    select_objects(instances[1])
    bpy.ops.object.mode_set(mode="EDIT")
    instances[1].data.uv_layers["UVMap"].name = "Atlas"
    bpy.ops.object.mode_set(mode="OBJECT")
    expected["Atlas"] = expected.pop("UVMap")
    models.assert_corners_equal(expected, models.read_visible_corners())


def test_track_edits_after_rename_in_released_result_keeps_uvs():
    bpy.ops.wm.open_mainfile(filepath=str(RELEASED_RESULT))
    expected = models.read_visible_corners()
    for data in models.get_mesh_datablocks():
        data.uv_layers["UVMap"].name = "Atlas"
    expected["Atlas"] = expected.pop("UVMap")
    models.assert_corners_equal(expected, models.read_visible_corners())


@pytest.mark.parametrize("active_index", range(4))
def test_track_edits_after_join_keeps_each_instance_values(active_index):
    expected, instances = convert_boxes()
    join_objects(instances, instances[active_index])
    (joined,) = models.get_mesh_objects()
    assert not joined.modifiers
    assert not any(map(override_nodes.HIDDEN_NAME_PATTERN.match, joined.data.attributes.keys()))
    models.assert_corners_equal(expected, models.read_visible_corners(), ATTRIBUTE_NAMES)


def test_track_edits_after_join_into_other_mesh_keeps_remaining_instances():
    _, instances = convert_boxes()
    other = instances[0]
    other.data = other.data.copy()
    expected = models.read_visible_corners()
    join_objects(instances[:3], other)
    assert len(models.get_mesh_objects()) == 2
    models.assert_corners_equal(expected, models.read_visible_corners(), ATTRIBUTE_NAMES)


def test_track_edits_after_deleting_selected_instances_keeps_modifier():
    _, instances = convert_boxes()
    select_objects(*instances)
    bpy.context.view_layer.objects.active = instances[1]
    bpy.context.view_layer.update()
    bpy.data.batch_remove([instances[0], *instances[2:]])
    bpy.context.view_layer.update()
    assert override_nodes.has_override_modifier(instances[1])
