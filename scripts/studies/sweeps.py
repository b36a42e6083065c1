"""Repeating a trial over seeds and the values of one parameter, and keeping the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_covshift import theory

Function = Callable[[Tensor], Tensor]

QUICK_SEEDS = 2
QUICK_SHRINKAGE = 16


@dataclass(frozen=True)
class Draw:
    """One seed's data, and the errors of models fitted to it."""

    seed: int
    device: torch.device

    def labelled(self, shift: theory.Shift, truth: Function, count: int, noise_variance: float = 1.0):
        return shift.labelled(truth, count, noise_variance, self.seed, self.device)

    def error(self, model: Function, truth: Function, shift: theory.Shift) -> Tensor:
        return theory.target_error(model, truth, shift, 4000, self.seed, self.device)

    def affine_error(self, model: Function, truth: Function, shift: theory.Shift) -> Tensor:
        return theory.affine_target_error(model, truth, shift, self.device)


@dataclass(frozen=True)
class Sweep:
    axis: str
    values: np.ndarray
    results: dict[str, np.ndarray]  # each (seeds, values, ...)


@dataclass(frozen=True)
class Lab:
    folder: Path
    device: torch.device
    quick: bool
    redraw: bool

    def rows(self, count: int) -> int:
        return count // QUICK_SHRINKAGE if self.quick else count

    def sweep(self, name: str, axis: str, values: Sequence[float], seeds: int, trial: Callable) -> Sweep:
        """``trial(draw, value)`` gives a dict of tensors. They are saved under ``name``."""
        path = self.folder / f"{name}.npz"
        if not (self.redraw and path.exists()):
            values, seeds = (values[:2], QUICK_SEEDS) if self.quick else (values, seeds)
            draws = tqdm([Draw(seed, self.device) for seed in range(seeds)], name, leave=False, disable=None)
            runs = [[trial(draw, value) for value in values] for draw in draws]
            results = {key: [[one[key].tolist() for one in run] for run in runs] for key in runs[0][0]}
            np.savez(path, values=values, **results)
        with np.load(path) as file:
            saved = dict(file)
        return Sweep(axis, saved.pop("values"), saved)


def repeated(truth: Function, copies: int = 16) -> Function:
    """The truth as several outputs. Each gets noise of its own, and all share one factorisation."""
    return lambda x: truth(x)[:, None].expand(-1, copies)
