"""Finding and editing patterns, and Make Procedural."""

import json
from types import SimpleNamespace
from unittest.mock import MagicMock

import bpy
import numpy as np
import pytest
from mathutils import Matrix
from scipy.spatial import KDTree

from progrip_blender.bpy_utils.modifiers import set_modifier_input
from progrip_blender.editing.program_io import extract_program
from progrip_blender.storage import pattern_records, schema
from progrip_blender.ui import pattern_panel
from progrip_core.patterns.editing import describe_patterns
from tests.fixtures import pattern_models as models
from tests.fixtures.ui_models import get_instance_counts, get_instance_groups, get_last_result, ops, select_objects

pytestmark = pytest.mark.slow


def convert_shape(solids, **settings):
    """Convert a shape, and select an instance of the part with the most."""
    models.create_object(solids)
    assert ops.infer(find="loose", **settings) == {"FINISHED"}
    select_objects(get_instance_groups()[0][-1])


def get_world_matrices():
    bpy.context.view_layer.update()
    return {obj.name: np.array(obj.matrix_world) for obj in schema.get_result_objects(get_last_result())}


def read_visible_vertices():
    return np.concatenate(
        [
            np.array([instance.matrix_world @ vertex.co for vertex in instance.object.data.vertices]).reshape(-1, 3)
            for instance in bpy.context.evaluated_depsgraph_get().object_instances
            if instance.object.type == "MESH"
        ]
    )


def get_solid_vertices(solids):
    return np.concatenate([solid.mesh.copy().apply_transform(m).vertices for solid in solids for m in solid.matrices])


def assert_same_points(actual, expected):
    assert len(actual) == len(expected)
    assert max(KDTree(actual).query(expected)[0].max(), KDTree(expected).query(actual)[0].max()) < 1e-4


def replace_pattern(solids, old, new):
    return [
        models.shapes.PatternSolid(solid.mesh, tuple(new if pattern is old else pattern for pattern in solid.patterns))
        for solid in solids
    ]


