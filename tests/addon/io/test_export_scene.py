"""Properties, animation, visibility and shape keys in exported files, and the notes on what they lack."""

import json

import bpy
import numpy as np
import pytest

from progrip_blender.bpy_utils.datablocks import get_base_name
from progrip_blender.io import inventory
from progrip_blender.io.postprocess.readers import read_file_inventory
from progrip_blender.io.usd.openusd import Sdf
from progrip_blender.scene import export
from tests.fixtures import batch_samples as samples
from tests.fixtures.model_import import import_content
from tests.fixtures.scene_models import add_scene_object, capture_file_state, convert_with_oracle, create_joined_boxes

pytestmark = [pytest.mark.usefixtures("scene"), pytest.mark.slow]
for_each_format = pytest.mark.parametrize("extension", [".glb", ".fbx", ".usdc"])


def add_cube(name, **properties):
    bpy.ops.mesh.primitive_cube_add()
    obj = bpy.context.object
    obj.name = obj.data.name = name
    for key, value in properties.items():
        setattr(obj, key, value)
    return obj


def export_and_import(path):
    bpy.context.scene.frame_set(1)
    state = capture_file_state()
    export.export(bpy.context, path)
    assert capture_file_state() == state
    return import_content(path.parent, path.name, path.read_bytes())


def read_positions(frame):
    bpy.context.scene.frame_set(frame)
    instances = bpy.context.evaluated_depsgraph_get().object_instances
    mesh_instances = (instance for instance in instances if instance.object.type == "MESH")
    return np.array([item.matrix_world @ vertex.co for item in mesh_instances for vertex in item.object.data.vertices])


@for_each_format
def test_export_custom_properties_are_written_without_records(tmp_path, extension):
    model = create_joined_boxes()
    model["sku"] = "T-1"
    model.data["part_number"] = 7
    convert_with_oracle([model])
    export_and_import(tmp_path / f"model{extension}")
    properties = [item for datablock in (*bpy.data.objects, *bpy.data.meshes) for item in datablock.items()]
    assert ("sku", "T-1") in properties
    assert ("part_number", 7) in properties
    assert not [name for name, _ in properties if "progrip" in name]


@for_each_format
def test_export_animation_beyond_the_frame_range_is_complete(scene, tmp_path, extension):
    scene.frame_end = 5
    for name, axis in (("A", 0), ("B", 1)):
        cube = add_cube(name)
        cube.keyframe_insert("location", frame=1)
        cube.location[axis] = 10
        cube.keyframe_insert("location", frame=20)
    export_and_import(tmp_path / f"model{extension}")
    assert count_frame_steps() == 19
    np.testing.assert_allclose(read_positions(22).mean(0) - read_positions(0).mean(0), (5, 5, 0), atol=1e-3)


def count_frame_steps():
    return bpy.context.scene.frame_end - bpy.context.scene.frame_start


@for_each_format
def test_export_hidden_objects_are_written_as_hidden(scene, tmp_path, extension):
    add_cube("Visible")
    add_cube("Eye").hide_set(True)
    add_cube("Monitor", location=(3, 0, 0), hide_viewport=True)
    parent = add_cube("Render", hide_render=True)
    add_cube("Child", parent=parent)
    collection = bpy.data.collections.new("Helpers")
    scene.collection.children.link(collection)
    collection.hide_render = True
    member = add_cube("Member")
    scene.collection.objects.unlink(member)
    collection.objects.link(member)
    export_and_import(tmp_path / f"model{extension}")
    objects = [obj for obj in bpy.data.objects if obj.type == "MESH"]
    assert len(objects) == 6
    assert {get_base_name(obj) for obj in objects if obj.visible_get()} == {"Visible", "Child"}
    assert bpy.data.objects["Monitor"].location.length > 0


