import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

from progrip_core.geometry.min_cut import solve_min_cut


@pytest.mark.parametrize("seed", range(10))
def test_min_cut_random_graph_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    gains = rng.integers(-6, 7, 7)
    costs = np.triu(rng.integers(0, 2, (7, 7)), 1)
    costs = costs + costs.T

    def compute_score(mask):
        return gains[mask].sum() - costs[mask][:, ~mask].sum()

    expected = max(compute_score(np.array(mask)) for mask in itertools.product([False, True], repeat=7))
    assert compute_score(solve_min_cut(gains, csr_array(costs))) == expected
