"""Deriving the seeds of numpy and torch from each other."""

import numpy as np
import torch

MAX_SEED = 2**62


def seed_torch(rng: np.random.Generator) -> None:
    """Seed torch's global generator from `rng`."""
    torch.manual_seed(int(rng.integers(MAX_SEED)))


def create_rng_from_torch() -> np.random.Generator:
    """Return a numpy generator that is seeded from torch's global generator."""
    return np.random.default_rng(int(torch.randint(MAX_SEED, ())))
