"""The training loop. Accelerate provides device placement, mixed precision and data parallelism."""

import itertools
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from progrip_core.models.devices import copy_to_device
from progrip_core.training.checkpoints import VALIDATION_PREFIX, TrainingState, load_checkpoint, save_checkpoint
from progrip_core.training.optimizers import (
    DEFAULT_OPTIMIZER_CONFIG,
    ClippedOptimizer,
    OptimizerConfig,
    flush_denormals,
)
from progrip_core.training.seeding import seed_torch

ExampleSampler = Callable[[np.random.Generator, int, float], Any]
LossFunction = Callable[[Any, list], dict[str, Tensor]]
MIN_SECONDS = 1e-9  # Avoids a division by zero when the time budget is already spent.


@dataclass(frozen=True)
class TrainingTask:
    """The data and the losses of a run. An example is a record of tensors, and progress goes from 0 to 1."""

    sample_example: ExampleSampler  # (rng, example index, progress) to an example on the CPU.
    compute_losses: LossFunction  # (model, examples) to losses by name, one value per example that has that loss.
    loss_weights: Mapping[str, float]
    get_validation_examples: Callable[[float], list]  # Takes the progress.
    prefers_single_example_batches: bool = False  # A CPU is fastest on one large example, which fits its cache.


@dataclass(frozen=True)
class TrainerConfig:
    """Hyperparameters of a run with a warmup-stable-decay learning rate."""

    step_count: int  # Ignored if `Trainer.train` is given a time budget.
    batch_size: int  # Per process.
    peak_learning_rate: float = 3e-3
    warmup_steps: int = 100
    max_warmup_fraction: float = 0.05  # Shortens the warmup of a short run.
    decay_fraction: float = 0.35  # Final fraction of the run, over which the learning rate falls linearly to 0.
    checkpoint_seconds: float = 60.0
    report_count: int = 20  # Evenly spaced over the run.
    max_loader_worker_count: int = 15
    optimizer: OptimizerConfig = DEFAULT_OPTIMIZER_CONFIG

    def compute_learning_rate(self, step: int, progress: float) -> float:
        """Return the learning rate at a step index and a progress from 0 to 1."""
        warmup_factor = max((step + 1) / self.warmup_steps, 1 / self.max_warmup_fraction * progress)
        decay_factor = (1 - progress) / self.decay_fraction
        return self.peak_learning_rate * min(1, warmup_factor, decay_factor)


