"""What `ShiftRegressor` chose and why, as fields and as text."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from .preprocessing.copies import Source
from .ratios import Diagnostics
from .search.candidates import Choice, Weighting
from .search.regression import Findings
from .search.shift import Shift
from .selection.validation import group_count
from .state import saved_as

_WIDTH, _INDENT = 100, 11
_MOST_NAMED = 5
_NO_GAIN = 5e-4  # which would be printed as 0.0%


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
    target_error: float  # the root mean square held-out error, weighted for the target; NaN if the overlap is poor
    source_error: float  # the same for the source
    target_error_range: tuple[float, float] = (math.nan, math.nan)  # a 90% range for it
    share_infinite: float | None = None  # of the target's 90% intervals
    copies: int = 0  # source rows that repeat another
    groups: int | None = None  # how many were held out whole; None if each row stood alone
    inferred_groups: bool = False
    ignored: tuple[str, ...] = ()  # columns that the user left out of the ratio
    idle: tuple[str, ...] = ()  # columns left out of it because they lack overlap and the fit hardly uses them
    wild_labels: tuple[tuple[int, float], ...] = ()  # the row and the value of each

    @classmethod
    def of(
        cls,
        source: Source,
        shift: Shift,
        found: Findings,
        share_infinite: float | None,
        forced_penalty: bool,
    ) -> Self:
        solver, held = found.solver, found.held
        unknown = shift.diagnostics is not None and shift.diagnostics.poor_overlap
        error, low, high = (math.nan,) * 3 if unknown else held.root_mean_square(held.mass)
        groups = group_count(held.groups)
        return cls(
            rows=len(source.places),
            features=source.x.shape[1],
            outputs=source.y.shape[1],
            shift=shift.diagnostics,
            ratio=None if shift.ratio is None else getattr(shift.ratio, "__name__", type(shift.ratio).__name__),
            weighting=found.ensemble.weighting,
            kernels=tuple(member.choice for member in found.ensemble.members),
            forced_penalty=forced_penalty,
            solver=solver.describe(),
            approximate=solver.approximate,
            held_rows=len(held.rows),
            leave_one_out=held.one_at_a_time,
            target_error=error,
            source_error=held.root_mean_square(source.weights[held.rows])[0],
            target_error_range=(low, high),
            share_infinite=share_infinite,
            copies=source.copies,
            groups=groups if groups < len(source.x) else None,
            inferred_groups=groups < group_count(source.groups),
            ignored=shift.named(shift.ignored),
            idle=shift.named(shift.idle),
            wild_labels=source.wild_labels(),
        )

    def __repr__(self) -> str:
        sections = {
            "Data": [self._data(), *self._wild_labels()],
            "Groups": self._groups(),
            "Shift": self._shift(),
            "Ratio": self._ratio(),
            "Weights": [self._weights()],
            "Kernels": [f"{each.share:4.0%} {each.name}; penalty {each.penalty:.2g}" for each in self.kernels],
            "Penalty": [self._penalty()],
            "Solver": [self._solver()],
            "Error": [self._error()],
            "Intervals": self._intervals(),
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
        copies = f" {self.copies:,} source rows repeat another, and only add to its weight." if self.copies else ""
        return f"{', '.join(sizes)}.{copies}"

    def _wild_labels(self) -> list[str]:
        if not self.wild_labels:
            return []
        named = _some([f"{value:g} at row {row}" for row, value in self.wild_labels])
        return [f"WARNING: wild labels: {named}. They dominate the fit and its error; drop them if they are codes."]

    def _groups(self) -> list[str]:
        if self.groups is None:
            return []
        if not self.inferred_groups:
            return [f"{self.groups:,} groups are held out whole."]
        return [
            f"Source rows lie nearer to each other than target rows lie to them, so {self.groups:,} clusters of near "
            "rows are held out whole. If the rows come in known units, pass those as groups."
        ]

    def _shift(self) -> list[str]:
        shift = self.shift
        if shift is None:
            return []
        moves = {feature.name: feature for feature in shift.features}
        named = [
            f"{name!r} (mean {moves[name].mean_shift:+.2f} sd, spread x{moves[name].spread_ratio:.2f})"
            for name in shift.shifted
        ]
        lines = [f"Shifted: {_some(named)}." if named else "No single feature has shifted."]
        lines.append(f"The source covers {shift.overlap:.0%} of the target rows.")
        if shift.poor_overlap:
            where = _some(map(repr, shift.without_overlap)) or "a combination of features"
            lines.append(f"WARNING: poor overlap in {where}. Predictions there are extrapolation.")
        elif shift.without_overlap:
            shares = [f"{name!r} ({moves[name].uncovered:.1%} of the target rows)" for name in shift.without_overlap]
            lines.append(f"Values that the source lacks: {_some(shares)}.")
        if self.idle:
            names = _some(map(repr, self.idle))
            lines.append(f"Left out of the ratio, as they lack overlap and the fit hardly uses them: {names}.")
        if self.ignored:
            lines.append(f"Left out of the ratio, as asked: {_some(map(repr, self.ignored))}.")
        return lines

    def _ratio(self) -> list[str]:
        shift = self.shift
        if shift is None or self.ratio is None:
            return [f"{self.ratio}."] if self.ratio else []
        heavy = " A few rows carry much of the weight, so these figures are unsure." * ((shift.tail_index or 0) > 0.5)
        return [
            f"{self.ratio}: for the target, the source is worth about {shift.effective_sample_size:,.0f} rows. "
            f"The largest ratio is {shift.max_ratio:.3g} times the mean, and {shift.share_truncated:.1%} are above "
            f"the truncation level {shift.threshold:.3g}.{heavy}"
        ]

    def _weights(self) -> str:
        asked, exponent, gain, error = (
            getattr(self.weighting, name) for name in ("asked", "exponent", "gain", "error")
        )
        used = {0: "None", 1: "Truncated ratios"}.get(exponent, f"Truncated ratios to the power {exponent}")  # type: ignore[call-overload]
        if gain is not None and not exponent and abs(gain) < _NO_GAIN:
            return "None: they would make no difference."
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
        method = "leave-one-out" if self.leave_one_out and self.groups is None else "held-out"
        text = f"Root mean square {self.source_error:.3g} on the source"
        low, high = self.target_error_range
        spread = "" if math.isnan(low) else f" (90% range {low:.3g} to {high:.3g})"
        if math.isnan(self.target_error):
            text += " and unknown on the target"
        elif self.ratio is not None:
            text += f" and about {self.target_error:.3g} on the target"
        return f"{text}{spread}, from {self.held_rows:,} {method} residuals, which also calibrate the intervals."

    def _intervals(self) -> list[str]:
        if self.share_infinite is None:
            return []
        return [f"{self.share_infinite:.1%} of the target's 90% intervals are infinite."]


def _some(texts: Iterable[str]) -> str:
    texts = list(texts)
    rest = f" and {len(texts) - _MOST_NAMED} more" if len(texts) > _MOST_NAMED else ""
    return ", ".join(texts[:_MOST_NAMED]) + rest


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
