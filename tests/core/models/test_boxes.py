import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from progrip_core.models.boxes import fit_oriented_boxes
from progrip_core.models.decoder import create_grid_points


@given(st.integers(0, 10_000))
def test_fit_oriented_boxes_rotated_box_is_tight(seed):
    rng = np.random.default_rng(seed)
    half_extents = np.array([0.02, 0.1, 0.4]) * rng.uniform(0.8, 1.2, 3)
    grid = create_grid_points(5, 1.0, torch.device("cpu")).numpy()
    points = torch.tensor((grid * half_extents) @ Rotation.random(None, rng).as_matrix() + 3).float()
    box = fit_oriented_boxes(points, torch.zeros(125, dtype=torch.long), 1)
    np.testing.assert_allclose(box.scales[0], half_extents, rtol=0.18)
    assert box.to_local(points).abs().max() < 1.001