class Trainer:
    """A resumable run. Each step is seeded by its index, so resuming a run of fixed length gives the same weights."""

    def __init__(
        self,
        model: nn.Module,
        task: TrainingTask,
        config: TrainerConfig,
        checkpoint_path: Path,
        accelerator: Accelerator,
    ) -> None:
        """Move `model` to the device, to be trained in place, and restore `checkpoint_path` if it exists."""
        self.model = model.to(accelerator.device)
        self.task = task
        self.config = config
        self.checkpoint_path = checkpoint_path
        self.accelerator = accelerator
        self.optimizer = ClippedOptimizer(model, config.optimizer)
        self.state = TrainingState()
        if checkpoint_path.exists():
            self.state = load_checkpoint(checkpoint_path, model, self.optimizer.optimizers)
        self.loss_module = accelerator.prepare_model(_LossModule(model, task.compute_losses))
        self.unreported_losses: dict[str, list[Tensor]] = defaultdict(list)  # Stays empty on ranks above 0.
        self.loader_worker_count = 0
        if accelerator.device.type != "cpu":
            cores_per_device = (os.cpu_count() or 1) // max(torch.accelerator.device_count(), 1)
            self.loader_worker_count = min(config.max_loader_worker_count, max(cores_per_device - 1, 0))

    def train(
        self,
        seconds: float = math.inf,
        pause_after_seconds: float = math.inf,
        log: Callable[[str], None] = print,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Train until the progress reaches 1, or until the pause.

        Args:
            seconds: If finite, the rest of the run is scheduled to take this long, whatever `config.step_count` is.
            pause_after_seconds: Save a checkpoint and return after this long, without changing the schedule.
            log: Receives each report on rank 0.
            clock: Returns the time in seconds.
        """
        state = self.state
        initial_state = replace(state)
        start_time = clock()
        batches = self.iterate_batches()
        elapsed = 0.0
        elapsed_at_checkpoint = 0.0
        while state.progress < 1 and elapsed < pause_after_seconds:
            self.train_step(next(batches))
            elapsed = self.average_across_processes(clock() - start_time)
            state.seconds = initial_state.seconds + elapsed
            previous_report_index = int(state.progress * self.config.report_count)
            if math.isfinite(seconds):
                progress = initial_state.progress + (1 - initial_state.progress) * elapsed / max(seconds, MIN_SECONDS)
            else:
                progress = max(state.progress, state.step / self.config.step_count)
            state.progress = min(1, progress)
            if not self.accelerator.is_main_process:
                continue
            if int(state.progress * self.config.report_count) > previous_report_index:
                log(self._create_report())
            is_last_step = state.progress == 1 or elapsed >= pause_after_seconds
            if is_last_step or elapsed - elapsed_at_checkpoint >= self.config.checkpoint_seconds:
                elapsed_at_checkpoint = elapsed
                save_checkpoint(self.checkpoint_path, self.model, self.optimizer.optimizers, state)

    @flush_denormals()
    def train_step(self, examples: list) -> None:
        """Take one optimizer step on `examples`, which are on the device."""
        # The loader may run in other processes, so its seed does not cover the randomness of the losses.
        seed_torch(np.random.default_rng([self.state.step, self.accelerator.process_index, 1]))
        microbatches = self._split_microbatches(examples)
        for microbatch in microbatches:
            is_last = microbatch is microbatches[-1]
            with nullcontext() if is_last else self.accelerator.no_sync(self.loss_module):
                losses = self.loss_module(microbatch)
                total_loss = sum(self.task.loss_weights[name] * loss.sum() for name, loss in losses.items())
                self.accelerator.backward(total_loss / len(examples))
            if self.accelerator.is_main_process:  # Only rank 0 reports, and only a report clears the losses.
                for name, loss in losses.items():
                    self.unreported_losses[name].append(loss.detach())
        learning_rate = self.config.compute_learning_rate(self.state.step, self.state.progress)
        self.optimizer.step(learning_rate, self.state.step)
        self.state.step += 1
        self.state.shapes += len(examples) * self.accelerator.num_processes

    def average_across_processes(self, value: float) -> float:
        """Return the mean of `value` over all ranks, so that all of them stop at the same step."""
        mean: Any = self.accelerator.reduce(torch.tensor(value, device=self.accelerator.device), "mean")
        return mean.item()

    def iterate_batches(self) -> Iterator[list]:
        """Yield the examples of each remaining step, on the device. With a GPU, worker processes prefetch them."""
        batch_keys = ((step, self.state.progress) for step in itertools.count(self.state.step))
        loader = DataLoader(
            _BatchDataset(self.task.sample_example, self.config.batch_size, self.accelerator.process_index),
            batch_size=None,
            sampler=batch_keys,
            # Arrays are pickled as bytes, whereas each shared tensor would hold a file descriptor.
            collate_fn=partial(map_tensors, function=np.asarray),
            num_workers=self.loader_worker_count,
            # Arrays cannot be pinned, but the pinning thread receives them while the main thread drives the GPU.
            pin_memory=self.accelerator.device.type == "cuda",
        )
        yield from map(self._move_to_device, loader)

    def _split_microbatches(self, examples: list) -> list[list]:
        is_unbatched = self.task.prefers_single_example_batches and self.accelerator.device.type == "cpu"
        size = 1 if is_unbatched else self.config.batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def _move_to_device(self, examples: list) -> list:
        return map_tensors(examples, lambda values: copy_to_device(torch.as_tensor(values), self.accelerator.device))

    @torch.no_grad()
    def _create_report(self) -> str:
        """Append the mean training and validation losses to `state.curves`, and format them."""
        state = self.state
        torch.manual_seed(0)
        validation_examples = self._move_to_device(self.task.get_validation_examples(state.progress))
        for microbatch in self._split_microbatches(validation_examples):
            for name, loss in self.task.compute_losses(self.model, microbatch).items():
                self.unreported_losses[VALIDATION_PREFIX + name].append(loss)
        means = {name: torch.cat(losses).nanmean().item() for name, losses in self.unreported_losses.items()}
        self.unreported_losses.clear()
        state.curves.append({"step": state.step, **means})
        status = f"{state.progress:4.0%}  step {state.step}  {state.shapes / state.seconds:.1f} shapes/s"
        return "  ".join([status, *(f"{name} {mean:.3g}" for name, mean in means.items())])


class _LossModule(nn.Module):
    """Wraps a loss function, because Accelerate applies DDP and autocast to a module's forward pass."""

    def __init__(self, model: nn.Module, compute_losses: LossFunction) -> None:
        super().__init__()
        self.model = model
        self.compute_losses = compute_losses

    def forward(self, examples: list) -> dict[str, Tensor]:
        return self.compute_losses(self.model, examples)


@dataclass(frozen=True)
class _BatchDataset(Dataset):
    """Maps (step, progress) to that step's examples, seeded by the step and the rank."""

    sample_example: ExampleSampler
    batch_size: int
    rank: int

    def __getitem__(self, index: tuple[int, float]) -> list:
        step, progress = index
        rng = np.random.default_rng([step, self.rank])
        seed_torch(rng)
        first_index = step * self.batch_size
        return [self.sample_example(rng, first_index + offset, progress) for offset in range(self.batch_size)]


def map_tensors(value: Any, function: Callable) -> Any:
    """Apply `function` to each tensor or array in nested lists, named tuples and dataclasses. None is kept."""
    if isinstance(value, list):
        return [map_tensors(item, function) for item in value]
    if isinstance(value, tuple):
        return type(value)(*(map_tensors(item, function) for item in value))
    if is_dataclass(value) and not isinstance(value, type):
        mapped_fields = {field.name: map_tensors(getattr(value, field.name), function) for field in fields(value)}
        return replace(value, **mapped_fields)
    return None if value is None else function(value)
