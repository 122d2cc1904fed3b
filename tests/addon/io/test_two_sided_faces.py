"""Faces that a file lists once for each side."""

import bpy
import numpy as np
import pytest

from progrip_blender.bpy_utils.mesh_arrays import read_corner_normals
from tests.fixtures.model_import import import_content

TWO_SIDED_QUADS = """
v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nv 2 0 0\nv 2 1 0
vn 0.6 0 0.8\nvn 0 0.6 -0.8
usemtl Front
f 1//1 2//1 3//1 4//1\nf 2//1 5//1 6//1 3//1
usemtl Back
f 4//2 3//2 2//2 1//2\nf 3//2 6//2 5//2 2//2
"""


@pytest.mark.parametrize("duplicate", ["", "f 2//1 3//1 4//1 1//1\n"])
def test_import_obj_two_sided_faces_keep_both_sides_with_their_materials_and_normals(tmp_path, duplicate):
    import_content(tmp_path, "a.obj", TWO_SIDED_QUADS + duplicate)
    (mesh,) = bpy.data.meshes
    assert not mesh.validate()
    assert len(mesh.vertices) == 12
    sides = [(mesh.materials[face.material_index].name, face.normal.z) for face in mesh.polygons]
    assert sorted(sides) == [("Back", -1)] * 2 + [("Front", 1)] * 2
    expected = [(0.6, 0, 0.8) if name == "Front" else (0, 0.6, -0.8) for name, _ in sides]
    np.testing.assert_allclose(read_corner_normals(mesh), np.repeat(expected, 4, axis=0), atol=1e-3)


@pytest.mark.parametrize("extension", ["fbx", "usda"])
def test_import_two_sided_faces_in_other_formats_keep_both_sides(tmp_path, scene, extension):
    mesh = bpy.data.meshes.new("Leaf")
    mesh.from_pydata([(0, 0, 0), (1, 0, 0), (0, 1, 0)], [], [(0, 1, 2), (2, 1, 0)])
    scene.collection.objects.link(bpy.data.objects.new("Leaf", mesh))
    path = tmp_path / f"source.{extension}"
    (bpy.ops.export_scene.fbx if extension == "fbx" else bpy.ops.wm.usd_export)(filepath=str(path))
    import_content(tmp_path, f"a.{extension}", path.read_bytes())
    (mesh,) = bpy.data.meshes
    np.testing.assert_allclose(sorted(face.normal.z for face in mesh.polygons), [-1, 1], atol=1e-6)
