"""glTF to GLB: the documents before and after a conversion."""

import copy
import io
from dataclasses import replace

import bpy
import numpy as np
import pytest
from PIL import Image

from progrip_blender.extraction import reader
from progrip_blender.instancing import builder
from progrip_blender.io import importers
from progrip_blender.materials import textures
from progrip_core import program_file
from progrip_core.errors import ProgripError
from progrip_core.pipeline.inference import infer
from progrip_core.settings import Settings
from tests.fixtures import gltf_samples as samples
from tests.fixtures.atlases import create_pixel_atlas
from tests.fixtures.gltf_samples import DocumentBuilder, GlbFile, assert_corners_equal, convert_to_glb

pytestmark = [pytest.mark.usefixtures("addon"), pytest.mark.slow]

VARIANTS = {"KHR_materials_variants": {"mappings": [{"material": 1, "variants": [0]}]}}
BINARY_COLLECTIONS = ("accessors", "bufferViews", "buffers")


def build_wedge_document(**node_properties):
    document = DocumentBuilder()
    document.add_mesh_node([document.add_primitive(*samples.make_wedges())], **node_properties)
    return document


def build_feature_document():
    """Node 0 has four wedges. Everything else is something that a round trip through Blender loses or changes."""
    extension_names = ["KHR_animation_pointer", "KHR_lights_punctual", "KHR_materials_variants", "KHR_node_visibility"]
    document = DocumentBuilder(extensionsUsed=[*extension_names, "EXT_mesh_gpu_instancing", "VENDOR_notes"])
    root = document.root
    root["extensionsRequired"] = ["VENDOR_notes"]
    root["asset"] |= {"copyright": "© 2020", "generator": "hand", "extras": {"revision": [1, None]}}
    root["materials"] = [
        {"name": "Oak", "pbrMetallicRoughness": {"baseColorTexture": document.add_texture("red")}, "extras": 3},
        {"name": "Walnut", "emissiveTexture": document.add_texture("blue"), "extensions": {"VENDOR_notes": {}}},
        {"name": "Unused"},
    ]
    primitive = document.add_primitive(*samples.make_wedges(), material=0, extras={"lot": "7"}, extensions=VARIANTS)
    document.add_mesh_node([primitive], name="Wedges", extras={"id": "E-1"}, rotation=[0, 0.6, 0, 0.8], children=[1])
    root["meshes"][0] |= {"name": "Wedges", "extras": {"part_number": "P-1"}}
    root["cameras"] = [{"type": "perspective", "perspective": {"yfov": 1, "znear": 0.1, "aspectRatio": 2.39}}]
    document.add_element("nodes", {"camera": 0, "extensions": {"KHR_lights_punctual": {"light": 0}}})

    def add_wedge_node(shift, primitive_properties=(), **properties):
        positions = {"POSITION": samples.WEDGE_VERTICES * [1, 1, shift] + [0, 9 * shift, 0]}
        primitive = document.add_primitive(positions, samples.WEDGE_TRIANGLES, **dict(primitive_properties))
        return document.add_mesh_node([primitive], **properties)

    add_wedge_node(2, name="Unique")
    add_wedge_node(3, name="Hidden", extensions={"KHR_node_visibility": {"visible": False}})
    add_wedge_node(4, {"targets": [{"POSITION": document.add_accessor(np.ones((4, 3)))}]}, name="Morph", weights=[0.5])
    translations = {"attributes": {"TRANSLATION": document.add_accessor(np.eye(3) * 30)}}
    add_wedge_node(5, name="Row", extensions={"EXT_mesh_gpu_instancing": translations})
    root["scenes"].append({"name": "Other", "nodes": [add_wedge_node(6, name="Spare")]})
    root["scenes"][0]["nodes"].pop()
    times = document.add_accessor([0.0, 0.013, 100.5])
    pointer = {"KHR_animation_pointer": {"pointer": "/materials/1/emissiveFactor"}}
    animation = {
        "samplers": [{"input": times, "output": document.add_accessor(np.eye(3)), "interpolation": "STEP"}],
        "channels": [
            {"sampler": 0, "target": {"node": 0, "path": "translation"}},
            {"sampler": 0, "target": {"path": "pointer", "extensions": pointer}},
        ],
    }
    root["animations"] = [animation]
    root["extensions"] = {
        "KHR_lights_punctual": {"lights": [{"type": "point", "range": 1.5}]},
        "KHR_materials_variants": {"variants": [{"name": "walnut"}]},
        "VENDOR_notes": {"text": "kept", "bufferView": document.add_view(b"opaque payload")},
    }
    return document


