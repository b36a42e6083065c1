"""Seeded random numbers that leave the global generators alone.

A draw is NumPy's on the CPU, and on a GPU too while it is short, so that small fits agree on every device. A longer
one is computed on the GPU from each number's position, which gives the same numbers on every model of card.
"""

import numpy as np
import torch
from torch import Tensor

_MOST_HOST_DRAWS = 2**16  # these take the host and the copy under a millisecond
# SplitMix64 (Steele, Lea and Flood, 2014): the step between states, then the shifts and factors that mix one.
_STEP = 0x9E3779B97F4A7C15
_MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)


def check_seed(seed: int) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, not {seed!r}")
    return int(seed)


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """A stream for each purpose, none of which is the ``default_rng(seed)`` that may have made the user's data."""
    return np.random.default_rng([check_seed(seed), *purpose.encode()])


def shuffled(count: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """(count,): ``range(count)`` in a random order."""
    if _on_host(count, device):
        return torch.from_numpy(random.permutation(count)).to(device)
    return _bits(random, range(count), device).argsort()


def exponential(count: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """(count,): standard exponential draws in float64."""
    if _on_host(count, device):
        return torch.from_numpy(random.standard_exponential(count)).to(device)
    return _uniform(random, range(count), device).log_().neg_()


def normal(shape: tuple[int, ...], random: np.random.Generator, device: torch.device) -> Tensor:
    """Standard normal draws in float64."""
    count = int(np.prod(shape))
    if _on_host(count, device):
        return torch.from_numpy(random.standard_normal(shape)).to(device)
    return torch.special.ndtri(_uniform(random, range(count), device)).view(shape)


def uniform_at(places: range, count: int, seed: int, purpose: str, device: torch.device) -> Tensor:
    """The consecutive ``places`` of ``count`` draws from (0, 1], which do not depend on how those are cut up."""
    random = random_stream(seed, purpose)
    if not _on_host(count, device):
        return _uniform(random, places, device)
    random.bit_generator.advance(places.start)  # type: ignore[attr-defined]
    return 1 - torch.from_numpy(random.random(len(places))).to(device)


def _on_host(count: int, device: torch.device) -> bool:
    return device.type == "cpu" or count <= _MOST_HOST_DRAWS


def _uniform(random: np.random.Generator, places: range, device: torch.device) -> Tensor:
    """Float64 draws strictly between 0 and 1."""
    return _high_bits(_bits(random, places, device), 52).double().add_(0.5).mul_(2.0**-52)


def _bits(random: np.random.Generator, places: range, device: torch.device) -> Tensor:
    """64 random bits for each place, as int64, whose arithmetic wraps around. No two are equal."""
    state = torch.arange(places.start, places.stop, device=device).mul_(_signed(_STEP))
    state += int(random.integers(2**63))
    for shift, factor in _MIXING:
        state.bitwise_xor_(_high_bits(state, 64 - shift)).mul_(_signed(factor))
    return state


def _high_bits(values: Tensor, count: int) -> Tensor:
    return (values >> (64 - count)).bitwise_and_(2**count - 1)


def _signed(value: int) -> int:
    return value - 2**64 * (value >= 2**63)
