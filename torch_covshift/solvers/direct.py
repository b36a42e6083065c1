"""The normal equations of a `Design`, formed in one pass over the rows and then factored."""

from dataclasses import replace

import torch
from torch import Tensor

from ..errors import ConvergenceError
from ..kernels.bases import Monomials
from ..linalg.blas import GRAM_PART, gram, matmul
from ..linalg.shifted import ShiftedInverse
from ..runtime.randomness import random_stream
from .base import Solution, relative_residual
from .design import Design
from .orthogonal import solve_orthogonally
from .probes import relative_change

_FLOAT32_PREDICTION_ERROR = 1e-4
_LARGEST_CONDITION = 3e10  # of the normal equations: float64 then leaves five digits


def direct_precision(design: Design) -> torch.dtype:
    """The precision to try first."""
    single = design.problem.rows.dtype == torch.float32 and not design.problem.leave_one_out
    return design.precisions[0] if single else torch.float64


def solve_directly(design: Design, dtype: torch.dtype | None = None) -> Solution:
    problem, dtype = design.problem, dtype or direct_precision(design)
    matrix, mean, rhs = _normal_equations(design, dtype)
    if not matrix.isfinite().all():
        if dtype == torch.float32:
            return solve_directly(design, torch.float64)
        raise ConvergenceError("the kernel's features overflow or are not finite on x: rescale x")
    inverse = ShiftedInverse(matrix, problem.shifts)
    beta = inverse.solve_all(rhs).transpose(0, 1).contiguous()
    if dtype == torch.float32 and not _survives_float32(design, matrix, inverse, beta):
        return solve_directly(design, torch.float64)
    if dtype == torch.float64 and _ill_conditioned(design, matrix, inverse):
        inverse, mean, beta = solve_orthogonally(design)
    image = matmul(matrix, beta.flatten(1)).view(beta.shape) + beta.new_tensor(problem.shifts)[:, None] * beta
    solution = design.solution(beta.flatten(1), mean, relative_residual(image - rhs[:, None], rhs[:, None]))
    if not problem.leave_one_out:
        return solution
    residuals = [beta[:0]]
    for x, y, weights in design.strips(problem.rows):
        features = design.features(x, torch.float64).sub_(mean).T
        leverage = weights * (inverse.quadratic_forms(features) + problem.intercept / problem.rows.total_weight)
        errors = (y - problem.label_offset)[:, None] - matmul(features, beta.flatten(1)).unflatten(1, beta.shape[1:])
        residuals.append(errors / (1 - leverage.T[:, :, None]))
    return replace(solution, loo_residuals=design.team.gather(torch.cat(residuals)))


def _normal_equations(design: Design, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Phi.T W Phi, the mean by which Phi is centred, and Phi.T W y."""
    problem, rows = design.problem, design.problem.rows
    # The mean is not known yet, and sums around 0 would cancel, so they are taken around a typical row's features.
    centre = design.agreed(design.features(rows.typical, torch.float64)).to(dtype) * problem.intercept
    size = len(centre)
    matrix, sums = (rows.label_mean.new_zeros(size, width) for width in (size, 1 + len(rows.label_mean)))
    for x, y, weights in design.strips(rows):
        root = (weights / design.mean_weight).sqrt()
        features, labels = design.features(x, dtype).sub_(centre).mul_(root.to(dtype)), design.labels(y) * root[:, None]
        scale = labels.abs().amax(0).clamp_min(1e-300)
        matrix += gram(features)
        sums += matmul(features, (labels / scale).to(dtype)) * scale
    matrix, sums = (design.team.sum(part) * design.mean_weight for part in (matrix, sums))
    offset = sums[:, :1] / rows.total_weight
    return matrix.addmm_(offset, offset.T, alpha=-rows.total_weight), centre + offset, sums[:, 1:]


def _ill_conditioned(design: Design, matrix: Tensor, inverse: ShiftedInverse) -> bool:
    bound = design.agreed(matrix.trace()) / min(design.problem.shifts)
    return not (bound <= _LARGEST_CONDITION or design.agreed(inverse.condition()) <= _LARGEST_CONDITION)


def _survives_float32(design: Design, matrix: Tensor, inverse: ShiftedInverse, beta: Tensor) -> bool:
    """Whether a random change in the matrix, of the size of its rounding, leaves the predictions in place."""
    # An exact fit must also hold far from the probes, where nearly dependent monomials no longer cancel.
    if isinstance(design.basis.kernel, Monomials) and design.agreed(inverse.condition()) > 1000 + 20 * len(matrix):
        return False
    spread, columns = matrix.diagonal().abs().sqrt()[:, None], beta.flatten(1)
    noise = torch.from_numpy(random_stream(0, "rounding").standard_normal((len(matrix), 1))).to(matrix)
    parts = max(1, design.problem.rows.count / min(design.strip_rows, GRAM_PART))  # whose errors average out
    change = 2 * torch.finfo(torch.float32).eps / parts**0.5 * noise * spread * (spread * columns).norm(dim=0)
    correction = inverse.solve(change, torch.arange(columns.shape[1], device=beta.device) // beta.shape[2])
    errors = relative_change(design.probes.T @ torch.cat([columns, correction], 1), design.problem.intercept)
    return not design.agreed(errors).gt(_FLOAT32_PREDICTION_ERROR).any()
