"""Seeded random numbers that leave the global generators alone."""

import numpy as np
import torch
from torch import Tensor


def check_seed(seed: int) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, not {seed!r}")
    return int(seed)


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """A stream for each purpose, none of which is the ``default_rng(seed)`` that may have made the user's data."""
    return np.random.default_rng([check_seed(seed), *purpose.encode()])


def shuffled(count: int, random: np.random.Generator, device: torch.device) -> Tensor:
    return torch.from_numpy(random.permutation(count)).to(device)
