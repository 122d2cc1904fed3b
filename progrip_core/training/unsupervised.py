"""`progrip train`: training from random weights on a directory of unlabeled shapes."""

import json
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from accelerate import Accelerator

from progrip_core.data.dataset import prepare_dataset, validate_dataset_directory
from progrip_core.data.readers import MeshReader, read_mesh
from progrip_core.errors import ProgripError
from progrip_core.models.decomposer import BoxDecomposer
from progrip_core.models.legacy import has_pairwise_encoder
from progrip_core.models.model import ProgripModel
from progrip_core.models.set_generator import MAX_SLOT_COUNT
from progrip_core.training import tasks
from progrip_core.training.checkpoints import CHECKPOINT_FORMAT
from progrip_core.training.config import UnsupervisedConfig
from progrip_core.training.distributed import create_accelerator, log_on_main_process
from progrip_core.training.loss_curves import plot_loss_curves
from progrip_core.training.pseudo_labels import PseudoLabeledCloudSampler, UnlabeledCloudSampler
from progrip_core.training.trainer import Trainer, TrainerConfig
from progrip_core.training.weights_output import save_weights_with_backup, validate_output_path

RUN_METADATA_FILENAME = "run.json"
PSEUDO_LABEL_DIRECTORY_NAME = "pieces"


def train_unsupervised(
    directory: Path,
    output_path: Path,
    config: UnsupervisedConfig,
    reader: MeshReader = read_mesh,
    log: Callable[[str], None] = print,
    start_time: float | None = None,
) -> None:
    """Train the box decomposition and then the program network, and write the weights.

    Args:
        directory: Shapes to train on.
        output_path: Weights file. Until it is written, `<output_path>.run` holds the checkpoints for resuming.
        config: Options and hyperparameters.
        reader: Reads one mesh file.
        log: Receives progress messages on rank 0.
        start_time: The `time.monotonic()` from which `config.minutes` counts. Defaults to now.

    Raises:
        ProgripError: If an option is invalid, or `<output_path>.run` belongs to another run.
    """
    start_time = start_time or time.monotonic()
    _validate_arguments(directory, output_path, config)
    accelerator = create_accelerator(config.device, config.precision)
    log = log_on_main_process(accelerator, log)
    run_directory = output_path.with_name(f"{output_path.name}.run")
    run_metadata = json.dumps([str(directory.resolve()), config.slots])
    with accelerator.local_main_process_first():
        _validate_run_directory(run_directory, run_metadata)
        deadline = -math.inf  # The other ranks use the shapes that the first has cached.
        if accelerator.is_local_main_process:
            deadline = start_time + config.max_preparation_fraction * config.time_budget_seconds
        shapes = prepare_dataset(directory, config.cache_directory, config.job_count, reader, log, deadline, "train")
        if accelerator.is_main_process:
            run_directory.mkdir(parents=True, exist_ok=True)
            (run_directory / RUN_METADATA_FILENAME).write_text(run_metadata, "utf-8")
    validation_count = min(int(config.validation_fraction * len(shapes)), config.max_validation_shape_count)
    training_shapes, validation_shapes = shapes.split(validation_count)
    log(f"Training on {len(training_shapes)} shapes, with {len(validation_shapes)} held out, on {accelerator.device}")

    torch.manual_seed(0)
    cpu_decomposer = BoxDecomposer()  # Receives the weights of stage 0, because examples are created on the CPU.
    label_directory = run_directory / PSEUDO_LABEL_DIRECTORY_NAME
    sampler = PseudoLabeledCloudSampler(training_shapes, cpu_decomposer, label_directory)
    validation_sampler = PseudoLabeledCloudSampler(validation_shapes, cpu_decomposer, label_directory)
    decomposition_trainer = create_decomposition_trainer(
        UnlabeledCloudSampler(training_shapes),
        UnlabeledCloudSampler(validation_shapes),
        run_directory,
        config,
        accelerator,
    )
    program_trainer = create_program_trainer(sampler, validation_sampler, run_directory, config, accelerator)
    if decomposition_trainer.state.step:
        log(f"Resuming from step {decomposition_trainer.state.step + program_trainer.state.step}")

    # A resumed run gets the fraction of the time budget that corresponds to its remaining work.
    remaining_decomposition = config.decomposition_fraction * (1 - decomposition_trainer.state.progress)
    remaining_program = (1 - config.decomposition_fraction) * (1 - program_trainer.state.progress)
    remaining_fraction = remaining_decomposition + remaining_program
    finalization_seconds = _compute_finalization_seconds(config)
    end_time = start_time
    if remaining_fraction:
        end_time += (config.time_budget_seconds - finalization_seconds) * remaining_fraction
    if remaining_decomposition:
        log("Stage 0: a box decomposition")
        seconds = (end_time - time.monotonic()) * remaining_decomposition / remaining_fraction
        decomposition_trainer.train(decomposition_trainer.average_across_processes(seconds), log=log)
    cpu_decomposer.load_state_dict(decomposition_trainer.model.state_dict())
    log("Stages 1 and 2: matching, and then occupancy")
    program_trainer.train(program_trainer.average_across_processes(end_time - time.monotonic()), log=log)
    accelerator.end_training()
    if not accelerator.is_main_process:
        return

    model = cast(ProgripModel, program_trainer.model)
    plot_path = output_path.with_name(f"{output_path.name}.png")
    plot_loss_curves([decomposition_trainer.state, program_trainer.state], plot_path)
    save_weights_with_backup(model, output_path, log)
    shutil.rmtree(run_directory)


