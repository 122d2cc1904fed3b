import pytest
import torch
from scipy.spatial.distance import cdist

from progrip_core.languages.metrics import compute_chamfer_distance, compute_iou, extract_outlines


def test_compute_iou_random_and_full_grids_match_plain_sums():
    torch.manual_seed(0)
    first, second = torch.rand(2, 3, 32, 32, 32) < torch.tensor([0.01, 0.5, 2]).view(3, 1, 1, 1)
    expected = (first & second).sum((1, 2, 3)) / (first | second).sum((1, 2, 3))
    assert compute_iou(first, second).equal(expected)


def test_chamfer_distance_random_pixels_match_brute_force():
    torch.manual_seed(0)
    first, second = torch.rand(2, 3, 64, 64) < torch.tensor([0.001, 0.02, 0.9]).view(3, 1, 1)
    for index, distance in enumerate(compute_chamfer_distance(first, second)):
        distances = cdist(*(extract_outlines(images)[index].nonzero() for images in (first, second)))
        assert distance.item() == pytest.approx((distances.min(0).mean() + distances.min(1).mean()) / 2, rel=1e-4)


def test_chamfer_distance_uses_outlines_and_is_bounded_for_an_empty_image():
    images = torch.zeros(3, 64, 64, dtype=torch.bool)
    images[:2, 10:20, 10:20] = True
    assert extract_outlines(images)[0].sum() == 36
    assert compute_chamfer_distance(images[[0, 0, 2]], images[[1, 2, 2]]).tolist() == [0, 64, 64]
