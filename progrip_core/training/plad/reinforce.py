"""The generator as a Gaussian policy, for the REINFORCE baseline."""

from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

POLICY_STANDARD_DEVIATIONS = {"likeness": 1.5, "scale_head": 0.2, "pose_head": 0.3, "latent_head": 0.1}


@contextmanager
def enable_policy_sampling(
    generator: nn.Module, standard_deviations: Mapping[str, float] = POLICY_STANDARD_DEVIATIONS
) -> Generator[list[Tensor], None, None]:
    """Replace the output of each head by a sample of a Gaussian centered on it.

    Args:
        generator: Module whose heads are sampled.
        standard_deviations: By the name of the head's submodule.

    Yields:
        A list that receives each sample's scalar log probability, up to a constant.
    """
    log_probabilities: list[Tensor] = []

    def sample_output(standard_deviation: float, _head: nn.Module, _inputs: tuple, mean: Tensor) -> Tensor:
        sample = mean.detach() + standard_deviation * torch.randn_like(mean)
        log_probabilities.append(-((sample - mean) / standard_deviation).square().sum() / 2)
        return sample

    with ExitStack() as hooks:
        for name, standard_deviation in standard_deviations.items():
            head = generator.get_submodule(name)
            hooks.enter_context(head.register_forward_hook(partial(sample_output, standard_deviation)))
        yield log_probabilities
