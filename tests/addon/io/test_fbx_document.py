"""Precision and metadata of FBX files."""

import bpy
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from progrip_blender.bpy_utils.compat import enable_shader_nodes
from progrip_blender.io import fbx_document
from progrip_blender.io.georeference import Y_UP_TO_Z_UP, get_scene_origin
from progrip_blender.io.inventory import Feature
from progrip_blender.io.postprocess.fbx import read_fbx_inventory
from progrip_blender.scene.export import export
from tests.fixtures import batch_samples as samples
from tests.fixtures.batch_samples import VERTICES
from tests.fixtures.gltf_samples import encode_image
from tests.fixtures.model_import import import_content

OFFSET = np.array([500_000.123, 300.789, -5_400_000.456])
ANGLES = np.array([10.0, 20, 30])
TICKS_PER_SECOND = 46_186_158_000
ROTATION_ANIMATION = f"""
    AnimationStack: 10, "AnimStack::Take", "" {{
    }}
    AnimationLayer: 11, "AnimLayer::Layer", "" {{
    }}
    AnimationCurveNode: 12, "AnimCurveNode::R", "" {{
    }}
    AnimationCurve: 13, "AnimCurve::", "" {{
        KeyTime: *2 {{ a: 0,{TICKS_PER_SECOND} }}
        KeyValueFloat: *2 {{ a: 0,90 }}
        KeyAttrFlags: *1 {{ a: 4 }}
        KeyAttrDataFloat: *4 {{ a: 0,0,0,0 }}
        KeyAttrRefCount: *1 {{ a: 2 }}
    }}
"""
ANIMATION_CONNECTIONS = 'C: "OO",11,10\nC: "OO",12,11\nC: "OP",12,2,"Lcl Rotation"\nC: "OP",13,12,"d|Y"\n'


def format_property(name, values):
    return f'P: "{name}", "Vector3D", "Vector", "",{",".join(map(str, values))}\n'


def extend_fbx(text, properties="", records="", connections=""):
    text = text.replace('P: "Lcl Translation"', f'{properties}P: "Lcl Translation"')
    return text.replace("    Model: 2", f"{records}    Model: 2").replace('C: "OO",1,2', f'{connections}C: "OO",1,2')


def read_positions(name="Wedges"):
    """Return float64 world positions in the file's axes."""
    obj = bpy.data.objects[name].evaluated_get(bpy.context.evaluated_depsgraph_get())
    positions = np.array([obj.matrix_world @ vertex.co for vertex in obj.data.vertices])
    return (get_scene_origin(bpy.context.scene) + positions) @ Y_UP_TO_Z_UP


