"""`progrip finetune`: adapting weights to a dataset, without lowering their validation score."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from safetensors.torch import save

from progrip_core.data.dataset import ShapeDataset
from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.models import legacy, weights
from progrip_core.models.model import ProgripModel
from progrip_core.program import Program
from progrip_core.training.distributed import ProcessGroup, create_accelerator, log_on_main_process
from progrip_core.training.plad.checkpoint import FINETUNING_CHECKPOINT_FORMAT, PladCheckpoint
from progrip_core.training.plad.config import Tuning, validate_methods
from progrip_core.training.plad.domain import (
    DEFAULT_DOMAIN_CONFIG,
    DomainConfig,
    ProgripDomain,
    label_verified_instances,
)
from progrip_core.training.plad.loop import PladConfig, PladTrainer, ProgramScore, compute_mean_score
from progrip_core.training.plad.sampled_shape import SampledShape, create_fused_shape
from progrip_core.training.plad.wake_sleep import ProgramKDE
from progrip_core.training.weights_output import save_weights_with_backup, validate_output_path

LogFunction = Callable[[str], None]
DEFAULT_LOOP_CONFIG = PladConfig(seconds=0)
SHIPPED_WEIGHTS_PATHS = (weights.DEFAULT_WEIGHTS_PATH, weights.SMALL_WEIGHTS_PATH, legacy.VERSION_2_WEIGHTS_PATH)


@dataclass(frozen=True)
class FinetuningConfig:
    """The hyperparameters of fine-tuning that have no flag."""

    validation_fraction: float = 0.2
    max_validation_shape_count: int = 24
    validation_view_count: int = 12  # Few shapes are scored in several orientations, because errors depend on it.
    validation_symmetry_indices: tuple[int, ...] = (0, 13, 44)  # Those orientations, as rows of BOX_SYMMETRIES.
    training_time_fraction: float = 0.9  # The rest is for selecting the output weights.
    interpolation_strengths: tuple[float, ...] = (1.0, 0.5)  # Half of a weight update may pass where all of it fails.
    max_link_check_count: int = 2  # Candidates whose links are counted, which costs a search per shape.
    link_check_shapes_per_minute: float = 0.75
    max_link_check_shape_count: int = 24
    link_loss_tolerance: float = 0.03  # Any change of the weights changes the link count by about this fraction.
    checkpoint_seconds: float = 15
    domain: DomainConfig = DEFAULT_DOMAIN_CONFIG
    loop: PladConfig = DEFAULT_LOOP_CONFIG  # `Tuning` replaces its seconds, methods and length_penalty.


DEFAULT_FINETUNING_CONFIG = FinetuningConfig()


class SampledShapeCache(Sequence[SampledShape]):
    """A lazy sequence with an LRU cache, which also preserves each shape's cached properties."""

    def __init__(
        self, count: int, create_shape: Callable[[int], SampledShape], cache_size: int = DomainConfig.shape_cache_size
    ) -> None:
        """Hold `create_shape(index)` for each index below `count`."""
        self._indices = range(count)
        self._create_shape = lru_cache(cache_size)(create_shape)

    @classmethod
    def from_dataset(cls, shapes: ShapeDataset) -> "SampledShapeCache":
        """Hold the fused surface of each prepared shape."""

        def load_shape(index: int) -> SampledShape:
            shape = shapes[index]
            return create_fused_shape(shape.points, shape.normals)

        return cls(len(shapes), load_shape)

    def __len__(self) -> int:
        """Return the number of shapes."""
        return len(self._indices)

    def __getitem__(self, index: int) -> SampledShape:  # pyrefly: ignore[bad-override]
        """Return a shape, creating it if it is not cached."""
        return self._create_shape(self._indices[index])


def split_validation_shapes(
    shapes: ShapeDataset, config: FinetuningConfig = DEFAULT_FINETUNING_CONFIG
) -> tuple[ShapeDataset, ShapeDataset]:
    """Return the training shapes and the validation shapes."""
    if len(shapes) < 2:
        raise ProgripError(
            f"Fine-tuning needs at least 2 shapes, since one is held out, got {len(shapes)}. 20 or more are better"
        )
    return shapes.split(min(math.ceil(config.validation_fraction * len(shapes)), config.max_validation_shape_count))


