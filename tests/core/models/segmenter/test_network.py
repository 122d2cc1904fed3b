import hashlib

import pytest
import torch

from progrip_core.models.segmenter.config import SEGMENTER_PRESETS
from progrip_core.models.segmenter.network import Segmenter
from tests.fixtures.point_clouds import sample_spheres


@pytest.fixture
def segmenter():
    torch.manual_seed(0)
    return Segmenter(SEGMENTER_PRESETS["small"])


@pytest.mark.parametrize(("preset", "expected_digest"), [("small", "a30ffa559209"), ("base", "4122755bdaaa")])
def test_segmenter_preset_keeps_tensor_names_and_shapes(preset, expected_digest):
    shapes = {name: tuple(tensor.shape) for name, tensor in Segmenter(SEGMENTER_PRESETS[preset]).state_dict().items()}
    assert hashlib.sha256(repr(sorted(shapes.items())).encode()).hexdigest()[:12] == expected_digest


def test_segmenter_batch_matches_single_cloud(segmenter):
    points, normals, _ = sample_spheres(150, batch_size=2)
    prompts = torch.tensor([[0, 149], [5, 70]])
    batched = segmenter.decoder(segmenter(points, normals), prompts)
    single = segmenter.decoder(segmenter(points[1:], normals[1:]), prompts[1:])
    torch.testing.assert_close(batched.stage_logits[-1][1:], single.stage_logits[-1], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(batched.score_logits[1:], single.score_logits, atol=1e-3, rtol=1e-3)


def test_segmenter_other_default_device_computes_on_input_device(segmenter):
    points, normals, _ = sample_spheres(200)
    with torch.device("meta"):
        labels, _ = segmenter.segment_points(segmenter(points, normals), 5)
    assert labels.device == points.device
