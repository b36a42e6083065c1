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
PILOT_SHARE = 1 / 3  # of the sample: the size of an earlier one, drawn by weight, from which leverage is estimated

_SKETCH_COLUMNS = 8  # they give each leverage to about a half, which is ample for drawing rows
_LEVERAGE_POWER = 0.7  # damps the estimates' noise, and the pilot's overestimates
_FEWEST_LEADING = 1024  # features: the sample's matrix for so few takes no time
_NEGLIGIBLE = 0.15  # of the damping: the features after one whose squares sum to less are left to the damping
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
        self._design = design
        importance: Callable[[Batch], Tensor] = by_weight
        if size < rows.count:
            pilot = rows.sample(round(PILOT_SHARE * size), seed + 1)
            importance = self._leverage(design.sample_gram(*pilot, dtype), seed)
        self._sample, self.kept = rows.samples([size, kept_rows], seed + 2, importance)
        self._inverse = DampedInverse.of(design.sample_gram(*self._sample, dtype), design.problem.dampings)

    def solver(self, basis: Basis) -> Callable[[Tensor, Tensor], Tensor]:
        """The inverse for a basis that begins with these features, as a function of (rhs, which damping).

        Only the leading Nyström features lie above the damping. The others are much like combinations of them on the
        rows, so block elimination on the sample leaves little but the damping. Nothing then costs m^3.
        """
        if len(basis) == (count := self.features):
            return self._inverse.solve
        (x, weights), problem = self._sample, self._design.problem
        on_sample = Design(replace(problem, rows=as_rows(x, torch.zeros_like(weights), weights)), basis)
        dampings = weights.new_tensor(problem.dampings)

        def solve(rhs: Tensor, which: Tensor) -> Tensor:
            solution = torch.zeros_like(rhs)
            solution[:count] = leading = self._inverse.solve(rhs[:count], which)
            solution[count:] = (rhs - on_sample.multiply(solution, torch.float64))[count:] / dampings[which]
            solution[:count] = 0
            solution[:count] = leading - self._inverse.solve(on_sample.multiply(solution, torch.float64)[:count], which)
            return solution

        return solve

    def _leverage(self, pilot: Tensor, seed: int) -> Callable[[Batch], Tensor]:
        """Estimates of w phi.T (pilot + damping I)^-1 phi, which is large on heavy or unusual rows."""
        design, rounding = self._design, torch.finfo(self.dtype).eps * float(pilot.trace())
        factor = damped_cholesky(pilot, max(min(design.problem.dampings), rounding))
        noise = random_stream(seed, "leverage").standard_normal((len(pilot), _SKETCH_COLUMNS))
        sketch = torch.linalg.solve_triangular(factor.T, torch.from_numpy(noise).to(pilot), upper=True)
        coefficients, offset = design.basis.expand(sketch), design.mean.T @ sketch

        def leverage(batch: Batch) -> Tensor:
            images = design.operator(batch.x, self.dtype).apply(coefficients) - offset
            return batch.weights * images.square().mean(1).clamp_min(1e-300) ** _LEVERAGE_POWER

        return leverage


def leading_count(design: Design) -> int:
    """How many of the features need the sample's matrix. Pivoting has put Nyström features in falling order."""
    total, rows = len(design.basis), design.problem.rows
    if design.basis.mixing.ndim == 1 or total < 2 * _FEWEST_LEADING:
        return total
    squares = design.agreed(design.probe_features.square().mean(0)) * rows.total_weight
    large = squares.unfold(0, _RUN, _RUN).mean(1) > _NEGLIGIBLE * min(design.problem.dampings)
    count = max(_FEWEST_LEADING, _RUN * int(large.sum()))
    return count if count < 0.75 * total else total  # the elimination has its own cost
