import torch

from progrip_core.models.encoder import FINE_CHANNELS


def test_generator_permuted_labels_permutes_prediction(model):
    half_extents = torch.tensor([[0.02, 0.03, 0.3]] * 3 + [[0.3, 0.2, 0.02]])
    labels = torch.arange(4).repeat_interleave(200)
    directions = torch.randn(200, 3)
    surface = (directions / directions.abs().amax(1, keepdim=True)).repeat(4, 1)
    points = surface * half_extents[labels] + 0.15 * labels[:, None]
    inputs = points, torch.nn.functional.normalize(surface**9, dim=1), torch.randn(200, FINE_CHANNELS).repeat(4, 1)
    permutation = torch.tensor([2, 3, 0, 1])
    original = model.generator(*inputs, labels)
    permuted = model.generator(*inputs, permutation[labels])
    assert original.parts[:3].unique().numel() == 1
    assert original.parts[3] != original.parts[0]
    restored_logits = permuted.similarity_logits[permutation][:, permutation]
    torch.testing.assert_close(restored_logits, original.similarity_logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(permuted.boxes.centers[permutation], original.boxes.centers, atol=5e-3, rtol=0)