def create_decomposition_trainer(
    sampler: UnlabeledCloudSampler,
    validation_sampler: UnlabeledCloudSampler,
    run_directory: Path,
    config: UnsupervisedConfig,
    accelerator: Accelerator,
) -> Trainer:
    """Create the trainer of stage 0, resuming its checkpoint in `run_directory` if there is one."""
    trainer_config = _create_trainer_config(
        config.decomposition_fraction,
        config.global_feature_batch_size,
        config.decomposition_learning_rate,
        config,
        accelerator,
    )
    task = tasks.create_decomposition_task(sampler, validation_sampler.load_all_clouds())
    return Trainer(BoxDecomposer(), task, trainer_config, run_directory / "stage0.safetensors", accelerator)


def create_program_trainer(
    sampler: UnlabeledCloudSampler,
    validation_sampler: UnlabeledCloudSampler,
    run_directory: Path,
    config: UnsupervisedConfig,
    accelerator: Accelerator,
) -> Trainer:
    """Create the trainer of stages 1 and 2, resuming its checkpoint in `run_directory` if there is one."""
    if config.slots:
        task = tasks.create_paper_task(sampler, validation_sampler.load_all_clouds, config.paper_schedule)
        cpu_batch_size = config.global_feature_batch_size
    else:
        task = tasks.create_anchored_task(sampler, validation_sampler.load_all_clouds, config.anchored_schedule)
        cpu_batch_size = config.anchored_batch_size
    trainer_config = _create_trainer_config(
        1 - config.decomposition_fraction, cpu_batch_size, config.program_learning_rate, config, accelerator
    )
    checkpoint_path = run_directory / "program.safetensors"
    is_legacy = has_pairwise_encoder(CHECKPOINT_FORMAT.read_tensor_names(checkpoint_path))
    model = ProgripModel(segmenter_config=None) if is_legacy else ProgripModel(config.slots)
    return Trainer(model, task, trainer_config, checkpoint_path, accelerator)


def _create_trainer_config(
    step_fraction: float,
    cpu_batch_size: int,
    learning_rate: float,
    config: UnsupervisedConfig,
    accelerator: Accelerator,
) -> TrainerConfig:
    batch_multiplier = 1 if accelerator.device.type == "cpu" else config.gpu_batch_multiplier
    return TrainerConfig(
        step_count=math.ceil(step_fraction * config.step_count),
        batch_size=config.batch_size or cpu_batch_size * batch_multiplier,
        peak_learning_rate=learning_rate,
        checkpoint_seconds=config.checkpoint_seconds,
    )


def _compute_finalization_seconds(config: UnsupervisedConfig) -> float:
    min_seconds, max_seconds = config.finalization_seconds_range
    return min(max(config.finalization_fraction * config.time_budget_seconds, min_seconds), max_seconds)


def _validate_arguments(directory: Path, output_path: Path, config: UnsupervisedConfig) -> None:
    validate_dataset_directory(directory)
    if config.slots and not all(1 <= count <= MAX_SLOT_COUNT for count in config.slots):
        raise ProgripError(f"--slots must both be from 1 to {MAX_SLOT_COUNT}, got {config.slots}")
    if config.step_count < 1:
        raise ProgripError(f"--steps must be at least 1, got {config.step_count}")
    validate_output_path(output_path)


def _validate_run_directory(run_directory: Path, run_metadata: str) -> None:
    """Reject a non-empty directory that this run did not create, because it is deleted when the run ends."""
    if not run_directory.exists() or (run_directory.is_dir() and not any(run_directory.iterdir())):
        return
    metadata_path = run_directory / RUN_METADATA_FILENAME
    if not metadata_path.is_file() or metadata_path.read_text("utf-8") != run_metadata:
        raise ProgripError(
            f"{run_directory} is not from a run with this MESH_DIR, --preset and --slots. Remove it, or change --out"
        )
