"""The normal equations of a `Design`, formed in one pass over the rows: as they are, or as a triangular root."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...linalg.blas import gram, matmul
from ...linalg.damped import DampedInverse
from ...state import saved_as
from .design import Design


@saved_as("Moments")
@dataclass(frozen=True)
class Moments:
    """Phi.T W Phi for centred features Phi, or with ``is_root`` an upper triangular R with R.T R equal to that."""

    matrix: Tensor  # (., m)
    is_root: bool
    mean: Tensor  # (m, 1): by which the features are centred

    def inverse(self, dampings: Sequence[float]) -> DampedInverse:
        if not self.is_root:
            return DampedInverse.of(self.matrix, dampings)
        return DampedInverse([damped_root(self.matrix, len(self.mean), damping).T for damping in dampings], dampings)


def normal_equations(design: Design, dtype: torch.dtype) -> tuple[Moments, Tensor]:
    """The moments, and Phi.T W y (m, k)."""
    rows = design.problem.rows
    centre, strips = design.centred_strips(dtype)
    matrix, sums = (rows.label_mean.new_zeros(len(centre), width) for width in (len(centre), 1 + len(rows.label_mean)))
    label_offset = design.problem.label_offset
    for features, root, y in strips:
        matrix += gram(features)
        sums += _weighted_sums(features, root, y, label_offset)
    matrix, sums = (design.team.sum(part) * design.mean_weight for part in (matrix, sums))
    offset = sums[:, :1] * (design.problem.intercept / rows.total_weight)
    return Moments(matrix.addmm_(offset, offset.T, alpha=-rows.total_weight), False, centre + offset), sums[:, 1:]


def _weighted_sums(features: Tensor, root: Tensor, y: Tensor, offset: Tensor) -> Tensor:
    """(m, 1 + k): features @ (root * [1, y - offset]), with few passes over many labels. It overwrites the features."""
    rounded = offset.to(torch.promote_types(y.dtype, features.dtype))
    labels = (y - rounded).to(features.dtype)
    totals = matmul(features, root[:, None]).double()
    if labels.shape[1] < len(features):
        sums = matmul(features, labels.mul_(root[:, None]))
    else:
        sums = matmul(features.mul_(root), labels)
    return torch.cat([totals, sums - totals * (offset - rounded)], 1)


def labelled_root(design: Design) -> tuple[Tensor, Tensor]:
    """R with R.T R = [Phi, y].T W [Phi, y], by QR factors, which do not square the condition number; and the mean."""
    problem = design.problem
    centre, strips = design.centred_strips(torch.float64)
    root = centre.new_zeros(0, problem.intercept + len(centre) + len(problem.rows.label_mean))
    for features, factors, y in strips:
        labels = design.labels(y) * factors[:, None]
        strip = torch.cat([labels[:, : int(problem.intercept)], features.T, labels[:, 1:]], 1)
        root = _triangle(torch.cat([root, strip]))
    root = _triangle(design.team.gather(root)) * design.mean_weight**0.5
    if not problem.intercept:
        return root, centre
    # Eliminating the column of ones first has centred the others.
    return root[1:, 1:], centre + root[0, 1 : 1 + len(centre), None] / root[0, 0]


def damped_root(root: Tensor, size: int, damping: float) -> Tensor:
    """The first ``size`` rows of the root, once the damping is added to the diagonal of the first ``size`` columns."""
    penalty = damping**0.5 * torch.eye(size, root.shape[1], dtype=root.dtype, device=root.device)
    return _triangle(torch.cat([root, penalty]))[:size]


def _triangle(matrix: Tensor) -> Tensor:
    return torch.linalg.qr(matrix, mode="r").R
