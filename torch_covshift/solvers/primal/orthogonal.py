"""The fit of a `Design` by QR factors, where the normal equations would square its condition number past float64."""

import torch
from torch import Tensor

from ...errors import ConvergenceError
from ...linalg.damped import DampedInverse
from ...runtime.memory import require_memory
from ...runtime.randomness import random_stream
from .design import Design
from .equations import Moments, damped_root, labelled_root

_LARGEST_PREDICTION_ERROR = 2e-4  # for one random change, so that the real one stays under 1e-3
_WORKING_MATRICES = 8  # beside one factor for each penalty


def solve_orthogonally(design: Design) -> tuple[Moments, DampedInverse, Tensor]:
    """The root of the normal equations, their inverses, and the weights (m, p, k) of the features."""
    dampings, size = design.problem.dampings, len(design.basis)
    with design.team.together():
        job = f"{len(dampings)} penalties on {size:,} badly scaled features"
        require_memory(
            8 * size**2 * (len(dampings) + _WORKING_MATRICES), design.problem.rows.device, job, "standardise x"
        )
    root, mean = labelled_root(design)
    factors, solutions = zip(*(_ridge(root, size, damping) for damping in dampings))
    least = min(dampings)
    _require_stable(design, root, mean, least, solutions[dampings.index(least)])
    return Moments(root[:size, :size], True, mean), DampedInverse(list(factors), dampings), torch.stack(solutions, 1)


def _ridge(root: Tensor, size: int, damping: float) -> tuple[Tensor, Tensor]:
    """The lower factor of Phi.T W Phi + damping I, and the solution (m, k)."""
    upper, labels = damped_root(root, size, damping).tensor_split([size], 1)
    return upper.T, torch.linalg.solve_triangular(upper, labels, upper=True)


def _require_stable(design: Design, root: Tensor, mean: Tensor, damping: float, beta: Tensor) -> None:
    """Solve again with each column changed by the size of its rounding, and refuse predictions that move."""
    # The extra rows let a column's error leave the span of the others, as it does among the n rows.
    noise = torch.from_numpy(random_stream(0, "rounding").standard_normal((len(root) + 2, root.shape[1]))).to(root)
    sizes = root.norm(dim=0)
    sizes[: len(mean)] += mean[:, 0].abs() * design.problem.rows.total_weight**0.5  # features round before centring
    noise *= torch.finfo(root.dtype).eps * sizes / len(noise) ** 0.5
    noise[: len(root)] += root
    change = _ridge(noise, len(beta), damping)[1] - beta
    features = design.probe_features - mean.T
    errors = design.agreed(design.probes.relative_error(features @ beta, features @ change))
    if not change.isfinite().all() or errors.gt(_LARGEST_PREDICTION_ERROR).any():
        raise ConvergenceError(
            "rounding in float64 would decide the predictions, as the kernel's features differ too much in size: "
            "standardise x, clip its extreme values or raise the penalty"
        )
