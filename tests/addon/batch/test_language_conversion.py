"""`progrip convert --language`."""

import numpy as np
import pytest
import trimesh
from PIL import Image

from progrip_blender import cli
from progrip_core.languages.registry import get_language
from tests.fixtures.batch_samples import read_report
from tests.fixtures.shape_programs import create_table_mesh


def run_convert_command(input_path, output_directory, *options):
    return cli.main(["convert", str(input_path), "--out", str(output_directory), *options])


@pytest.mark.slow
def test_convert_csg2d_writes_the_program_and_its_picture_and_resumes(tmp_path, capsys):
    language = get_language("csg2d")
    pixels = language.execute_programs([language.parse_program("difference(circle(32, 32, 28), square(32, 32, 16))")])[
        0
    ]
    Image.fromarray(pixels.numpy()).save(tmp_path / "coin.png")
    Image.new("L", (9, 9)).save(tmp_path / "blank.png")
    assert run_convert_command(tmp_path, tmp_path / "out", "--language", "csg2d", "--jobs", "1") == 1
    text = (tmp_path / "out/coin.csg2d.txt").read_text()
    assert text.startswith("# csg2d, distance 0.000\n")
    assert language.execute_programs([language.parse_program(text)])[0].equal(pixels)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/coin.png"), ~pixels)
    assert "blank.png shows no shape" in capsys.readouterr().err
    assert run_convert_command(tmp_path / "coin.png", tmp_path / "out", "--language", "csg2d") == 0
    assert "1 up to date" in capsys.readouterr().out


@pytest.mark.slow
def test_convert_csg3d_to_glb_exports_only_the_evaluated_solid(tmp_path):
    mesh = create_table_mesh()
    trimesh.Trimesh(mesh.vertices, mesh.triangles).export(tmp_path / "table.stl")
    assert run_convert_command(tmp_path / "table.stl", tmp_path / "out", "--language", "csg3d", "--format", "glb") == 0
    assert read_report(tmp_path / "out")["table.glb"]["scores"] == {"iou": 1}
    scene = trimesh.load_scene(tmp_path / "out/table.glb")
    assert len(scene.geometry) == 1
    np.testing.assert_allclose(scene.bounds, [(-1.5, 0, -1), (1.5, 1.6, 1)], atol=0.11)


@pytest.mark.parametrize("options", [("csg3d", "--stretch"), ("csg3d", "--preview"), ("csg2d", "--format", "glb")])
def test_convert_language_with_an_option_that_it_ignores_is_rejected(tmp_path, capsys, options):
    assert run_convert_command(tmp_path, tmp_path / "out", "--language", *options) == 2
    assert f"{options[1]} does not apply" in capsys.readouterr().err
