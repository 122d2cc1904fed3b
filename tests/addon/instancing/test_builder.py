"""Building a result preserves geometry, names and links, and can be canceled."""

import bpy
import numpy as np
import pytest
from mathutils import Matrix

from progrip_blender.extraction import reader
from progrip_blender.instancing import builder
from progrip_blender.storage import schema
from progrip_core.errors import ProgripError
from tests.fixtures.scene_models import (
    BOX_FACES,
    DEFAULT_POSES,
    add_materials,
    add_scene_object,
    assert_corners_equal,
    capture_file_state,
    convert_with_oracle,
    count_mesh_datablocks,
    create_joined_boxes,
    create_object_hierarchy,
    create_random_pose,
    get_mesh_objects,
    infer_box_result,
    make_partition_oracle,
    read_visible_corners,
    require_object_property,
)

pytestmark = pytest.mark.usefixtures("scene")


def test_build_result_joined_instances_get_own_transforms():
    model = create_joined_boxes()
    model.rotation_euler.x = 1.5
    model.scale = (0.01, 0.01, 0.01)
    collection = convert_with_oracle([model])
    assert collection.name == "Model parts"
    assert [obj.name for obj in collection.objects] == ["Model Box", *(f"Model Box.00{index}" for index in (1, 2, 3))]
    assert not any(obj.parent for obj in collection.objects)
    assert sorted(collection.objects[2].scale) == pytest.approx([-0.01, 0.01, 0.01])
    assert count_mesh_datablocks() == 1


def test_build_result_whole_objects_keep_names_origins_and_properties():
    objects = [create_joined_boxes([np.eye(4)], name) for name in "ABC"]
    for index, obj in enumerate(objects):
        obj.matrix_world = Matrix(create_random_pose(index).tolist())
        obj["price"] = index
        add_materials(obj, [index] * len(BOX_FACES))
    before = read_visible_corners()
    origins = {obj.name: obj.location[:] for obj in objects}
    collection = convert_with_oracle(objects)
    assert_corners_equal(before, read_visible_corners())
    assert {obj.name: obj.location[:] for obj in collection.objects} == origins
    assert [obj["price"] for obj in collection.objects] == [0, 1, 2]
    assert count_mesh_datablocks() == 1


def test_build_result_applied_transforms_keep_names():
    objects = [create_joined_boxes([matrix], name) for name, matrix in zip("ABCD", DEFAULT_POSES, strict=True)]
    before = read_visible_corners()
    collection = convert_with_oracle(objects)
    assert_corners_equal(before, read_visible_corners())
    assert [obj.name for obj in collection.objects] == list("ABCD")
    assert count_mesh_datablocks() == 1


def test_build_result_unrepeated_object_keeps_modifiers():
    model = create_joined_boxes()
    model.modifiers.new("Array", "ARRAY")
    before = read_visible_corners()
    collection = convert_with_oracle([model], make_partition_oracle())
    (obj,) = collection.objects
    assert not schema.read_notes(collection)
    assert_corners_equal(before, read_visible_corners())
    assert (obj.name, obj.modifiers.keys()) == ("Model", ["Array"])
    assert obj.data != model.data


@pytest.mark.parametrize("first_scale", [(1, 1, 1), (2, 1, 1)])
def test_build_result_linked_duplicates_stay_linked(first_scale):
    model = create_joined_boxes()
    add_materials(model, [0] * 28)
    duplicates = [add_scene_object(f"Twin {index}", model.data) for index in range(3)]
    for index, (obj, scale) in enumerate(
        zip([model, *duplicates], [first_scale, (1, 1, 1), (-1, 1, 1), (1, 2, 3)], strict=True)
    ):
        obj.location.z = 30 * index
        obj.rotation_euler.y = index
        obj.scale = scale
    duplicates[0].material_slots[0].link = "OBJECT"
    duplicates[0].material_slots[0].material = bpy.data.materials["Felt"]
    before = read_visible_corners()
    convert_with_oracle([model, *duplicates])
    assert_corners_equal(before, read_visible_corners())
    assert (len(get_mesh_objects()), count_mesh_datablocks()) == (16, 1)


def test_build_result_canceled_at_any_step_leaves_file_unchanged(scene):
    snapshot = reader.read_snapshot(bpy.context, create_object_hierarchy(scene))
    before = capture_file_state()
    result = infer_box_result(snapshot.source)
    for count in range(1, 11):
        steps = builder.build_result_incrementally(bpy.context, snapshot, result)
        assert all(0 < next(steps) <= 1 for _ in range(count))
        steps.close()
        assert capture_file_state() == before


def test_build_result_deleted_source_raises():
    snapshot = reader.read_snapshot(bpy.context, [create_joined_boxes()])
    bpy.data.batch_remove(bpy.data.objects)
    with pytest.raises(ProgripError, match='"Model" was deleted'):
        builder.build_result(bpy.context, snapshot, infer_box_result(snapshot.source))


@require_object_property("visible_raycast")
def test_build_result_raycast_visibility_is_copied():
    (model := create_joined_boxes()).visible_raycast = False
    convert_with_oracle([model])
    assert [obj.visible_raycast for obj in get_mesh_objects()] == [False] * 4
