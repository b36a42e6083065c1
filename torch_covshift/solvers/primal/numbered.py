"""Rows with their positions as a last column, so that a draw tells which it took, even among copies."""

import torch
from torch import Tensor

from ...rows import Rows, as_rows
from ..problem import Problem


def numbered(x: Tensor) -> Tensor:
    return torch.cat([x.detach().double(), torch.arange(len(x), dtype=torch.float64, device=x.device)[:, None]], 1)


def numbered_rows(problem: Problem) -> Rows:
    x, y, weights = problem.rows.whole()
    return as_rows(numbered(x), y, weights)


def positions(rows: Tensor) -> Tensor:
    return rows[:, -1].long()
