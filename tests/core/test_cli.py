import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from progrip_blender.cli import read_with_blender
from progrip_core.data.readers import read_mesh_in_blender_axes
from tests.fixtures.training_shapes import create_table_mesh

pytestmark = pytest.mark.slow


def test_default_reader_mesh_formats_match_blender_axes(tmp_path):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for extension in ("obj", "ply", "stl", "glb"):
            path = tmp_path / f"table.{extension}"
            create_table_mesh().apply_translation((1, 2, 3)).export(path)
            actual = read_mesh_in_blender_axes(path).vertices
            expected = pool.submit(read_with_blender, path).result().vertices
            np.testing.assert_allclose([actual.min(0), actual.max(0)], [expected.min(0), expected.max(0)], atol=1e-5)


def test_command_without_bpy_trains_and_rejects_convert(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['bpy'] = None\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    create_table_mesh().export(tmp_path / "table.obj")
    (tmp_path / "scene.blend").touch()

    def run_command(arguments):
        code = "import sys; from progrip_blender.cli import main; sys.exit(main())"
        command = [sys.executable, "-c", code, *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    result = run_command("train . --out weights --preset paper --steps 2 --batch 1 --jobs 1 --cache .cache")
    assert result.returncode == 0, result.stderr
    assert "Skipped scene.blend: reading .blend files needs Blender" in result.stdout
    assert (tmp_path / "weights").is_file()
    result = run_command("convert table.obj --out converted")
    assert result.returncode == 2 and "bpy" in result.stderr
