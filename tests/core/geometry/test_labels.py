import numpy as np
import pytest

from progrip_core.geometry.labels import label_connected_components


@pytest.mark.parametrize("node_count", [0, 1, 50, 5000])
def test_label_connected_components_any_size_is_numbered_by_first_node(node_count):
    starts = np.random.default_rng(0).permutation(max(node_count - 4, 0))  # The last node has no edge.
    expected = np.arange(node_count) % 3
    expected[-1:] = min(3, node_count - 1)
    labels = label_connected_components(node_count, starts + 3, starts)
    assert labels.dtype == np.int64
    assert np.array_equal(labels, expected)