def resolve_references(file):
    """Return the JSON with the contents of meshes, accessors and views in place of their indices."""
    root = copy.deepcopy(file.root)

    def resolve_accessors(owner, *keys):
        for key in keys or list(owner):
            owner[key] = file.read_accessor(owner[key]).tolist()

    for primitive in (primitive for mesh in root["meshes"] for primitive in mesh["primitives"]):
        resolve_accessors(primitive, "indices")
        for attributes in (primitive["attributes"], *primitive.get("targets", [])):
            resolve_accessors(attributes)
    for node in root["nodes"]:
        node |= {"mesh": root["meshes"][node["mesh"]]} if "mesh" in node else {}
        resolve_accessors(node.get("extensions", {}).get("EXT_mesh_gpu_instancing", {}).get("attributes", {}))
    resolve_accessors(root["animations"][0]["samplers"][0], "input", "output")
    for owner in (*root["images"], root["extensions"]["VENDOR_notes"]):
        owner["bufferView"] = file.read_view(owner["bufferView"])
    return {key: value for key, value in root.items() if key not in ("meshes", *BINARY_COLLECTIONS)}


@pytest.mark.parametrize("suffix", [".gltf", ".glb"])
def test_editor_outside_converted_meshes_documents_are_equal(tmp_path, suffix):
    source = GlbFile(build_feature_document().write_file(tmp_path / "expected.glb"))
    output_path, record = convert_to_glb(build_feature_document().write_file(tmp_path / f"input{suffix}"))
    output = GlbFile(output_path)
    expected = resolve_references(source)
    actual = resolve_references(output)

    part_nodes = actual["nodes"][len(expected["nodes"]) :]
    del actual["nodes"][len(expected["nodes"]) :], expected["nodes"][0]["mesh"], actual["nodes"][0]["children"][1:]
    assert actual == expected
    assert output.root["extensions"] == source.root["extensions"]
    assert len(part_nodes) == 4
    for node in part_nodes:
        (primitive,) = node["mesh"]["primitives"]
        assert node["mesh"]["extras"] == {"part_number": "P-1"}
        assert (primitive["material"], primitive["extras"], primitive["extensions"]) == (0, {"lot": "7"}, VARIANTS)
    assert_corners_equal(output.read_world_corners([0]), source.read_world_corners([0]))
    unchanged_names = [note.split('"')[1] for note in record.notes if note.startswith("Left unchanged")]
    assert unchanged_names == ["Hidden", "Morph", "Row"]


@pytest.mark.parametrize(
    ("options", "expected_triangle_count"),
    [({}, 4), ({"uvs": "separate"}, 4), ({"flip_mirrored": True}, 8), ({"points": True}, 4)],
)
@pytest.mark.parametrize("scale", [[1, 1, 1], [-2, 1, 0.5]])
def test_editor_attributes_follow_parts_and_geometry_is_stored_once(tmp_path, options, expected_triangle_count, scale):
    input_path = build_wedge_document(scale=scale, translation=[1, 2, 3]).write_file(tmp_path / "input.glb")
    output_path, record = convert_to_glb(input_path, **options)
    output = GlbFile(output_path)
    assert_corners_equal(output.read_world_corners(), GlbFile(input_path).read_world_corners())
    assert record.copies == 4
    assert output.count_stored_triangles() == expected_triangle_count
    for name in ("NORMAL", "TANGENT"):
        assert len({primitive["attributes"][name] for primitive in output.primitives}) <= expected_triangle_count // 4
    if "flip_mirrored" in options:
        assert all(np.linalg.det(matrix) > 0 for _, matrix in output.iterate_primitives())


def test_editor_shared_uvs_gives_all_instances_one_uv_accessor(tmp_path):
    output = GlbFile(convert_to_glb(build_wedge_document().write_file(tmp_path / "input.glb"), uvs="share")[0])
    for name, expected_count in {"TEXCOORD_0": 1, "TANGENT": 1, "COLOR_0": 1, "_BATCHID": 4}.items():
        assert len({primitive["attributes"][name] for primitive in output.primitives}) == expected_count


@pytest.mark.parametrize("points", [False, True])
def test_editor_assemblies_and_points_keep_the_surface(tmp_path, points):
    pair = np.concatenate([samples.WEDGE_VERTICES, samples.WEDGE_VERTICES * [0.5, 1, 0.2] + [0.3, 0.3, 0.3]])
    vertices = np.concatenate(
        [pair @ frame.T + [9 * row, 0, 0] for row, frame in enumerate(samples.WEDGE_FRAMES[:3] * 2)]
    )
    triangles = np.concatenate([samples.WEDGE_TRIANGLES + 4 * index for index in range(12)])
    document = DocumentBuilder()
    document.add_mesh_node([document.add_primitive({"POSITION": vertices}, triangles)], scale=[2, 2, 2])
    input_path = document.write_file(tmp_path / "input.glb")
    output = GlbFile(convert_to_glb(input_path, points=points)[0])
    assert_corners_equal(output.read_world_corners(), GlbFile(input_path).read_world_corners(), 1e-4)
    assert len(output.root["meshes"]) == 2
    assert len(output.root["nodes"][0]["children"]) == (12 if points else 6)


