import torch

from progrip_core.models.layers import MaxAggregation


def test_max_aggregation_random_graph_matches_reference_and_gradient():
    torch.manual_seed(0)
    sources = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    indices = torch.randint(6, (5, 3))
    pair_features = torch.randn(5, 3, 3, dtype=torch.float64)
    expected = (sources[indices] + pair_features @ weight.T).amax(1)
    torch.testing.assert_close(MaxAggregation.apply(sources, weight, indices, pair_features), expected)
    assert torch.autograd.gradcheck(MaxAggregation.apply, (sources, weight, indices, pair_features))
