import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from progrip_core.models.boxes import OrientedBoxes
from progrip_core.models.decomposer import BoxDecomposer, compute_squared_face_distances
from progrip_core.training import box_decomposition


@pytest.mark.slow
@given(st.integers(0, 10_000))
def test_face_distance_uses_face_that_matches_normal(seed):
    rng = np.random.default_rng(seed)
    scale = rng.uniform(0.1, 0.5, 3)
    center = rng.normal(size=3)
    rotation = Rotation.random(None, rng).as_matrix()
    local = rng.normal(0, 0.4, (20, 3))
    normals = rng.normal(size=(20, 3))
    closest_points = local.clip(-scale, scale)
    axis = (np.arange(20), np.abs(normals).argmax(1))
    closest_points[axis] = (np.sign(normals) * scale)[axis]
    boxes = OrientedBoxes(*(torch.tensor(array)[None, None] for array in (scale, center, rotation)))
    actual = compute_squared_face_distances(
        boxes, torch.tensor(local @ rotation.T + center)[None], torch.tensor(normals @ rotation.T)[None]
    )
    np.testing.assert_allclose(actual[0, 0], np.square(closest_points - local).sum(1), atol=1e-12)


def test_decomposition_centers_are_weighted_means_and_sparsity_prefers_few_boxes():
    torch.manual_seed(0)
    points, normals = torch.rand(2, 1, 300, 3) - 0.5
    actual = BoxDecomposer()(points, normals)
    torch.testing.assert_close(actual.assignments.sum(1), torch.ones(1, 300))
    torch.testing.assert_close(
        actual.assignments @ points, actual.boxes.centers * actual.assignments.sum(2, keepdim=True)
    )
    one_box_loss = box_decomposition.compute_sparsity_loss(torch.tensor([[[1.0, 1], [0, 0]]]))
    two_box_loss = box_decomposition.compute_sparsity_loss(torch.eye(2)[None])
    assert one_box_loss < two_box_loss
