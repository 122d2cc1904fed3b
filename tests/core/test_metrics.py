import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from progrip_core import metrics


def test_metrics_small_inputs_match_analytic_values():
    assert metrics.compute_iou(np.array([1, 1, 0, 0], bool), np.array([0, 1, 1, 0], bool)) == pytest.approx(1 / 3)
    assert metrics.compute_f_score(np.array([0, 0.02]), np.array([0.005])) == pytest.approx(200 / 3)
    assert metrics.compute_f_score(np.zeros(0), np.ones(3)) == 0
    line = np.outer(np.arange(4), [1, 0, 0])
    assert metrics.compute_point_f_score(line[:2] + 0.005, line) == pytest.approx(200 / 3)
    actual, target = np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1])
    assert metrics.compute_mean_iou(actual, target) == pytest.approx((2 / 3 + 1 / 2) / 2)
    assert metrics.compute_mean_iou(actual, target, np.arange(3)) == pytest.approx((2 / 3 + 1 / 2 + 1) / 3)
    assert metrics.compute_majority_labels(np.array([0, 0, 0, 2]), np.array([1, 1, 0, 3]), 4).tolist() == [1, -1, 3, -1]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1))
def test_mean_iou_segments_within_labels_is_one(points):
    target, finer = np.array(points).T
    groups = 3 * target + finer
    assert metrics.compute_mean_iou(metrics.compute_majority_labels(groups, target)[groups], target) == 1
