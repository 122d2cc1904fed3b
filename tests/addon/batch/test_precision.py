"""Georeferenced models keep their shape and their position in every input and output format."""

import base64
import json
import struct

import bpy
import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree

import progrip_core
from progrip_blender.io.georeference import Y_UP_TO_Z_UP, get_scene_origin
from progrip_blender.io.recentering import recenter_scene
from progrip_blender.io.usd.openusd import Usd, UsdGeom
from progrip_core.geometry.transforms import transform_points
from tests.fixtures import batch_samples as samples
from tests.fixtures.batch_samples import FACES, VERTICES
from tests.fixtures.model_import import import_content

pytestmark = pytest.mark.slow

OFFSET = np.array([500_000.123, 5_400_000.456, 300.789])
POSITIONS = VERTICES + OFFSET
SECOND_OFFSET = OFFSET + np.array([0.1, 20.3, 0.2])


def format_gltf():
    """A rotated root, which converts Z up to Y up, with two distant instances."""
    data = VERTICES[FACES].astype("<f4").tobytes()
    bounds = {"min": VERTICES.min(0).tolist(), "max": VERTICES.max(0).tolist()}
    root = {"matrix": [1, 0, 0, 0, 0, 0, -1, 0, 0, 1, 0, 0, 0, 0, 0, 1], "children": [1, 2]}
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [root, *({"mesh": 0, "translation": offset.tolist()} for offset in (OFFSET, SECOND_OFFSET))],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": 36, "type": "VEC3", **bounds}],
        "bufferViews": [{"buffer": 0, "byteLength": len(data)}],
        "buffers": [{"byteLength": len(data), "uri": f"data:;base64,{base64.b64encode(data).decode()}"}],
    }
    return json.dumps(document)


def format_usda():
    """Y up and centimeters."""
    translation = tuple((100 * OFFSET @ Y_UP_TO_Z_UP).tolist())
    operations = f'double3 xformOp:translate = {translation}\nuniform token[] xformOpOrder = ["xformOp:translate"]\n'
    text = samples.format_usda(100 * VERTICES @ Y_UP_TO_Z_UP).replace("metersPerUnit = 1", "metersPerUnit = 0.01")
    return text.replace("int[] faceVertexCounts", f"{operations}int[] faceVertexCounts")


def encode_double_ply():
    header = samples.format_ply_header("binary_big_endian").replace("float", "double").encode()
    return header + POSITIONS.astype(">f8").tobytes() + b"".join(struct.pack(">B3i", 3, *face) for face in FACES)


FILES = {
    "obj.obj": samples.format_obj(POSITIONS @ Y_UP_TO_Z_UP),
    "stl.stl": samples.format_stl(POSITIONS),
    "ply.ply": samples.format_ply(POSITIONS),
    "double.ply": encode_double_ply(),
    "off.off": samples.format_off(POSITIONS),
    "fbx.fbx": samples.format_fbx(POSITIONS @ Y_UP_TO_Z_UP),
    "gltf.gltf": format_gltf(),
    "usda.usda": format_usda(),
}


def read_positions(path):
    """Return the float64 world positions with Z up."""
    if path.suffix == ".glb":
        return np.asarray(trimesh.load_scene(path).to_geometry().vertices) @ Y_UP_TO_Z_UP.T
    if path.suffix == ".usd":
        stage = Usd.Stage.Open(str(path))
        meshes = filter(None, map(UsdGeom.Mesh, stage.Traverse(Usd.TraverseInstanceProxies())))
        instances = [(np.array(mesh.ComputeLocalToWorldTransform(0)).T, mesh.GetPointsAttr().Get()) for mesh in meshes]
        positions = np.concatenate([transform_points(matrix, np.array(points, float)) for matrix, points in instances])
        positions *= UsdGeom.GetStageMetersPerUnit(stage)
        return positions @ Y_UP_TO_Z_UP.T if UsdGeom.GetStageUpAxis(stage) == "Y" else positions
    if path.suffix == ".fbx":
        from io_scene_fbx.parse_fbx import parse

        bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
        bpy.ops.wm.fbx_import(filepath=str(path))
        (records,) = [section.elems for section in parse(str(path))[0].elems if section.id == b"Objects"]
        (root,) = [record for record in records if record.props[1].startswith(b"Georeference")]
        origin = Y_UP_TO_Z_UP @ root.elems[1].elems[0].props[4:] / 100
        np.testing.assert_allclose(bpy.data.objects["Georeference"].location, origin, rtol=1e-6)
        bpy.data.objects["Georeference"].location = (0, 0, 0)
        bpy.context.view_layer.update()
    else:
        import_content(path.parent, path.name, path.read_bytes())
        origin = get_scene_origin(bpy.context.scene)
    objects = [obj for obj in bpy.context.scene.objects if obj.type == "MESH"]
    return origin + np.array([obj.matrix_world @ vertex.co for obj in objects for vertex in obj.data.vertices])


def measure_distance(first, second):
    return max(cKDTree(first).query(second)[0].max(), cKDTree(second).query(first)[0].max())


@pytest.mark.parametrize("output_format", ["blend", "glb", "fbx", "usd"])
def test_convert_georeferenced_model_keeps_its_coordinates(tmp_path, output_format):
    output_directory = tmp_path / "out"
    input_directory = samples.write_files(tmp_path / "in", FILES)
    assert samples.run_convert_command(input_directory, output_directory, "--format", output_format) == 0
    for name, entry in samples.read_report(output_directory).items():
        expected = np.concatenate([POSITIONS, VERTICES + SECOND_OFFSET]) if name.startswith("gltf") else POSITIONS
        assert measure_distance(read_positions(output_directory / name), expected) < 1e-4, name
        assert entry["worst_error"] < 1e-4, name
        parts = progrip_core.load((output_directory / name).with_suffix(".progrip")).parts
        positions = [transform_points(matrix, part.mesh.vertices) for part in parts for matrix in part.matrices]
        assert measure_distance(np.concatenate(positions), expected) < 1e-4, name


def test_convert_fbx_translation_in_text_and_binary_keeps_double_precision(tmp_path):
    """The second conversion reads the binary output of the first, whose root node has the translation."""
    samples.write_files(tmp_path, {"a.fbx": samples.format_fbx(VERTICES @ Y_UP_TO_Z_UP, OFFSET @ Y_UP_TO_Z_UP)})
    for input_name, output_name in (("a.fbx", "binary/a.fbx"), ("binary/a.fbx", "out/a.usd")):
        output_path = tmp_path / output_name
        arguments = (tmp_path / input_name, output_path.parent, "--format", output_path.suffix[1:])
        assert samples.run_convert_command(*arguments) == 0
        assert measure_distance(read_positions(output_path), POSITIONS) < 1e-4
        assert samples.read_report(output_path.parent)[output_path.name]["worst_error"] < 1e-4


def test_recenter_scene_unknown_exact_location_returns_rounding_error(scene):
    obj = bpy.data.objects.new("Distant", bpy.data.meshes.new("Distant"))
    obj.location = OFFSET
    bpy.context.scene.collection.objects.link(obj)
    bpy.context.view_layer.update()
    error = recenter_scene(bpy.context.scene, None)
    assert 0 < np.linalg.norm(get_scene_origin(bpy.context.scene) + obj.location - OFFSET) <= error < 0.3
