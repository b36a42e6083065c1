"""Predictions at a few rows, where building an operator would take longer than applying it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..kernels import Linear
from ..kernels.base import is_plain, terms
from ..kernels.pairs import LARGEST_PRODUCT_NORM, Pairs, subtract_near_pairs, zero_lost_distances
from ..kernels.stationary import Radial
from ..kernels.tree import Mapper
from ..linalg.blas import matmul
from .problem import Solution

# From scripts/benchmark_breadth.py: a float64 block of so many pairs takes as long as building an operator, and for so
# few rows it takes less time than preparing the centres.
_FEW_PAIRS, _FEW_ROWS = 50_000, 8
_MOST_PAIRS = 2**19  # in the block
_MOST_KEPT_VALUES = 2**24  # of the centres, for each term: 128 MiB


def are_few(x: Tensor, centers: Tensor) -> bool:
    """Whether `FewQueries` is the quicker way to predict at the rows x (q, d)."""
    if not x.is_cpu or centers.numel() > _MOST_KEPT_VALUES or (x.requires_grad and torch.is_grad_enabled()):
        return False
    return 0 < len(x) * len(centers) <= (_MOST_PAIRS if len(x) <= _FEW_ROWS else _FEW_PAIRS)


class FewQueries:
    """A `Solution` in float64, with all that depends only on its centres done once: transforms, scaling and norms."""

    @torch.no_grad()
    def __init__(self, solution: Solution) -> None:
        self._intercepts = solution.intercepts
        centers, coefficients = solution.centers.double(), solution.coefficients.flatten(1)
        mapper = Mapper(Pairs(centers, centers))
        self._terms = [
            (term.transforms, _applied(term.leaf, mapper.through(term.transforms).z, term.scale * coefficients))
            for term in terms(solution.kernel)
        ]

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """(q, d) to (q, p, k)."""
        x = x.double()
        mapper = Mapper(Pairs(x, x))
        first, *others = (apply(mapper.through(transforms).x) for transforms, apply in self._terms)
        return sum(others, first).unflatten(1, self._intercepts.shape) + self._intercepts


def _applied(leaf: nn.Module, z: Tensor, coefficients: Tensor) -> Callable[[Tensor], Tensor]:
    """The function from x to leaf(x, z) @ coefficients."""
    if is_plain(leaf, Radial):
        return _RadialTerm(leaf, z, coefficients)
    if is_plain(leaf, Linear):
        return partial(torch.matmul, other=z.T @ coefficients)
    return lambda x: Pairs(x, z).evaluate(leaf) @ coefficients


class _RadialTerm:
    def __init__(self, kernel: Radial, z: Tensor, coefficients: Tensor) -> None:
        self._profile = kernel.profile
        self._coefficients = coefficients
        self._centre = Pairs(z, z).centre()
        self._scale = kernel.scale(z.shape[1])
        self._b, self._b_norms = self._scaled(z)

    def __call__(self, x: Tensor) -> Tensor:
        (a, a_norms), b = self._scaled(x), self._b
        squared = (a_norms + self._b_norms.T).sub_(matmul(a, b.T), alpha=2)
        if self._profile.smooth and a_norms.max() <= LARGEST_PRODUCT_NORM[torch.float64] ** 2:
            squared = zero_lost_distances(squared, a_norms)
        else:
            squared = subtract_near_pairs(squared, a, b)
        return self._profile(squared, Pairs(a, b)) @ self._coefficients

    def _scaled(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows in the kernel's unit of length, and their squared norms (n, 1)."""
        scaled = (rows - self._centre).mul_(self._scale)
        return scaled, torch.linalg.vector_norm(scaled, dim=1, keepdim=True).square_()