@for_each_format
def test_export_shape_keys_beside_a_modifier_keeps_both(scene, tmp_path, extension):
    cube = add_cube("Cube")
    cube.shape_key_add(name="Basis")
    key = cube.shape_key_add(name="Stretch")
    for point in key.data:
        point.co.z *= 3
    for frame, key.value in ((10, 1), (1, 0)):
        key.keyframe_insert("value", frame=frame)
    cube.modifiers.new("Array", "ARRAY").count = 3
    scene.frame_end = 10
    export_and_import(tmp_path / f"model{extension}")
    np.testing.assert_allclose(np.ptp(read_positions(0), axis=0), (6, 2, 2), atol=1e-3)
    np.testing.assert_allclose(np.ptp(read_positions(12), axis=0), (6, 2, 6), atol=1e-3)


@pytest.mark.parametrize(
    ("extension", "expected_features"),
    [
        (".glb", ['lights "Panel"', 'attributes "weight"']),
        (".fbx", ['attributes "weight"']),
        (".usdc", []),
    ],
)
def test_describe_losses_names_exactly_what_the_file_lacks(scene, tmp_path, extension, expected_features):
    cube = add_cube("Cube")
    cube["sku"] = "T-1"
    cube.data.attributes.new("weight", "FLOAT", "POINT")
    cube.data.color_attributes.new("Paint", "BYTE_COLOR", "CORNER")
    for frame, cube.location.x in ((2, 1), (1, 0)):
        cube.keyframe_insert("location", frame=frame)
    scene.frame_end = 2
    material = bpy.data.materials.new("Dark oak")
    nodes = material.node_tree.nodes
    material.node_tree.links.new(nodes.new("ShaderNodeTexNoise").outputs[0], nodes["Principled BSDF"].inputs[0])
    cube.data.materials.append(material)
    for data in (bpy.data.lights.new("Panel", "AREA"), bpy.data.cameras.new("Shot 1"), bpy.data.speakers.new("Horn")):
        scene.collection.objects.link(bpy.data.objects.new(data.name, data))
    add_scene_object("Marker 1")
    source = inventory.read_scene_inventory(scene)
    export.export(bpy.context, path := tmp_path / f"model{extension}")
    expected_features = [
        *expected_features,
        'lattices, light probes and speakers "Horn"',
        'procedural textures of the materials "Dark oak"',
    ]
    notes = inventory.describe_losses(source, read_file_inventory(path))
    assert sorted(notes) == sorted(f"Not in the output: {feature}." for feature in expected_features)


def test_convert_excluded_collection_is_written_as_hidden(scene, tmp_path):
    add_cube("Visible")
    spare = add_cube("Spare", location=(3, 0, 0))
    scene.collection.children.link(collection := bpy.data.collections.new("Spares"))
    scene.collection.objects.unlink(spare)
    collection.objects.link(spare)
    bpy.context.view_layer.layer_collection.children["Spares"].exclude = True
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    assert samples.run_convert_command(tmp_path / "a.blend", tmp_path / "out", "--format", "glb") == 0
    import_content(tmp_path, "a.glb", (tmp_path / "out/a.glb").read_bytes())
    assert {obj.name: obj.visible_get() for obj in bpy.data.objects} == {"Visible": True, "Spare": False}
    assert bpy.data.objects["Spare"].location.x == 3


def test_convert_gltf_to_usd_keeps_copyright_and_names_unknown_extensions(tmp_path):
    add_cube("Cube")
    bpy.ops.export_scene.gltf(filepath=str(tmp_path / "a.gltf"), export_format="GLTF_SEPARATE", export_copyright="CC0")
    document = json.loads((tmp_path / "a.gltf").read_text()) | {"extensionsUsed": ["ACME_physics"]}
    samples.write_files(tmp_path, {"a.gltf": json.dumps(document)})
    assert samples.run_convert_command(tmp_path / "a.gltf", tmp_path / "out", "--format", "usd") == 0
    notes = samples.read_report(tmp_path / "out")["a.usd"]["notes"]
    assert [note for note in notes if not note.startswith("Nothing is linked")] == [
        'Not in the output: glTF extensions "ACME_physics".',
    ]
    assert Sdf.Layer.FindOrOpen(str(tmp_path / "out/a.usd")).customLayerData == {"copyright": "CC0"}
    import_content(tmp_path, "b.usd", (tmp_path / "out/a.usd").read_bytes())
    assert bpy.context.scene["copyright"] == "CC0"
