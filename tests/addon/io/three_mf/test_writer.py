import io

import bpy
import numpy as np
import pytest
from PIL import Image
from scipy.spatial import cKDTree

from progrip_blender.batch import conversion
from progrip_blender.bpy_utils.compat import enable_shader_nodes
from progrip_blender.io.three_mf import library
from progrip_blender.scene.export import export
from tests.fixtures import batch_samples
from tests.fixtures import scene_models as models
from tests.fixtures import three_mf_samples as samples
from tests.fixtures.batch_samples import FACES, VERTICES
from tests.fixtures.gltf_samples import convert_to_glb, encode_image
from tests.fixtures.model_import import import_content


def export_scene(path):
    initial_state = models.capture_file_state()
    counts = export(bpy.context, path)
    assert models.capture_file_state() == initial_state
    reader = library.create_model().QueryReader("3mf")
    reader.SetStrictModeActive(True)
    reader.ReadFromFile(str(path))
    return samples.ThreeMfFile(path), counts.notes


def assert_points_equal(actual, expected, tolerance):
    actual, expected = np.reshape(actual, (-1, 3)), np.reshape(expected, (-1, 3))
    assert max(cKDTree(actual).query(expected)[0].max(), cKDTree(expected).query(actual)[0].max()) < tolerance


def test_export_instances_are_components_of_one_item_and_right_side_out(scene, tmp_path):
    box = models.create_joined_boxes([np.eye(4)], "Box")
    rig = models.add_scene_object("Rig")
    rig.scale = 1, -2, 1
    rig["batch"] = 7
    objects = [box, *(models.add_scene_object(name, box.data) for name in ("Box", "Left <é>", "Box"))]
    for index, obj in enumerate(objects):
        obj.location = 123.456789 * index, 0, 0
        obj.rotation_euler = 0.1, 0.2 * index, 0.3
        obj.scale.x = -1 if index % 2 else 1
        obj.parent = rig if index > 1 else None
    bpy.context.view_layer.update()
    expected = [obj.matrix_world @ vertex.co for obj in objects for vertex in box.data.vertices]
    file, notes = export_scene(tmp_path / "a.3mf")
    triangles, _ = file.read_corners()
    assert_points_equal(triangles, expected, 1e-4)
    assert (len(file.items), len(file.meshes), notes, file.root.get("unit")) == (1, 2, (), "meter")
    box_volume = samples.compute_signed_volume(
        models.BOX_VERTICES[[face.vertices[:] for face in box.data.loop_triangles]]
    )
    volumes = sorted(map(samples.compute_signed_volume, np.split(triangles, 4)))
    np.testing.assert_allclose(volumes, box_volume * np.array([1, 1, 2, 2]), rtol=1e-4)
    import_content(tmp_path, "a.3mf", (tmp_path / "a.3mf").read_bytes())
    assert bpy.data.objects["Rig"]["batch"] == 7
    assert "Left <é>" in [obj.name for obj in bpy.data.objects["Rig"].children_recursive]


def test_export_keeps_base_colors_vertex_colors_and_mapped_textures(scene, tmp_path):
    bpy.ops.mesh.primitive_cube_add(calc_uvs=False)
    box = bpy.context.object
    models.add_materials(box, [0, 0, 1, 1, 2, 2])
    models.add_random_attribute(box, "UVMap", "FLOAT2", "CORNER")
    models.add_random_attribute(box, "Paint", "BYTE_COLOR", "POINT")
    box.scale.x = -1
    trees = [enable_shader_nodes(material) for material in box.data.materials]
    trees[0].nodes["Principled BSDF"].inputs["Base Color"].default_value = 1, 0.2158605, 0, 1
    paint = trees[1].nodes.new("ShaderNodeVertexColor")
    paint.layer_name = "Paint"
    coordinates, mapping, texture = (
        trees[2].nodes.new(f"ShaderNode{name}") for name in ("TexCoord", "Mapping", "TexImage")
    )
    mapping.inputs["Scale"].default_value = 2, 3, 1
    texture.image = bpy.data.images.new("Grain", 2, 2)
    texture.image.pixels = [0, 0, 1, 1] * 4
    trees[2].links.new(coordinates.outputs["UV"], mapping.inputs[0])
    trees[2].links.new(mapping.outputs[0], texture.inputs[0])
    for node in (paint, texture):
        node.id_data.links.new(node.outputs["Color"], node.id_data.nodes["Principled BSDF"].inputs["Base Color"])
    file, _ = export_scene(tmp_path / "a.3mf")
    triangles, appearances = file.read_corners()
    mesh = box.data
    corners = [corner for triangle in mesh.loop_triangles for corner in np.take(triangle.loops, [0, 2, 1])]
    for corner, position, appearance in zip(corners, triangles.reshape(-1, 3), appearances, strict=True):
        vertex = mesh.loops[corner].vertex_index
        np.testing.assert_allclose(position, np.array(mesh.vertices[vertex].co) * (-1, 1, 1), atol=1e-6)
        if corner < 8:
            assert appearance == {"name": "Oak", "displaycolor": "#FF8000FF"}
        elif corner < 16:
            channels = np.rint(255 * np.array(mesh.attributes["Paint"].data[vertex].color_srgb)).astype(np.uint8)
            assert appearance == {"color": f"#{channels.tobytes().hex().upper()}"}
        else:
            expected_uv = np.array(mesh.uv_layers[0].uv[corner].vector) * (2, 3)
            np.testing.assert_allclose([float(appearance[key]) for key in "uv"], expected_uv, atol=1e-5)
    assert Image.open(io.BytesIO(file.members["/3D/Textures/Grain.png"])).getpixel((0, 0))[:3] == (0, 0, 255)