@pytest.mark.parametrize("location", ["translation", "vertices"])
def test_editor_georeferenced_input_keeps_precision(tmp_path, location):
    offset = np.array([500_000.123, 300.456, -5_400_000.789])
    attributes, triangles = samples.make_wedges([np.eye(3)] * 3)
    document = DocumentBuilder()
    positions = attributes["POSITION"] + (offset.round() if location == "vertices" else 0)
    properties = {"translation": offset.tolist(), "rotation": [0, 0.6, 0, 0.8]} if location == "translation" else {}
    document.add_mesh_node([document.add_primitive({"POSITION": positions}, triangles)], **properties)
    input_path = document.write_file(tmp_path / "input.glb")
    output_path, record = convert_to_glb(input_path)
    expected = GlbFile(input_path).read_world_corners()
    assert record.copies == 3
    assert_corners_equal(GlbFile(output_path).read_world_corners(), expected)
    (part,) = program_file.load(output_path.with_suffix(".progrip")).parts
    points = np.concatenate([part.mesh.vertices @ matrix[:3, :3].T + matrix[:3, 3] for matrix in part.matrices])
    expected_points = expected["POSITION"][:, [0, 2, 1]] * [1, -1, 1]
    assert np.linalg.norm(expected_points[:, None] - points, axis=2).min(1).max() < 1e-4


def test_editor_nothing_repeats_output_equals_input(tmp_path):
    document = DocumentBuilder()
    document.add_mesh_node([document.add_primitive(*samples.make_wedges([np.eye(3)]))])
    input_path = document.write_file(tmp_path / "input.glb")
    output_path, record = convert_to_glb(input_path)
    assert output_path.read_bytes() == input_path.read_bytes()
    (note,) = record.notes
    assert note.startswith("Nothing is linked")


def test_editor_equal_meshes_become_one_mesh(tmp_path):
    document = DocumentBuilder()
    for index in range(3):
        document.add_mesh_node(
            [document.add_primitive(*samples.make_wedges([np.eye(3)]))], translation=[0, 9 * index, 0]
        )
    output = GlbFile(convert_to_glb(document.write_file(tmp_path / "input.glb"))[0])
    assert output.root["nodes"] == [node | {"mesh": 0} for node in document.root["nodes"]]
    assert len(output.root["meshes"]) == 1


def test_editor_larger_output_has_a_note_with_the_cause(tmp_path):
    input_path = build_wedge_document().write_file(tmp_path / "input.glb")
    output_path, record = convert_to_glb(input_path)
    added_bytes = output_path.stat().st_size - input_path.stat().st_size
    assert any(f"{added_bytes:,} bytes larger" in note and "nodes" in note for note in record.notes)


def test_editor_lines_back_faces_and_other_scenes_are_kept(tmp_path):
    attributes, triangles = samples.make_wedges([np.eye(3)] * 3)
    document = DocumentBuilder()
    surface = document.add_primitive({"POSITION": attributes["POSITION"]}, [*triangles, triangles[0, ::-1]])
    document.add_mesh_node([surface, document.add_primitive({"POSITION": np.eye(3)}, [0, 1], mode=1)])
    document.root["scenes"].append({"nodes": [document.add_element("nodes", {"mesh": 0, "scale": [2, 2, 2]})]})
    input_path = document.write_file(tmp_path / "input.glb")
    output = GlbFile(convert_to_glb(input_path)[0])
    for node_index in (0, 1):
        assert_corners_equal(
            output.read_world_corners([node_index]), GlbFile(input_path).read_world_corners([node_index])
        )
        (lines,) = output.root["meshes"][output.root["nodes"][node_index]["mesh"]]["primitives"]
        assert lines["mode"] == 1
        assert output.read_accessor(lines["attributes"]["POSITION"]).tolist() == np.eye(3).tolist()


def test_editor_external_images_are_embedded_or_reported(tmp_path):
    document = build_wedge_document()
    document.root["images"] = [{"uri": "maps/a%20b.png"}, {"uri": "gone.png"}]
    (tmp_path / "maps").mkdir()
    (tmp_path / "maps/a b.png").write_bytes(samples.encode_image("red"))
    output_path, record = convert_to_glb(document.write_file(tmp_path / "input.gltf"))
    output = GlbFile(output_path)
    assert output.read_view(output.root["images"][0]["bufferView"]) == samples.encode_image("red")
    assert output.root["images"][1] == {"uri": "gone.png"}
    assert any("gone.png" in note for note in record.notes)
    assert {str(tmp_path / "maps/a b.png"), str(tmp_path / "gone.png")} < record.read.keys()


