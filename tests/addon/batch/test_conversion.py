"""The outputs of `progrip convert`, imported again with Blender."""

import shutil

import bpy
import numpy as np
import pytest

from progrip_blender import cli
from progrip_blender.io.usd.openusd import Sdf
from tests.fixtures import batch_samples as samples
from tests.fixtures.gltf_samples import GlbFile, convert_to_glb

pytestmark = pytest.mark.slow


def write_texture(path, color):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = bpy.data.images.new("texture", 2, 2)
    image.pixels = color * 4
    image.file_format = "PNG"
    image.save(filepath=str(path))
    bpy.data.images.remove(image)


def open_model(path):
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    importers = {
        ".blend": bpy.ops.wm.open_mainfile,
        ".glb": bpy.ops.import_scene.gltf,
        ".fbx": bpy.ops.import_scene.fbx,
    }
    importers.get(path.suffix, bpy.ops.wm.usd_import)(filepath=str(path))


def read_visible_positions():
    positions = [
        instance.matrix_world @ vertex.co
        for instance in bpy.context.evaluated_depsgraph_get().object_instances
        if instance.object.type == "MESH"
        for vertex in instance.object.data.vertices
    ]
    return np.unique(np.round(positions, 3) + 0.0, axis=0)


@pytest.mark.parametrize("output_format", ["blend", "glb", "fbx", "usd"])
def test_convert_round_trip_preserves_positions_and_textures(scene, tmp_path, output_format):
    """Two models each have a wood.png with a Windows-style reference. The outputs are then converted again."""
    colors = {"red": [1, 0, 0, 1], "blue": [0, 0, 1, 1]}
    input_directory = tmp_path / "in"
    output_directory = tmp_path / "out"
    library = "newmtl Holz\r\nKd 0,5 0,5 0,5\r\nmap_Kd -s 1 1 1 Maps\\WOOD.png\r\n".encode("utf-8-sig")
    model = f"mtllib A.MTL\nusemtl Holz\n{samples.format_obj()}"
    for name, color in colors.items():
        write_texture(input_directory / name / "maps/wood.png", color)
        samples.write_files(input_directory / name, {f"{name}.obj": model, "a.mtl": library})
    bpy.ops.wm.obj_import(filepath=str(input_directory / "red/red.obj"))
    expected_positions = read_visible_positions()
    command, *arguments = samples.build_convert_arguments(
        input_directory / "red", output_directory, "--format", output_format
    )
    assert cli.main([command, str(input_directory / "blue"), *arguments]) == 0
    shutil.rmtree(input_directory)
    assert samples.run_convert_command(output_directory, tmp_path / "again") == 0
    for name, color in colors.items():
        for path in (output_directory / f"{name}.{output_format}", tmp_path / "again" / f"{name}.blend"):
            open_model(path)
            np.testing.assert_allclose(read_visible_positions(), expected_positions, atol=2e-3)
            assert len(bpy.data.meshes) == 1
            assert "Holz" in bpy.data.materials
            assert [image.pixels[:4] for image in bpy.data.images] == [tuple(color)]
        assert samples.read_report(tmp_path / "again")[f"{name}.blend"]["copies"] == 3


def test_convert_blend_preserves_other_objects_and_runs_no_script(scene, tmp_path):
    samples.write_files(tmp_path, {"Wedges.obj": samples.format_obj()})
    bpy.ops.wm.obj_import(filepath=str(tmp_path / "Wedges.obj"))
    for name, data in (("Rig", None), ("Lamp", bpy.data.lights.new("Lamp", "SUN"))):
        scene.collection.objects.link(bpy.data.objects.new(name, data))
    bpy.data.objects["Wedges"].parent = bpy.data.objects["Rig"]
    bpy.ops.mesh.primitive_monkey_add()
    bpy.context.object.shape_key_add()
    marker_path = tmp_path / "ran"
    script = bpy.data.texts.new("startup.py")
    script.write(f"open({str(marker_path)!r}, 'w')")
    script.use_module = True
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "room.blend"))

    assert samples.run_convert_command(tmp_path / "room.blend", tmp_path / "out", "--preview") == 0
    assert not marker_path.exists()
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "out/room.blend"), use_scripts=False)
    objects = bpy.context.scene.objects
    assert objects["Lamp"].data.type == "SUN"
    assert objects["Suzanne"].data.shape_keys
    assert [obj.data.users for obj in objects["Rig"].children_recursive if obj.data] == [3, 3, 3]
    assert (len(bpy.data.meshes), len(bpy.data.scenes), len(bpy.data.cameras)) == (2, 1, 0)
    assert "shape keys" in samples.read_report(tmp_path / "out")["room.blend"]["notes"][0]
    assert 'src="room.preview.png"' in (tmp_path / "out/preview.html").read_text()
    pixels = np.reshape(bpy.data.images.load(str(tmp_path / "out/room.preview.png")).pixels[:], (512, 2, 512, 4))
    source_colored_fraction, result_colored_fraction = (np.ptp(pixels[..., :3], axis=-1) > 0.2).mean((0, 2))
    assert source_colored_fraction == 0 < result_colored_fraction


