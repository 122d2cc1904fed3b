"""Parts keep the position and the animation of their source."""

from dataclasses import replace

import numpy as np
import pytest

from progrip_core.program import Assembly
from tests.fixtures.scene_models import (
    BOX_VERTICES,
    DEFAULT_POSES,
    add_random_attribute,
    add_scene_object,
    assert_corners_equal,
    convert_with_oracle,
    count_mesh_datablocks,
    create_joined_boxes,
    get_mesh_objects,
    infer_box_result,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


@pytest.mark.parametrize("scale", [(1, 1, 1), (2, 2, 2), (-1, 1, 1), (1, 2, 0.5), (-1, 3, 1)])
@pytest.mark.parametrize("parent_scale", [None, (1, 1, 1), (1, 1, 3)])
def test_hierarchy_scaled_or_sheared_source_keeps_geometry(scale, parent_scale):
    model = create_joined_boxes(smooth=True)
    add_random_attribute(model, "UVMap", "FLOAT2", "CORNER")
    add_random_attribute(model, "crease_edge", "FLOAT", "EDGE")
    model.location = (1, 2, 3)
    model.rotation_euler = (0.3, 0.5, 0.7)
    model.scale = scale
    if parent_scale:
        model.parent = add_scene_object("Parent")
        model.parent.rotation_euler = (1, 0, 1)
        model.parent.scale = parent_scale
    before = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners())
    assert count_mesh_datablocks() == 1


@pytest.mark.parametrize("animation_type", ["keys", "strip", "driver", "constraint", "parent"])
def test_hierarchy_animated_source_moves_parts_and_children(scene, animation_type):
    model = create_joined_boxes()
    animated_empty = add_scene_object("Mover")
    child = add_scene_object("Lamp")
    child.parent = model
    child.location = (1, 0, 0)
    for obj in (model, animated_empty) if animation_type in ("keys", "strip") else (animated_empty,):
        for frame in (10, 1):
            obj.location.z = frame
            obj.rotation_euler.z = frame / 7
            obj.keyframe_insert("location", frame=frame)
            obj.keyframe_insert("rotation_euler", frame=frame)
    if animation_type == "strip":
        model.animation_data.nla_tracks.new().strips.new("Walk", 3, model.animation_data.action).scale = 2
        model.animation_data.action = None
    elif animation_type == "driver":
        model.driver_add("location", 0).driver.expression = "frame / 2"
    elif animation_type == "constraint":
        model.constraints.new("COPY_TRANSFORMS").target = animated_empty
    elif animation_type == "parent":
        model.parent = animated_empty
    scene.frame_set(8)
    expected_corners = read_visible_corners()
    expected_child_matrix = child.matrix_world.copy()
    scene.frame_set(2)
    convert_with_oracle([model])
    scene.frame_set(8)
    assert_corners_equal(expected_corners, read_visible_corners())
    assert child.parent.name in scene.objects
    np.testing.assert_allclose(child.matrix_world, expected_child_matrix, atol=1e-5)


def test_hierarchy_distant_origin_keeps_local_precision():
    model = create_joined_boxes()
    model.location.x = 3e6
    convert_with_oracle([model])
    offsets = np.array([obj.location for obj in get_mesh_objects()])
    np.testing.assert_allclose(
        offsets, [pose[:3, :3] @ BOX_VERTICES.mean(0) + pose[:3, 3] for pose in DEFAULT_POSES], atol=1e-5
    )


def test_hierarchy_assembly_members_have_common_parent():
    def infer(source):
        result = infer_box_result(source)
        pair = Assembly("Pair", np.array(DEFAULT_POSES[1:3]), np.array([0, 0]), np.array([[0, 1], [2, 3]]))
        return replace(result, program=replace(result.program, assemblies=[pair]))

    model = create_joined_boxes()
    model.parent = add_scene_object("Parent")
    before = read_visible_corners()
    convert_with_oracle([model], infer)
    assert_corners_equal(before, read_visible_corners())
    assert [obj.parent.name for obj in get_mesh_objects()] == ["Model Pair"] * 2 + ["Model Pair.001"] * 2
