import torch

from progrip_core.models.mask_nms import partition_points
from progrip_core.models.mask_proposals import MaskProposals


def create_proposals(ranges, scores):
    indices = torch.arange(100)
    logits = torch.stack([torch.where((start <= indices) & (indices < stop), 5.0, -5.0) for start, stop in ranges])
    scores = torch.tensor(scores)
    return MaskProposals(logits, scores, scores, torch.zeros_like(scores), logits)


def test_partition_points_duplicate_union_and_tiny_masks_are_suppressed():
    proposals = create_proposals([(0, 28), (0, 30), (30, 90), (0, 90), (95, 98)], [0.8, 0.9, 0.7, 0.5, 1.0])
    labels, is_confident, selected = partition_points(proposals, 10)
    assert selected.tolist() == [2, 1]
    assert labels[:90].tolist() == [1] * 30 + [0] * 60
    assert is_confident.tolist() == [True] * 90 + [False] * 10


def test_partition_points_segment_limit_keeps_largest():
    proposals = create_proposals([(0, 10), (10, 60), (60, 100)], [0.9, 0.8, 0.7])
    labels, _, selected = partition_points(proposals, 2)
    assert selected.tolist() == [1, 2]
    assert labels.unique().tolist() == [0, 1]


def test_partition_points_only_empty_masks_gives_one_confident_segment():
    labels, is_confident, selected = partition_points(create_proposals([(0, 0), (0, 0)], [0.5, 0.4]), 10)
    assert len(selected) == 1
    assert not labels.any()
    assert is_confident.all()
