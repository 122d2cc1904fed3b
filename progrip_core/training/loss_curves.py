"""Plots of the training losses."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from progrip_core.training.checkpoints import VALIDATION_PREFIX, TrainingState

COLUMN_COUNT = 4


def plot_loss_curves(states: list[TrainingState], path: Path) -> None:
    """Write an image with one subplot for each loss of each run, showing its training and validation curves."""
    subplots = [
        (state.curves, name)
        for state in states
        if state.curves
        for name in state.curves[-1]
        if name != "step" and not name.startswith(VALIDATION_PREFIX)
    ]
    row_count = math.ceil(len(subplots) / COLUMN_COUNT)
    figure = Figure((12, 2.5 * row_count), layout="constrained")
    for index, (curves, name) in enumerate(subplots, 1):
        axes = figure.add_subplot(row_count, COLUMN_COUNT, index)
        for key in (name, VALIDATION_PREFIX + name):
            if rows := [row for row in curves if key in row]:
                axes.plot([row["step"] for row in rows], [row[key] for row in rows], label=key)
        axes.legend()
    figure.supxlabel("step")
    figure.savefig(path, dpi=80)
