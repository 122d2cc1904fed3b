"""Objects are read as the viewport evaluates them."""

import bpy
import numpy as np
import pytest

from progrip_blender.bpy_utils.node_builder import NodeTreeBuilder
from progrip_blender.extraction import reader
from progrip_blender.storage import schema
from tests.fixtures.scene_models import (
    add_materials,
    assert_corners_equal,
    convert_with_oracle,
    count_mesh_datablocks,
    create_joined_boxes,
    create_random_pose,
    get_mesh_objects,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


@pytest.mark.parametrize("hidden_by", [None, "view_layer", "viewport", "collection"])
def test_evaluation_other_modifiers_are_applied_and_reported(scene, hidden_by):
    model = create_joined_boxes()
    parent_collection = bpy.data.collections.new("Props")
    scene.collection.children.link(parent_collection)
    parent_collection.objects.link(model)
    scene.collection.objects.unlink(model)
    model.location.z = 2
    model.modifiers.new("Row", "ARRAY")
    model.modifiers.new("Round", "SUBSURF")
    before = read_visible_corners()
    model.hide_set(hidden_by == "view_layer")
    model.hide_viewport = hidden_by == "viewport"
    parent_collection.hide_viewport = hidden_by == "collection"
    collection = convert_with_oracle([model])
    assert schema.read_notes(collection) == ['Applied Row on "Model", as the viewport shows it.']
    assert [obj.visible_get() for obj in collection.objects] == [not hidden_by] * 8
    parent_collection.hide_viewport = False
    for obj in collection.objects:
        obj.hide_viewport = False
        obj.hide_set(False)
    assert_corners_equal(before, read_visible_corners())


def test_evaluation_clamped_bevel_is_applied():
    model = create_joined_boxes([create_random_pose(0), create_random_pose(1, scale=0.05)])
    model.modifiers.new("Bevel", "BEVEL")
    assert reader.read_snapshot(bpy.context, [model]).source_objects[0].applied_modifiers == ("Bevel",)


def add_scatter_modifier(obj):
    """Instance the object's mesh three times with Geometry Nodes, with increasing non-uniform scale."""
    tree_builder = NodeTreeBuilder("Scatter", {})
    line = tree_builder.add_node("GeometryNodeMeshLine", {"Count": 3, "Offset": (0, 0, 20)})[0]
    position = tree_builder.add_node("GeometryNodeInputPosition", {})[0]
    scale = tree_builder.add_node(
        "ShaderNodeVectorMath", {0: position, 1: (0.05,) * 3, 2: (1, 1, 1)}, operation="MULTIPLY_ADD"
    )[0]
    inputs = {"Points": line, "Instance": tree_builder.inputs[0], "Rotation": position, "Scale": scale}
    obj.modifiers.new("Scatter", "NODES").node_group = tree_builder.connect_output(
        tree_builder.add_node("GeometryNodeInstanceOnPoints", inputs)[0]
    )


def test_evaluation_geometry_nodes_instances_are_read_once():
    model = create_joined_boxes()
    add_materials(model, np.arange(28) % 3)
    add_scatter_modifier(model)
    model.rotation_euler.x = 1
    before = read_visible_corners()
    assert len(reader.read_snapshot(bpy.context, [model]).source.mesh.face_sizes) == 28
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners())
    assert (len(get_mesh_objects()), count_mesh_datablocks()) == (12, 1)
