"""The PLAD loop. It uses shapes and programs only through `ProgramDomain`, so it works for any shape language."""

import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import chain, cycle, islice
from typing import Generic, Literal, Protocol, TypeVar

import numpy as np
import torch

from progrip_core.training.distributed import ProcessGroup
from progrip_core.training.plad.config import PladMethod, Tuning
from progrip_core.training.seeding import seed_torch

ShapeT = TypeVar("ShapeT")
ProgramT = TypeVar("ProgramT")
InferenceMode = Literal["greedy", "sample", "search"]
# Fits a generative model to programs, and returns its sampler.
GenerativeModelFactory = Callable[[Sequence[ProgramT]], Callable[[np.random.Generator], ProgramT]]


@dataclass(frozen=True)
class ProgramScore:
    """The quality of a program for a shape. Checkpoints store the fields in this order."""

    fit: float  # Reconstruction quality. Higher is better.
    length: float
    reuse: float = 0.0  # Recall of the shape's known repetitions.


@dataclass(frozen=True)
class TrainingPair(Generic[ShapeT, ProgramT]):
    """An input shape, its target program, and the weight of its log likelihood."""

    shape: ShapeT
    program: ProgramT
    weight: float = 1.0


class ProgramDomain(Protocol[ShapeT, ProgramT]):
    """A shape language with its inference network and executor. Each method takes a batch."""

    def infer_programs(self, shapes: Sequence[ShapeT], mode: InferenceMode, /) -> Sequence[ProgramT]:
        """Return the network's most likely programs, samples of its distribution, or the results of a search."""
        ...

    def execute_programs(self, programs: Sequence[ProgramT], /) -> Sequence[ShapeT]:
        """Return the shapes that `programs` describe."""
        ...

    def score_programs(self, shapes: Sequence[ShapeT], programs: Sequence[ProgramT], /) -> Sequence[ProgramScore]:
        """Score each program as a description of its shape."""
        ...

    def train_on_pairs(self, pairs: Sequence[TrainingPair[ShapeT, ProgramT]], progress: float, /) -> None:
        """Increase the weighted likelihood of each program given its shape. `progress` goes from 0 to 1."""
        ...


@dataclass(frozen=True)
class PladConfig:
    """The time budget, the objective and the schedule of the loop."""

    seconds: float
    methods: tuple[PladMethod, ...] = Tuning.methods
    length_penalty: float = Tuning.charge  # Fit that one unit of length must gain.
    reuse_tolerance: float = 0.1  # On a few shapes, reuse varies by this much from round to round.
    round_count: int = 12  # Approximate. There are more if a round would exceed `max_round_seconds`.
    max_round_seconds: float = 120.0
    shapes_per_round: int = 24  # A larger dataset is covered in several rounds.
    inference_batch_size: int = 1  # Shapes per call of `infer_programs`, on each rank.
    pairs_per_batch: int = 6
    pairs_per_method: int = 1  # Consecutive ones. The paper draws a whole batch from one method.
    policy_shape_count: int = 1  # In a batch of REINFORCE.
    policy_sample_count: int = 4  # Per shape. Their mean reward is the REINFORCE baseline.
    max_search_time_fraction: float = 0.4  # Leaves most of the time for training.
    search_interval_rounds: int = 12  # Between two searches on one shape.
    seed: int = 0

    def compute_objective(self, score: ProgramScore) -> float:
        """Return the fit minus the length penalty."""
        return score.fit - self.length_penalty * score.length

    def is_improvement(self, score: ProgramScore, baseline: ProgramScore) -> bool:
        """Return whether the objective is higher, with no lower fit and with reuse within `reuse_tolerance`."""
        is_no_worse = score.fit >= baseline.fit and score.reuse >= baseline.reuse - self.reuse_tolerance
        return is_no_worse and self.compute_objective(score) > self.compute_objective(baseline)


@dataclass
class PladState(Generic[ProgramT]):
    """Everything but the network's weights that is needed to resume a run."""

    seconds: float = 0.0
    search_seconds: float = 0.0
    # By shape index: the best program so far, and the round of the last search.
    best_programs: dict[int, tuple[ProgramT, ProgramScore]] = field(default_factory=dict)
    last_search_rounds: dict[int, int] = field(default_factory=dict)
    # The time and the validation score at the start and after each round, and the weights that scored best.
    history: list[tuple[float, ProgramScore]] = field(default_factory=list)
    best_state_dict: dict[str, torch.Tensor] = field(default_factory=dict)