def reopen_file(directory):
    bpy.ops.wm.save_as_mainfile(filepath=str(directory / "model.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(directory / "model.blend"))


@pytest.mark.parametrize(("keep", "spacing"), [("span", 2 / 14), ("spacing", 0.2)])
def test_edit_pattern_fence_from_11_to_15_and_back_restores_poses(keep, spacing, tmp_path):
    solids = models.create_fence()
    convert_shape(solids)
    expected_matrices = get_world_matrices()
    assert ops.edit_pattern(count=15, keep=keep) == {"FINISHED"}
    assert get_instance_counts() == [30, 15, 1]
    row = models.shapes.make_row(15, spacing * models.shapes.X)
    assert_same_points(read_visible_vertices(), get_solid_vertices(replace_pattern(solids, solids[0].patterns[0], row)))

    reopen_file(tmp_path)
    ops.edit_pattern(count=11, keep=keep)
    matrices = get_world_matrices()
    assert matrices.keys() == expected_matrices.keys()
    np.testing.assert_allclose([matrices[name] for name in expected_matrices], [*expected_matrices.values()], atol=1e-6)


def test_edit_pattern_ring_of_assemblies_moves_and_duplicates_their_empties():
    solids = models.create_shape("chair base")
    convert_shape(solids)
    for count in (4, 7):
        ops.edit_pattern(count=count)
        expected = replace_pattern(solids, solids[0].patterns[0], models.shapes.make_ring(count))
        assert get_instance_counts() == [2 * count, count, 1]
        empties = [obj for obj in bpy.context.scene.objects if obj.type == "EMPTY"]
        assert [len(empty.children) for empty in empties] == [3] * count
        radii = np.linalg.norm(read_visible_vertices()[:, :2], axis=1)
        np.testing.assert_allclose(
            np.sort(radii), np.sort(np.linalg.norm(get_solid_vertices(expected)[:, :2], axis=1)), atol=1e-5
        )
        angles = np.sort([np.arctan2(*empty.matrix_world.translation.yx) for empty in empties])
        np.testing.assert_allclose(np.diff(angles), 2 * np.pi / count, atol=1e-5)


def test_edit_pattern_mirrored_row_changes_both_sides():
    convert_shape(models.create_shape("roof"))
    ops.edit_pattern(count=9)
    assert get_instance_counts()[0] == 18
    vertices = read_visible_vertices()
    assert_same_points(vertices * [-1, 1, 1], vertices)


def test_edit_pattern_spacing_and_axis_moves_copies():
    solids = models.create_fence(4)
    convert_shape(solids)
    ops.edit_pattern(pattern=0, spacing=0.5, axis=(0, 3, 4))
    row = models.shapes.make_row(4, np.array([0, 0.3, 0.4]))
    assert_same_points(read_visible_vertices(), get_solid_vertices(replace_pattern(solids, solids[0].patterns[0], row)))


def test_edit_pattern_after_moving_result_follows_it():
    convert_shape(models.create_fence(5))
    motion = Matrix.Translation((3, 2, 1)) @ Matrix.Rotation(1, 4, (1, 2, 3)) @ Matrix.Scale(2, 4)
    for obj in bpy.context.scene.objects:
        if not obj.parent:
            obj.matrix_world = motion @ obj.matrix_world
    ops.edit_pattern(count=7, keep="spacing")
    expected = get_solid_vertices(models.create_fence(7))
    assert_same_points(
        read_visible_vertices(), np.array([motion @ Matrix.Translation(p).translation for p in expected])
    )


def test_edit_pattern_deleted_copy_stays_deleted_and_is_not_repeated():
    convert_shape(models.create_fence(5))
    bpy.data.objects.remove(get_instance_groups()[1][0])
    ops.edit_pattern(count=12)
    assert get_instance_counts() == [24, 11, 1]


def test_edit_pattern_undo_restores_count():
    convert_shape(models.create_fence(5))
    bpy.ops.ed.undo_push()
    ops.edit_pattern("EXEC_DEFAULT", True, count=3)
    assert get_instance_counts() == [6, 3, 1]
    bpy.ops.ed.undo()
    assert get_instance_counts() == [10, 5, 1]
    assert pattern_records.read_patterns(get_last_result())[0].count == 5


def test_edit_pattern_invalid_request_changes_nothing():
    convert_shape(models.create_shape("chair base"))
    expected_matrices = get_world_matrices()
    for arguments, message in [
        ({"count": 9, "keep": "spacing"}, "full turn"),
        ({"spacing": 1}, "applies to a row"),
        ({"angle": 0}, "positive"),
        ({"axis": (0, 0, 0)}, "nonzero"),
        ({"pattern": 1, "count": 3}, "mirror pair"),
        ({"pattern": 7}, "no pattern"),
        ({"count": 10_000}, "Make Procedural"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.edit_pattern(**arguments)
    get_instance_groups()[0][3].keyframe_insert("location")
    with pytest.raises(RuntimeError, match="animated"):
        ops.edit_pattern(count=4)
    np.testing.assert_equal(get_world_matrices(), expected_matrices)


@pytest.mark.parametrize("operator_name", ["make_unique", "revert"])
def test_unlinking_and_linking_a_picket_refresh_the_patterns(operator_name):
    convert_shape(models.create_fence(5))
    pickets = sorted(get_instance_groups()[1], key=lambda obj: obj.matrix_world.translation.x)
    select_objects(pickets[-1])
    getattr(ops, operator_name)()
    assert pickets[-1] not in pattern_records.read_memberships(get_last_result())
    select_objects(pickets[0])
    pickets[-1].select_set(True)
    ops.link_selected()
    assert pickets[-1] in pattern_records.read_memberships(get_last_result())


def test_find_patterns_result_without_stored_patterns_finds_them():
    convert_shape(models.create_fence(5))
    del schema.get_result_record(get_last_result())["patterns"]
    with pytest.raises(RuntimeError, match="in a pattern"):
        ops.edit_pattern(count=6)
    ops.find_patterns()
    ops.edit_pattern(count=6)
    assert get_instance_counts() == [12, 6, 1]


@pytest.mark.parametrize("name", ["fence", "chair base", "roof", "table", "spindle back"])
def test_make_procedural_keeps_geometry(name):
    solids = models.create_shape(name)
    convert_shape(solids)
    assert ops.make_procedural() == {"FINISHED"}
    assert max(get_instance_counts()) <= 2
    assert_same_points(read_visible_vertices(), get_solid_vertices(solids))


def test_make_procedural_inputs_work_without_addon(tmp_path):
    import addon_utils

    solids = models.create_fence()
    convert_shape(solids)
    ops.make_procedural()
    addon_utils.disable("progrip_blender")
    try:
        reopen_file(tmp_path)
        host = bpy.context.active_object
        for keeps_span, spacing in ((True, 2 / 14), (False, 0.2)):
            set_modifier_input(host.modifiers[0], "Row 1 Count", 15)
            set_modifier_input(host.modifiers[0], "Row 1 Keep Span", keeps_span)
            host.update_tag()
            row = models.shapes.make_row(15, spacing * models.shapes.X)
            expected = replace_pattern(solids, solids[0].patterns[0], row)
            assert_same_points(read_visible_vertices(), get_solid_vertices(expected))
    finally:
        addon_utils.enable("progrip_blender")


def test_make_procedural_result_still_exports_joins_and_restores(tmp_path):
    solids = models.create_fence(5)
    convert_shape(solids)
    ops.make_procedural()
    program = extract_program(bpy.context, get_last_result())
    assert sorted(len(part.translations) for part in program.parts) == [1, 5, 10]
    assert [(entry["count"], entry["within"]) for entry in describe_patterns(program)] == [(5, []), (2, [0])]
    ops.export(filepath=str(tmp_path / "fence.gltf"))
    assert sum("mesh" in node for node in json.loads((tmp_path / "fence.gltf").read_text())["nodes"]) == 16
    ops.join()
    assert_same_points(read_visible_vertices(), get_solid_vertices(solids))
    ops.restore_source()
    assert [obj.name for obj in bpy.data.objects] == ["Model"]
    assert not bpy.data.node_groups


def test_make_procedural_unlinked_copy_is_rejected():
    convert_shape(models.create_fence(5))
    select_objects(max(get_instance_groups()[1], key=lambda obj: obj.matrix_world.translation.x))
    bpy.context.active_object.data = get_instance_groups()[-1][0].data
    with pytest.raises(RuntimeError, match="not linked"):
        ops.make_procedural()


def test_patterns_panel_shows_count_spacing_and_axis():
    convert_shape(models.create_fence())
    context = SimpleNamespace(**bpy.context.copy() | {"region": SimpleNamespace(width=300)})
    panel = SimpleNamespace(layout=MagicMock())
    pattern_panel.PROGRIP_PT_patterns.draw(panel, context)
    texts = [keywords.get("text") or "" for _, _, keywords in panel.layout.mock_calls]
    assert {"Count: 11", "Spacing: 20 cm", "Axis: X", "Count: 2", "Axis: Z"} <= set(texts)
    assert [text.partition(":")[0] for text in texts if text.startswith(("Row", "Grid"))] == ["Row", "Grid"]
