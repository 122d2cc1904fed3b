from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from progrip_core.errors import ProgripError
from progrip_core.fused.predictions import SurfacePredictions
from progrip_core.geometry.transforms import transform_points
from progrip_core.implicit.pipeline import search_implicit_parts
from progrip_core.program import Program
from progrip_core.settings import Settings
from progrip_core.training.plad.domain import DomainConfig, FinetuningOptimizer, ProgripDomain
from progrip_core.training.plad.loop import ProgramScore, TrainingPair
from progrip_core.training.plad.sampled_shape import SampledShape
from tests.fixtures.finetuning import create_domain, find_changed_modules, load_small_model, sample_boxes


@pytest.mark.slow
def test_infer_program_search_gives_short_accurate_program(shared_domain, shape, search_result):
    assert max(len(part.translations) for part in search_result.parts) == 4
    score = shared_domain.score_program(shape, search_result)
    assert score.fit > 97
    assert score.length == len(search_result.parts) < 5


@pytest.mark.slow
def test_infer_program_search_does_not_cut_post_at_seat(shared_domain):
    posts = [((0.06, 1, 0.06), (x, 0, -0.28)) for x in (-0.2, 0.2)]
    legs = [((0.06, 0.48, 0.06), (x, -0.26, 0.2)) for x in (-0.2, 0.2)]
    points, normals, components = sample_boxes(((0.52, 0.05, 0.52), (0, 0, 0)), *posts, *legs, count=24_000)
    is_visible = (components == 0) | (abs(points[:, 1]) > 0.025) | (points[:, 2] < -0.26)
    chair = SampledShape(points[is_visible], normals[is_visible])
    converted = search_implicit_parts(
        SurfacePredictions(chair.superpoints, load_small_model()), 1.0, Settings(geometry="implicit")
    )
    longest = [
        2 * max(part.scale.max() for part in item)
        for item in (shared_domain.infer_program(chair, "search").parts, converted)
    ]
    assert longest[0] > 0.9 > longest[1]


@pytest.mark.slow
def test_empty_program_scores_zero_and_does_not_train(shared_domain, shape):
    assert shared_domain.score_program(shape, Program([])) == ProgramScore(0, 0)
    shared_domain.train_on_pairs([TrainingPair(shape, Program([]))], 0)
    assert not find_changed_modules(shared_domain.model)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", [False, True])
def test_train_on_pairs_keeps_decoder_and_cached_model_unchanged(shape, search_result, encoder):
    tuned = create_domain(tunes_encoder=encoder)
    tuned.train_on_pairs([TrainingPair(shape, search_result)], 0)
    assert find_changed_modules(tuned.model) == {"generator", "encoder" if encoder else "generator"}


@pytest.mark.slow
def test_train_on_pairs_linked_program_restores_links(shape, search_result):
    config = DomainConfig(generator_learning_rate=5e-3, replays_per_example=12)
    torch.manual_seed(0)
    model = deepcopy(load_small_model())
    model.generator.likeness[-1].weight.data.zero_()
    model.generator.likeness[-1].bias.data.fill_(-3)
    tuned = ProgripDomain(model, 0.2, tunes_encoder=False, config=config)
    before = len(tuned.infer_program(shape, "greedy").parts)
    tuned.train_on_pairs([TrainingPair(shape, search_result)] * 2, 0)
    assert len(tuned.infer_program(shape, "greedy").parts) <= before - 3


@pytest.mark.slow
def test_train_on_pairs_split_part_trains_encoder(shape, search_result):
    torch.manual_seed(0)
    top, *rest = sorted(search_result.parts, key=lambda part: -part.scale.prod())
    half = top.scale * (top.scale == top.scale.max()) / 2
    ends = transform_points(top.matrices[0], np.stack([half, -half]))
    halves = [replace(top, scale=top.scale - half, translations=end[None]) for end in ends]
    tuned = create_domain(encoder_learning_rate=1e-3, replays_per_example=0)
    tuned.train_on_pairs([TrainingPair(shape, Program([*halves, *rest]))] * 80, 0)
    x, y, _ = shape.superpoints.points.T
    left, right = (np.flatnonzero((side * x > 0.1) & (y > y.max() - 0.01)) for side in (-1, 1))

    def compute_separation(model):
        """The probability that each point lies outside the best mask of each of a few prompts on the left."""
        proposals = model.encoder.decode_prompts(
            SurfacePredictions(shape.superpoints, model).encoding, torch.tensor(left[:8])
        )
        best = proposals.instance_scores.view(8, -1).argmax(1)
        return (-proposals.logits.unflatten(0, (8, -1))[torch.arange(8), best]).sigmoid()

    initial_separation = compute_separation(load_small_model())
    separation = compute_separation(tuned.model)
    assert separation[:, right].mean() > max(3 * initial_separation[:, right].mean(), separation[:, left].mean())


@pytest.mark.slow
def test_train_on_pairs_rewarded_sample_gains_probability(shared_domain, shape):
    tuned = create_domain()
    shared_domain.infer_program(shape, "greedy")
    tuned.generator_inputs = shared_domain.generator_inputs
    program = tuned.infer_program(shape, "sample")
    assert not np.allclose(program.parts[0].scale, tuned.infer_program(shape, "greedy").parts[0].scale)
    gradients = torch.autograd.grad(
        tuned.log_probabilities[program], tuned.generator_optimizer.parameters, retain_graph=True, allow_unused=True
    )
    tuned.train_on_pairs([TrainingPair(shape, program, 1.0)], 0)
    updates = zip(
        gradients, tuned.generator_optimizer.parameters, tuned.generator_optimizer.initial_parameters, strict=True
    )
    assert sum((gradient * (now - start)).sum() for gradient, now, start in updates if gradient is not None) > 0


def test_finetuning_optimizer_nonfinite_gradients_are_skipped_then_raise():
    module = torch.nn.Linear(16, 16)
    optimizer = FinetuningOptimizer(module)
    initial_weight = module.weight.detach().clone()
    optimizer.step(module.weight.sum() * np.nan, 0.1)
    assert module.weight.equal(initial_weight)
    optimizer.step(module.weight.sum(), 0.1)
    assert module.weight.isfinite().all() and not module.weight.equal(initial_weight)
    for _ in range(DomainConfig.optimizer.max_nonfinite_steps - 1):
        optimizer.step(module.weight.sum() * np.inf, 0.1)
    with pytest.raises(ProgripError, match="not finite"):
        optimizer.step(module.weight.sum() * np.nan, 0.1)


def test_domain_cached_model_is_copied_and_stays_frozen():
    cached_model = load_small_model()
    trained_model = ProgripDomain(cached_model, 0.2).model
    assert not any(parameter.requires_grad for parameter in cached_model.parameters())
    assert not {tensor.data_ptr() for tensor in cached_model.parameters()} & {
        tensor.data_ptr() for tensor in trained_model.parameters()
    }