def test_import_distant_animated_model_is_exact_at_each_frame(tmp_path):
    text = extend_fbx(samples.format_fbx(VERTICES, OFFSET), "", ROTATION_ANIMATION, ANIMATION_CONNECTIONS)
    import_content(tmp_path, "a.fbx", text)
    scene = bpy.context.scene
    for frame, degrees in ((scene.frame_start, 0), (scene.frame_end, 90)):
        scene.frame_set(frame)
        expected = Rotation.from_euler("y", degrees, degrees=True).apply(VERTICES) + OFFSET
        np.testing.assert_allclose(read_positions(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("has_frozen_transform", [False, True])
def test_import_distant_model_with_pivots_is_exact(tmp_path, has_frozen_transform):
    vertex_offset = OFFSET * has_frozen_transform
    pivot = vertex_offset + np.array([1.5, 2.25, -3])
    properties = "".join(format_property(name, pivot) for name in ("RotationPivot", "ScalingPivot"))
    properties += format_property("Lcl Rotation", ANGLES) + format_property("RotationOffset", (0.3, 0, 0))
    import_content(
        tmp_path, "a.fbx", extend_fbx(samples.format_fbx(VERTICES + vertex_offset, OFFSET - vertex_offset), properties)
    )
    rotated = Rotation.from_euler("xyz", ANGLES, degrees=True).apply(VERTICES + vertex_offset - pivot)
    expected = rotated + pivot + OFFSET - vertex_offset + (0.3, 0, 0)
    np.testing.assert_allclose(read_positions(), expected, rtol=0, atol=1e-4)


def test_import_distant_model_in_rotated_group_is_exact(tmp_path):
    rotation_order = 'P: "RotationOrder", "enum", "", "",5\nP: "RotationActive", "bool", "", "",1\n'
    properties = rotation_order + format_property("Lcl Rotation", ANGLES) + format_property("PreRotation", (-90, 0, 5))
    group = f'Model: 3, "Model::Site", "Null" {{\nProperties70: {{\n{properties}}}\n}}\n'
    text = extend_fbx(samples.format_fbx(VERTICES, OFFSET), records=group)
    import_content(tmp_path, "a.fbx", text.replace('C: "OO",2,0', 'C: "OO",2,3\nC: "OO",3,0'))
    rotation = Rotation.from_euler("xyz", (-90, 0, 5), degrees=True) * Rotation.from_euler(
        "zyx", ANGLES[::-1], degrees=True
    )
    np.testing.assert_allclose(read_positions(), rotation.apply(VERTICES + OFFSET), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_import_distant_skinned_model_keeps_pose_and_texture(scene, tmp_path):
    location = (2**19, 2**18, 0)  # exact in float32, also in centimeters
    bpy.ops.object.armature_add(location=location)
    armature = bpy.context.object
    bpy.ops.mesh.primitive_cube_add()
    cube = bpy.context.object
    cube.parent = armature
    cube.vertex_groups.new(name="Bone").add(range(8), 1, "REPLACE")
    cube.modifiers.new("Skin", "ARMATURE").object = armature
    cube.data.materials.append(bpy.data.materials.new("Paint"))
    tree = enable_shader_nodes(cube.data.materials[0])
    texture = tree.nodes.new("ShaderNodeTexImage")
    samples.write_files(tmp_path, {"old/maps/red.png": encode_image("red"), "old/models/empty": ""})
    texture.image = bpy.data.images.load(str(tmp_path / "old/maps/red.png"))
    tree.links.new(texture.outputs["Color"], tree.nodes["Principled BSDF"].inputs["Base Color"])
    expected = (np.array([vertex.co for vertex in cube.data.vertices]) + location) @ Y_UP_TO_Z_UP
    bpy.ops.export_scene.fbx(
        filepath=str(tmp_path / "old/models/a.fbx"), path_mode="RELATIVE", axis_up="Z", axis_forward="Y"
    )
    directory = (tmp_path / "old").rename(tmp_path / "new") / "models"
    assert import_content(directory, "a.fbx", (directory / "a.fbx").read_bytes()) == []
    assert get_scene_origin(bpy.context.scene).any()
    np.testing.assert_allclose(read_positions("Cube"), expected, rtol=0, atol=1e-4)
    assert bpy.data.images[0].pixels[:4] == (1, 0, 0, 1)


def test_export_scene_properties_are_imported_again(scene, tmp_path):
    properties = {"copyright": "© Test", "revision": 3, "height": 1.5}
    for name, value in properties.items():
        scene[name] = value
    bpy.ops.mesh.primitive_cube_add()
    export(bpy.context, tmp_path / "a.fbx")
    assert read_fbx_inventory(tmp_path / "a.fbx").names[Feature.CUSTOM_PROPERTY] == properties.keys()
    import_content(tmp_path, "a.fbx", (tmp_path / "a.fbx").read_bytes())
    assert {name: bpy.context.scene[name] for name in properties} == properties


def test_import_text_file_keeps_copyright(tmp_path):
    notice = 'P: "copyright", "KString", "", "U", "CC0; {a: b}"'
    info = f'  SceneInfo: "SceneInfo::GlobalInfo", "UserData" {{\n  Properties70: {{\n  {notice}\n}}\n}}\n'
    import_content(tmp_path, "a.fbx", samples.format_fbx().replace("    FBXVersion", f"{info}    FBXVersion"))
    assert bpy.context.scene["copyright"] == "CC0; {a: b}"


def test_write_document_text_parses_to_equal_elements(tmp_path):
    document = fbx_document.parse_text_document(extend_fbx(samples.format_fbx(), records=ROTATION_ANIMATION).encode())
    fbx_document.write_document(document, tmp_path / "a.fbx")
    assert fbx_document.parse_text_document((tmp_path / "a.fbx").read_bytes()) == document
