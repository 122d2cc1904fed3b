"""The recipe of a shape language's shipped weights: pretraining on random programs, then PLAD on furniture."""

import time
from functools import partial
from pathlib import Path

import typer

from progrip_core.languages.registry import get_language
from progrip_core.training.languages.commands import LanguageRunConfig, train_language, validate_language_run
from train.furniture_shapes import load_furniture

# CPU seconds of pretraining and of fine-tuning.
TRAINING_SECONDS = {"csg2d": (240.0, 30.0), "csg3d": (360.0, 50.0), "shapeassembly": (200.0, 50.0)}


def train_shipped_weights(language_name: str, paths: list[Path], out: Path = typer.Option(), scale: float = 1) -> None:  # noqa: B008
    """Train on the furniture in PATHS (.lib files, or directories of them or of meshes) for SCALE times the budget."""
    language = get_language(language_name)
    pretraining_seconds, finetuning_seconds = TRAINING_SECONDS[language.name]
    seconds = pretraining_seconds + finetuning_seconds
    config = LanguageRunConfig(
        seconds=scale * seconds,
        pretraining_fraction=pretraining_seconds / seconds,
        device="cpu",
        log=partial(print, flush=True),
        clock=time.process_time,
    )
    validate_language_run(language, out, config)
    splits = load_furniture(language, paths)
    train_language(language, splits.training.flatten(0, 1), splits.validation.flatten(0, 1), out, config)


if __name__ == "__main__":
    typer.run(train_shipped_weights)
