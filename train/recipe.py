"""What the recipe's training commands share: their options, the validation split, and running the trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from progrip_core.errors import ProgripError
from progrip_core.training.loss_curves import plot_loss_curves
from progrip_core.training.trainer import Trainer
from train.segmenter_data.library import LibraryModel, load_models

VALIDATION_LIST_PATH = Path(__file__).with_name("validation.txt")
CHECKPOINT_FILENAME = "checkpoint.safetensors"
POOL_DIRECTORY_NAME = "pool"

ModelPaths = Annotated[list[Path], typer.Argument(help="Directories of meshes, mesh files or .lib files.")]
OutputDirectory = Annotated[
    Path, typer.Option("--out", help="For the checkpoint, the pool, the curves and the result.")
]
PauseMinutes = Annotated[float, typer.Option(min=0, help="Pause after this long. The same command resumes.")]
StepCount = Annotated[int, typer.Option("--steps", min=1)]
BatchSize = Annotated[int, typer.Option("--batch", min=1, help="Examples per step and process.")]


def load_split_models(paths: Sequence[Path]) -> tuple[list[LibraryModel], list[LibraryModel]]:
    """Return the training models, and the models that validation.txt names."""
    validation_names = set(VALIDATION_LIST_PATH.read_text("utf-8").split())
    models = load_models(paths)
    training_models = [model for model in models if model.name not in validation_names]
    if not training_models:
        raise ProgripError(f"{', '.join(map(str, paths))} hold no training model with several components")
    return training_models, [model for model in models if model.name in validation_names]


def run_trainer(trainer: Trainer, minutes: float) -> bool:
    """Train for at most `minutes`, and plot the curves. Return whether this process must write the result."""
    trainer.train(pause_after_seconds=60 * minutes)
    trainer.accelerator.end_training()
    if not trainer.accelerator.is_main_process:
        return False
    if trainer.state.curves:
        plot_loss_curves([trainer.state], trainer.checkpoint_path.with_name("curves.png"))
    return trainer.state.progress == 1
