"""The options of `progrip evaluate`. The command line reads its defaults here, so this must not import torch."""

from dataclasses import dataclass
from pathlib import Path

from progrip_core.settings import Settings

DEFAULT_EVALUATION_SETTINGS = Settings(geometry="implicit")


@dataclass(frozen=True)
class EvaluationConfig:
    """How shapes are converted, and which shapes vote on the segments' labels."""

    settings: Settings = DEFAULT_EVALUATION_SETTINGS
    train_directory: Path | None = None  # The voting shapes. None selects the dataset's training split.
    max_voting_shapes: int = 100  # Per category.
    segment_count: int = 24  # Clusters per category.
    job_count: int | None = None  # Processes that prepare shapes.
    cache_directory: Path | None = None
