"""Before-and-after renders."""

import bpy
import numpy as np
import pytest

from progrip_blender.io import preview
from tests.fixtures.scene_models import (
    assert_corners_equal,
    capture_file_state,
    convert_with_oracle,
    create_joined_boxes,
    get_mesh_objects,
    read_visible_corners,
)


@pytest.mark.slow
def test_render_comparison_shows_gray_source_and_colored_parts(scene, tmp_path):
    collection = convert_with_oracle([create_joined_boxes()])
    expected_state = capture_file_state()
    expected_corners = read_visible_corners()
    preview.render_comparison(bpy.context, collection, tmp_path / "preview.png", size=64)
    assert capture_file_state() == expected_state
    assert_corners_equal(expected_corners, read_visible_corners())
    pixels = np.array(bpy.data.images.load(str(tmp_path / "preview.png")).pixels).reshape(64, 128, 4)
    source_colors, part_colors = np.split(pixels[..., :3], 2, axis=1)
    assert (source_colors.max(2) < 0.99).sum() > 50
    assert np.ptp(source_colors, axis=2).max() < 0.1 < np.ptp(part_colors, axis=2).max()
    assert len(get_mesh_objects()) == 4
