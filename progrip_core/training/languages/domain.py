"""A `Language` with its recognition network and autoencoder, as a `ProgramDomain` of the PLAD loop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from progrip_core.languages.autoencoder import ProgramAutoencoder
from progrip_core.languages.decoding import decode_programs, search_programs
from progrip_core.languages.grammar import TokenProgram
from progrip_core.languages.network import RecognitionNetwork
from progrip_core.training.optimizers import ClippedOptimizer, flush_denormals
from progrip_core.training.plad.config import PladMethod
from progrip_core.training.plad.loop import InferenceMode, PladConfig, PladTrainer, ProgramScore, TrainingPair
from progrip_core.training.seeding import create_rng_from_torch

# Short rounds, in which every shape is searched: a search is cheap, and its results soon go out of date.
LANGUAGE_LOOP_CONFIG = PladConfig(
    seconds=0,
    max_round_seconds=1.0,
    shapes_per_round=64,
    inference_batch_size=64,
    pairs_per_batch=32,
    pairs_per_method=32,
    policy_shape_count=12,
    max_search_time_fraction=1,
    search_interval_rounds=1,
)


@dataclass(frozen=True)
class LanguageDomainConfig:
    """Hyperparameters of fine-tuning a recognition network."""

    learning_rate: float = 3e-3
    reinforce_learning_rate: float = 1e-3
    decay_fraction: float = 0.5  # Final fraction of the run, over which the learning rate falls linearly to 0.
    beam_width: int = 4
    autoencoder_learning_rate: float = 5e-3
    autoencoder_step_count: int = 2  # In each round. The autoencoder is kept from round to round.
    autoencoder_batch_size: int = 32
    autoencoder_sample_count: int = 96  # Decoded at a time.
    loop: PladConfig = LANGUAGE_LOOP_CONFIG


DEFAULT_LANGUAGE_DOMAIN_CONFIG = LanguageDomainConfig()


class LanguageDomain:
    """Trains `network` in place. A program's fit is the negative of its error."""

    def __init__(self, network: RecognitionNetwork, learning_rate: float, config: LanguageDomainConfig) -> None:
        """Create the optimizer, whose peak learning rate is `learning_rate`."""
        self.network = network
        self.language = network.language
        self.learning_rate = learning_rate
        self.config = config
        self.optimizer = ClippedOptimizer(network)
        self.step_count = 0

    @torch.no_grad()
    def infer_programs(self, shapes: Sequence[Tensor], mode: InferenceMode) -> list[TokenProgram]:
        """Return the greedy programs, samples, or the programs of a beam search that reconstruct best."""
        batch = self._stack_shapes(shapes)
        if mode == "search":
            return search_programs(self.network, batch, self.config.beam_width)
        beams = decode_programs(self.network.decoder, self.network(batch), is_sampled=mode == "sample")
        return [program for (program,) in beams]

    def execute_programs(self, programs: Sequence[TokenProgram]) -> Sequence[Tensor]:
        """Return the shapes of `programs`."""
        return self.language.execute_programs(programs, self.network.device).unbind()

    def score_programs(self, shapes: Sequence[Tensor], programs: Sequence[TokenProgram]) -> list[ProgramScore]:
        """Score each program. Its length is its token count."""
        errors = self.language.compute_errors(self._stack_shapes(shapes), programs).tolist()
        return [ProgramScore(-error, len(program)) for error, program in zip(errors, programs, strict=True)]

    @flush_denormals()
    def train_on_pairs(self, pairs: Sequence[TrainingPair[Tensor, TokenProgram]], progress: float) -> None:
        """Take one step on the weighted log likelihood."""
        shapes = self._stack_shapes([pair.shape for pair in pairs])
        log_likelihoods = self.network.compute_log_likelihoods(shapes, [pair.program for pair in pairs])
        (-log_likelihoods.new_tensor([pair.weight for pair in pairs]) * log_likelihoods).mean().backward()
        self.optimizer.step(self.learning_rate * min(1, (1 - progress) / self.config.decay_fraction), self.step_count)
        self.step_count += 1

    def _stack_shapes(self, shapes: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(shapes)).to(self.network.device)


class WakeSleepModel:
    """The loop's generative model. It is not in a checkpoint, so a resumed run fits it anew."""

    def __init__(self, network: RecognitionNetwork, config: LanguageDomainConfig) -> None:
        """Create the autoencoder from `network`."""
        self.config = config
        self.autoencoder = ProgramAutoencoder(network)
        self.optimizer = ClippedOptimizer(self.autoencoder)

    @flush_denormals()
    def __call__(self, programs: Sequence[TokenProgram]) -> Callable[[np.random.Generator], TokenProgram]:
        """Continue to fit the autoencoder to `programs`, and return its sampler."""
        config = self.config
        batch_shape = config.autoencoder_step_count, config.autoencoder_batch_size
        for step_index, indices in enumerate(create_rng_from_torch().integers(len(programs), size=batch_shape)):
            self.autoencoder.compute_negative_elbo([programs[index] for index in indices.tolist()]).mean().backward()
            self.optimizer.step(config.autoencoder_learning_rate, step_index)
        samples: list[TokenProgram] = []

        def sample_program(rng: np.random.Generator) -> TokenProgram:
            if not samples:
                samples.extend(self.autoencoder.sample_programs(config.autoencoder_sample_count))
            return samples.pop()

        return sample_program


def create_language_trainer(
    network: RecognitionNetwork,
    shapes: Tensor,
    validation_shapes: Tensor,
    seconds: float,
    methods: tuple[PladMethod, ...],
    config: LanguageDomainConfig = DEFAULT_LANGUAGE_DOMAIN_CONFIG,
    clock: Callable[[], float] = time.monotonic,
    seed: int = 0,
) -> PladTrainer[Tensor, TokenProgram]:
    """Create the loop that fine-tunes `network` in place on `shapes` (N, *grid_shape) in a shuffled order."""
    torch.manual_seed(seed)
    learning_rate = config.reinforce_learning_rate if methods == ("rl",) else config.learning_rate
    length_penalty = network.language.length_penalty
    return PladTrainer(
        domain=LanguageDomain(network, learning_rate, config),
        network=network,
        generative_model_factory=WakeSleepModel(network, config),
        shapes=shapes[torch.randperm(len(shapes))].unbind(),
        validation_shapes=validation_shapes.unbind(),
        config=replace(config.loop, seconds=seconds, methods=methods, length_penalty=length_penalty, seed=seed),
        clock=clock,
    )
