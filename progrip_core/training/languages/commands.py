"""`progrip train` and `progrip finetune` with `--language`."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from progrip_core.data.rasters import read_rasters
from progrip_core.data.readers import MeshReader
from progrip_core.errors import ProgripError
from progrip_core.languages.grammar import Grammar, TokenProgram
from progrip_core.languages.language import Language
from progrip_core.languages.network import RecognitionNetwork
from progrip_core.languages.weights import compute_checksum, get_shipped_weights_path, load_network, save_network
from progrip_core.models.devices import select_device
from progrip_core.training.distributed import ProcessGroup, create_accelerator, log_on_main_process
from progrip_core.training.languages.domain import (
    DEFAULT_LANGUAGE_DOMAIN_CONFIG,
    LanguageDomainConfig,
    create_language_trainer,
)
from progrip_core.training.languages.pretraining import PRETRAINING_CONFIG, pretrain_network
from progrip_core.training.plad.checkpoint import PladCheckpoint
from progrip_core.training.plad.config import PladMethod, Tuning, validate_methods
from progrip_core.training.plad.loop import ProgramScore
from progrip_core.training.trainer import TrainerConfig
from progrip_core.training.weights_output import save_weights_with_backup, validate_output_path

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_SHAPE_COUNT = 48


@dataclass(frozen=True)
class LanguageRunConfig:
    """The options of a run."""

    seconds: float = math.inf  # Of the whole run. If infinite, `pretraining.step_count` sets its length.
    pretraining_fraction: float = 0.5  # Of the time of `train`.
    methods: tuple[PladMethod, ...] = Tuning.methods
    device: str | None = None
    pretraining: TrainerConfig = PRETRAINING_CONFIG  # Its checkpoint interval applies to fine-tuning too.
    domain: LanguageDomainConfig = DEFAULT_LANGUAGE_DOMAIN_CONFIG
    log: Callable[[str], None] = print
    clock: Callable[[], float] = time.monotonic


def validate_language_run(
    language: Language, output_path: Path, config: LanguageRunConfig, initial_path: Path | None = None
) -> None:
    """Raise ProgripError, before any training, if the run would fail or would overwrite what it must not."""
    validate_methods(config.methods)
    select_device(config.device)
    protected_paths = filter(Path.exists, [get_shipped_weights_path(language), *filter(None, [initial_path])])
    if output_path.exists() and any(map(output_path.samefile, protected_paths)):
        raise ProgripError(f"--out {output_path} holds the initial or the shipped weights: choose another file")
    validate_output_path(output_path, partial(load_network, language, device="cpu"))


def read_training_shapes(
    language: Language, directory: Path, reader: MeshReader, log: Callable[[str], None]
) -> tuple[Tensor, Tensor]:
    """Read the shapes below `directory`, and split them at random into those for training and for validation."""
    _, shapes, _ = read_rasters(language, directory, "train", reader, log)
    if len(shapes) < 2:
        raise ProgripError(f"Training needs at least 2 shapes, since one is held out, got {len(shapes)}")
    validation_count = min(math.ceil(VALIDATION_FRACTION * len(shapes)), MAX_VALIDATION_SHAPE_COUNT)
    shuffled = shapes[np.random.default_rng(0).permutation(len(shapes))]
    return shuffled[validation_count:], shuffled[:validation_count]


def augment_shapes(shapes: Tensor) -> Tensor:
    """Add the mirror images of images (N, H, W), or the 7 other upright orientations of voxels (N, X, Y, Z)."""
    if shapes.dim() == 3:
        return torch.cat([shapes, shapes.flip(2)])
    return torch.cat([variant.rot90(turns, (1, 2)) for variant in (shapes, shapes.flip(1)) for turns in range(4)])


def train_language(
    language: Language, shapes: Tensor, validation_shapes: Tensor, output_path: Path, config: LanguageRunConfig
) -> None:
    """Pretrain on random programs, and fine-tune on `shapes`. `<output_path>.run` allows the run to resume."""
    accelerator = create_accelerator(config.device)
    run_directory = output_path.with_name(f"{output_path.name}.run")
    checkpoint_path = run_directory / f"{language.name}.pretraining"
    fraction = config.pretraining_fraction
    network, seconds = pretrain_network(
        language, checkpoint_path, accelerator, fraction * config.seconds, config.pretraining, config.log, config.clock
    )
    finetuning_seconds = (1 - fraction) * (config.seconds if math.isfinite(config.seconds) else seconds / fraction)
    finetune_language(network, shapes, validation_shapes, output_path, replace(config, seconds=finetuning_seconds))
    if accelerator.is_main_process:
        checkpoint_path.unlink()
        if not any(run_directory.iterdir()):
            run_directory.rmdir()


def finetune_language(
    network: RecognitionNetwork, shapes: Tensor, validation_shapes: Tensor, output_path: Path, config: LanguageRunConfig
) -> tuple[ProgramScore, ProgramScore]:
    """Fine-tune `network` in place, and write its best weights. `<output_path>.checkpoint` allows the run to resume.

    Returns:
        The validation scores of the initial and of the written weights, with greedy decoding.
    """
    accelerator = create_accelerator(config.device)
    log = log_on_main_process(accelerator, config.log)
    language = network.language
    network.to(accelerator.device)
    inputs = network.state_dict() | {"shapes": shapes, "validation shapes": validation_shapes}
    checkpoint = PladCheckpoint(
        output_path.with_name(f"{output_path.name}.checkpoint"),
        f"{compute_checksum(inputs, language)} {sorted(config.methods)}",
        partial(_serialize_program, language.grammar),
        lambda data: language.grammar.decode_program(json.loads(data)),
    )
    trainer = create_language_trainer(
        network, augment_shapes(shapes), validation_shapes, config.seconds, config.methods, config.domain, config.clock
    )
    trainer.process_group = ProcessGroup.from_accelerator(accelerator)
    trainer.state = checkpoint.restore(network)
    log(f"Fine-tuning on {len(shapes)} shapes, with {len(validation_shapes)} held out")
    if trainer.state.history:
        log(f"Resuming from minute {trainer.state.seconds / 60:.1f}")

    def format_score(score: ProgramScore) -> str:
        return (
            f"{language.metric.name} {language.metric.convert_to_score(-score.fit):.3f} with {score.length:.0f} tokens"
        )

    saved_seconds = trainer.state.seconds
    for state in trainer.run_rounds():
        if accelerator.is_main_process and state.seconds >= saved_seconds + config.pretraining.checkpoint_seconds:
            checkpoint.save(state, network)
            saved_seconds = state.seconds
            log(f"Minute {state.seconds / 60:4.1f}: held out {format_score(state.history[-1][1])}")
    initial_score, final_score = trainer.state.history[0][1], trainer.get_best_validation_score()
    log(f"Held out, before: {format_score(initial_score)}\nHeld out, after:  {format_score(final_score)}")
    network.load_state_dict(trainer.state.best_state_dict)
    accelerator.end_training()
    if accelerator.is_main_process:
        save_weights_with_backup(network, output_path, log, save_network)
        checkpoint.path.unlink(missing_ok=True)
    return initial_score, final_score


def _serialize_program(grammar: Grammar, program: TokenProgram) -> bytes:
    return json.dumps([grammar.token_indices[token] for token in program]).encode()
