"""Seeded random numbers that leave the global generators alone."""

import numpy as np


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """A stream for each purpose, none of which is the ``default_rng(seed)`` that may have made the user's data."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer of at least 0, not {seed!r}")
    return np.random.default_rng([seed, *purpose.encode()])
