"""What `ShiftRegressor` chose and why, as fields and as text."""

import textwrap
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from .ratios import Diagnostics
from .search.candidates import Choice, Weighting
from .search.ensemble import Outcome
from .solvers import Solver
from .state import saved_as

_WIDTH, _INDENT = 100, 11
_MOST_FEATURES = 5
_SIZES = {"num_centers": "centres", "num_features": "features"}


@saved_as("Report")
@dataclass(frozen=True, repr=False)
class Report:
    rows: int
    features: int
    outputs: int
    shift: Diagnostics | None  # None without target rows
    ratio: str | None  # the name of the estimator or function
    weighting: Weighting
    kernels: tuple[Choice, ...]
    forced_penalty: bool
    solver: str
    approximate: bool
    held_rows: int
    leave_one_out: bool
    target_error: float  # root mean squares of the held-out residuals, with and without truncated ratios as weights
    source_error: float

    @classmethod
    def of(
        cls, outcome: Outcome, x: Tensor, shift: Diagnostics | None, ratio: object, solver: Solver, forced_penalty: bool
    ) -> Self:
        sizes = [f" with {getattr(solver, key):,} {noun}" for key, noun in _SIZES.items() if hasattr(solver, key)]
        return cls(
            rows=len(x),
            features=x.shape[1],
            outputs=outcome.residuals.shape[1],
            shift=shift,
            ratio=None if ratio is None else getattr(ratio, "__name__", type(ratio).__name__),
            weighting=outcome.ensemble.weighting,
            kernels=tuple(member.choice for member in outcome.ensemble.members),
            forced_penalty=forced_penalty,
            solver=type(solver).__name__ + "".join(sizes),
            approximate=solver.approximate,
            held_rows=len(outcome.residuals),
            leave_one_out=isinstance(outcome.held, slice),
            target_error=outcome.target_error,
            source_error=outcome.source_error,
        )

    def __repr__(self) -> str:
        sections = {
            "Data": [self._data()],
            "Shift": self._shift(),
            "Ratio": self._ratio(),
            "Weights": [self._weights()],
            "Kernels": [f"{each.share:4.0%} {each.name}; penalty {each.penalty:.2g}" for each in self.kernels],
            "Penalty": [self._penalty()],
            "Solver": [self._solver()],
            "Error": [self._error()],
        }
        return "\n".join(
            textwrap.fill(
                text, _WIDTH, initial_indent=("" if line else title).ljust(_INDENT), subsequent_indent=" " * _INDENT
            )
            for title, texts in sections.items()
            for line, text in enumerate(texts)
        )

    def _data(self) -> str:
        target = "no target rows" if self.shift is None else _count(self.shift.target_rows, "target row")
        sizes = (
            _count(self.rows, "source row"),
            target,
            _count(self.features, "feature"),
            _count(self.outputs, "output"),
        )
        return ", ".join(sizes) + "."

    def _shift(self) -> list[str]:
        shift = self.shift
        if shift is None:
            return []
        moves = {feature.name: feature for feature in shift.features}
        named = [
            f"{name!r} (mean {moves[name].mean_shift:+.2f} sd, spread x{moves[name].spread_ratio:.2f})"
            for name in shift.shifted[:_MOST_FEATURES]
        ]
        rest = f" and {len(shift.shifted) - len(named)} more" if len(shift.shifted) > len(named) else ""
        lines = [f"Shifted: {', '.join(named)}{rest}." if named else "No single feature has shifted."]
        lines.append(f"The source covers {shift.overlap:.0%} of the target rows.")
        if shift.poor_overlap:
            where = ", ".join(map(repr, shift.without_overlap[:_MOST_FEATURES])) or "a combination of features"
            lines.append(f"WARNING: poor overlap in {where}. Predictions there are extrapolation.")
        return lines

    def _ratio(self) -> list[str]:
        shift = self.shift
        if shift is None or self.ratio is None:
            return [f"{self.ratio}."] if self.ratio else []
        tail = "no tail to fit" if shift.tail_index is None else f"tail index {shift.tail_index:.2f}"
        heavy = " (heavy: V^2 may be infinite)" if (shift.tail_index or 0) > 0.5 else ""
        return [
            f"{self.ratio}: effective sample size {shift.effective_sample_size:,.0f}, B about {shift.max_ratio:.3g}, "
            f"V^2 about {shift.second_moment:.3g}, {tail}{heavy}. "
            f"{shift.share_truncated:.1%} of the ratios are above the truncation level {shift.threshold:.3g}."
        ]

    def _weights(self) -> str:
        asked, exponent, gain, error = (
            getattr(self.weighting, name) for name in ("asked", "exponent", "gain", "error")
        )
        used = {0: "None", 1: "Truncated ratios"}.get(exponent, f"Truncated ratios to the power {exponent}")  # type: ignore[call-overload]
        if gain is not None:
            change = f"{'lower' if gain > 0 else 'raise'} the estimated target risk by {abs(gain):.1%} (+- {error:.1%})"
            if exponent:
                return f"{used}: they {change}."
            return f"None: they would {change}{', too unsure a gain for the variance they add' if gain > 0 else ''}."
        if exponent or asked == "none":
            return f"{used}{' in a doubly robust fit' if asked == 'doubly_robust' else ''}, as asked."
        if self.ratio is None:
            return "None: there is no target to weight for."
        return "None: the ratio leaves too few source rows with any weight."

    def _penalty(self) -> str:
        if self.forced_penalty:
            return "As given."
        moved = sum(each.penalty != each.likeliest_penalty for each in self.kernels)
        if not moved:
            return "By marginal likelihood: no other penalty has a clearly lower estimated target risk."
        which = "" if moved == len(self.kernels) else f" for {moved} of {len(self.kernels)} kernels"
        return f"Moved from the marginal likelihood's choice{which}, to lower the estimated target risk."

    def _solver(self) -> str:
        if self.approximate:
            return f"{self.solver}: an approximation. Pass solver=solvers.Exact() for the exact fit."
        return "Exact." if self.solver == "Exact" else f"{self.solver}: exact."

    def _error(self) -> str:
        method = "leave-one-out" if self.leave_one_out else "held-out"
        text = f"Root mean square {self.source_error:.3g} on the source"
        if self.shift is not None and self.shift.poor_overlap:
            text += " and unknown on the target"
        elif self.ratio is not None:
            text += f" and about {self.target_error:.3g} on the target"
        return f"{text}, from {self.held_rows:,} {method} residuals, which also calibrate the intervals."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
