"""The loop on a toy language: a shape is a row of cells, and a program fills an interval of them."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from progrip_core.training.distributed import ProcessGroup
from progrip_core.training.plad.loop import PladConfig, PladTrainer, ProgramScore, compute_mean_score

CELLS = np.arange(12)


PROGRAMS = [(start, end) for start in range(5) for end in range(7, 12)]


class IntervalDomain:
    def __init__(self, learning_rate=0.1):
        torch.manual_seed(0)
        self.network = torch.nn.Linear(len(CELLS), 2 * len(CELLS))
        self.optimizer = torch.optim.Adam(self.network.parameters(), abs(learning_rate), maximize=learning_rate < 0)
        self.trained_pairs = []

    def get_distribution(self, shape):
        return torch.distributions.Categorical(logits=self.network(torch.tensor(shape) - 0.5).view(2, -1))

    def infer_programs(self, shapes, mode):
        return [self.infer_program(shape, mode) for shape in shapes]

    def execute_programs(self, programs):
        return list(map(self.execute_program, programs))

    def score_programs(self, shapes, programs):
        return list(map(self.score_program, shapes, programs))

    def infer_program(self, shape, mode):
        if mode == "search":
            return max(PROGRAMS, key=lambda program: self.score_program(shape, program).fit)
        distribution = self.get_distribution(shape)
        endpoints = distribution.sample() if mode == "sample" else distribution.mode
        return tuple(endpoints.tolist())

    def execute_program(self, program):
        return ((program[0] <= CELLS) & (program[1] >= CELLS)).astype(np.float32)

    def score_program(self, shape, program):
        return ProgramScore(100 * float(np.mean(self.execute_program(program) == shape.round())), 1)

    def train_on_pairs(self, pairs, progress):
        self.trained_pairs += pairs
        losses = [
            -pair.weight * self.get_distribution(pair.shape).log_prob(torch.tensor(pair.program)).sum()
            for pair in pairs
        ]
        sum(losses).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def fit_generative_model(programs):
    starts, ends = np.array(programs).T
    return lambda rng: (int(rng.choice(starts)), int(rng.choice(ends)))


def create_trainer(domain, methods=("st", "lest", "ws"), clock_ticks=250, count=25, **overrides):
    """Real shapes are scaled by 0.9, to distinguish them from executed ones. Each clock call takes a second."""
    shapes = [
        0.9 * domain.execute_program(PROGRAMS[k % len(PROGRAMS)]) for k in np.random.default_rng(0).permutation(count)
    ]
    config = PladConfig(clock_ticks, methods, **{"round_count": 4} | overrides)
    return PladTrainer(
        domain, domain.network, fit_generative_model, shapes[5:], shapes[:5], config, clock=itertools.count().__next__
    )


def create_thread_groups(size):
    rank_objects = [None] * size
    barrier = threading.Barrier(size, timeout=60)

    def create_member(rank):
        def gather_objects(local_objects):
            rank_objects[rank] = local_objects
            barrier.wait()
            gathered = deepcopy([item for objects in rank_objects for item in objects])
            barrier.wait()
            return gathered

        def average_tensors(tensors):
            return [sum(item) / size for item in zip(*gather_objects([tensors]), strict=True)]

        return ProcessGroup(rank, size, gather_objects, average_tensors)

    return [create_member(rank) for rank in range(size)]


@pytest.mark.slow
@pytest.mark.parametrize("methods", [("st",), ("lest",), ("ws",), ("st", "lest", "ws"), ("rl",)])
def test_run_rounds_each_method_improves_fit(methods):
    *_, state = create_trainer(IntervalDomain(), methods).run_rounds()
    assert state.history[0][1].fit < 60
    assert state.history[-1][1].fit > (75 if methods == ("rl",) else 93)


@pytest.mark.slow
def test_run_rounds_three_methods_are_mixed_evenly():
    trainer = create_trainer(domain := IntervalDomain())
    trainer.generative_model_factory = lambda programs: lambda rng: (5, 6)
    list(trainer.run_rounds())
    real = [item for item in domain.trained_pairs if item.shape.max() < 1]
    sampled = [item for item in domain.trained_pairs if item.program == (5, 6)]
    assert len(real) == len(sampled) == len(domain.trained_pairs) / 3
    assert all(domain.score_program(item.shape, item.program).fit == 100 for item in domain.trained_pairs)
    assert not any(item.shape is shape for item in real for shape in trainer.validation_shapes)


def test_run_rounds_batched_config_draws_each_batch_from_one_method():
    domain = IntervalDomain()
    trainer = create_trainer(domain, clock_ticks=40, pairs_per_method=6, inference_batch_size=8)
    trainer.generative_model_factory = lambda programs: lambda rng: (5, 6)
    batch_methods = []
    domain.train_on_pairs = lambda pairs, _: batch_methods.append(
        ["st" if pair.shape.max() < 1 else "ws" if pair.program == (5, 6) else "lest" for pair in pairs]
    )
    *_, state = trainer.run_rounds()
    assert batch_methods[:3] == [["st"] * 6, ["lest"] * 6, ["ws"] * 6]
    assert [score.fit for _, score in state.best_programs.values()] == [100] * 20


def test_run_rounds_reinforce_has_baseline_and_no_search():
    *_, state = create_trainer(domain := IntervalDomain(), ("rl",), 30).run_rounds()
    assert not state.last_search_rounds
    weights = np.reshape([item.weight for item in domain.trained_pairs], (-1, PladConfig.policy_sample_count))
    assert weights.any()
    np.testing.assert_allclose(weights.sum(1), 0, atol=1e-9)


@pytest.mark.slow
def test_run_rounds_harmful_training_keeps_initial_weights():
    list(create_trainer(trained_domain := IntervalDomain()).run_rounds())
    trainer = create_trainer(diverging_domain := IntervalDomain(learning_rate=-0.5))
    diverging_domain.network.load_state_dict(trained_domain.network.state_dict())
    *_, state = trainer.run_rounds()
    assert state.history[-1][1].fit < state.history[0][1].fit
    diverging_domain.network.load_state_dict(state.best_state_dict)
    assert (
        compute_mean_score(diverging_domain, trainer.validation_shapes, ProcessGroup())
        == trainer.get_best_validation_score()
        == state.history[0][1]
    )


@pytest.mark.slow
@given(
    st.lists(st.builds(ProgramScore, st.integers(0, 100), st.integers(1, 30)), min_size=4), st.sampled_from([0.1, 5])
)
def test_run_rounds_any_scores_keeps_best_objective(scores, length_penalty):
    """Here a program is its own score."""
    domain = IntervalDomain()
    trainer = create_trainer(domain, ("st",), 40, 6, length_penalty=length_penalty)
    proposals = itertools.cycle(scores)
    proposed = []

    def propose_program(shape, mode):
        program = next(proposals)
        if shape is trainer.shapes[0]:
            proposed.append(program)
        return program

    domain.infer_program = propose_program
    domain.score_program = lambda shape, program: program
    domain.train_on_pairs = lambda *_: None
    *_, state = trainer.run_rounds()
    assert trainer.config.compute_objective(state.best_programs[0][1]) == max(
        item.fit - length_penalty * item.length for item in proposed
    )
    assert trainer.get_best_validation_score().fit >= state.history[0][1].fit


def test_best_validation_score_lower_reuse_is_rejected():
    trainer = create_trainer(IntervalDomain())
    scores = [ProgramScore(90, 5, 0.7), ProgramScore(92, 5, 0.65), ProgramScore(99, 4, 0.59), ProgramScore(91, 5, 1)]
    trainer.state.history = list(enumerate(scores))
    assert trainer.get_best_validation_score() == ProgramScore(92, 5, 0.65)


@pytest.mark.slow
def test_run_rounds_large_dataset_is_covered_within_search_budget():
    *_, state = create_trainer(IntervalDomain(), clock_ticks=400, count=205, round_count=100).run_rounds()
    assert PladConfig.shapes_per_round < len(state.last_search_rounds) <= len(state.best_programs)
    *_, state = create_trainer(IntervalDomain(), clock_ticks=40).run_rounds()
    assert len(state.last_search_rounds) == state.search_seconds == PladConfig.max_search_time_fraction * 40


@pytest.mark.slow
def test_run_rounds_resumed_state_keeps_searches_and_time():
    first = create_trainer(IntervalDomain())
    saved = next(deepcopy(state) for state in first.run_rounds() if len(state.history) == 3)
    second = create_trainer(domain := IntervalDomain())
    second.state = saved
    searched_shapes = dict(saved.last_search_rounds)
    start_seconds = saved.seconds
    *_, state = second.run_rounds()
    assert state.last_search_rounds == searched_shapes
    assert len(domain.trained_pairs) <= PladConfig.pairs_per_batch * (250 - start_seconds)
    assert state.seconds == pytest.approx(250, abs=5)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "count"), [(2, 25), (3, 7)])
def test_run_rounds_several_ranks_end_with_equal_state(size, count):
    trainers = [create_trainer(IntervalDomain(), clock_ticks=100, count=count) for _ in range(size)]
    searched_shapes = []
    for trainer, process_group in zip(trainers, create_thread_groups(size), strict=True):
        trainer.process_group = process_group
        trainer.clock = itertools.count(step=1 + process_group.rank).__next__

        def infer_and_record(shape, mode, infer_program=trainer.domain.infer_program):
            if mode == "search":
                searched_shapes.append(shape)
            return infer_program(shape, mode)

        trainer.domain.infer_program = infer_and_record
    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(lambda trainer: list(trainer.run_rounds())[-1], trainers)
    assert len(searched_shapes) == len(first.best_programs) == count - 5
    assert first.history[-1][1].fit > first.history[0][1].fit
    assert all((item.best_programs, item.history) == (first.best_programs, first.history) for item in others)
    assert all(trainer.network.weight.equal(trainers[0].network.weight) for trainer in trainers)
    assert len({tuple(pair.program for pair in trainer.domain.trained_pairs) for trainer in trainers}) == size
