"""`progrip convert --max-triangles`, and the patterns in the report."""

import bpy
import pytest

from tests.addon.batch.test_conversion import open_model
from tests.fixtures import batch_samples as samples
from tests.fixtures.textured_posts import assert_posts_keep_colors, create_textured_posts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("extension", "options"), [("glb", []), ("usd", ["--no-link"])])
def test_convert_with_max_triangles_meets_budget_and_keeps_colors(scene, tmp_path, extension, options):
    create_textured_posts()
    input_path = tmp_path / "in" / f"posts.{extension}"
    input_path.parent.mkdir()
    {"glb": bpy.ops.export_scene.gltf, "usd": bpy.ops.wm.usd_export}[extension](filepath=str(input_path))
    arguments = ["--format", extension, "--max-triangles", "600", *options]
    assert samples.run_convert_command(input_path, tmp_path / "out", *arguments) == 0
    entry = samples.read_report(tmp_path / "out")[input_path.name]
    assert 0 < entry["worst_error"] < 0.1
    if not options:
        assert [(item["kind"], item["count"], round(item["spacing"], 4)) for item in entry["patterns"]] == [
            ("row", 3, 1)
        ]
    open_model(tmp_path / "out" / input_path.name)
    assert 550 <= assert_posts_keep_colors() <= 600


def test_convert_with_unreachable_max_triangles_fails_with_needed_count(tmp_path):
    samples.write_files(tmp_path, {"wedges.obj": samples.format_obj()})
    assert samples.run_convert_command(tmp_path / "wedges.obj", tmp_path / "out", "--max-triangles", "5") == 1
    assert "needs 12 triangles" in samples.read_report(tmp_path / "out")["wedges.blend"]["error"]