def import_through_editor(path):
    editor = importers.open_gltf_editor(path, [])
    editor.import_meshes(lambda proxy_path: importers.import_model(proxy_path, io.BytesIO(), []))
    return editor


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_editor_baked_images_replace_the_unused_source_image(tmp_path, image_format):
    document = DocumentBuilder(extensionsUsed=["KHR_texture_transform"])
    source_image = Image.new("RGB", (64, 64), (0, 0, 255))
    source_image.paste((0, 255, 0), (0, 0, 32, 64))
    texture = document.add_texture("red", image_format) | {"extensions": {"KHR_texture_transform": {"scale": [2, 2]}}}
    encoded = io.BytesIO()
    source_image.save(encoded, image_format)
    document.root["images"][0]["bufferView"] = document.add_view(encoded.getvalue())
    document.root["materials"] = [{"pbrMetallicRoughness": {"baseColorTexture": texture}, "extras": {"sku": "a"}}]
    document.add_mesh_node([document.add_primitive(*samples.make_wedges([np.eye(3)] * 2), material=0)])
    editor = import_through_editor(document.write_file(tmp_path / "input.glb"))
    snapshot = reader.read_snapshot(bpy.context, bpy.context.scene.objects)
    inferred = infer(snapshot.source, Settings(find="loose"))
    (meshed,) = inferred.built
    origins = [
        replace(origin, baked=create_pixel_atlas(uv))
        for origin, uv in zip(meshed.origins, [(0.125, 0.125), (0.375, 0.125)], strict=True)
    ]
    result = builder.build_result(bpy.context, snapshot, replace(inferred, built=[replace(meshed, origins=origins)]))
    editor.write_result(bpy.context, result, False, tmp_path / "output.glb")

    output = GlbFile(tmp_path / "output.glb")
    images = [Image.open(io.BytesIO(output.read_view(image["bufferView"]))) for image in output.root["images"]]
    assert [image.format for image in images] == [image_format] * 2
    np.testing.assert_allclose([image.getpixel((0, 0))[:3] for image in images], [(0, 255, 0), (0, 0, 255)], atol=2)
    for index, material in enumerate(output.root["materials"]):
        assert material["pbrMetallicRoughness"] == {"baseColorTexture": {"index": index}}
        assert material["extras"] == {"sku": "a"}
    assert [primitive["material"] for primitive in output.primitives] == [0, 1]
    assert output.count_stored_triangles() == 4


def test_editor_textured_variants_prevent_baking(tmp_path):
    import_through_editor(build_feature_document().write_file(tmp_path / "input.glb"))
    assert textures.find_bakeable_textures(bpy.data.materials["Oak"], "UVMap") == []


def test_editor_no_convertible_mesh_output_equals_input(tmp_path):
    document = build_wedge_document()
    document.root["meshes"][0]["primitives"][0]["extensions"] = {"VENDOR_outline": {"indices": 0}}
    input_path = document.write_file(tmp_path / "input.glb")
    output_path, record = convert_to_glb(input_path)
    assert output_path.read_bytes() == input_path.read_bytes()
    assert (record.status, record.parts) == ("converted", 0)
    assert "VENDOR_outline" in record.notes[0]
    assert program_file.load(output_path.with_suffix(".progrip")).parts == []


def test_editor_unknown_primitive_extension_follows_the_parts(tmp_path):
    document = build_wedge_document()
    document.root["extensionsUsed"] = ["VENDOR_layer"]
    document.root["meshes"][0]["primitives"][0]["extensions"] = {"VENDOR_layer": {"priority": 42}}
    output = GlbFile(convert_to_glb(document.write_file(tmp_path / "input.glb"))[0])
    assert [primitive["extensions"] for primitive in output.primitives] == [{"VENDOR_layer": {"priority": 42}}] * 4


@pytest.mark.parametrize(("triangles", "properties"), [([0, 1, 3], {}), ([0, 1, 2], {"material": 5})])
def test_editor_index_out_of_range_raises(tmp_path, triangles, properties):
    document = DocumentBuilder()
    document.add_mesh_node([document.add_primitive({"POSITION": np.eye(3)}, triangles, **properties)])
    with pytest.raises(ProgripError, match="damaged"):
        convert_to_glb(document.write_file(tmp_path / "input.glb"))
