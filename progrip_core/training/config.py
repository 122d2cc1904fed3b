"""Configuration of unsupervised training. The command line reads its defaults here, so this must not import torch."""

import math
from dataclasses import dataclass
from pathlib import Path

DEFAULT_PAPER_SLOTS = (10, 6)  # Part slots N and pose slots M of the paper preset.


@dataclass(frozen=True)
class StageSchedule:
    """The progress, from 0 to 1, at which each loss is enabled. A stage keeps the losses of the earlier stages."""

    matching_from: float
    occupancy_from: float

    def get_stage(self, progress: float) -> str:
        """Return "segments", "matching" or "occupancy"."""
        if progress < self.matching_from:
            return "segments"
        return "matching" if progress < self.occupancy_from else "occupancy"


@dataclass(frozen=True)
class UnsupervisedConfig:
    """The options of `progrip train`, followed by the hyperparameters that have no flag."""

    minutes: float | None = None  # Time budget of the whole run.
    step_count: int = 16_000  # Used if `minutes` is None.
    slots: tuple[int, int] | None = None  # (N, M) selects the paper's layout.
    batch_size: int | None = None  # Per process. None selects it by stage and device.
    device: str | None = None
    precision: str = "float32"
    checkpoint_seconds: float = 60.0
    job_count: int | None = None  # Processes that prepare shapes.
    cache_directory: Path | None = None

    max_preparation_fraction: float = 0.3  # Of the time budget, so that a large directory still leaves time to train.
    decomposition_fraction: float = 0.25  # Of the training time or steps, spent on stage 0.
    finalization_fraction: float = 0.05  # Of the time budget, reserved for the last report, the plot and saving.
    finalization_seconds_range: tuple[float, float] = (4, 30)  # Bounds of that reserve.
    validation_fraction: float = 0.05  # Small, because validation shapes only feed the loss curves.
    max_validation_shape_count: int = 16
    anchored_schedule: StageSchedule = StageSchedule(0.14, 0.2)
    paper_schedule: StageSchedule = StageSchedule(0.0, 0.6)
    decomposition_learning_rate: float = 1e-2
    program_learning_rate: float = 3e-3
    global_feature_batch_size: int = 6  # On a CPU, for stage 0 and the paper's layout.
    anchored_batch_size: int = 3  # On a CPU. Smaller, because each example has more points.
    gpu_batch_multiplier: int = 4

    @property
    def time_budget_seconds(self) -> float:
        """Infinite if the run is limited by `step_count`."""
        return 60 * (self.minutes or math.inf)