def compute_mean_score(
    domain: ProgramDomain[ShapeT, ProgramT], shapes: Sequence[ShapeT], process_group: ProcessGroup, batch_size: int = 1
) -> ProgramScore:
    """Return the mean score of the network's greedy programs."""

    def score_batch(indices: Sequence[int]) -> Sequence[ProgramScore]:
        batch = [shapes[index] for index in indices]
        return domain.score_programs(batch, domain.infer_programs(batch, "greedy"))

    batch_scores = process_group.map(score_batch, _split_batches(range(len(shapes)), batch_size))
    return _average_scores(list(chain.from_iterable(batch_scores)))


def _split_batches(indices: Sequence[int], batch_size: int) -> list[Sequence[int]]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def _average_scores(scores: Sequence[ProgramScore]) -> ProgramScore:
    return ProgramScore(*np.mean([astuple(score) for score in scores], axis=0).tolist())


@dataclass
class PladTrainer(Generic[ShapeT, ProgramT]):
    """Alternates between updating each shape's best program and training the network on pairs derived from them."""

    domain: ProgramDomain[ShapeT, ProgramT]
    network: torch.nn.Module  # The module that `domain.train_on_pairs` updates.
    generative_model_factory: GenerativeModelFactory[ProgramT]
    shapes: Sequence[ShapeT]
    validation_shapes: Sequence[ShapeT]
    config: PladConfig
    state: PladState[ProgramT] = field(default_factory=PladState)
    clock: Callable[[], float] = time.monotonic
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    _last_clock_time: float = field(default=0.0, init=False)

    def run_rounds(self) -> Iterator[PladState[ProgramT]]:
        """Run for `config.seconds`, yielding the state at each point from which the run can be resumed."""
        self._last_clock_time = self.clock()
        if not self.state.history:
            self._validate_network()
            yield self.state
        shapes_per_update = self.process_group.size * self.config.inference_batch_size
        shapes_per_round = self.config.shapes_per_round
        while self._update_elapsed_seconds() < self.config.seconds:
            round_index = len(self.state.history) - 1
            rng = np.random.default_rng([round_index, self.process_group.rank, self.config.seed])
            seed_torch(rng)
            first_index = round_index * shapes_per_round
            indices = sorted({(first_index + offset) % len(self.shapes) for offset in range(shapes_per_round)})
            if self.config.methods != ("rl",):
                for update_indices in _split_batches(indices, shapes_per_update):
                    if self._update_best_programs(update_indices, round_index):
                        yield self.state
            self._train_round(self._generate_pairs(indices, rng))
            self._validate_network()
            yield self.state

    def get_best_validation_score(self) -> ProgramScore:
        """Return the best score that improves on the initial one, or else the initial score object itself."""
        initial_score, *later_scores = (score for _, score in self.state.history)
        improved_scores = [score for score in later_scores if self.config.is_improvement(score, initial_score)]
        return max(improved_scores, key=self.config.compute_objective, default=initial_score)

    def compute_best_program_score(self) -> ProgramScore:
        """Return the mean score of the training shapes' best programs."""
        return _average_scores([score for _, score in self.state.best_programs.values()])

    def _update_elapsed_seconds(self) -> float:
        """Advance `state.seconds` by the clock of rank 0, so that all ranks make the same decisions."""
        now = self.clock()
        self.state.seconds += self.process_group.broadcast_from_main(now - self._last_clock_time)
        self._last_clock_time = now
        return self.state.seconds

    def _validate_network(self) -> None:
        score = compute_mean_score(
            self.domain, self.validation_shapes, self.process_group, self.config.inference_batch_size
        )
        self.state.history.append((self._update_elapsed_seconds(), score))
        if self.get_best_validation_score() is score:
            self.state.best_state_dict = deepcopy(self.network.state_dict())

    def _update_best_programs(self, indices: Sequence[int], round_index: int) -> bool:
        """Run steps 1 and 2 of PLAD on one batch of shapes per rank, and return whether any was searched."""
        state = self.state
        start_seconds = self._update_elapsed_seconds()
        interval = self.config.search_interval_rounds
        search_indices = []
        if state.search_seconds < self.config.max_search_time_fraction * self.config.seconds:
            search_indices = [
                index for index in indices if round_index >= state.last_search_rounds.get(index, -interval) + interval
            ]
        find_programs = partial(self._find_better_programs, search_indices=search_indices)
        for results in self.process_group.map(find_programs, _split_batches(indices, self.config.inference_batch_size)):
            state.best_programs |= results
        if search_indices:
            state.last_search_rounds |= dict.fromkeys(search_indices, round_index)
            state.search_seconds += self._update_elapsed_seconds() - start_seconds
        return bool(search_indices)

    def _find_better_programs(
        self, indices: Sequence[int], search_indices: list[int]
    ) -> dict[int, tuple[ProgramT, ProgramScore]]:
        """Return, by shape index, the new programs that have a higher objective than the best so far."""
        compute_objective = self.config.compute_objective
        mode_indices: dict[InferenceMode, Sequence[int]] = {
            "greedy": indices,
            "search": [index for index in indices if index in search_indices],
        }
        results: dict[int, tuple[ProgramT, ProgramScore]] = {}
        for mode, batch_indices in mode_indices.items():
            if not batch_indices:
                continue
            shapes = [self.shapes[index] for index in batch_indices]
            programs = self.domain.infer_programs(shapes, mode)
            scores = self.domain.score_programs(shapes, programs)
            for index, program, score in zip(batch_indices, programs, scores, strict=True):
                previous = results.get(index) or self.state.best_programs.get(index)
                if previous is None or compute_objective(score) > compute_objective(previous[1]):
                    results[index] = program, score
        return results

    def _generate_pairs(
        self, indices: list[int], rng: np.random.Generator
    ) -> Iterator[list[TrainingPair[ShapeT, ProgramT]]]:
        """Run step 3 of PLAD: yield groups of training pairs without end, cycling through the methods."""
        best_programs = self.state.best_programs
        sample_program = None
        if "ws" in self.config.methods:
            sample_program = self.generative_model_factory([program for program, _ in best_programs.values()])
        for method in cycle(self.config.methods):
            if method == "rl":
                policy_indices = rng.choice(indices, self.config.policy_shape_count).tolist()
                yield self._sample_policy_pairs([self.shapes[index] for index in policy_indices])
                continue
            group_indices = rng.choice(indices, self.config.pairs_per_method).tolist()
            programs = [
                sample_program(rng) if sample_program and method == "ws" else best_programs[index][0]
                for index in group_indices
            ]
            if method == "st":
                shapes = [self.shapes[index] for index in group_indices]
            else:
                shapes = self.domain.execute_programs(programs)
            yield list(map(TrainingPair, shapes, programs))

    def _sample_policy_pairs(self, shapes: list[ShapeT]) -> list[TrainingPair[ShapeT, ProgramT]]:
        """Express REINFORCE as maximum likelihood on the network's samples, weighted by their advantages."""
        repeated_shapes = [shape for shape in shapes for _ in range(self.config.policy_sample_count)]
        programs = self.domain.infer_programs(repeated_shapes, "sample")
        scores = self.domain.score_programs(repeated_shapes, programs)
        rewards = np.reshape([self.config.compute_objective(score) for score in scores], (len(shapes), -1))
        advantages = (rewards - rewards.mean(1, keepdims=True)).ravel().tolist()
        return list(map(TrainingPair, repeated_shapes, programs, advantages))

    def _train_round(self, pair_groups: Iterator[list[TrainingPair[ShapeT, ProgramT]]]) -> None:
        """Run step 4 of PLAD until the round's time is spent."""
        config = self.config
        groups_per_batch = 1 if config.methods == ("rl",) else config.pairs_per_batch // config.pairs_per_method
        round_seconds = min(config.seconds / config.round_count, config.max_round_seconds)
        end_seconds = min(self._update_elapsed_seconds() + round_seconds, config.seconds)
        while (seconds := self._update_elapsed_seconds()) < end_seconds:
            batch = [pair for group in islice(pair_groups, groups_per_batch) for pair in group]
            self.domain.train_on_pairs(batch, seconds / config.seconds)
            self.process_group.average_parameters(self.network)
