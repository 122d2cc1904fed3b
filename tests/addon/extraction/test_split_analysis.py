"""A source stays whole if, and only if, its parts would evaluate or render differently."""

import bpy
import numpy as np
import pytest

from progrip_blender.bpy_utils import modifiers
from progrip_blender.bpy_utils.compat import enable_shader_nodes
from progrip_blender.bpy_utils.node_builder import NodeTreeBuilder
from progrip_blender.storage import schema, source_objects
from progrip_core.errors import ProgripError
from tests.fixtures import scene_evaluation
from tests.fixtures.scene_evaluation import add_driver, add_offset_modifier, animate_location
from tests.fixtures.scene_models import (
    add_scene_object,
    capture_file_state,
    convert_with_oracle,
    create_joined_boxes,
    create_random_pose,
    get_mesh_objects,
    make_partition_oracle,
)

pytestmark = pytest.mark.usefixtures("scene")


def split_in_half(source):
    return make_partition_oracle(*np.array_split(np.arange(len(source.mesh.face_sizes)), 2))(source)


def create_wall():
    bpy.ops.mesh.primitive_cube_add(size=3, location=(4, 0, 0))
    bpy.context.object.name = "Wall"
    return bpy.context.object


def add_multires(model):
    model.modifiers.new("Sculpt", "MULTIRES")
    with bpy.context.temp_override(object=model):
        bpy.ops.object.multires_subdivide(modifier="Sculpt", mode="SIMPLE")
    model.modifiers["Sculpt"].levels = 0


def add_render_only_array(model):
    model.modifiers.new("Row", "ARRAY").show_viewport = False


def add_viewport_only_array(model):
    model.modifiers.new("Row", "ARRAY").show_render = False


def add_applied_subdivision(model):
    model.modifiers.new("Round", "SUBSURF")
    model.modifiers.new("Row", "ARRAY")


def add_hook(model):
    hook = model.modifiers.new("Hook", "HOOK")
    hook.object = animate_location(add_scene_object("Controller"))
    hook.vertex_indices_set([0, 1, 2])


def add_indirectly_animated_operand(model):
    wall = create_wall()
    wall.parent = add_scene_object("Carrier")
    wall.parent.constraints.new("COPY_LOCATION").target = animate_location(add_scene_object("Controller"))
    model.modifiers.new("Cut", "BOOLEAN").object = wall


def add_operand_with_render_levels(model):
    wall = create_wall()
    wall.modifiers.new("Round", "SUBSURF")
    model.modifiers.new("Cut", "BOOLEAN").object = wall


def move_past_static_mirror(model):
    animate_location(model).modifiers.new("Mirror", "MIRROR").mirror_object = add_scene_object("Center")


def move_through_global_texture(model):
    displace = animate_location(model).modifiers.new("Ripple", "DISPLACE")
    displace.texture = bpy.data.textures.new("Clouds", "CLOUDS")
    displace.texture_coords = "GLOBAL"


def add_scene_time(model):
    add_offset_modifier(model, "GeometryNodeInputSceneTime", "Frame")


def add_is_viewport(model):
    add_offset_modifier(model, "GeometryNodeIsViewport", 0)


def add_point_cloud_output(model):
    builder = NodeTreeBuilder("Dust", {})
    joined = builder.add_node("GeometryNodeJoinGeometry", {0: builder.inputs[0]})[0]
    builder.tree.links.new(builder.add_node("GeometryNodePoints", {})[0], joined.node.inputs[0])
    model.modifiers.new("Dust", "NODES").node_group = builder.connect_output(joined)


def use_as_operand(model):
    create_wall().modifiers.new("Window", "BOOLEAN").object = model


def use_collection_as_operand(model):
    boolean = create_wall().modifiers.new("Window", "BOOLEAN")
    boolean.operand_type = "COLLECTION"
    boolean.collection = scene_evaluation.move_to_new_collection(model, "Cutters")


def use_as_node_input(model):
    builder = NodeTreeBuilder("Show", {"Subject": "NodeSocketObject"})
    geometry = builder.add_node("GeometryNodeObjectInfo", {"Object": builder.inputs["Subject"]})["Geometry"]
    modifier = create_wall().modifiers.new("Show", "NODES")
    modifier.node_group = builder.connect_output(geometry)
    modifiers.set_modifier_input(modifier, "Subject", model)


def use_as_shrinkwrap_target(model):
    create_wall().constraints.new("SHRINKWRAP").target = model


def use_vertex_group_as_target(model):
    model.vertex_groups.new(name="Tip").add([9], 1, "REPLACE")
    constraint = create_wall().constraints.new("COPY_LOCATION")
    constraint.target = model
    constraint.subtarget = "Tip"


def use_dimensions_in_driver(model):
    add_driver(create_wall(), "location", model, "dimensions.x", 2)


def use_as_vertex_parent(model):
    wall = create_wall()
    wall.parent = model
    wall.parent_type = "VERTEX"
    wall.parent_vertices[0] = 9


