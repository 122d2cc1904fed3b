"""Custom normals keep their direction, on either side of their face."""

import numpy as np
import pytest

from progrip_core.geometry.arrays import normalize_vectors
from tests.fixtures.scene_models import (
    assert_corners_equal,
    convert_with_oracle,
    create_joined_boxes,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


@pytest.mark.parametrize("scale", [(1, 1, 1), (-1, 1, 1)])
def test_orient_normals_spherical_normals_are_unchanged(scale):
    model = create_joined_boxes(smooth=True)
    model.scale = scale
    positions = np.array([vertex.co for vertex in model.data.vertices])
    model.data.normals_split_custom_set_from_vertices(normalize_vectors(positions - (6, 0, -5)).tolist())
    expected_corners = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(expected_corners, read_visible_corners(), ["normal"])
