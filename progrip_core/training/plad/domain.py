"""ProGRIP's programs, executor and network as a `ProgramDomain` of the PLAD loop."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from progrip_core.data.augmentation import perturb_cloud
from progrip_core.data.labeled_cloud import LabeledCloud, normalize_and_order_cloud, shuffle_cloud
from progrip_core.fused.part_selection import label_samples_by_instance
from progrip_core.fused.pipeline import search_part_instances
from progrip_core.fused.predictions import SurfacePredictions
from progrip_core.geometry.arrays import FloatArray
from progrip_core.implicit.pipeline import convert_prediction_to_parts, search_implicit_parts
from progrip_core.models.model import ProgripModel
from progrip_core.models.segmenter.config import DEFAULT_SEGMENTER_CONFIG
from progrip_core.models.weights import compute_decoder_fingerprint
from progrip_core.program import Program
from progrip_core.settings import Settings
from progrip_core.training import objectives
from progrip_core.training.optimizers import ClippedOptimizer, OptimizerConfig, flush_denormals
from progrip_core.training.plad import executor, scoring, targets
from progrip_core.training.plad.loop import InferenceMode, ProgramScore, TrainingPair
from progrip_core.training.plad.reinforce import enable_policy_sampling
from progrip_core.training.plad.sampled_shape import SampledShape
from progrip_core.training.plad.targets import GeneratorExample, GeneratorInput
from progrip_core.training.seeding import create_rng_from_torch
from progrip_core.training.segmenter_losses import SegmenterLossConfig

FINETUNING_OPTIMIZER_CONFIG = OptimizerConfig(weight_decay=0)  # `initial_weight_decay` replaces the decay toward 0.
# A program labels no assemblies, so the masks that the segmenter has for them get no target.
FINETUNING_OBJECTIVE_CONFIG = objectives.ObjectiveConfig(segmenter=SegmenterLossConfig(unassigned_weight=0))


@dataclass(frozen=True)
class DomainConfig:
    """Hyperparameters of fine-tuning the network."""

    generator_learning_rate: float = 1e-3
    encoder_learning_rate: float = 2e-4
    reinforce_learning_rate: float = 3e-4
    point_count: int = DEFAULT_SEGMENTER_CONFIG.point_count  # Of a training example.
    warmup_steps: int = 10
    decay_fraction: float = 0.6  # Final fraction of the run, over which the learning rates fall linearly to 0.
    initial_weight_decay: float = 0.5  # Toward the initial weights, which cover what a small dataset lacks.
    replays_per_example: int = 4  # Encoding an example costs as much as several generator steps on it.
    replay_buffer_size: int = 120
    joint_generator_scale: float = 0.3  # Of its learning rate and replays while the encoder trains, or it overfits.
    shape_cache_size: int = 64
    min_executed_point_count: int = 500  # A program with fewer surface points is not used as a target.
    covered_distance_spacings: float = 2  # A shape's point is covered by the program within this many point spacings.
    optimizer: OptimizerConfig = FINETUNING_OPTIMIZER_CONFIG
    objective: objectives.ObjectiveConfig = FINETUNING_OBJECTIVE_CONFIG


DEFAULT_DOMAIN_CONFIG = DomainConfig()


class FinetuningOptimizer:
    """Optimizes one module with a learning rate warmup and a decay toward its initial parameters (L2-SP)."""

    def __init__(self, module: torch.nn.Module, config: DomainConfig = DEFAULT_DOMAIN_CONFIG) -> None:
        """Enable gradients on `module`, and record its initial parameters."""
        self.config = config
        self.parameters = list(module.requires_grad_().parameters())
        self.initial_parameters = [parameter.detach().clone() for parameter in self.parameters]
        self.step_count = 0
        self._optimizer = ClippedOptimizer(module, config.optimizer)

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """Take one step on the scalar `loss`, unless its gradient is not finite."""
        loss.backward()
        learning_rate *= min(1, (self.step_count + 1) / self.config.warmup_steps)
        if self._optimizer.step(learning_rate, self.step_count):
            self.step_count += 1
            for parameter, initial in zip(self.parameters, self.initial_parameters, strict=True):
                parameter.data.lerp_(initial, self.config.initial_weight_decay * learning_rate)


@torch.no_grad()
def label_verified_instances(shape: SampledShape, model: ProgripModel) -> SampledShape:
    """Label `shape` with the instances that a default conversion finds. Instance 0 is the remainder."""
    predictions = SurfacePredictions(shape.superpoints, model)
    parts = search_part_instances(predictions, 1.0, Settings())
    instance_parts = np.repeat(np.arange(len(parts) + 1), [1, *(len(part.poses) for part in parts)])
    instance_labels = label_samples_by_instance(predictions.superpoints.samples, parts)
    return replace(shape, instance_labels=instance_labels, instance_parts=instance_parts)


class ProgripDomain:
    """Trains the generator, and optionally the encoder, of its own copy of a model. The decoder is frozen."""

    def __init__(
        self,
        model: ProgripModel,
        length_penalty: float,
        tunes_encoder: bool = True,
        autocast: Callable[[], AbstractContextManager] = nullcontext,
        config: DomainConfig = DEFAULT_DOMAIN_CONFIG,
    ) -> None:
        """Copy `model` to `self.model`, because `weights.load_model` shares one instance between all callers.

        Args:
            model: Initial weights. It is not modified.
            length_penalty: Percentage points of F-score that each part must gain.
            tunes_encoder: Whether the encoder is trained too.
            autocast: Context in which the encoder runs during training.
            config: Hyperparameters.
        """
        self.model = deepcopy(model).requires_grad_(False)
        self.length_penalty = length_penalty
        self.autocast = autocast
        self.config = config
        self.decoder_fingerprint = compute_decoder_fingerprint(model)
        self.initial_generator = deepcopy(self.model.anchored_generator).requires_grad_(False)
        self.generator_optimizer = FinetuningOptimizer(self.model.anchored_generator, config)
        self.encoder_optimizer = (
            FinetuningOptimizer(self.model.get_submodule("encoder"), config) if tunes_encoder else None
        )
        self.replay_buffer: deque[GeneratorExample] = deque(maxlen=config.replay_buffer_size)
        # Of the programs that were sampled from the policy.
        self.log_probabilities: WeakKeyDictionary[Program, Tensor] = WeakKeyDictionary()
        # Each with its transform to the shape's coordinates. Valid until the encoder changes.
        self.generator_inputs: WeakKeyDictionary[SampledShape, tuple[GeneratorInput, FloatArray]] = WeakKeyDictionary()
        self._execute_cached = lru_cache(config.shape_cache_size)(executor.sample_program_surface)
        self._label_shape_cached = lru_cache(config.shape_cache_size)(self._label_shape)

    def infer_programs(self, shapes: Sequence[SampledShape], mode: InferenceMode) -> list[Program]:
        """Call `infer_program` on each shape. One shape already fills a CPU's cache."""
        return [self.infer_program(shape, mode) for shape in shapes]

    def execute_programs(self, programs: Sequence[Program]) -> list[SampledShape]:
        """Call `execute_program` on each program."""
        return list(map(self.execute_program, programs))

    def score_programs(self, shapes: Sequence[SampledShape], programs: Sequence[Program]) -> list[ProgramScore]:
        """Call `score_program` on each shape and its program."""
        return list(map(self.score_program, shapes, programs))

    def infer_program(self, shape: SampledShape, mode: InferenceMode) -> Program:
        """Return the network's greedy program, a sample of its policy, or the result of a search."""
        if mode == "search":
            with torch.no_grad():
                # Optimizing for fit omits cuts that do not improve it, such as that of a post at a seat.
                settings = Settings(geometry="implicit")
                parts = search_implicit_parts(self._encode_shape(shape), 1.0, settings, optimize_for_fit=True)
            return Program(parts, decoder=self.decoder_fingerprint)
        if shape not in self.generator_inputs:
            self._encode_shape(shape)
        if mode == "greedy":
            with torch.no_grad():
                return self._generate_program(*self.generator_inputs[shape])
        with enable_policy_sampling(self.model.anchored_generator) as log_probabilities:
            program = self._generate_program(*self.generator_inputs[shape])
        self.log_probabilities[program] = torch.stack(log_probabilities).sum()
        return program

    def execute_program(self, program: Program) -> SampledShape:
        """Return samples of the visible surface of `program`."""
        return self._execute_cached(self.model.decoder, program)

    def score_program(self, shape: SampledShape, program: Program) -> ProgramScore:
        """Score `program`. Its length is its part count, since a latent is over 100 times as long as a pose."""
        executed = self.execute_program(program)
        return ProgramScore(
            fit=scoring.compute_shape_f_score(executed, shape),
            length=len(program.parts),
            reuse=scoring.compute_link_recall(executed, shape),
        )

    @flush_denormals()
    def train_on_pairs(self, pairs: Sequence[TrainingPair[SampledShape, Program]], progress: float) -> None:
        """Take a REINFORCE step on the sampled programs, and supervised steps on the others."""
        config = self.config
        decay_factor = min(1, (1 - progress) / config.decay_fraction)
        rng = create_rng_from_torch()
        policy_losses = [
            -pair.weight * self.log_probabilities[pair.program]
            for pair in pairs
            if pair.program in self.log_probabilities
        ]
        if policy_losses:
            policy_loss = torch.stack(policy_losses).mean()
            self.generator_optimizer.step(policy_loss, config.reinforce_learning_rate * decay_factor)

        new_examples = [
            self._train_encoder_and_create_example(pair, config.encoder_learning_rate * decay_factor, rng)
            for pair in pairs
            if pair.program not in self.log_probabilities
            and len(self.execute_program(pair.program).points) >= config.min_executed_point_count
        ]
        self.replay_buffer.extend(new_examples)
        generator_scale = config.joint_generator_scale if self.encoder_optimizer else 1
        replay_count = round(generator_scale * config.replays_per_example) * len(new_examples)
        replay_indices = rng.integers(len(self.replay_buffer) or 1, size=replay_count)
        learning_rate = generator_scale * config.generator_learning_rate * decay_factor
        for example in new_examples + [self.replay_buffer[index] for index in replay_indices]:
            losses = targets.compute_generator_losses(self.model, example, self.length_penalty)
            self.generator_optimizer.step(_sum_weighted_losses(losses, targets.GENERATOR_LOSS_WEIGHTS), learning_rate)

    def _encode_shape(self, shape: SampledShape) -> SurfacePredictions:
        """Encode `shape` as a conversion does, and cache the generator's input."""
        predictions = SurfacePredictions(shape.superpoints, self.model)
        labels, is_confident = predictions.segmentation
        inputs = GeneratorInput(
            predictions.points[is_confident],
            predictions.normals[is_confident],
            predictions.features[is_confident],
            labels[is_confident],
        )
        self.generator_inputs[shape] = inputs, predictions.superpoints.samples.to_model
        return predictions

    def _generate_program(self, inputs: GeneratorInput, to_shape: FloatArray) -> Program:
        prediction = self.model.generator(inputs.points, inputs.normals, inputs.features, inputs.labels)
        latents = self.model.generator.predict_latents(prediction, inputs.points, inputs.normals, inputs.labels)
        with torch.no_grad():
            parts = convert_prediction_to_parts(prediction, latents, to_shape)
        return Program(parts, decoder=self.decoder_fingerprint)

    def _train_encoder_and_create_example(
        self, pair: TrainingPair[SampledShape, Program], encoder_learning_rate: float, rng: np.random.Generator
    ) -> GeneratorExample:
        """Encode an augmentation of the shape, step the encoder, and label its segments with the program."""
        labeled = self._label_shape_cached(pair.shape, pair.program)
        augmented = normalize_and_order_cloud(perturb_cloud(shuffle_cloud(labeled), rng))
        assert augmented.occupancy_samples is not None
        cloud = augmented[: self.config.point_count]
        with self.autocast():
            encoding = self.model.encoder(cloud.points[None], cloud.normals[None])
        if self.encoder_optimizer:
            losses = objectives.compute_segmentation_losses(self.model, encoding, [cloud], self.config.objective)
            self.encoder_optimizer.step(_sum_weighted_losses(losses, objectives.LOSS_WEIGHTS), encoder_learning_rate)
            self.generator_inputs.clear()

        (labels,), (is_confident,) = self.model.encoder.segment_points(encoding, objectives.MAX_SEGMENT_COUNT)
        cloud = cloud[is_confident]
        features = encoding.features[0].detach()[is_confident]
        inputs = GeneratorInput(cloud.points, cloud.normals, features, labels[is_confident])
        shape = SampledShape(augmented.points.cpu().numpy(), augmented.normals.cpu().numpy())
        initial_prediction = self.initial_generator(inputs.points, inputs.normals, inputs.features, inputs.labels)
        links = targets.compute_link_targets(
            inputs, cloud, shape, self.length_penalty, initial_prediction.similarity_logits
        )
        return GeneratorExample(inputs, links, augmented.occupancy_samples)

    def _label_shape(self, shape: SampledShape, program: Program) -> LabeledCloud:
        """Transfer the program's instance and part labels to the shape's points, and sample its occupancy."""
        executed = self.execute_program(program)
        assert executed.instance_labels is not None and executed.instance_parts is not None
        distances, nearest = executed.tree.query(shape.points, eps=1)
        # Where the program misses the shape, as at a hole in a thin shell, its occupancy is not a valid target.
        max_distance = max(self.config.covered_distance_spacings * executed.spacing, np.median(distances))
        occupancy_samples = targets.sample_program_occupancy(
            shape,
            np.flatnonzero(distances <= max_distance),
            partial(executor.is_inside_program, self.model.decoder, program),
        )
        instance_labels = executed.instance_labels[nearest]
        to_tensor = partial(torch.tensor, device=self.model.device)
        return LabeledCloud(
            points=to_tensor(shape.points.astype(np.float32)),
            normals=to_tensor(shape.normals.astype(np.float32)),
            instance_labels=to_tensor(instance_labels.astype(np.int64)),
            part_labels=to_tensor(executed.instance_parts[instance_labels].astype(np.int64)),
            occupancy_samples=to_tensor(occupancy_samples.astype(np.float32)),
        )


def _sum_weighted_losses(losses: dict[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    return torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()
