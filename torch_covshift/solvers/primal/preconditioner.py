"""The preconditioner over features: the same system on a sample of the rows, drawn by leverage."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...features.base import Basis
from ...linalg.cholesky import damped_cholesky
from ...linalg.damped import DampedInverse
from ...rows import Batch, as_rows, by_weight
from ...runtime.randomness import random_stream
from .design import Design

SAMPLE_PER_FEATURE = 6  # rows, drawn by leverage: the condition number is then about 5, for 8 to 10 iterations
PILOT_PER_FEATURE = 2  # rows of an earlier sample, drawn by weight, from which leverage is estimated

_ROWS_FOR_A_PASS = 80  # times the rows over the features: the matrix of so many costs as much as a pass or two
_MOST_PER_FEATURE = 48
_LARGEST_SHARE = 1 / 12  # of the rows, as each iteration may take two passes over the sample
_SKETCH_COLUMNS = 8  # they give each leverage to about a half, which is ample for drawing rows
_LEVERAGE_POWER = 0.7  # damps the estimates' noise, and the pilot's overestimates
_FEWEST_LEADING = 1024  # features: the sample's matrix for so few takes no time
_MOST_LEADING = 0.75  # of all features, as eliminating the others has its own cost
_NEGLIGIBLE = 0.3  # of the damping: the features after one whose squares sum to less are left to the damping
_RUN = 256  # features whose sums of squares are averaged, as they are estimated from the probes alone


class SampledInverse:
    """About (Phi.T W Phi + damping I)^-1, from ``size`` rows.

    kept_rows: how many rows to draw as well, in the same pass, into ``kept``.
    """

    def __init__(self, design: Design, size: int, dtype: torch.dtype, seed: int, kept_rows: int = 0) -> None:
        rows = design.problem.rows
        self.size = size
        self.dtype = dtype
        self.features = len(design.basis)
        self.design = design
        self.importance: Callable[[Batch], Tensor] = by_weight
        if size < rows.count:
            pilot = rows.sample(max(PILOT_PER_FEATURE * self.features, size // 6), seed + 1)
            self.importance = self._leverage(design.sample_gram(*pilot, dtype), seed)
        self.sample, self.kept = rows.samples([size, kept_rows], seed + 2, self.importance)
        self.inverse = DampedInverse.of(design.sample_gram(*self.sample, dtype), design.problem.dampings)

    def solver(self, basis: Basis) -> Callable[[Tensor, Tensor], Tensor]:
        """The inverse for a basis that begins with these features, as a function of (rhs, which damping).

        Only the leading Nyström features lie above the damping. The others are much like combinations of them on the
        rows, so block elimination on the sample leaves little but the damping. Nothing then costs m^3.
        """
        if len(basis) == (count := self.features):
            return self.inverse.solve
        (x, weights), problem = self.sample, self.design.problem
        on_sample = Design(replace(problem, rows=as_rows(x, torch.zeros_like(weights), weights)), basis)
        dampings = weights.new_tensor(problem.dampings)

        def solve(rhs: Tensor, which: Tensor) -> Tensor:
            solution = torch.zeros_like(rhs)
            solution[:count] = leading = self.inverse.solve(rhs[:count], which)
            solution[count:] = (rhs - on_sample.multiply(solution, torch.float64))[count:] / dampings[which]
            solution[:count] = 0
            solution[:count] = leading - self.inverse.solve(on_sample.multiply(solution, torch.float64)[:count], which)
            return solution

        return solve

    def _leverage(self, pilot: Tensor, seed: int) -> Callable[[Batch], Tensor]:
        """Estimates of w phi.T (pilot + damping I)^-1 phi, which is large on heavy or unusual rows."""
        design, rounding = self.design, torch.finfo(self.dtype).eps * float(pilot.trace())
        factor = damped_cholesky(pilot, max(min(design.problem.dampings), rounding))
        noise = random_stream(seed, "leverage").standard_normal((len(pilot), _SKETCH_COLUMNS))
        sketch = torch.linalg.solve_triangular(factor.T, torch.from_numpy(noise).to(pilot), upper=True)
        coefficients, offset = design.basis.expand(sketch), design.mean.T @ sketch

        def leverage(batch: Batch) -> Tensor:
            images = design.operator(batch.x, self.dtype).apply(coefficients) - offset
            return batch.weights * images.square().mean(1).clamp_min(1e-300) ** _LEVERAGE_POWER

        return leverage


def sample_size(features: int, count: int) -> int:
    """Each iteration shrinks the error by about sqrt(features / size), so many rows make a larger sample pay."""
    affordable = min(_ROWS_FOR_A_PASS * count / features, _LARGEST_SHARE * count, _MOST_PER_FEATURE * features)
    return max(SAMPLE_PER_FEATURE * features, round(affordable))


def leading_count(design: Design) -> int:
    """How many of the features need the sample's matrix. Pivoting has put Nyström features in falling order."""
    total, rows = len(design.basis), design.problem.rows
    if not design.basis.triangular or _MOST_LEADING * total <= _FEWEST_LEADING:
        return total
    squares = design.agreed(design.probe_features.square().mean(0)) * rows.total_weight
    large = squares.unfold(0, _RUN, _RUN).mean(1) > _NEGLIGIBLE * min(design.problem.dampings)
    count = max(_FEWEST_LEADING, _RUN * int(large.sum()))
    return count if count < _MOST_LEADING * total else total
