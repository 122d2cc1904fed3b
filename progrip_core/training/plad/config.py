"""The options of `progrip finetune`. The command line reads its defaults here, so this must not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from progrip_core.errors import ProgripError

# Self-training, latent execution self-training, wake-sleep, and the REINFORCE baseline.
PladMethod = Literal["st", "lest", "ws", "rl"]


def validate_methods(methods: tuple[PladMethod, ...]) -> None:
    """Raise ProgripError unless `methods` can be mixed."""
    if "rl" in methods and len(methods) > 1:
        raise ProgripError(f"--methods rl is a baseline and cannot be combined, got {' '.join(methods)}")


@dataclass(frozen=True)
class Tuning:
    """One field per flag. Stored checkpoints hash this class's repr: do not rename it or change its fields."""

    minutes: float = 20.0
    methods: tuple[PladMethod, ...] = ("st", "lest", "ws")
    charge: float = 0.2  # Length penalty, in percentage points of F-score per part.
    encoder: bool = True  # Whether the point encoder is trained too.
    weights: Path | None = None  # Initial weights. None selects the shipped ones.
    device: str | None = None
    precision: str = "float32"
