"""Instancing on points."""

import numpy as np
import pytest

from progrip_blender.bpy_utils import point_instancing
from tests.fixtures.scene_models import (
    BOX_FACES,
    add_materials,
    add_scene_object,
    assert_corners_equal,
    convert_with_oracle,
    create_joined_boxes,
    create_random_pose,
    get_mesh_objects,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


def test_point_instancing_two_materials_creates_two_instancers():
    model = create_joined_boxes([create_random_pose(index, mirror=index % 3 == 2) for index in range(12)])
    add_materials(model, np.repeat(np.arange(12) % 2, len(BOX_FACES)))
    model.parent = add_scene_object("Parent")
    model.parent.scale = 2, 2, 2
    before = read_visible_corners()
    convert_with_oracle([model], points=True)
    assert_corners_equal(before, read_visible_corners())
    instancers = [obj for obj in get_mesh_objects() if point_instancing.get_instancer_prototype(obj)]
    assert [len(point_instancing.read_instance_matrices(obj)) for obj in instancers] == [5, 5]
    assert len(get_mesh_objects()) == 4
