"""The matrix that every solver over rows inverts."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from ...kernels.pairs import Pairs, diagonal
from ...kernels.tree import takes_batches
from ...operators import KernelOperator, build_operator
from ...runtime.team import ALONE, Team
from ..intercept import Centring


class WeightedKernel:
    """S K S + damping I, for K = kernel(x, x) and S = diag(sqrt(weights)), so that nothing is divided by a weight.

    Args:
        kernel: the frozen kernel.
        x: (n, d), the rows of all processes.
        weights: (n,), in float64.
        dampings: n * penalty for each penalty.
        intercept: whether the fit has one.
        team: the processes, of which each holds the share ``own`` of every vector; by default this one alone.
        backend: of its operators; default "auto".
    """

    def __init__(
        self,
        kernel: nn.Module,
        x: Tensor,
        weights: Tensor,
        dampings: Sequence[float],
        intercept: bool,
        team: Team = ALONE,
        backend: str = "auto",
    ) -> None:
        self.kernel = kernel
        self.x = x
        self.weights = weights
        self.dampings = list(dampings)
        self.intercept = intercept
        self.team = team
        self.backend = backend
        self.own = team.share(len(x))
        self.root = weights.sqrt()[:, None]
        self.centring = Centring(weights, intercept, team)

    def __len__(self) -> int:
        return len(self.x)

    @cached_property
    def diagonal(self) -> Tensor:
        """(n,): k(x_i, x_i)."""
        return diagonal(self.kernel, self.x.double())

    @cached_property
    def level(self) -> float:
        """The mean diagonal entry of S K S."""
        return float((self.weights * self.diagonal).mean())

    def operator(self, dtype: torch.dtype, rows: Tensor | None = None, shared: bool = False) -> KernelOperator:
        """kernel(rows, x), without the weights.

        Args:
            dtype: the precision to work in.
            rows: (q, d); default x.
            shared: whether all processes build it at once, to share its products; default False.
        """
        team = self.team if shared else ALONE
        return build_operator(self.kernel, self.x if rows is None else rows, self.x, dtype, self.backend, team)

    def columns(self, rows: Tensor) -> Tensor:
        """(q, n): kernel(rows, x) S, with a gradient if the rows require one.

        Args:
            rows: (q, d), in float64.
        """
        if rows.requires_grad:
            return Pairs(rows, self.x.double()).evaluate(self.kernel) * self.root.T
        return self.operator(torch.float64, rows).block().mul_(self.root.T)

    def blocks(self, sets: Tensor) -> Tensor:
        """(b, q, q): the blocks of S K S on some sets of rows.

        Args:
            sets: (b, q) row numbers.
        """
        x, root = self.x[sets].double(), self.root[sets]
        if takes_batches(self.kernel):
            return Pairs(x, x).evaluate(self.kernel) * root * root.mT
        return torch.stack([Pairs(rows, rows).evaluate(self.kernel) for rows in x]) * root * root.mT