@pytest.mark.parametrize(
    ("add_feature", "expected_reason"),
    [
        (add_multires, "sculpted levels"),
        (add_render_only_array, "turned off"),
        (add_viewport_only_array, "turned off"),
        (add_applied_subdivision, "another resolution"),
        (add_hook, '"Controller"'),
        (add_indirectly_animated_operand, '"Wall"'),
        (add_operand_with_render_levels, '"Wall"'),
        (move_past_static_mirror, "animated"),
        (move_through_global_texture, "animated"),
        (add_scene_time, '"Offset"'),
        (add_is_viewport, '"Offset"'),
        (add_point_cloud_output, "POINTCLOUD"),
        (use_as_operand, '"Window"'),
        (use_collection_as_operand, '"Cutters"'),
        (use_as_node_input, '"Wall"'),
        (use_as_shrinkwrap_target, '"Shrinkwrap"'),
        (use_vertex_group_as_target, '"Copy Location"'),
        (use_dimensions_in_driver, "driver"),
        (use_as_vertex_parent, "vertices"),
    ],
)
def test_analyze_sources_variable_or_read_geometry_stays_whole(tmp_path, add_feature, expected_reason):
    model = create_joined_boxes()
    add_feature(model)
    expected = scene_evaluation.evaluate_scene(frames=(1, 10))
    expected_state = capture_file_state()
    source_objects.restore_sources(bpy.context, convert_with_oracle([model], split_in_half))
    assert capture_file_state() == expected_state
    result = convert_with_oracle([model], split_in_half)
    (note,) = schema.read_notes(result)
    assert note.startswith('Left "Model" whole')
    assert expected_reason in note
    scene_evaluation.finalize_and_reload(result, tmp_path)
    scene_evaluation.assert_evaluations_equal(expected, scene_evaluation.evaluate_scene(frames=(1, 10)))
    assert (bpy.data.objects["Model"].data.name, "Model source" in bpy.data.objects) == ("Model", False)


def test_analyze_sources_static_modifier_input_is_applied():
    model = create_joined_boxes()
    model.modifiers.new("Row", "ARRAY").offset_object = add_scene_object("Step")
    assert len(convert_with_oracle([model]).objects) == 8


def test_analyze_sources_linked_duplicate_of_whole_source_is_split():
    model = create_joined_boxes()
    twin = add_scene_object("Twin", model.data)
    twin.location.z = 9
    use_as_operand(model)
    expected = scene_evaluation.evaluate_scene(frames=(1,))
    result = convert_with_oracle([model, twin])
    assert sorted(len(obj.data.polygons) for obj in result.objects if obj.data) == [7, 7, 7, 7, 28]
    scene_evaluation.assert_evaluations_equal(expected, scene_evaluation.evaluate_scene(frames=(1,)))


def test_analyze_sources_collection_read_by_nodes_is_untouched(scene):
    model = create_joined_boxes()
    collection = scene_evaluation.move_to_new_collection(model, "Scattered")
    builder = NodeTreeBuilder("Scatter", {})
    instances = builder.add_node("GeometryNodeCollectionInfo", {"Collection": collection, "Separate Children": True})
    create_wall().modifiers.new("Scatter", "NODES").node_group = builder.connect_output(instances[0])
    with pytest.raises(ProgripError, match=r'"Model".*"Scattered"'):
        convert_with_oracle([model])
    result = convert_with_oracle([model, create_joined_boxes(name="Other")])
    assert (collection.objects[:], collection.children[:]) == ([model], [])
    assert schema.get_source_objects(result) == [bpy.data.objects["Other"]]
    snapshot = source_objects.read_validated_source_snapshot(bpy.context, result)
    assert [source.name for source in snapshot.source_objects] == ["Model", "Other"]


def add_shader_input(obj, node_type, output, **settings):
    material = bpy.data.materials.new("Paint")
    tree = enable_shader_nodes(material)
    node = tree.nodes.new(node_type)
    for name, value in settings.items():
        setattr(node, name, value)
    tree.links.new(node.outputs[output], tree.nodes["Material Output"].inputs[0])
    obj.data.materials.append(material)


@pytest.mark.parametrize(
    ("node_type", "output", "settings", "expected_count"),
    [
        ("ShaderNodeObjectInfo", "Random", {}, 1),
        ("ShaderNodeObjectInfo", "Location", {}, 1),
        ("ShaderNodeObjectInfo", "Color", {}, 4),
        ("ShaderNodeNewGeometry", "Random Per Island", {}, 1),
        ("ShaderNodeNewGeometry", "Position", {}, 4),
        ("ShaderNodeTexCoord", "Normal", {}, 1),
        ("ShaderNodeVectorTransform", 0, {"convert_to": "OBJECT"}, 1),
        ("ShaderNodeVectorTransform", 0, {"convert_to": "CAMERA"}, 4),
        ("ShaderNodeAttribute", 0, {"attribute_type": "OBJECT", "attribute_name": "location"}, 1),
        ("ShaderNodeAttribute", 0, {"attribute_type": "OBJECT", "attribute_name": "color"}, 4),
    ],
)
def test_analyze_sources_shader_input_determines_splitting(node_type, output, settings, expected_count):
    model = create_joined_boxes()
    add_shader_input(model, node_type, output, **settings)
    convert_with_oracle([model])
    assert len(get_mesh_objects()) == expected_count


@pytest.mark.parametrize(("scale", "expected_count"), [(1, 2), (2, 1)])
def test_analyze_sources_displacement_splits_only_at_equal_scale(scale, expected_count):
    model = create_joined_boxes([create_random_pose(0), create_random_pose(1, scale=scale)])
    add_shader_input(model, "ShaderNodeDisplacement", 0)
    convert_with_oracle([model])
    assert len(get_mesh_objects()) == expected_count


@pytest.mark.parametrize("path", ["tint", '["tint"]'])
@pytest.mark.parametrize("is_animated", [False, True])
def test_analyze_sources_shader_property_reaches_every_mesh_object(path, is_animated):
    model = create_joined_boxes()
    model["tint"] = 1.0, 0.5, 0.25
    add_shader_input(model, "ShaderNodeAttribute", 0, attribute_type="OBJECT", attribute_name=path)
    if is_animated:
        model.keyframe_insert('["tint"]')
    convert_with_oracle([model])
    assert [obj["tint"][:] for obj in get_mesh_objects()] == [(1.0, 0.5, 0.25)] * (1 if is_animated else 4)
