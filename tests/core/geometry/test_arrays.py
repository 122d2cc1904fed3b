import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from progrip_core.geometry.arrays import BLOCK_SIZE, apply_blockwise, factorize_keys


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 9)), st.sampled_from([1, -1, 1 << 40]))
def test_factorize_keys_any_density_matches_unique(values, step):
    keys = np.array(values, np.int64) * step
    assert all(map(np.array_equal, factorize_keys(keys), np.unique(keys, return_inverse=True)))


def test_apply_blockwise_any_row_count_matches_single_call():
    for count in (0, BLOCK_SIZE, 2 * BLOCK_SIZE + 1):
        first, second = np.random.default_rng(0).random((2, count, 3))
        assert np.array_equal(apply_blockwise(np.subtract, first, second), first - second)
