"""What the weights and checkpoints of version 0.1.0 hold that current ones do not."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor
from torch.nn.functional import pad

# The weights that version 0.1.0 shipped. Its fine-tuning checkpoints resume only with their initial weights.
VERSION_2_WEIGHTS_PATH = Path(__file__).parents[1] / "weights" / "version2.safetensors"
CRITIC_INPUT_KEY = "critic.0.weight"
VERSION_2_CRITIC_INPUT_COUNT = 52


def has_pairwise_encoder(tensor_names: Iterable[str]) -> bool:
    """Return whether a checkpoint with these tensors holds a `PointEncoder`."""
    return any(name.endswith("/encoder.enter.0.weight") for name in tensor_names)


def remove_critic_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a model's tensors without those of the critic, a network that is no longer used."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("critic.")}


def pad_critic_inputs(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the critic of version 1 the shape of version 2, in which fine-tuning checkpoints have hashed it."""
    if (weight := tensors.get(CRITIC_INPUT_KEY)) is None:
        return tensors
    return tensors | {CRITIC_INPUT_KEY: pad(weight, (0, VERSION_2_CRITIC_INPUT_COUNT - weight.shape[-1]))}
