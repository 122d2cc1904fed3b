import pytest
import torch

from progrip_core.models.encoder import PointEncoder
from progrip_core.models.segmenter.config import SEGMENTER_PRESETS
from progrip_core.models.segmenter.network import Segmenter
from progrip_core.models.set_generator import SingleSegmentEncoder
from tests.fixtures.point_clouds import sample_spheres


@pytest.fixture(params=[PointEncoder, SingleSegmentEncoder, lambda: Segmenter(SEGMENTER_PRESETS["small"])])
def proposer(request):
    torch.manual_seed(0)
    return request.param().requires_grad_(False)


@pytest.mark.parametrize("point_count", [1, 13, 250])
def test_proposer_any_point_count_gives_valid_proposals_and_partition(proposer, point_count):
    encoding = proposer(*sample_spheres(point_count)[:2])
    proposals = proposer.propose_masks(encoding)
    mask_count = len(proposals.logits)
    assert encoding.features.shape == (1, point_count, proposer.feature_width)
    assert proposals.logits.shape == proposals.group_logits.shape == (mask_count, point_count)
    assert proposals.logits.isfinite().all()
    for scores in (proposals.instance_scores, proposals.union_scores, proposals.repeat_scores):
        assert scores.shape == (mask_count,)
        assert ((scores >= 0) & (scores <= 1)).all()
    labels, is_confident = proposer.segment_points(encoding, 4)
    assert labels.max() < 4
    assert labels[is_confident].unique().tolist() == list(range(labels.max() + 1))


def test_decode_prompts_subset_matches_automatic_proposals(proposer):
    encoding = proposer(*sample_spheres(100)[:2])
    decoded = proposer.decode_prompts(encoding, torch.tensor([7]))
    mask_count = len(decoded.logits)
    for actual, expected in zip(decoded, proposer.propose_masks(encoding), strict=True):
        torch.testing.assert_close(actual, expected[7 * mask_count : 8 * mask_count], atol=1e-3, rtol=1e-3)


def test_propose_masks_several_clouds_raises(proposer):
    with pytest.raises(ValueError, match="encoding"):
        proposer.propose_masks(proposer(*sample_spheres(30, batch_size=2)[:2]))


@pytest.mark.slow
def test_shipped_encoder_separate_spheres_best_mask_is_one_sphere(model):
    points, normals, labels = sample_spheres(3600)
    proposals = model.encoder.propose_masks(model.encoder(points, normals))
    best = proposals.instance_scores.argmax()
    mask = proposals.logits[best] > 0
    assert (mask == (labels[0] == labels[0, mask].mode().values)).float().mean() > 0.95
