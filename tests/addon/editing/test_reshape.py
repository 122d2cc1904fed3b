"""Replacing a part's mesh, through Replace Part."""

import bpy
import numpy as np
import pytest

from tests.fixtures.ui_models import (
    create_and_convert_box_model,
    get_instance_counts,
    get_instance_groups,
    ops,
    select_objects,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("addon", "scene")]


def test_replace_part_with_any_mesh_fits_the_box_and_keeps_poses():
    create_and_convert_box_model()
    instances = get_instance_groups()[0]
    boxes = [np.array(obj.bound_box) for obj in instances]
    poses = [obj.matrix_world.copy() for obj in instances]
    bpy.ops.mesh.primitive_monkey_add(location=(9, 9, 9), rotation=(1, 2, 3))
    monkey = bpy.context.object
    select_objects(instances[0], monkey)
    ops.replace_part()
    assert get_instance_counts() == [5, 1]
    assert len(instances[3].data.polygons) == len(monkey.data.polygons)
    assert [obj.matrix_world for obj in instances] == poses
    np.testing.assert_allclose([obj.bound_box for obj in instances], boxes, atol=1e-5)
    assert all(obj.material_slots[0].material for obj in instances)


def test_replace_part_with_elongated_mesh_aligns_the_long_axes():
    create_and_convert_box_model()
    instance = get_instance_groups()[0][0]
    instance.data.transform(np.diag([1, 1, 10, 1]).tolist())
    bpy.ops.mesh.primitive_cylinder_add(depth=20, rotation=instance.rotation_euler)
    bpy.context.object.data.transform([[0, 0, 1, 0], [0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]])
    select_objects(instance)
    ops.replace_part(donor="Cylinder", keep_proportions=True)
    extents = np.ptp([vertex.co for vertex in instance.data.vertices], axis=0)
    assert extents[2] == pytest.approx(10 * extents[0], 1e-3)
