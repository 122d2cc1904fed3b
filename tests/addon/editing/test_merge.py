"""Merging instances, through Dissolve Part and Join to One Mesh."""

import bpy
import numpy as np
import pytest

from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import (
    create_and_convert_box_model,
    create_box_model,
    create_welded_table,
    get_instance_counts,
    get_instance_groups,
    ops,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("addon", "scene")]


def test_dissolve_on_linked_part_merges_it_into_the_remainder():
    before = create_and_convert_box_model()
    remainder = get_instance_groups()[1][0].name
    ops.dissolve()
    assert [obj.name for obj in bpy.context.scene.objects] == [remainder]
    models.assert_corners_equal(before, models.read_visible_corners())
    ops.revert()
    models.assert_corners_equal(before, models.read_visible_corners())


@pytest.mark.parametrize("points", [False, True])
def test_join_on_objects_or_points_yields_one_world_aligned_mesh(points):
    before = create_and_convert_box_model(with_appearance=not points, points=points)
    ops.join()
    (joined,) = bpy.context.scene.objects
    np.testing.assert_allclose(joined.matrix_world, np.eye(4), atol=1e-5)
    models.assert_corners_equal(before, models.read_visible_corners())


@pytest.mark.parametrize("is_smooth", [False, True])
def test_join_on_welded_instances_welds_the_cuts(is_smooth):
    vertex_count = len(create_welded_table().data.vertices)
    if is_smooth:
        bpy.ops.object.shade_smooth()
    before = models.read_visible_corners()
    ops.infer()
    assert get_instance_counts()[0] == 4
    ops.join()
    assert len(bpy.context.object.data.vertices) == vertex_count
    assert is_smooth or not bpy.context.object.data.has_custom_normals
    models.assert_corners_equal(before, models.read_visible_corners())


@pytest.mark.parametrize(("change", "expected_modifiers"), [(None, ["Round"]), ("levels", []), ("array", [])])
def test_join_with_modifiers_keeps_them_live_only_if_equivalent(change, expected_modifiers):
    create_box_model(with_appearance=False).modifiers.new("Round", "SUBSURF")
    ops.infer()
    if change == "levels":
        get_instance_groups()[0][1].modifiers["Round"].levels = 2
    for obj in models.get_mesh_objects() if change == "array" else ():
        obj.modifiers.new("Row", "ARRAY").relative_offset_displace.x = 1.5
    before = models.read_visible_corners()
    ops.join()
    assert bpy.context.object.modifiers.keys() == expected_modifiers
    assert bpy.context.object.name == "Model"
    models.assert_corners_equal(before, models.read_visible_corners(), attribute_names=[])
