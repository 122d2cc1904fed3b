"""The import and export operators, checked by reading their output."""

import json
import subprocess
import sys

import bpy
import numpy as np
import pytest

from progrip_blender.editing import program_io
from progrip_blender.ui import summary
from progrip_core import program_file
from tests.fixtures import scene_models as models
from tests.fixtures.three_mf_samples import ThreeMfFile
from tests.fixtures.ui_models import (
    create_and_convert_box_model,
    get_instance_counts,
    get_instance_groups,
    get_last_result,
    ops,
    select_objects,
)

pytestmark = pytest.mark.slow


def test_export_program_after_moves_additions_and_deletions_round_trips(tmp_path):
    create_and_convert_box_model()
    moved, duplicated, deleted, *_ = get_instance_groups()[0]
    moved.location.z += 3
    moved.data.vertices[0].co.x -= 2
    bpy.data.objects.remove(deleted)
    for linked, offset in ((True, 5), (False, 10)):
        select_objects(duplicated)
        bpy.ops.object.duplicate(linked=linked)
        bpy.context.object.location.y -= offset
    before = models.read_visible_corners()
    ops.export_program(filepath=str(path := tmp_path / "édité.progrip"))
    assert sorted(len(part.translations) for part in program_file.load(path).parts) == [1, 6]

    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    ops.import_program(filepath=str(path))
    assert get_instance_counts() == [6, 1]
    assert len(bpy.data.objects) == 7
    models.assert_corners_equal(before, models.read_visible_corners(), attribute_names=[])


def test_export_program_with_shear_and_point_instances_round_trips(tmp_path):
    create_and_convert_box_model(with_appearance=False, points=True)
    stretch = models.add_scene_object("Stretch")
    stretch.scale.x = 2
    for obj in models.get_mesh_objects():
        obj.parent = stretch
    before = models.read_visible_corners()
    ops.export_program(filepath=str(tmp_path / "a.progrip"))
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    ops.import_program(filepath=str(tmp_path / "a.progrip"))
    models.assert_corners_equal(before, models.read_visible_corners(), attribute_names=[])


def test_extract_program_with_matching_empties_finds_an_assembly():
    create_and_convert_box_model()
    for assembly_index, pair in enumerate((get_instance_groups()[0][:2], get_instance_groups()[0][2:4])):
        caster = models.add_scene_object("Caster")
        caster.location.x = 9 * assembly_index
        for member_index, obj in enumerate(pair):
            obj.parent = caster
            obj.location = (0, 3 * member_index, 0)
    (assembly,) = program_io.extract_program(bpy.context, get_last_result()).assemblies
    assert assembly.copies.tolist() == [[0, 1], [2, 3]]
    np.testing.assert_allclose(assembly.matrices[:, 0, 3], [0, 9])


def test_replace_part_with_part_of_another_result_keeps_the_active_result(tmp_path):
    create_and_convert_box_model()
    ops.export_program(filepath=str(tmp_path / "other.progrip"))
    first_result = get_last_result()
    box = get_instance_groups()[0][0]
    ops.import_program(filepath=str(tmp_path / "other.progrip"))
    select_objects(box, get_instance_groups()[-1][0])
    ops.replace_part()
    assert len(box.data.polygons) == 6
    assert box.data.users == 5
    assert summary.get_active_result(bpy.context) == first_result


def test_import_program_with_corrupt_file_raises(tmp_path):
    (tmp_path / "bad.progrip").write_text("not a program")
    with pytest.raises(RuntimeError, match="damaged"):
        ops.import_program(filepath=str(tmp_path / "bad.progrip"))
    assert not bpy.data.objects


@pytest.mark.parametrize(("with_appearance", "expected_mesh_count"), [(False, 2), (True, 6)])
def test_export_to_gltf_shares_meshes_with_equal_appearance(with_appearance, expected_mesh_count, tmp_path):
    create_and_convert_box_model(with_appearance=with_appearance)
    assert summary.get_result_summary(bpy.context, get_last_result()).has_appearance_overrides == with_appearance
    ops.export(filepath=str(tmp_path / "model.gltf"))
    gltf = json.loads((tmp_path / "model.gltf").read_text())
    assert (sum("mesh" in node for node in gltf["nodes"]), len(gltf["meshes"])) == (6, expected_mesh_count)


@pytest.mark.parametrize(("format", "import_operator"), [("fbx", "import_scene.fbx"), ("usd", "wm.usd_import")])
def test_export_with_explicit_format_sets_the_extension_and_writes_each_face_once(format, import_operator, tmp_path):
    before = create_and_convert_box_model(with_appearance=False)
    bpy.ops.mesh.primitive_cube_add()
    ops.export(filepath=str(tmp_path / "model.glb"), format=format, only_result=True)
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    group, name = import_operator.split(".")
    getattr(getattr(bpy.ops, group), name)(filepath=str(tmp_path / f"model.{format}"))
    models.assert_corners_equal(before, models.read_visible_corners(), attribute_names=[])


def test_corrected_file_without_the_addon_keeps_its_uvs(tmp_path):
    before = create_and_convert_box_model()
    ops.apply_mirror()
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    script = """
import bpy, sys
bpy.ops.wm.open_mainfile(filepath=sys.argv[1])
meshes = [instance.object.data for instance in bpy.context.evaluated_depsgraph_get().object_instances]
total = sum(corner.uv.x for data in meshes for corner in data.uv_layers["UVMap"].data)
print("UVs", total, dir(bpy.ops.progrip), flush=True)
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "a.blend"], capture_output=True, text=True, check=False
    )
    total, operators = process.stdout.split("UVs")[1].split()[:2]
    assert (float(total), operators) == (pytest.approx(before["UVMap"][:, 0].sum(), 1e-5), "[]")


@pytest.mark.parametrize("points", [False, True])
def test_export_3mf_has_the_visible_surface_as_components(tmp_path, points):
    create_and_convert_box_model(with_appearance=False, points=points)
    expected = models.read_visible_corners()["position"][:, :3]
    ops.export(filepath=str(tmp_path / "a"), format="3mf")
    file = ThreeMfFile(tmp_path / "a.3mf")
    assert len(file.meshes) < len(list(file.iterate_meshes()))
    actual = file.read_corners()[0].reshape(-1, 3)
    distances = np.linalg.norm(actual[:, None] - expected, axis=2)
    assert max(distances.min(0).max(), distances.min(1).max()) < 1e-4
