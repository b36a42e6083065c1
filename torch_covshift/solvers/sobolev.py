"""The exact solver for the one-dimensional Sobolev kernel: a sort and two passes."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ..kernels import Scaled, Sobolev
from ..kernels.base import is_plain
from ..operators import build_operator
from .base import Problem, Solution
from .dual import dual_solution


def sobolev_scale(kernel: nn.Module) -> float:
    """c if the kernel is c min(x, z), and otherwise 0."""
    if is_plain(kernel, Scaled):
        return float(kernel.scale) * sobolev_scale(kernel.kernel)
    return float(is_plain(kernel, Sobolev))


def solve_sobolev(problem: Problem) -> Solution:
    from ..linalg.brownian import smooth

    rows = problem.whole()
    x, y, weights = (part.double().cpu().numpy() for part in rows)  # the passes are sequential, so the CPU is fastest
    order, shifts = np.argsort(x[:, 0]), np.array(problem.shifts)
    gaps = np.diff(x[order, 0], prepend=0) * sobolev_scale(problem.kernel)
    labels = np.hstack([y, np.ones((len(y), int(problem.intercept)))])[order]
    alpha, slack = np.empty((*labels.shape, len(shifts))), np.empty((len(y), len(shifts)))
    smooth(gaps, weights[order], labels, shifts, alpha, slack)
    if problem.intercept:
        alpha, of_ones = alpha[:, :-1], alpha[:, -1:]
        alpha = alpha - of_ones * (alpha.sum(0) / of_ones.sum(0))
        if problem.leave_one_out:
            slack -= shifts * of_ones[:, 0] ** 2 / of_ones[:, 0].sum(0) / np.where(weights > 0, weights, 1)[order, None]
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    coefficients = torch.from_numpy(alpha.transpose(0, 2, 1).take(back, 0)).to(rows.x.device).contiguous()
    values = build_operator(problem.kernel, rows.x, rows.x, torch.float64).multiply(coefficients.flatten(1))
    solution, errors = dual_solution(problem, rows, coefficients, values.view(coefficients.shape))
    if not problem.leave_one_out:
        return solution
    return replace(solution, loo_residuals=errors / torch.from_numpy(slack[back, :, None]).to(errors.device))
