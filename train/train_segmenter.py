"""Train the segmenter on remeshed scenes."""

import math
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
import typer
from safetensors.torch import save
from torch import Tensor

from progrip_core.files import write_atomically
from progrip_core.fused.predictions import MAX_SEGMENT_COUNT
from progrip_core.models.segmenter.config import SEGMENTER_PRESETS
from progrip_core.models.segmenter.network import Segmenter
from progrip_core.training.distributed import create_accelerator
from progrip_core.training.segmenter_losses import SEGMENTER_LOSS_WEIGHTS, compute_segmenter_losses, sample_prompts
from progrip_core.training.trainer import Trainer, TrainerConfig, TrainingTask
from train import recipe
from train.assemble_weights import load_segmenter
from train.segmenter_data.batches import augment_clouds, stack_samples
from train.segmenter_data.fusion import build_validation_sample
from train.segmenter_data.pool import PoolConfig, ScenePool
from train.segmenter_data.samples import SAMPLE_PRESETS, SampleConfig, SegmenterSample, score_partition


@dataclass(frozen=True)
class SegmenterRecipe:
    """The data and the learning rate of one preset."""

    sample: SampleConfig
    prompt_count: int  # Per example. The decoder's cost grows with it, and the encoder's does not.
    learning_rate: float
    pool: PoolConfig = field(default_factory=PoolConfig)


SEGMENTER_RECIPES = {
    "small": SegmenterRecipe(SAMPLE_PRESETS["small"], prompt_count=32, learning_rate=3e-3),
    "base": SegmenterRecipe(SAMPLE_PRESETS["base"], prompt_count=64, learning_rate=2e-3),
}


def draw_example(pool: ScenePool, rng: np.random.Generator, example_index: int, progress: float) -> SegmenterSample:
    """Draw the whole of a scene from `pool`, or one of its crops."""
    samples = pool.load_samples(pool.draw_scene_index(rng, example_index))
    return samples[rng.integers(len(samples))]


def compute_batch_losses(segmenter: Segmenter, samples: list[SegmenterSample], prompt_count: int) -> dict[str, Tensor]:
    """Augment and prompt B samples, and return their (B,) losses by name."""
    device = next(segmenter.parameters()).device
    points, normals, targets = stack_samples(samples, device)
    with torch.autocast(device.type, enabled=False):
        points, normals = augment_clouds(points, normals)
    prompt_indices = sample_prompts(targets.prompt_weights, prompt_count)
    encoding = segmenter(points, normals)
    prediction = segmenter.decoder(encoding, prompt_indices)
    with torch.autocast(device.type, enabled=False):
        return compute_segmenter_losses(encoding, prediction, prompt_indices, targets)


@torch.no_grad()
def score_segmenter(segmenter: Segmenter, samples: list[SegmenterSample]) -> tuple[float, float]:
    """Return the means of `score_partition` over `samples`."""
    scores = []
    for sample in samples:
        points, normals, _ = stack_samples([sample], next(segmenter.parameters()).device)
        labels, _ = segmenter.segment_points(segmenter(points, normals), MAX_SEGMENT_COUNT)
        scores.append(score_partition(labels[0].cpu().numpy(), sample))
    recall, mean_iou = np.nanmean(scores, axis=0)
    return float(recall), float(mean_iou)


def train_segmenter(
    paths: recipe.ModelPaths,
    output_directory: recipe.OutputDirectory,
    preset: Literal["small", "base"] = "small",
    start: Annotated[
        Path | None, typer.Option(help="Initial weights or segmenter. Its size replaces --preset.")
    ] = None,
    step_count: recipe.StepCount = 30_000,
    batch_size: recipe.BatchSize = 2,
    minutes: recipe.PauseMinutes = math.inf,
    device: str | None = None,
    precision: Literal["float32", "bf16"] = "float32",
) -> None:
    """Write OUT/segmenter.safetensors, for train.assemble_weights, once all steps are done."""
    accelerator = create_accelerator(device, precision)
    torch.manual_seed(0)
    segmenter = load_segmenter(start) if start else Segmenter(SEGMENTER_PRESETS[preset])
    config = next(SEGMENTER_RECIPES[name] for name, size in SEGMENTER_PRESETS.items() if size == segmenter.config)
    training_models, validation_models = recipe.load_split_models(paths)
    pool = ScenePool(training_models, config.sample, output_directory / recipe.POOL_DIRECTORY_NAME, config.pool)
    get_validation_samples = cache(
        lambda: [build_validation_sample(model, config.sample) for model in validation_models]
    )
    task = TrainingTask(
        sample_example=partial(draw_example, pool),
        compute_losses=partial(compute_batch_losses, prompt_count=config.prompt_count),
        loss_weights=SEGMENTER_LOSS_WEIGHTS,
        get_validation_examples=lambda progress: get_validation_samples(),
        prefers_single_example_batches=True,
    )
    trainer_config = TrainerConfig(step_count, batch_size, config.learning_rate)
    trainer = Trainer(segmenter, task, trainer_config, output_directory / recipe.CHECKPOINT_FILENAME, accelerator)
    if not recipe.run_trainer(trainer, minutes):
        return
    write_atomically(output_directory / "segmenter.safetensors", save(segmenter.state_dict()))
    if validation_models:
        recall, mean_iou = score_segmenter(segmenter, get_validation_samples())
        print(f"Validation partitions: recall {recall:.3f}, mean IoU {mean_iou:.3f}")


if __name__ == "__main__":
    typer.run(train_segmenter)