def create_validation_views(
    shapes: Sequence[SampledShape],
    model: ProgripModel,
    view_count: int = FinetuningConfig.validation_view_count,
    symmetry_indices: Sequence[int] = FinetuningConfig.validation_symmetry_indices,
) -> SampledShapeCache:
    """Label `shapes` with the links that `model` verifies, and add orientations until there are `view_count` views."""
    shape_count = len(shapes)
    rotations = BOX_SYMMETRIES[list(symmetry_indices)][: math.ceil(view_count / shape_count)]
    labeled = SampledShapeCache(shape_count, lambda index: label_verified_instances(shapes[index], model))
    return SampledShapeCache(
        shape_count * len(rotations), lambda index: labeled[index % shape_count].rotate(rotations[index // shape_count])
    )


def create_plad_trainer(
    shapes: ShapeDataset,
    initial_model: ProgripModel,
    tuning: Tuning,
    accelerator: Accelerator,
    config: FinetuningConfig = DEFAULT_FINETUNING_CONFIG,
    clock: Callable[[], float] = time.monotonic,
) -> PladTrainer[SampledShape, Program]:
    """Split `shapes`, and create a trainer of a copy of `initial_model`."""
    training_shapes, validation_shapes = map(SampledShapeCache.from_dataset, split_validation_shapes(shapes, config))
    domain = ProgripDomain(initial_model, tuning.charge, tuning.encoder, accelerator.autocast, config.domain)
    seconds = 60 * config.training_time_fraction * tuning.minutes
    return PladTrainer(
        domain=domain,
        network=domain.model,
        generative_model_factory=ProgramKDE,
        shapes=training_shapes,
        validation_shapes=create_validation_views(
            validation_shapes, initial_model, config.validation_view_count, config.validation_symmetry_indices
        ),
        config=replace(config.loop, seconds=seconds, methods=tuning.methods, length_penalty=tuning.charge),
        clock=clock,
        process_group=ProcessGroup.from_accelerator(accelerator),
    )


def validate_finetuning_config(output_path: Path, tuning: Tuning) -> None:
    """Raise ProgripError, before any training, if the run would fail or would overwrite its input."""
    validate_methods(tuning.methods)
    weights.load_model(tuning.weights, tuning.device)
    protected_paths = (tuning.weights or weights.DEFAULT_WEIGHTS_PATH, *SHIPPED_WEIGHTS_PATHS)
    if output_path.exists() and any(output_path.samefile(path) for path in protected_paths):
        raise ProgripError(f"--out {output_path} holds the initial or the shipped weights: choose another file")
    validate_output_path(output_path)


def finetune_model(
    shapes: ShapeDataset,
    output_path: Path,
    tuning: Tuning,
    log: LogFunction = print,
    config: FinetuningConfig = DEFAULT_FINETUNING_CONFIG,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[ProgramScore, ProgramScore]:
    """Fine-tune on `shapes`, and write the best weights, which may be the initial ones.

    Args:
        shapes: At least two shapes.
        output_path: Weights file. Until it is written, `<output_path>.checkpoint` allows the run to resume.
        tuning: The command's options.
        log: Receives progress messages on rank 0.
        config: Hyperparameters.
        clock: Returns the time in seconds that counts against `tuning.minutes`.

    Returns:
        The validation scores of the initial and of the written weights.
    """
    validate_finetuning_config(output_path, tuning)
    accelerator = create_accelerator(tuning.device, tuning.precision)
    log = log_on_main_process(accelerator, log)
    checkpoint_path = output_path.with_name(f"{output_path.name}.checkpoint")
    initial_path = tuning.weights or _select_shipped_weights(checkpoint_path)
    initial_model = weights.load_model(initial_path, str(accelerator.device))
    trainer = create_plad_trainer(shapes, initial_model, tuning, accelerator, config, clock)
    checkpoint = PladCheckpoint(checkpoint_path, _compute_run_id(shapes, tuning, initial_path))
    trainer.state = checkpoint.restore(trainer.network)
    _, validation_shapes = split_validation_shapes(shapes, config)
    log(f"Training on {len(trainer.shapes)} shapes. Held out: {', '.join(validation_shapes.names)}")
    if trainer.state.history:
        log(f"Resuming from minute {trainer.state.seconds / 60:.1f}")

    saved_score_count = len(trainer.state.history)
    save_time = -math.inf
    for state in trainer.run_rounds():
        has_new_score = len(state.history) > saved_score_count
        if accelerator.is_main_process and (has_new_score or time.monotonic() > save_time + config.checkpoint_seconds):
            checkpoint.save(state, trainer.network)
            saved_score_count = len(state.history)
            save_time = time.monotonic()
        if has_new_score:
            message = f"Minute {state.seconds / 60:4.1f}: held out {_format_score(state.history[-1][1])}"
            if state.best_programs:
                message += f"; best programs f@1% {trainer.compute_best_program_score().fit:.2f}"
            log(message)

    initial_score = trainer.state.history[0][1]
    selected = _select_model(trainer, initial_model, shapes, tuning, config, log)
    model, final_score = selected or (initial_model, initial_score)
    log(f"Held out, before: {_format_score(initial_score)}\nHeld out, after:  {_format_score(final_score)}")
    if not selected:
        log("No tuned weights did better, so the result is the starting weights")
    accelerator.end_training()
    if accelerator.is_main_process:
        save_weights_with_backup(model, output_path, log)
        checkpoint.path.unlink()
    return initial_score, final_score


def _select_model(
    trainer: PladTrainer[SampledShape, Program],
    initial_model: ProgripModel,
    shapes: ShapeDataset,
    tuning: Tuning,
    config: FinetuningConfig,
    log: LogFunction,
) -> tuple[ProgripModel, ProgramScore] | None:
    """Return the best tuned model that improves the validation score and keeps the default conversion's links."""
    initial_score = trainer.state.history[0][1]
    process_group = trainer.process_group
    candidates = []
    if trainer.get_best_validation_score() is not initial_score:
        candidates = [(trainer.state.best_state_dict, strength) for strength in config.interpolation_strengths]
    candidates.append((trainer.network.state_dict(), min(config.interpolation_strengths)))

    improved = []
    for state_dict, strength in candidates:
        model = interpolate_weights(initial_model, state_dict, strength)
        score = compute_mean_score(ProgripDomain(model, tuning.charge), trainer.validation_shapes, process_group)
        if trainer.config.is_improvement(score, initial_score):
            improved.append((model, score))
    if not improved:
        return None
    improved.sort(key=lambda candidate: -trainer.config.compute_objective(candidate[1]))

    check_count = math.ceil(config.link_check_shapes_per_minute * tuning.minutes)
    check_shapes = SampledShapeCache.from_dataset(shapes.split(min(check_count, config.max_link_check_shape_count))[1])
    initial_counts = count_default_links(initial_model, check_shapes, process_group)
    for model, score in improved[: config.max_link_check_count]:
        counts = count_default_links(model, check_shapes, process_group)
        log(f"With tuned weights, the default search finds {counts.sum()} links for {initial_counts.sum()}")
        relative_changes = (counts - initial_counts) / np.maximum(counts, initial_counts).clip(1)
        if relative_changes.mean() >= -config.link_loss_tolerance:
            return model, score
    return None


def interpolate_weights(
    initial_model: ProgripModel, tuned_state_dict: dict[str, torch.Tensor], strength: float
) -> ProgripModel:
    """Return a model between the initial (`strength` 0) and tuned (1) weights, rounded to float16 as when stored."""
    model = deepcopy(initial_model)
    state_dict = {
        name: initial.lerp(tuned_state_dict[name].to(initial), strength).half()
        for name, initial in initial_model.state_dict().items()
    }
    model.load_state_dict(state_dict)
    return model


def count_default_links(model: ProgripModel, shapes: Sequence[SampledShape], process_group: ProcessGroup) -> IntArray:
    """Return the number of links (len(shapes),) that a default conversion with `model` finds in each shape."""
    return np.array(process_group.map(lambda shape: label_verified_instances(shape, model).link_count, shapes))


def _select_shipped_weights(checkpoint_path: Path) -> Path:
    """Return the default initial weights. A checkpoint resumes from the shipped ones whose encoder it holds."""

    def select_encoder_names(names: list[str], prefix: str) -> set[str]:
        return {name.removeprefix(prefix) for name in names if name.startswith(f"{prefix}encoder.")}

    names = select_encoder_names(FINETUNING_CHECKPOINT_FORMAT.read_tensor_names(checkpoint_path), "network/")
    for path in SHIPPED_WEIGHTS_PATHS if names else ():
        if names == select_encoder_names(weights.WEIGHTS_FORMAT.read_tensor_names(path), ""):
            return path
    return weights.DEFAULT_WEIGHTS_PATH


def _compute_run_id(shapes: ShapeDataset, tuning: Tuning, initial_path: Path) -> str:
    """Hash what must not change when a run is resumed. Stored checkpoints depend on these exact bytes."""
    cache_names = [path.name for _, path in shapes.cache_entries]
    fixed_options = replace(tuning, minutes=0, weights=None, device=None, precision="")
    tensors = legacy.pad_critic_inputs(weights.WEIGHTS_FORMAT.read(initial_path)[0])
    serialized_weights = save({name: tensor.float() for name, tensor in tensors.items()})
    return hashlib.sha256(repr((cache_names, fixed_options)).encode() + serialized_weights).hexdigest()


def _format_score(score: ProgramScore) -> str:
    return f"f@1% {score.fit:.2f} with {score.length:.1f} parts and {score.reuse:.1%} of the verified links"
