"""Preflight limits and normalized copies. test_importers.py covers each format end to end."""

import pytest

from progrip_blender.io.preflight.validation import PreflightConfig, validate_input_file
from progrip_core.errors import ProgripError
from tests.fixtures import batch_samples as samples


def test_validate_input_file_above_max_file_bytes_raises(tmp_path):
    samples.write_files(tmp_path, {"in/a.obj": samples.format_obj()})
    with pytest.raises(ProgripError, match="file size"):
        validate_input_file(tmp_path / "in/a.obj", tmp_path, PreflightConfig(max_file_bytes=10))


@pytest.mark.parametrize("options", ["-bm 1e-1", "-s 1E+1 +2 .5", "-imfchan r -bm 2", "-type sphere", "-clamp on"])
def test_validate_input_file_texture_options_are_not_part_of_the_path(tmp_path, options):
    library = f"newmtl a\r\nmap_bump {options} my wood.png\r\n"
    samples.write_files(tmp_path, {"in/a.obj": f"mtllib a.mtl\n{samples.format_obj()}", "in/a.mtl": library})
    validate_input_file(tmp_path / "in/a.obj", tmp_path)
    assert f"map_bump {options} {tmp_path / 'in/my wood.png'}\n" in (tmp_path / "materials.mtl").read_text()
