"""The choice of an origin."""

import numpy as np
import pytest

from progrip_blender.io.georeference import select_origin


@pytest.mark.parametrize(
    ("center", "size", "expected"),
    [(0, 1, 0), (2, 0.01, 0), (20_000, 100, 0), (2e5, 1e5, 0), (5_400_000.3, 2, 5_400_000), (5.4e6, 5e3, 5.4e6)],
)
def test_select_origin_is_zero_unless_float32_distorts_the_model(center, size, expected):
    points = np.array([[center - size / 2, 0, 0], [center + size / 2, 0, 0]])
    assert select_origin(points).tolist() == [expected, 0, 0]
