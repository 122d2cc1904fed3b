import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.models.boxes import OrientedBoxes
from progrip_core.training import losses

SEEDS = st.integers(0, 10_000)


def create_random_boxes(count, rng):
    arrays = rng.uniform(0.05, 0.5, (count, 3)), rng.normal(size=(count, 3)), Rotation.random(count, rng).as_matrix()
    return OrientedBoxes(*map(torch.tensor, arrays))


def create_axis_aligned_boxes(scales, centers):
    return OrientedBoxes(torch.tensor(scales), torch.tensor(centers), torch.eye(3).expand(len(scales), 3, 3))


def compute_single_shape_loss(boxes, existence, targets):
    return losses.compute_matching_losses(boxes, existence, [len(existence)], [targets])


def test_scale_loss_overlapping_boxes_is_one_minus_iou():
    # The volumes are 6 and 8, and the intersection is 1 x 1 x 3.
    assert losses.compute_scale_loss(torch.tensor([1.0, 2, 3]), torch.tensor([2.0, 1, 4])) == pytest.approx(1 - 3 / 11)


def test_vertex_loss_offset_box_sums_corners_and_axes():
    box = create_axis_aligned_boxes([[1.0, 1, 1]], [[0.0, 0, 0]])
    target = create_axis_aligned_boxes([[1.0, 1, 1.5]], [[0.25, 0, 0]])
    loss = losses.compute_vertex_loss(box.compute_corners(), target.compute_corners())
    assert loss.item() == pytest.approx(8 * (0.25 + 0.5))


def test_matching_loss_one_target_equals_equation_6():
    predicted = create_axis_aligned_boxes([[1.0, 2, 3], [1.0, 2, 4]], [[50.0, 0, 0], [0.1, 0, 0]])
    existence = torch.logit(torch.tensor([0.25, 0.8]))
    expected = 1 * (1 - 6 / 8) + 0.2 * 8 * (0.1 + 1) + 0.8 * (-math.log(0.8) - math.log(0.75))
    target = create_axis_aligned_boxes([[1.0, 2, 3]], [[0.0, 0, 0]])
    assert compute_single_shape_loss(predicted, existence, target).item() == pytest.approx(expected, rel=1e-5)


def test_occupancy_loss_three_samples_equals_equation_7():
    loss = losses.compute_occupancy_loss(torch.tensor([0.9, 0.2, 0.25]), torch.tensor([1, 0, 0.5]))
    assert loss.item() == pytest.approx(-(math.log(0.9) + math.log(0.8) + math.log(0.25 * 0.75) / 2) / 3, abs=1e-3)


@given(SEEDS, st.integers(1, 4))
def test_matching_loss_random_boxes_equals_brute_force(seed, target_count):
    rng = np.random.default_rng(seed)
    boxes = create_random_boxes(4, rng)
    targets = create_random_boxes(target_count, rng)
    existence = torch.tensor(rng.normal(size=4))
    expanded_targets = losses.expand_box_symmetries(targets)
    scale_costs = losses.compute_scale_loss(boxes.scales[:, None], expanded_targets.scales)
    vertex_costs = losses.compute_vertex_loss(boxes.compute_corners()[:, None], expanded_targets.compute_corners())
    costs = (scale_costs + 0.2 * vertex_costs).view(4, target_count, 48).amin(2)

    def compute_total_cost(rows):
        is_matched = torch.tensor([float(k in rows) for k in range(4)], dtype=torch.float64)
        return costs[rows, range(target_count)].sum() + 0.8 * losses.compute_existence_loss(existence, is_matched).sum()

    best = min(compute_total_cost(list(rows)) for rows in itertools.permutations(range(4), target_count))
    assert compute_single_shape_loss(boxes, existence, targets).item() == pytest.approx(best.item())


@given(SEEDS, st.integers(0, 47))
def test_matching_loss_permuted_boxes_and_axes_is_invariant(seed, symmetry_index):
    rng = np.random.default_rng(seed)
    boxes = create_random_boxes(6, rng)
    targets = create_random_boxes(4, rng)
    existence = torch.tensor(rng.normal(size=6))
    symmetry = torch.tensor(BOX_SYMMETRIES[symmetry_index])
    order = torch.tensor(rng.permutation(6))
    permuted_axes = OrientedBoxes(targets.scales @ symmetry.abs(), targets.centers, targets.axes @ symmetry)
    permuted_targets = permuted_axes[torch.tensor(rng.permutation(4))]
    expected = compute_single_shape_loss(boxes, existence, targets).item()
    assert compute_single_shape_loss(boxes[order], existence[order], permuted_targets).item() == pytest.approx(expected)
