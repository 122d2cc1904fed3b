"""The operators that edit implicit parts."""

import bpy
import numpy as np
import pytest

from progrip_blender.editing import program_io
from progrip_blender.storage import queries
from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import get_instance_counts, get_instance_groups, get_last_result, ops, select_objects

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def implicit_blend_path(addon, tmp_path_factory):
    """Three cylinders and two cubes, converted to implicit parts once per module."""
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    for index in range(3):
        bpy.ops.mesh.primitive_cylinder_add(location=(3 * index, 0, 0), depth=4)
    for index in range(2):
        bpy.ops.mesh.primitive_cube_add(location=(3 * index, 4, 0))
    select_objects(*bpy.context.scene.objects)
    bpy.ops.object.join()
    models.add_materials(bpy.context.object, np.zeros(len(bpy.context.object.data.polygons)), ["Oak"])
    bpy.context.scene.progrip.part_faces = 500
    ops.infer(geometry="implicit")
    bpy.ops.wm.save_as_mainfile(filepath=str(path := tmp_path_factory.mktemp("implicit") / "rebuilt.blend"))
    return str(path)


@pytest.fixture
def instance_pair(implicit_blend_path):
    """A selected instance of each part: the cylinder, which is active, and the cube."""
    bpy.ops.wm.open_mainfile(filepath=implicit_blend_path)
    assert get_instance_counts() == [3, 2]
    select_objects(*(instance_pair := [group[0] for group in get_instance_groups()]))
    bpy.ops.ed.undo_push()
    return instance_pair


def compute_fill_ratio(obj):
    """Volume divided by bounding box volume: 1 for a cube and 0.785 for a cylinder."""
    bpy.context.view_layer.update()
    corners = np.array(
        [[obj.data.vertices[index].co for index in triangle.vertices] for triangle in obj.data.loop_triangles]
    )
    return np.linalg.det(corners).sum() / 6 / np.prod(obj.dimensions)


def test_swap_shapes_on_two_parts_exchanges_shapes_and_keeps_boxes(instance_pair):
    before = [compute_fill_ratio(obj) for obj in instance_pair]
    boxes = [obj.dimensions.copy() for obj in instance_pair]
    assert before[0] < before[1] - 0.1
    state = models.capture_file_state()
    ops.swap_shapes("EXEC_DEFAULT", True)
    np.testing.assert_allclose([compute_fill_ratio(obj) for obj in instance_pair], before[::-1], atol=0.04)
    np.testing.assert_allclose([obj.dimensions for obj in instance_pair], boxes, 0.05)
    assert get_instance_counts() == [3, 2]
    bpy.ops.ed.undo()
    assert models.capture_file_state() == state


def test_blend_shapes_at_half_yields_intermediate_volume(instance_pair):
    cylinder, cube = map(compute_fill_ratio, instance_pair)
    ops.blend_shapes(share=0.5)
    assert cylinder + 0.02 < compute_fill_ratio(instance_pair[0]) < cube - 0.02
    assert compute_fill_ratio(instance_pair[1]) == cube


def test_resize_part_along_z_changes_extents_but_not_object_scale(instance_pair):
    extents = np.array(instance_pair[0].dimensions)
    ops.resize_part(factors=(1, 1, 2))
    for obj in get_instance_groups()[0]:
        np.testing.assert_allclose(obj.dimensions, extents * (1, 1, 2), 0.05)
        np.testing.assert_allclose(np.abs(obj.scale), 1, 1e-5)
        assert obj.material_slots[0].material.name == "Oak"


def test_mesh_again_with_lower_budget_reduces_face_count(instance_pair):
    ops.mesh_again(part_faces=100)
    assert all(20 < len(obj.data.polygons) <= 100 for obj in models.get_mesh_objects())
    assert get_instance_counts() == [3, 2]


def test_mesh_again_on_edited_mesh_raises_and_the_edit_is_exported(instance_pair):
    instance_pair[0].data.vertices[0].co.x += 1
    with pytest.raises(RuntimeError, match="edited by hand"):
        ops.mesh_again()
    program = program_io.extract_program(bpy.context, get_last_result())
    assert {len(part.translations): part.latent is None for part in program.parts} == {3: True, 2: False}


def test_import_program_with_latents_restores_implicit_parts(instance_pair, tmp_path):
    before = [compute_fill_ratio(obj) for obj in instance_pair]
    ops.export_program(filepath=str(tmp_path / "a.progrip"))
    ops.import_program(filepath=str(tmp_path / "a.progrip"))
    assert get_instance_counts() == [3, 2]
    assert all(queries.is_implicit_part(get_last_result(), group[0].data) for group in get_instance_groups())
    np.testing.assert_allclose([compute_fill_ratio(group[0]) for group in get_instance_groups()], before, atol=0.03)
