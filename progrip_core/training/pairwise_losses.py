"""The losses of `PointEncoder`, for fine-tuning weights of versions 1 and 2 and for resuming their checkpoints."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from progrip_core.models.encoder import PointEncoding
from progrip_core.models.label_ops import count_points_sharing_label
from progrip_core.models.mask_nms import MIN_MASK_LOGIT
from progrip_core.training.losses import compute_center_errors
from progrip_core.training.segmenter_losses import HierarchyTargets

PAIRWISE_LOSS_WEIGHTS = {"mask": 1.0, "dice": 2.0, "centre": 1.0, "repeats": 0.1}  # Checkpoints store the keys.


@dataclass(frozen=True)
class PairwiseLossConfig:
    """Offsets that bound the losses of tiny instances."""

    mask_size_offset: int = 40  # Added to a mask's size where that divides its loss.
    center_extent_offset: float = 0.1  # Added to a box's extents where they divide the center error.


DEFAULT_PAIRWISE_LOSS_CONFIG = PairwiseLossConfig()


def compute_pairwise_losses(
    encoding: PointEncoding,
    points: Tensor,
    prompt_indices: Tensor,
    targets: HierarchyTargets,
    config: PairwiseLossConfig = DEFAULT_PAIRWISE_LOSS_CONFIG,
) -> dict[str, Tensor]:
    """Return (B,) losses in which the (B, A) prompts among (B, P, 3) points predict the masks of their instances."""
    instances = targets.node_labels[:, 0]
    weights = targets.prompt_weights / targets.prompt_weights.mean(1, keepdim=True)
    logits = encoding.queries.take_along_dim(prompt_indices[..., None], 1) @ encoding.keys.mT
    expected = (instances.gather(1, prompt_indices)[..., None] == instances[:, None]).float()
    logits = logits.clamp_min(MIN_MASK_LOGIT - 1000 * expected)  # points of the instance keep their gradients
    masks = logits.sigmoid()
    sizes = count_points_sharing_label(instances).gather(1, prompt_indices)
    entropies = cross_entropy(logits, expected, reduction="none").sum(2) / (sizes + config.mask_size_offset)
    is_repeated = targets.is_repeated[:, 0].float()
    losses = {
        "mask": entropies.log1p(),  # the logarithm keeps a mislabeled instance from dominating the batch
        "dice": 1 - 2 * (masks * expected).sum(2) / (masks + expected).sum(2),
        "centre": weights * compute_center_errors(encoding.centers, points, instances, config.center_extent_offset),
        "repeats": cross_entropy(encoding.repetition_logits, is_repeated, weight=weights, reduction="none"),
    }
    return {name: values.mean(1) for name, values in losses.items()}