def test_convert_binary_file_with_nan_or_truncation_fails(scene, tmp_path):
    bpy.ops.mesh.primitive_monkey_add()
    bpy.context.object.data.vertices[0].co.x = 123.25
    bpy.ops.export_scene.gltf(filepath=str(tmp_path / "a.glb"))
    bpy.ops.wm.usd_export(filepath=str(tmp_path / "b.usdc"))
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "c.blend"), compress=False)
    bpy.context.object.data.attributes["position"].data.foreach_set("vector", np.full(507 * 3, np.nan, np.float32))
    bpy.ops.export_scene.fbx(filepath=str(tmp_path / "d.fbx"), use_mesh_modifiers=False)
    for path in list(tmp_path.iterdir()):
        data = path.read_bytes()
        path.with_stem(f"truncated-{path.stem}").write_bytes(data[: len(data) // 2])
        path.write_bytes(data.replace(np.float32(123.25).tobytes(), np.float32(np.nan).tobytes()))
    assert samples.run_convert_command(tmp_path, tmp_path / "out") == 1
    for name, entry in samples.read_report(tmp_path / "out").items():
        assert ("cut short" if name.startswith("truncated") else "not finite") in entry["error"]


@pytest.mark.parametrize(
    ("options", "expected_part_count"), [([], 2), (["--keep-inside-out"], 2), (["--flip-inside-out"], 1)]
)
def test_convert_inverted_instance_is_linked_only_on_request(tmp_path, options, expected_part_count):
    faces = np.concatenate([samples.FACES[:8], samples.FACES[8:, ::-1]])
    samples.write_files(tmp_path, {"a.obj": samples.format_obj(faces=faces)})
    assert samples.run_convert_command(tmp_path / "a.obj", tmp_path / "out", *options) == 0
    assert samples.read_report(tmp_path / "out")["a.blend"]["parts"] == expected_part_count


@pytest.mark.parametrize("output_format", ["blend", "glb", "fbx", "usd"])
def test_convert_file_without_splittable_mesh_writes_it_whole(addon, scene, tmp_path, output_format):
    bpy.ops.mesh.primitive_monkey_add()
    for name in ("Basis", "Smile"):
        bpy.context.object.shape_key_add(name=name)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "face.blend"))
    output_path, record = convert_to_glb(tmp_path / "face.blend", output_format)
    assert (record.status, record.parts) == ("converted", 0)
    assert record.notes[0].startswith('Left unchanged: "Suzanne" has shape keys')
    open_model(output_path)
    (mesh,) = bpy.data.meshes
    assert len(mesh.loop_triangles) == 968
    assert mesh.shape_keys.key_blocks.keys()[1:] == ["Smile"]


def test_convert_mesh_that_is_itself_a_target_is_written_whole(addon, scene, tmp_path):
    bpy.ops.mesh.primitive_monkey_add()
    scene["shape"] = bpy.context.object.data
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "face.blend"))
    output_path, record = convert_to_glb(tmp_path / "face.blend")
    assert record.notes[0] == 'Left "Suzanne" whole: "Scene" reads its mesh.'
    assert GlbFile(output_path).count_stored_triangles() == 968


def test_convert_invisible_usd_mesh_is_written_unchanged(addon, tmp_path):
    text = samples.format_usda().replace(
        "int[] faceVertexCounts", 'token visibility = "invisible"\nint[] faceVertexCounts'
    )
    output_path, record = convert_to_glb(samples.write_files(tmp_path, {"a.usda": text}) / "a.usda", "usd")
    assert record.notes[0].startswith('Left unchanged: "/Wedges"')
    layers = [Sdf.Layer.FindOrOpen(str(path)) for path in (output_path, tmp_path / "a.usda")]
    assert layers[0].ExportToString() == layers[1].ExportToString()
