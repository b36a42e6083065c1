"""Least squares over a ball of the Hilbert space.

The solution is the ridge fit whose norm is the radius, so any solver serves. One path of penalties finds the decade
that holds it. Fits are analytic in the log of the penalty, so a second path, at Chebyshev points of that decade,
gives all fits within it by interpolation: outputs share the solves although each has a penalty of its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor, nn

from .errors import ConvergenceError
from .inputs import Data, positive_number
from .kernel_model import KernelModel, RidgeFit
from .kernels.pairs import diagonal
from .rows import as_rows
from .runtime.precision import full_precision
from .runtime.team import Team
from .solvers import Exact, Prepared, Problem, Solution, Solver
from .solvers.dual.base import LARGEST_RESIDUAL
from .solvers.variances import Evidence
from .state import saved_as

_NODES = chebyshev.chebpts2(12)  # poles lie pi from the real log penalties, so each node gains a factor of 5.6
_DECADES_PER_PATH = 3  # more would ask iterative solvers for needlessly small penalties
_LOSS_GAP = 1e-10  # of the labels' mean square: a fit this close to the least loss is final
_FLAT = 1e-7  # a relative growth of |f|^2 over a decade that counts as none
_ROUNDING = 1e-9  # of the mean of w k(x, x): a solve that fails below this penalty has met the limit of float64


@saved_as("ConstrainedRegression")
class ConstrainedRegression(KernelModel):
    """Minimises sum_i w_i (f(x_i) + b - y_i)^2 subject to |f| <= radius, for each output.

    If the ball holds a least-squares fit, the result is the one of least norm. As in a pseudo-inverse, eigenvalues that
    are lost to rounding count as 0.

    Args:
        kernel: one from `kernels`, or any module with ``forward(x, z)``.
        radius: of the ball; default 1.
        solver: one from `solvers`; by default the fastest exact one.
        intercept: whether b is free, which is the default, rather than 0.
    """

    _default_solver = Exact(low_rank=False)  # a certificate covers the predictions, but not the norm

    def __init__(
        self, kernel: nn.Module, radius: float = 1.0, solver: Solver | None = None, intercept: bool = True
    ) -> None:
        super().__init__(kernel, solver, intercept)
        self.radius = positive_number(radius, "radius")

    @torch.no_grad()
    @full_precision()
    def fit(
        self,
        x: Data,
        y: Data = None,
        weights: Data = None,
        *,
        x_target: Data = None,
        device: torch.device | str | None = None,
        group: Any = None,
    ) -> Self:
        """Fit the rows, and return the model.

        Args:
            x: (n, d) rows, or without y an iterable of (x, y) or (x, y, weights) batches.
            y: (n,) or (n, k) labels.
            weights: (n,), used as given; default ones.
            x_target: (q, d) rows at which you will predict, as in `KernelRidge.fit`.
            device: where to compute; default that of x.
            group: a torch.distributed group, as in `KernelRidge.fit`.
        """
        radius, rows = positive_number(self.radius, "radius"), as_rows(x, y, weights, device, Team(group))
        rows.team.agree("the radius", radius)
        problem = self._problem(rows, [1.0], x_target)
        paths = _Paths(problem, self._prepare)
        solution, penalties = _joined(_Search(paths.solve, radius, *_mean_squares(problem)).run())
        self.state = RidgeFit.of(replace(problem, penalties=penalties), solution, paths.evidence())
        return self

    @property
    def penalty(self) -> Tensor:
        """For each output, the penalty at which `KernelRidge` gives this fit; near 0 if the radius does not bind."""
        return self._shaped(self.solution.intercepts.new_tensor([self.state.penalties]))

    def _shaped_variances(self, variances: Tensor) -> Tensor:
        """Each output has its own penalty, and so its own variance."""
        return self._shaped(variances[None])


class _Paths:
    """Solves the problem for one set of penalties after another, sharing the kernel matrix or the features."""

    def __init__(self, problem: Problem, prepare: Callable[[Problem], Prepared]) -> None:
        self._problem = problem
        self._prepare = prepare
        self._prepared: Prepared | None = None

    def solve(self, penalties: Sequence[float]) -> Solution:
        with self._problem.rows.team.in_step():
            if self._prepared is None:
                self._prepared = self._prepare(replace(self._problem, penalties=tuple(penalties)))
            else:
                self._prepared = self._prepared.at(penalties)
            return self._prepared.solve()

    def evidence(self) -> Evidence:
        assert self._prepared is not None
        return self._prepared.evidence()


class _Fit(NamedTuple):
    """The fit of one output."""

    penalty: float
    solution: Solution


class _Search:
    """Lowers the penalty by decades, until each output has left the ball or has stopped changing."""

    def __init__(
        self, solve: Callable[[Sequence[float]], Solution], radius: float, label_squares: list[float], level: float
    ) -> None:
        self.solve = solve
        self.radius = radius
        self.label_squares = label_squares
        self.level = level

    def run(self) -> list[_Fit]:
        fits: dict[int, _Fit] = {}
        norms = dict.fromkeys(range(len(self.label_squares)), 0.0)  # the latest, of the outputs still open
        for penalty, path, index in self._descend():
            found = path.hilbert_norms[index].tolist()
            if outside := [output for output in norms if found[output] > self.radius]:
                fits |= self._on_sphere(penalty, outside)
            inside = [output for output in norms if found[output] <= self.radius]
            only = np.eye(len(path.intercepts))[index]
            fits |= {output: _Fit(penalty, _blend(path, output, only)) for output in inside}
            norms = {j: found[j] for j in inside if not self._settled(penalty, norms[j], found[j], j)}
            if not norms:
                break
        return [fits[output] for output in sorted(fits)]

    def _descend(self) -> Iterator[tuple[float, Solution, int]]:
        """Each penalty that float64 can solve, with a path and its place in it."""
        # No fit leaves the ball above this penalty, as |f| <= size / (2 sqrt(penalty)) and sqrt(level) size / penalty.
        size = math.sqrt(max(self.label_squares)) / self.radius
        highest = size * min(size / 4, 2 * math.sqrt(self.level))
        penalty, decades = max(highest, 1e-3 * self.level) or 1.0, _DECADES_PER_PATH
        while True:
            penalties = [penalty / 10**step for step in range(1, decades + 1)]
            try:
                path = self.solve(penalties)
                if not path.iterations and not path.residual <= LARGEST_RESIDUAL:
                    raise ConvergenceError(f"the residual is {path.residual:.1e} at penalty {penalties[-1]:.1e}")
            except ConvergenceError:
                if decades > 1:
                    decades = 1
                    continue
                if penalty > _ROUNDING * self.level:
                    raise
                return
            for index, penalty in enumerate(penalties):
                yield penalty, path, index

    def _settled(self, penalty: float, before: float, norm: float, output: int) -> bool:
        """Whether the rest of the ball offers no smaller loss. The gradient of the loss at f is -2 penalty f."""
        label_square, growth = self.label_squares[output], max(0.0, norm**2 - before**2)
        if 2 * penalty * norm * self.radius <= _LOSS_GAP * label_square:
            return True
        # On a plateau, only the part of f that still grows can lower the loss. A radius of over 1e9 times the labels
        # means no constraint, and following it down would fit the rounding errors of collinear features.
        gain = 2 * penalty * math.sqrt(growth) * min(self.radius, 1e9 * math.sqrt(label_square))
        return growth <= _FLAT * norm**2 and gain <= 10 * _FLAT * label_square

    def _on_sphere(self, lowest: float, outputs: list[int]) -> dict[int, _Fit]:
        """The fits whose norm is the radius, at penalties between ``lowest`` and ten times that."""
        path = self.solve(_within_decade(lowest, _NODES).tolist())
        to_series = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
        series = to_series @ (path.hilbert_norms[:, outputs] / self.radius).square().cpu().numpy()
        places = np.ones(len(outputs))
        for step in 0.5 ** np.arange(45):  # bisection that stays inside the ball
            places -= step * (chebyshev.chebval(places - step, series, tensor=False) <= 1)
        shares = chebyshev.chebvander(places, len(_NODES) - 1) @ to_series
        return {
            output: _Fit(float(penalty), _blend(path, output, share))
            for output, penalty, share in zip(outputs, _within_decade(lowest, places), shares)
        }


def _within_decade(lowest: float, places: np.ndarray) -> np.ndarray:
    return lowest * 10 ** ((places + 1) / 2)


def _mean_squares(problem: Problem) -> tuple[list[float], float]:
    """The means of w (y - b)^2 for each output, with the best constant b, and of w k(x, x)."""
    rows = problem.rows
    labels, level = torch.zeros_like(rows.label_mean), rows.label_mean.new_zeros(1)
    with rows.team.together():
        for x, y, weights in rows:
            labels += weights @ (y - problem.label_offset).square()
            level += weights @ diagonal(problem.kernel, x.double())
    return (rows.team.sum(labels) / rows.count).tolist(), float(rows.team.sum(level)) / rows.count


def _blend(path: Solution, output: int, shares: np.ndarray) -> Solution:
    """One output, interpolated between the penalties of the path."""
    weights = path.intercepts.new_tensor(shares)
    return replace(
        path,
        coefficients=(path.coefficients[:, :, output] @ weights).view(-1, 1, 1),
        intercepts=(path.intercepts[:, output] @ weights).view(1, 1),
        hilbert_norms=(path.hilbert_norms[:, output].square() @ weights).sqrt().view(1, 1),
    )


def _joined(fits: list[_Fit]) -> tuple[Solution, tuple[float, ...]]:
    """The outputs side by side, and their penalties."""
    penalties, parts = zip(*fits)
    solution = replace(
        parts[0],
        coefficients=torch.cat([part.coefficients for part in parts], -1),
        intercepts=torch.cat([part.intercepts for part in parts], -1),
        hilbert_norms=torch.cat([part.hilbert_norms for part in parts], -1),
        residual=max(part.residual for part in parts),
        iterations=max(part.iterations for part in parts),
        converged=all(part.converged for part in parts),
        history=max((part.history for part in parts), key=len),
    )
    return solution, penalties
