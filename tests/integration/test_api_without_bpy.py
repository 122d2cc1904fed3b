"""The documented Python API of the core, which does not need Blender."""

import subprocess
import sys

import pytest

import progrip_core
from tests.fixtures import batch_samples as samples


@pytest.mark.parametrize("faces", [samples.FACES, samples.FACES.tolist()], ids=["array", "list"])
def test_find_parts_from_arrays_returns_part_meshes(faces):
    program = progrip_core.find_parts(samples.VERTICES, faces, progrip_core.Settings(find="loose"))
    assert [len(part.matrices) for part in program.parts] == [3]
    assert [mesh.triangles.shape for mesh in progrip_core.part_meshes(program)] == [(4, 3)]


def test_find_parts_fractional_indices_raises():
    with pytest.raises(progrip_core.ProgripError, match=r"whole numbers|integer"):
        progrip_core.find_parts(samples.VERTICES, samples.FACES + 0.5)


@pytest.mark.slow
def test_core_import_does_not_load_bpy():
    script = "from progrip_core import *; import sys; sys.exit('bpy' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", script]) == 0
