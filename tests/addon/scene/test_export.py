"""Exported files are imported again, and must have the same appearance, no duplicate surface and the fewest meshes."""

import json
import struct

import bpy
import numpy as np
import pytest
from scipy.spatial import cKDTree

from progrip_blender.bpy_utils import mesh_arrays
from progrip_blender.io import export_scene
from progrip_blender.io.usd.openusd import Usd
from progrip_blender.scene import export
from progrip_blender.storage import schema, source_objects
from progrip_core.errors import ProgripError
from tests.fixtures.scene_models import (
    BOX_FACES,
    add_materials,
    add_random_attribute,
    add_scene_object,
    assert_corners_equal,
    capture_file_state,
    convert_with_oracle,
    create_joined_boxes,
    create_random_pose,
    get_mesh_objects,
    read_visible_corners,
)
from tests.fixtures.usd_stages import list_prims

pytestmark = [pytest.mark.usefixtures("scene"), pytest.mark.slow]
EXTENSIONS = [".glb", ".fbx", ".usda"]


def count_meshes_and_instances(path):
    """Return the number of meshes that a file stores, and the number of their instances."""
    if path.suffix == ".glb":
        data = path.read_bytes()
        gltf = json.loads(data[20 : 20 + struct.unpack_from("<I", data, 12)[0]])
        return len(gltf["meshes"]), sum("mesh" in node for node in gltf["nodes"])
    if path.suffix == ".fbx":
        from io_scene_fbx import parse_fbx

        (objects,) = [element for element in parse_fbx.parse(str(path))[0].elems if element.id == b"Objects"]
        element_ids = [element.id for element in objects.elems if element.props[2] == b"Mesh"]
        return element_ids.count(b"Geometry"), element_ids.count(b"Model")
    text = path.read_text()
    assert "progrip" not in text and "look1" not in text
    mesh_count = text.count("faceVertexCounts")  # of geometries, which several appearances share
    if bpy.app.version < (4, 5):  # the first instance holds the mesh, and the others refer to it
        return mesh_count, len(list_prims(Usd.Stage.Open(str(path)), "Mesh"))
    return mesh_count, text.count("instanceable = true")


def import_corners(path):
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    importer = {".glb": bpy.ops.import_scene.gltf, ".fbx": bpy.ops.import_scene.fbx, ".usda": bpy.ops.wm.usd_import}
    importer[path.suffix](filepath=str(path))
    return read_visible_corners()


