"""Supervised pretraining on random programs and their executions, as a task of the common `Trainer`."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from progrip_core.languages.language import Language
from progrip_core.languages.network import RecognitionNetwork
from progrip_core.training.trainer import Trainer, TrainerConfig, TrainingTask

PRETRAINING_CONFIG = TrainerConfig(step_count=5000, batch_size=64, peak_learning_rate=1e-2, decay_fraction=0.6)
VALIDATION_PROGRAM_COUNT = 64
VALIDATION_SEED = 2**32  # No training step has this seed.


def pretrain_network(
    language: Language,
    checkpoint_path: Path,
    accelerator: Accelerator,
    seconds: float = math.inf,
    config: TrainerConfig = PRETRAINING_CONFIG,
    log: Callable[[str], None] = print,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[RecognitionNetwork, float]:
    """Train from random weights for `seconds` in all, or else for `config.step_count` steps, or resume that run.

    Returns:
        The network, and the seconds that its training took.
    """
    torch.manual_seed(0)
    network = RecognitionNetwork(language)
    trainer = Trainer(network, create_pretraining_task(language), config, checkpoint_path, accelerator)
    trainer.train(seconds - trainer.state.seconds, log=log, clock=clock)
    return network, trainer.state.seconds


def create_pretraining_task(language: Language) -> TrainingTask:
    """Return the task. An example is the token indices of a random program, which is executed on the device."""
    sample_example = partial(_sample_token_indices, language)
    rng = np.random.default_rng(VALIDATION_SEED)
    validation_examples = [sample_example(rng, 0, 0) for _ in range(VALIDATION_PROGRAM_COUNT)]
    return TrainingTask(sample_example, _compute_losses, {"nll": 1.0}, lambda progress: validation_examples)


def _sample_token_indices(language: Language, rng: np.random.Generator, index: int, progress: float) -> Tensor:
    return torch.tensor([language.grammar.token_indices[token] for token in language.sample_program(rng)])


def _compute_losses(network: RecognitionNetwork, examples: list[Tensor]) -> dict[str, Tensor]:
    language = network.language
    programs = [language.grammar.decode_program(example.tolist()) for example in examples]
    return {"nll": -network.compute_log_likelihoods(language.execute_programs(programs, network.device), programs)}
