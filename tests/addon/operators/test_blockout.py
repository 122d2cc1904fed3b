"""Block-outs in Blender, against the executors' voxels."""

import bpy
import igl
import numpy as np
import pytest
from mathutils import Euler, Matrix

from progrip_blender.editing import blockout
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.languages.fitted_program import FittedProgram
from progrip_core.languages.registry import get_language
from tests.fixtures.shape_programs import BRACE_PROGRAM, CARVED_PROGRAM, TABLE_PROGRAM, create_table_mesh
from tests.fixtures.ui_models import create_and_convert_box_model, get_instance_groups, select_objects

pytestmark = pytest.mark.slow
TO_MODEL = np.array([[0.07, 0, 0, -1.3], [0, 0.07, 0, 0.1], [0, 0, 0.07, 5], [0, 0, 0, 1]])
FRAME = np.array(Matrix.LocRotScale((3, -2, 1), Euler((0.3, 0.2, 1)), None))


def read_world_mesh(objects):
    meshes = [blockout.read_upright_mesh(bpy.context, obj) for obj in objects]
    return Mesh.concatenate(
        [Mesh.from_faces(transform_points(frame, mesh.vertices), mesh.triangles) for mesh, frame in meshes]
    )


def build_program(name, text):
    language = get_language(name)
    program = language.parse_program(text)
    fitted = FittedProgram(name, text, "iou", 1, language.build_solids(program), TO_MODEL)
    return blockout.build_blockout(bpy.context, fitted, "Model", FRAME), language.execute_programs([program])[0].numpy()


def sample_voxels(objects):
    mesh = read_world_mesh(objects)
    centers = transform_points(FRAME @ TO_MODEL, np.indices((32, 32, 32)).reshape(3, -1).T + 0.5)
    return igl.fast_winding_number(mesh.vertices, mesh.triangles, centers).reshape(32, 32, 32) > 0.5


@pytest.mark.parametrize(
    ("name", "text", "max_mismatch"),
    [
        ("csg3d", CARVED_PROGRAM, 0.01),  # An ellipsoid is a polyhedron in Blender.
        ("csg3d", "difference(union(box(1, 9, 1, 9, 1, 9), box(9, 20, 1, 9, 1, 5)), box(3, 20, 1, 4, 1, 9))", 0),
        ("shapeassembly", TABLE_PROGRAM, 0),
        ("shapeassembly", BRACE_PROGRAM, 0),
    ],
    ids=["ellipsoids", "flush boxes", "table", "braces"],
)
def test_build_blockout_agrees_with_the_executor(name, text, max_mismatch):
    objects, expected = build_program(name, text)
    assert (sample_voxels(objects) != expected).sum() <= max_mismatch * expected.sum()


def test_build_blockout_flush_cut_leaves_no_skin_and_stays_live():
    (result,), _ = build_program("csg3d", "difference(box(1, 11, 1, 11, 1, 11), box(1, 6, 1, 11, 1, 11))")
    assert read_world_mesh([result]).triangle_areas.sum() / 0.07**2 == pytest.approx(400, rel=0.01)
    (modifier,) = result.modifiers
    assert modifier.object.hide_render
    modifier.object.location.x -= 2 * 0.07
    assert sample_voxels([result]).sum() == 700


def test_build_blockout_copies_of_a_cuboid_share_a_mesh():
    objects, _ = build_program("shapeassembly", TABLE_PROGRAM)
    assert [obj.data.users for obj in objects] == [1, 2, 2, 3, 3, 3]


def test_block_out_mirrored_and_rotated_object_is_covered_and_unchanged(scene):
    table = create_table_mesh()
    source = bpy.data.objects.new("Table", bpy.data.meshes.new("Table"))
    source.data.from_pydata(table.vertices.tolist(), [], table.triangles.tolist())
    source.matrix_world = Matrix.LocRotScale((5, 1, 2), Euler((1.57, 0, 0.5)), (-2, 1, 1.5))
    scene.collection.objects.link(source)
    select_objects(source)
    before = read_world_mesh([source]).vertices
    assert bpy.ops.progrip.block_out(language="csg3d") == {"FINISHED"}
    after = read_world_mesh(bpy.context.selected_objects).vertices
    np.testing.assert_allclose([after.min(0), after.max(0)], [before.min(0), before.max(0)], atol=0.3)
    np.testing.assert_array_equal(read_world_mesh([source]).vertices, before)
    assert bpy.data.texts["Table csg3d"].as_string().startswith("# csg3d, iou 1.000\n")


def test_block_out_one_part_leaves_the_result_alone():
    create_and_convert_box_model()
    groups = get_instance_groups()
    select_objects(groups[0][0])
    assert bpy.ops.progrip.block_out(language="shapeassembly") == {"FINISHED"}
    actual, expected = (read_world_mesh(objects).vertices for objects in (bpy.context.selected_objects, groups[0][:1]))
    np.testing.assert_allclose([actual.min(0), actual.max(0)], [expected.min(0), expected.max(0)], atol=0.2)
    assert get_instance_groups() == groups


def test_block_out_mesh_without_faces_adds_nothing(scene):
    assert not bpy.ops.progrip.block_out.poll()
    source = bpy.data.objects.new("Empty", bpy.data.meshes.new("Empty"))
    scene.collection.objects.link(source)
    select_objects(source)
    with pytest.raises(RuntimeError, match="no face with an area"):
        bpy.ops.progrip.block_out()
    assert len(bpy.data.objects) == 1