def test_export_welds_seams_evaluates_text_and_names_open_and_hidden_meshes(scene, tmp_path):
    soup = bpy.data.meshes.new("Soup")
    soup.from_pydata(VERTICES[FACES[:4]].reshape(-1, 3).tolist(), [], np.arange(12).reshape(-1, 3).tolist())
    models.add_scene_object("Soup", soup)
    bpy.ops.object.text_add()
    models.create_joined_boxes(name="Spare").hide_render = True
    file, notes = export_scene(tmp_path / "a.3mf")
    vertex_counts = {mesh.get("name"): len(mesh.findall(".//{*}vertex")) for mesh, _ in file.iterate_meshes()}
    assert vertex_counts.keys() == {"Soup", "Text"}
    assert (vertex_counts["Soup"], len(file.meshes)) == (4, 3)
    assert [note.rpartition(": ")[2] for note in notes] == ['"Text".', '"Spare".']


@pytest.mark.slow
def test_convert_3mf_keeps_items_unit_metadata_and_texture(addon, tmp_path):
    texture = '<m:texture2d id="3" path="/3D/Textures/wood.png" contenttype="image/png"/>'
    texture += '<m:texture2dgroup id="4" texid="3"><m:tex2coord u="0.25" v="0.5"/></m:texture2dgroup>'
    mesh = samples.format_mesh(9, 'name="Wedges" pid="4" pindex="0"', vertices=VERTICES, faces=FACES)
    items = '<item objectid="9"/><item objectid="9" transform="1 0 0 0 1 0 0 0 1 0 50.5 0"/>'
    model = samples.format_model(texture + mesh, items, "inch", '<metadata name="Title">Kit</metadata>')
    members = {"3D/Textures/wood.png": encode_image("blue")}
    input_path = samples.write_package(tmp_path / "a.3mf", model, members)
    output_path, record = convert_to_glb(input_path, "3mf")
    expected, actual = samples.ThreeMfFile(input_path), samples.ThreeMfFile(output_path)
    (triangles, appearances), (expected_triangles, expected_appearances) = (
        actual.read_corners(),
        expected.read_corners(),
    )
    assert_points_equal(triangles, expected_triangles, 1e-4)
    assert samples.compute_signed_volume(triangles) == pytest.approx(
        samples.compute_signed_volume(expected_triangles), 1e-4
    )
    assert [{key: float(value) for key, value in entry.items()} for entry in appearances] == [
        {"u": 0.25, "v": 0.5}
    ] * len(expected_appearances)
    assert (record.parts, record.copies, record.notes) == (1, 6, [])
    assert (len(actual.items), actual.root.get("unit"), actual.metadata["Title"]) == (2, "inch", "Kit")
    assert actual.members["/3D/Textures/wood.png"] == members["3D/Textures/wood.png"]


@pytest.mark.slow
@pytest.mark.parametrize("offset", [(0, 0, 0), (500_000.123, 5_400_000.456, 300.789)])
def test_convert_stl_keeps_its_numbers_as_millimeters(addon, tmp_path, offset):
    batch_samples.write_files(tmp_path, {"a.stl": batch_samples.format_stl(VERTICES + offset)})
    file = samples.ThreeMfFile(convert_to_glb(tmp_path / "a.stl", "3mf")[0])
    assert (file.root.get("unit"), len(file.items), len(list(file.iterate_meshes()))) == ("millimeter", 1, 3)
    assert_points_equal(file.read_corners()[0], VERTICES + offset, 1e-4)


@pytest.mark.slow
def test_convert_to_3mf_names_what_it_cannot_hold(addon, scene, tmp_path):
    models.create_joined_boxes().keyframe_insert("location")
    models.add_scene_object("Lamp", bpy.data.lights.new("Lamp", "POINT"))
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    _, record = convert_to_glb(tmp_path / "a.blend", "3mf")
    assert record.notes == ['Not in the output: lights "Lamp".', 'Not in the output: animations "ModelAction".']


@pytest.mark.slow
def test_convert_to_3mf_does_not_cut_a_solid_into_open_parts(addon, tmp_path, monkeypatch):
    def create_inference_function(settings):
        def run_inference(snapshot):
            if len(requested_settings) > 1:
                return (yield from original_function(settings)(snapshot))
            return models.make_partition_oracle([0], list(range(1, 12)))(snapshot.source)

        requested_settings.append(settings)
        return run_inference

    requested_settings = []
    original_function = conversion.create_inference_function
    monkeypatch.setattr(conversion, "create_inference_function", create_inference_function)
    batch_samples.write_files(tmp_path, {"a.stl": batch_samples.format_stl()})
    _, record = convert_to_glb(tmp_path / "a.stl", "3mf")
    assert (record.parts, record.copies) == (1, 3)
    assert record.notes == ["Only separate components are linked, since 3MF cannot print parts with open cuts."]


@pytest.mark.slow
def test_convert_to_3mf_keeps_a_cavity_in_the_mesh_around_it(addon, tmp_path):
    center = VERTICES[:4].mean(0)
    vertices = np.vstack([VERTICES, center + 0.5 * (VERTICES[:4] - center)])
    batch_samples.write_files(
        tmp_path, {"a.obj": batch_samples.format_obj(vertices, np.vstack([FACES, FACES[:4, ::-1] + 12]))}
    )
    output_path, record = convert_to_glb(tmp_path / "a.obj", "3mf")
    (mesh,) = samples.ThreeMfFile(output_path).meshes
    assert len(mesh.findall(".//{*}triangle")) == 16
    assert "has cavities" in record.notes[0]
