"""The direct writer gives the same file as Blender's exporter, and leaves to it whatever it cannot write."""

import bpy
import numpy as np
import pytest

from progrip_blender.bpy_utils.compat import enable_shader_nodes
from progrip_blender.io.gltf import static_scene
from progrip_blender.scene.export import export
from tests.fixtures import gltf_samples as samples
from tests.fixtures import scene_models as models


def create_random_scene(scene, seed):
    generator = np.random.default_rng(seed)
    scene["copyright"] = "© Test"
    textured = models.create_joined_boxes(name="Textured", smooth=seed % 2)
    models.add_random_attribute(textured, "Atlas", "FLOAT2", "CORNER", seed)
    models.add_materials(textured, generator.choice([0, 2, 3], len(textured.data.polygons)).tolist())
    textured.data.materials.append(None)
    tree = enable_shader_nodes(textured.data.materials[0])
    texture = tree.nodes.new("ShaderNodeTexImage")
    texture.image = bpy.data.images.new("Grain", 4, 4)
    texture.image.pixels = generator.random(64).tolist()
    texture.image.pack()
    tree.links.new(texture.outputs["Color"], tree.nodes["Principled BSDF"].inputs["Base Color"])
    textured.data["batch"] = 7
    plain = models.create_joined_boxes([models.create_random_pose(seed)], "Plain", smooth=not seed % 2)
    plain.data.materials.append(textured.data.materials[2])
    plain["label"] = "é"
    objects = [textured, plain, models.add_scene_object("Empty"), models.add_scene_object("Copy", plain.data)]
    for index, obj in enumerate(objects):
        obj.location, obj.rotation_euler = generator.uniform(-3, 3, (2, 3))
        obj.scale = generator.uniform(0.5, 2, 3) * generator.choice([-1, 1], 3)
        obj.parent = objects[generator.integers(index)] if index else None
    objects[3].hide_render = True


def describe_elements(file):
    """Return all that does not depend on the order of elements."""
    root = file.root
    nodes = {
        node["name"]: (
            node.get("extras"),
            node.get("extensions"),
            sorted(root["nodes"][index]["name"] for index in node.get("children", [])),
            root["meshes"][node["mesh"]]["name"] if "mesh" in node else None,
        )
        for node in root["nodes"]
    }
    meshes = {
        mesh["name"]: (
            mesh.get("extras"),
            [
                (sorted(primitive["attributes"]), "material" in primitive and root["materials"][primitive["material"]])
                for primitive in mesh["primitives"]
            ],
        )
        for mesh in root["meshes"]
    }
    images = [(image["name"], file.read_view(image["bufferView"])) for image in root["images"]]
    return nodes, meshes, images, root["textures"], root["asset"]["copyright"], root["scenes"][0]["extras"]


def read_corners(file):
    blocks = {}
    for primitive, matrix in file.iterate_primitives():
        indices = file.read_accessor(primitive["indices"])[:, 0]
        columns = [file.read_accessor(index)[indices] for _, index in sorted(primitive["attributes"].items())]
        blocks[len(indices), primitive.get("material") is None, *matrix[:3, 3].round(2)] = matrix, np.hstack(columns)
    return blocks


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_export_static_scene_equals_blender_exporter(scene, tmp_path, monkeypatch, seed):
    create_random_scene(scene, seed)
    initial_state = models.capture_file_state()
    export(bpy.context, tmp_path / "direct.glb")
    assert models.capture_file_state() == initial_state
    monkeypatch.setattr(static_scene, "is_static_scene", lambda context: False)
    export(bpy.context, tmp_path / "exporter.glb")
    actual, expected = (samples.GlbFile(tmp_path / f"{name}.glb") for name in ("direct", "exporter"))
    assert actual.root["asset"]["generator"].startswith("ProGRIP")
    assert describe_elements(actual) == describe_elements(expected)
    assert len(actual.binary) <= len(expected.binary)
    actual_corners, expected_corners = read_corners(actual), read_corners(expected)
    assert actual_corners.keys() == expected_corners.keys()
    for key, (matrix, corners) in expected_corners.items():
        np.testing.assert_allclose(actual_corners[key][0], matrix, atol=1e-4)
        np.testing.assert_allclose(actual_corners[key][1], corners, atol=1e-6)


@pytest.mark.parametrize(
    "edit",
    [
        lambda obj: obj.keyframe_insert("location"),
        lambda obj: obj.shape_key_add(),
        lambda obj: obj.constraints.new("COPY_LOCATION"),
        lambda obj: obj.data.vertices.add(1),
        lambda obj: obj.data.color_attributes.new("Color", "BYTE_COLOR", "CORNER"),
        lambda obj: obj.data.attributes.new("_BATCHID", "FLOAT", "POINT"),
        lambda obj: [obj.data.uv_layers.new() for _ in range(2)],
        lambda obj: obj.__setitem__("sizes", [1, 2]),
        lambda obj: models.add_scene_object("Lamp", bpy.data.lights.new("Lamp", "POINT")),
    ],
)
def test_is_static_scene_with_unsupported_feature_is_false(scene, edit):
    obj = models.create_joined_boxes()
    assert static_scene.is_static_scene(bpy.context)
    edit(obj)
    assert not static_scene.is_static_scene(bpy.context)
