import pytest
import torch

from progrip_core.models.segmenter.config import SegmenterConfig
from progrip_core.models.segmenter.network import Segmenter
from progrip_core.training.segmenter_losses import (
    SEGMENTER_LOSS_WEIGHTS,
    HierarchyTargets,
    assign_levels,
    compute_segmenter_losses,
    sample_prompts,
)
from tests.fixtures.point_clouds import sample_spheres

TINY_CONFIG = SegmenterConfig(192, (16, 16, 32), (1, 1), 3, 8, 32)


@pytest.mark.parametrize(
    ("iou", "is_valid", "expected"),
    [
        ([[0.1, 0, 0], [0.9, 1, 1], [0.2, 0, 0]], [True, False, False], [-1, 0, -1]),
        ([[0.1, 0.9, 0], [0.3, 0.1, 0], [0.9, 0.2, 0]], [True, True, False], [-1, 0, 1]),
        ([[0.9, 0, 0], [0, 1, 0.2], [0, 0, 0.8]], [True, False, True], [0, -1, 2]),
        ([[0, 0, 1.0], [0, 1, 0], [1, 0, 0]], [True, True, True], [0, 1, 2]),
    ],
)
def test_assign_levels_valid_levels_keep_their_order(iou, is_valid, expected):
    assert assign_levels(torch.tensor([[iou]]), torch.tensor([[is_valid]])).tolist() == [[expected]]


def test_sample_prompts_zero_weights_are_avoided():
    assert sample_prompts(torch.tensor([[0, 1.0, 0, 2, 3]]), 3).sort().values.tolist() == [[1, 3, 4]]


def compute_sphere_losses(segmenter):
    """The first two spheres form an assembly."""
    points, normals, labels = sample_spheres(TINY_CONFIG.point_count)
    nodes = torch.stack([labels, labels // 2, 0 * labels], 1)
    targets = HierarchyTargets(nodes, nodes, torch.zeros_like(nodes).bool(), torch.ones_like(labels).float())
    prompts = sample_prompts(targets.prompt_weights, 12)
    encoding = segmenter(points, normals)
    prediction = segmenter.decoder(encoding, prompts)
    with torch.autocast("cpu", enabled=False):
        return compute_segmenter_losses(encoding, prediction, prompts, targets)


def test_segmenter_losses_mixed_precision_gives_every_parameter_a_finite_gradient():
    segmenter = Segmenter(TINY_CONFIG)
    with torch.autocast("cpu", torch.bfloat16):
        losses = compute_sphere_losses(segmenter)
    assert losses.keys() == SEGMENTER_LOSS_WEIGHTS.keys()
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in segmenter.parameters())


@pytest.mark.slow
def test_segmenter_losses_one_cloud_teaches_instance_and_assembly():
    torch.manual_seed(0)
    segmenter = Segmenter(TINY_CONFIG)
    optimizer = torch.optim.Adam(segmenter.parameters(), 3e-3)
    for _ in range(80):
        optimizer.zero_grad()
        sum(SEGMENTER_LOSS_WEIGHTS[name] * loss for name, loss in compute_sphere_losses(segmenter).items()).backward()
        optimizer.step()
    points, normals, labels = sample_spheres(TINY_CONFIG.point_count)
    proposals = segmenter.decode_prompts(segmenter(points, normals), torch.tensor([0]))
    masks = proposals.logits > 0
    assert masks[proposals.instance_scores.argmax()].equal(labels[0] == 0)
    assert any(mask.equal(labels[0] < 2) for mask in masks)