def assert_same_corners(before, after, with_uvs=True):
    """Compare the sets of corner positions, normals, materials and UVs, which do not depend on the triangulation."""

    def stack_features(corners):
        uvs = [corners.get("UVMap", corners.get("st"))] if with_uvs else []
        material = np.array([sum(name.split(".")[0].encode()) for name in corners["material"][:, 0]])
        return np.column_stack([corners["position"][:, :3], 0.1 * corners["normal"], material, *uvs])

    expected = stack_features(before)
    actual = stack_features(after)
    assert max(cKDTree(expected).query(actual)[0].max(), cKDTree(actual).query(expected)[0].max()) < 2e-3


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("points", [False, True])
def test_export_instances_with_different_appearance_get_separate_meshes(tmp_path, extension, points):
    model = create_joined_boxes([create_random_pose(seed) for seed in range(8)] + [create_random_pose(8, mirror=True)])
    add_materials(model, np.repeat([0, 0, 0, 0, 0, 1, 1, 0, 0], len(BOX_FACES)))
    vertices = np.array([loop.vertex_index for loop in model.data.loops])
    uvs = np.c_[vertices % 8 / 8, np.isin(vertices // 8, (3, 4))]
    mesh_arrays.write_attribute_layer(model.data, "UVMap", mesh_arrays.AttributeLayer("CORNER", "FLOAT2", uvs))
    if extension != ".usda" and not points:
        add_random_attribute(model, "not in the file", "FLOAT", "POINT")
    before = read_visible_corners()
    convert_with_oracle([model], points=points)
    converted = capture_file_state()
    path = tmp_path / f"model{extension}"
    assert export.export(bpy.context, path) == export_scene.ExportCounts(objects=9, meshes=3, unshared=2)
    assert capture_file_state() == converted
    assert count_meshes_and_instances(path) == (1 if extension == ".usda" else 3, 9)
    assert_same_corners(before, import_corners(path))


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_export_instances_with_modifiers_share_one_baked_mesh(tmp_path, extension):
    model = create_joined_boxes([create_random_pose(seed) for seed in range(3)], smooth=True)
    model.modifiers.new("Round", "SUBSURF").render_levels = 1
    before = read_visible_corners()
    convert_with_oracle([model])
    assert export.export(bpy.context, tmp_path / f"model{extension}").unshared == 0
    assert count_meshes_and_instances(tmp_path / f"model{extension}") == (1, 3)
    assert_same_corners(before, import_corners(tmp_path / f"model{extension}"), with_uvs=False)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_export_sheared_hierarchy_preserves_transforms_names_and_children(tmp_path, extension):
    model = create_joined_boxes()
    child = create_joined_boxes([np.eye(4)], "Child")
    lamp = add_scene_object("Lamp")
    add_random_attribute(model, "UVMap", "FLOAT2", "CORNER")
    add_random_attribute(child, "UVMap", "FLOAT2", "CORNER")
    model.scale = (1, 2, 3)
    model.rotation_euler = (1, 0, 0)
    child.rotation_euler = (1, 1, 1)
    child.parent = model
    lamp.parent = child
    child.matrix_parent_inverse = model.matrix_basis.inverted()
    before = read_visible_corners()
    source_objects.delete_sources(convert_with_oracle([model, child]))
    converted = capture_file_state()
    export.export(bpy.context, tmp_path / f"model{extension}")
    assert capture_file_state() == converted
    assert_same_corners(before, import_corners(tmp_path / f"model{extension}"))
    assert bpy.data.objects["Lamp"].parent.name == "Child"


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_export_animated_source_preserves_keyframes(scene, tmp_path, extension):
    model = create_joined_boxes()
    scene.frame_end = 6
    add_random_attribute(model, "UVMap", "FLOAT2", "CORNER")
    for frame in (6, 1):
        model.location.z = 10 * frame
        model.keyframe_insert("location", frame=frame)
    convert_with_oracle([model])
    export.export(bpy.context, tmp_path / f"model{extension}")
    assert extension != ".usda" or count_meshes_and_instances(tmp_path / "model.usda")[0] == 1
    start = import_corners(tmp_path / f"model{extension}")["position"][:, 2].mean()
    bpy.context.scene.frame_set(8)
    assert read_visible_corners()["position"][:, 2].mean() - start == pytest.approx(50, abs=0.01)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_builtin_exporter_on_result_writes_surface_once(tmp_path, extension):
    model = create_joined_boxes()
    model.parent = add_scene_object("Parent")
    before = read_visible_corners()
    path = tmp_path / f"model{extension}"
    convert_with_oracle([model])
    exporter = {".glb": bpy.ops.export_scene.gltf, ".fbx": bpy.ops.export_scene.fbx, ".usda": bpy.ops.wm.usd_export}
    exporter[extension](filepath=str(path))
    after = import_corners(path)
    assert len(get_mesh_objects()) == 4
    assert_same_corners(before, after, with_uvs=False)


def test_export_with_objects_writes_only_those(tmp_path):
    model = create_joined_boxes()
    model.parent = create_joined_boxes(name="Other")
    collection = convert_with_oracle([model])
    export.export(bpy.context, tmp_path / "model.glb", objects=schema.get_result_objects(collection))
    assert bpy.context.scene.name == "Scene"
    assert count_meshes_and_instances(tmp_path / "model.glb") == (1, 4)


@pytest.mark.parametrize("extension", [*EXTENSIONS, ".txt"])
def test_export_invalid_path_raises_and_restores_scene(tmp_path, extension):
    model = create_joined_boxes()
    add_random_attribute(model, "UVMap", "FLOAT2", "CORNER")
    convert_with_oracle([model])
    before = capture_file_state()
    (tmp_path / "file").touch()
    with pytest.raises(ProgripError, match=f"model{extension}"):
        export.export(bpy.context, tmp_path / "file" / f"model{extension}")
    assert capture_file_state() == before


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_export_collection_instances_of_result_are_written(scene, tmp_path, extension):
    model = create_joined_boxes()
    library = bpy.data.collections.new("Library")
    add_random_attribute(model, "UVMap", "FLOAT2", "CORNER")
    library.objects.link(model)
    scene.collection.objects.unlink(model)
    scene.collection.children.link(library)
    bpy.context.view_layer.layer_collection.children["Library"].exclude = True
    for height in (10, 20):
        instance = add_scene_object("Instance")
        instance.instance_type = "COLLECTION"
        instance.instance_collection = library
        instance.location.z = height
    before = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners())
    export.export(bpy.context, tmp_path / f"model{extension}")
    assert_same_corners(before, import_corners(tmp_path / f"model{extension}"))
