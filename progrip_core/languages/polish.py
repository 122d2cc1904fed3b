"""Local search that improves a program against its shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from progrip_core.languages.grammar import TokenProgram
from progrip_core.languages.language import Language
from progrip_core.languages.metrics import compute_iou

MIN_OVERFLOW_COST = 0.3  # Otherwise a program with no overlap would cover the whole grid for free.


@dataclass(frozen=True)
class PolishConfig:
    """The budget and the schedule of threshold accepting. Counting moves, not seconds, makes a result repeatable."""

    move_count: int = 200
    initial_threshold: float = 0.1  # The relative rise of the cost that a move may cause. It falls linearly to 0.
    descent_fraction: float = 0.15  # The last moves start from the best program, and accept no rise.


DEFAULT_POLISH_CONFIG = PolishConfig()


def compute_cell_gains(shape: Tensor, executed: Tensor) -> Tensor:
    """Return what covering each cell adds to intersection - IoU * union, which linearizes the IoU (Dinkelbach)."""
    overflow_cost = max(float(compute_iou(shape[None], executed[None])), MIN_OVERFLOW_COST)
    return shape.float() * (1 + overflow_cost) - overflow_cost


def select_best_program(
    language: Language, shape: Tensor, programs: Sequence[TokenProgram]
) -> tuple[float, TokenProgram]:
    """Return the lowest cost, which is the error plus the length penalty, and its program."""
    errors = language.compute_errors(shape[None], programs).tolist()
    costs = [error + language.length_penalty * len(program) for error, program in zip(errors, programs, strict=True)]
    return min(costs), programs[int(np.argmin(costs))]


@torch.inference_mode()
def polish_program(
    language: Language, shape: Tensor, program: TokenProgram, config: PolishConfig = DEFAULT_POLISH_CONFIG
) -> TokenProgram:
    """Return the program of lowest cost that the language's edits reach from `program`. It runs on the CPU."""
    rng = np.random.default_rng(0)
    shape = shape.cpu()
    best_cost, best_program = cost, program = select_best_program(language, shape, [program])
    descent_start = int((1 - config.descent_fraction) * config.move_count)
    for move_index in range(config.move_count):
        if move_index == descent_start:
            cost, program = best_cost, best_program
        candidates = [edited for edited in language.propose_edits(shape, program, rng) if edited != program]
        if not candidates:
            continue
        candidate_cost, candidate = select_best_program(language, shape, candidates)
        threshold = config.initial_threshold * max(0, 1 - move_index / max(descent_start, 1))
        if candidate_cost <= (1 + threshold) * cost:
            cost, program = candidate_cost, candidate
        if cost < best_cost:
            best_cost, best_program = cost, program
    return best_program
