"""The fit of a `Design` by QR factors, where the normal equations would square its condition number past float64."""

import torch
from torch import Tensor

from ..errors import ConvergenceError
from ..linalg.shifted import ShiftedInverse
from ..runtime.memory import require_memory
from ..runtime.randomness import random_stream
from .design import Design
from .probes import relative_change

_LARGEST_PREDICTION_ERROR = 2e-4


def solve_orthogonally(design: Design) -> tuple[ShiftedInverse, Tensor, Tensor]:
    """The inverses of the shifted normal equations, the mean (m, 1) of the features, and their weights (m, p, k)."""
    problem, size = design.problem, len(design.basis)
    with design.team.together():
        job = f"{len(problem.shifts)} penalties on {size:,} badly scaled features"
        require_memory(8 * size**2 * (len(problem.shifts) + 8), problem.rows.device, job, "standardise x")
    root, mean = _root(design)
    factors, solutions = zip(*(_ridge(root, size, shift) for shift in problem.shifts))
    least = min(problem.shifts)
    _require_stable(design, root, mean, least, solutions[problem.shifts.index(least)])
    return ShiftedInverse.from_factors(factors, problem.shifts), mean, torch.stack(solutions, 1)


def _root(design: Design) -> tuple[Tensor, Tensor]:
    """R with R.T R = [Phi, y].T W [Phi, y], and the mean by which Phi is centred."""
    problem, rows = design.problem, design.problem.rows
    centre = design.agreed(design.features(rows.typical, torch.float64)) * problem.intercept
    root = centre.new_zeros(0, problem.intercept + len(centre) + len(rows.label_mean))
    for x, y, weights in design.strips(rows):
        labels, features = design.labels(y), design.features(x, torch.float64).sub_(centre).T
        strip = torch.cat([labels[:, : int(problem.intercept)], features, labels[:, 1:]], 1)
        root = _triangle(torch.cat([root, strip * weights.sqrt()[:, None]]))
    root = _triangle(design.team.gather(root))
    if not problem.intercept:
        return root, centre
    # Eliminating the column of ones first has centred the others.
    return root[1:, 1:], centre + root[0, 1 : 1 + len(centre), None] / root[0, 0]


def _ridge(root: Tensor, size: int, shift: float) -> tuple[Tensor, Tensor]:
    """The lower factor of Phi.T W Phi + shift I, and the solution (m, k)."""
    penalty = shift**0.5 * torch.eye(size, root.shape[1], dtype=root.dtype, device=root.device)
    upper, labels = _triangle(torch.cat([root, penalty]))[:size].tensor_split([size], 1)
    return upper.T, torch.linalg.solve_triangular(upper, labels, upper=True)


def _require_stable(design: Design, root: Tensor, mean: Tensor, shift: float, beta: Tensor) -> None:
    """Solve again with each column changed by the size of its rounding, and refuse predictions that move."""
    # The extra rows let a column's error leave the span of the others, as it does among the n rows.
    noise = torch.from_numpy(random_stream(0, "rounding").standard_normal((len(root) + 2, root.shape[1]))).to(root)
    sizes = root.norm(dim=0)
    sizes[: len(mean)] += mean[:, 0].abs() * design.problem.rows.total_weight**0.5  # features round before centring
    noise *= torch.finfo(root.dtype).eps * sizes / len(noise) ** 0.5
    noise[: len(root)] += root
    change = _ridge(noise, len(beta), shift)[1] - beta
    errors = relative_change((design.probes - mean).T @ torch.cat([beta, change], 1), design.problem.intercept)
    if not change.isfinite().all() or design.agreed(errors).gt(_LARGEST_PREDICTION_ERROR).any():
        raise ConvergenceError(
            "rounding in float64 would decide the predictions, as the kernel's features differ too much in size: "
            "standardise x, clip its extreme values or raise the penalty"
        )


def _triangle(matrix: Tensor) -> Tensor:
    return torch.linalg.qr(matrix, mode="r").R
