import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from progrip_core.models.point_ops import (
    compute_progressive_order,
    find_nearest_neighbors,
    find_nearest_neighbors_brute_force,
)


def test_progressive_order_thin_rod_is_oversampled():
    torch.manual_seed(0)
    wall = torch.rand(9500, 3) * torch.tensor([1, 1, 0])
    rod_normals = torch.nn.functional.normalize(torch.randn(500, 3) * torch.tensor([1, 1, 0]), dim=1)
    points = torch.cat([wall, 0.5 + 0.008 * rod_normals + torch.rand(500, 1) * torch.tensor([0, 0, 1])])
    order = compute_progressive_order(points, torch.cat([torch.tensor([0, 0, 1.0]).expand(9500, 3), rod_normals]))
    assert sorted(order.tolist()) == list(range(10_000))
    assert (order[:400] >= 9500).float().mean() > 0.12


@given(st.integers(0, 1000), st.sampled_from([30, 240, 245]), st.integers(1, 10))
def test_brute_force_neighbors_random_cloud_matches_tree(seed, point_count, neighbor_count):
    rng = np.random.default_rng(seed)
    queries, points = (torch.tensor(rng.normal(size=(2, count, 3))) for count in (20, point_count))
    expected = find_nearest_neighbors(queries, points, neighbor_count)
    assert find_nearest_neighbors_brute_force(queries, points, neighbor_count).equal(expected)
