"""Train the geometry and pose transformers on the segments of a frozen segmenter."""

import math
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor

from progrip_core.data.augmentation import AugmentationConfig, perturb_cloud
from progrip_core.data.labeled_cloud import LabeledCloud
from progrip_core.fused.superpoints import DEFAULT_SUPERPOINT_COUNT
from progrip_core.models import weights
from progrip_core.models.model import ProgripModel
from progrip_core.training import objectives
from progrip_core.training.distributed import create_accelerator
from progrip_core.training.examples import TrainingExample, create_training_example
from progrip_core.training.trainer import Trainer, TrainerConfig, TrainingTask
from train import recipe
from train.assemble_weights import load_segmenter_model
from train.segmenter_data.fusion import build_validation_sample
from train.segmenter_data.pool import PoolConfig, ScenePool
from train.segmenter_data.samples import SampleConfig, SegmenterSample


@dataclass(frozen=True)
class GeneratorRecipe:
    """The data and the learning rate."""

    # The generator reads the sizes of segments in points, so it trains on as many points as inference has.
    sample: SampleConfig = field(default_factory=lambda: SampleConfig(DEFAULT_SUPERPOINT_COUNT, 42_000, 10))
    # The generator is small, so a scene can be used many times.
    pool: PoolConfig = field(default_factory=lambda: PoolConfig(examples_per_scene=32, window_size=128))
    # Mild, because anisotropic scaling makes rotated instances differ, and the segments are computed beforehand.
    augmentation: AugmentationConfig = field(
        default_factory=lambda: AugmentationConfig(log_scale_std=0.04, noise_levels=(0.1,))
    )
    learning_rate: float = 1e-3


DEFAULT_GENERATOR_RECIPE = GeneratorRecipe()


@dataclass(frozen=True)
class SegmentedCloud:
    """A cloud of P points with the segmenter's partition of it."""

    cloud: LabeledCloud
    labels: Tensor  # (P,)
    is_confident: Tensor  # (P,)


@dataclass(frozen=True)
class SegmentedExample:
    """A training example of P points with the segmenter's partition of it."""

    example: TrainingExample
    labels: Tensor  # (P,)
    is_confident: Tensor  # (P,)


class SegmentedExampleSampler:
    """Draws examples from a pool. Segmenting costs ten training steps, so each scene is segmented once."""

    def __init__(self, pool: ScenePool, model: ProgripModel, augmentation: AugmentationConfig) -> None:
        """`model` is on the CPU, where examples are created."""
        self.pool = pool
        self.model = model
        self.augmentation = augmentation
        self._scenes: dict[int, list[SegmentedCloud]] = {}

    def __call__(self, rng: np.random.Generator, example_index: int, progress: float) -> SegmentedExample:
        """Return an augmented example with box and occupancy targets."""
        scene_index = self.pool.draw_scene_index(rng, example_index)
        if scene_index not in self._scenes:
            self._scenes[scene_index] = list(map(self.segment_sample, self.pool.load_samples(scene_index)))
            if len(self._scenes) > 2 * self.pool.config.window_size:
                del self._scenes[min(self._scenes)]
        clouds = self._scenes[scene_index]
        segmented = clouds[rng.integers(len(clouds))]
        return create_example(replace(segmented, cloud=perturb_cloud(segmented.cloud, rng, self.augmentation)))

    @torch.no_grad()
    def segment_sample(self, sample: SegmenterSample) -> SegmentedCloud:
        """Partition a sample, and keep its instance-level labels."""
        points = torch.tensor(sample.points)
        normals = torch.tensor(sample.normals)
        encoding = self.model.encoder(points[None], normals[None])
        (labels,), (is_confident,) = self.model.encoder.segment_points(encoding, objectives.MAX_SEGMENT_COUNT)
        instances = torch.tensor(sample.node_labels[0]).long()
        parts = torch.tensor(sample.group_labels[0]).long()
        return SegmentedCloud(LabeledCloud(points, normals, instances, parts), labels, is_confident)


def create_example(segmented: SegmentedCloud) -> SegmentedExample:
    """Add the box and occupancy targets."""
    example = create_training_example(segmented.cloud, "occupancy", len(segmented.labels))
    return SegmentedExample(example, segmented.labels, segmented.is_confident)


def compute_batch_losses(model: ProgripModel, batch: list[SegmentedExample]) -> dict[str, Tensor]:
    """Return the (B,) matching, similarity, symmetry and occupancy losses of B examples."""
    labels = torch.stack([item.labels for item in batch])
    is_confident = torch.stack([item.is_confident for item in batch])
    no_features = torch.zeros(*labels.shape, 0, device=labels.device)
    return objectives.compute_program_losses(model, no_features, labels, is_confident, [item.example for item in batch])


def train_generator(
    paths: recipe.ModelPaths,
    output_directory: recipe.OutputDirectory,
    weights_path: Annotated[
        Path, typer.Option("--weights", help="The initial weights.", show_default="the shipped ones")
    ] = weights.DEFAULT_WEIGHTS_PATH,
    step_count: recipe.StepCount = 4000,
    batch_size: recipe.BatchSize = 3,
    minutes: recipe.PauseMinutes = math.inf,
    device: str | None = None,
) -> None:
    """Write OUT/progrip.safetensors once all steps are done. Its segmenter and its decoder are the initial ones."""
    config = DEFAULT_GENERATOR_RECIPE
    initial_model = load_segmenter_model(weights_path)
    training_models, validation_models = recipe.load_split_models(paths)
    pool = ScenePool(training_models, config.sample, output_directory / recipe.POOL_DIRECTORY_NAME, config.pool)
    sampler = SegmentedExampleSampler(pool, initial_model, config.augmentation)
    create_sample = partial(build_validation_sample, config=config.sample)
    get_validation_clouds = cache(lambda: [sampler.segment_sample(create_sample(model)) for model in validation_models])
    task = TrainingTask(
        sample_example=sampler,
        compute_losses=compute_batch_losses,
        loss_weights=objectives.PROGRAM_LOSS_WEIGHTS,
        get_validation_examples=lambda progress: list(map(create_example, get_validation_clouds())),
        prefers_single_example_batches=True,
    )
    model = deepcopy(initial_model)
    model.anchored_generator.requires_grad_()
    trainer_config = TrainerConfig(step_count, batch_size, config.learning_rate)
    checkpoint_path = output_directory / recipe.CHECKPOINT_FILENAME
    if recipe.run_trainer(Trainer(model, task, trainer_config, checkpoint_path, create_accelerator(device)), minutes):
        weights.save_model(model, output_directory / "progrip.safetensors")


if __name__ == "__main__":
    typer.run(train_generator)
