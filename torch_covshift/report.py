"""What a one-call model chose and why, as fields and as text."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from .classes import Classes
from .ratios import Diagnostics
from .search.candidates import Choice, Weighting
from .search.columns import ColumnReport
from .search.regression import Findings, Search
from .search.shift import Shift
from .selection.validation import group_count
from .state import saved_as

_WIDTH, _INDENT = 100, 11
_MOST_NAMED = 5
_MOST_COLUMNS, _MOST_LEFT_OUT = 8, 20
_LEFT_OUT = {"id": "an id", "text": "free text", "empty": "no value in the source"}
_NO_GAIN = 5e-4  # which would be printed as 0.0%


@saved_as("Report")
@dataclass(frozen=True, repr=False)
class Report:
    """What a fit chose and why. Printing it gives a page of text.

    Attributes:
        rows: of the source.
        features: the number of its columns.
        outputs: the number of labels in a row.
        shift: the `ratios.Diagnostics`; None without target rows.
        ratio: the name of the estimator or function.
        weighting: the exponent on the ratios, and the evidence for it.
        kernels: for each, its name, share, penalty and estimated risks.
        forced_penalty: whether the user gave the penalty.
        solver: its description.
        approximate: whether it fits in a smaller space than the kernel's own.
        held_rows: how many were held out.
        leave_one_out: whether that was one row or group at a time.
        target_error: the root mean square held-out error, weighted for the target; NaN if the overlap is poor.
        source_error: the same for the source.
        target_error_range: a 90% range for the target's.
        share_infinite: of the target's 90% intervals.
        copies: source rows that repeat another.
        groups: how many were held out whole; None if each row stood alone.
        inferred_groups: whether those were found, and not given.
        ignored: columns that the user left out of the ratio.
        idle: columns left out of it because they lack overlap and the fit hardly uses them.
        wild_labels: the row and the value of each.
        columns: how each was read and how much it matters, the greatest effect first.
        binary_labels: whether all are 0 or 1.
        classes: their number. This and the rest are for a classifier.
        source_accuracy: on held-out rows.
        target_accuracy: weighted for the target; NaN if the overlap is poor.
        source_log_loss: on held-out rows.
        target_log_loss: weighted for the target; NaN if the overlap is poor.
    """

    rows: int
    features: int
    outputs: int
    shift: Diagnostics | None
    ratio: str | None
    weighting: Weighting
    kernels: tuple[Choice, ...]
    forced_penalty: bool
    solver: str
    approximate: bool
    held_rows: int
    leave_one_out: bool
    target_error: float
    source_error: float
    target_error_range: tuple[float, float] = (math.nan, math.nan)
    share_infinite: float | None = None
    copies: int = 0
    groups: int | None = None
    inferred_groups: bool = False
    ignored: tuple[str, ...] = ()
    idle: tuple[str, ...] = ()
    wild_labels: tuple[tuple[int, float], ...] = ()
    columns: tuple[ColumnReport, ...] = ()
    binary_labels: bool = False
    classes: int | None = None
    source_accuracy: float = math.nan
    target_accuracy: float = math.nan
    source_log_loss: float = math.nan
    target_log_loss: float = math.nan

    @classmethod
    def of(
        cls,
        search: Search,
        shift: Shift,
        found: Findings,
        share_infinite: float | None,
        columns: tuple[ColumnReport, ...],
    ) -> Self:
        source, solver, held, unknown = search.source, found.solver, found.held, shift.poor_overlap
        error, low, high = (math.nan,) * 3 if unknown else held.root_mean_square(held.mass)
        groups = group_count(held.groups)
        return cls(
            rows=len(source.places),
            features=len(columns),
            outputs=source.y.shape[1],
            shift=shift.diagnostics,
            ratio=None if shift.ratio is None else getattr(shift.ratio, "__name__", type(shift.ratio).__name__),
            weighting=found.ensemble.weighting,
            kernels=tuple(member.choice for member in found.ensemble.members),
            forced_penalty=search.settings.penalty is not None,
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
            columns=columns,
            binary_labels=search.settings.measurements and source.y.unique().tolist() == [0, 1],
        )

    def with_classes(self, classes: Classes, found: Findings, labels: Tensor, weights: Tensor) -> Self:
        """For a classifier, whose source rows have the indicator ``labels`` (n, classes) and ``weights`` (n,)."""
        held, probabilities = found.held, found.predictions
        truth = labels[held.rows]
        right = truth.gather(1, probabilities.argmax(1, keepdim=True))[:, 0]
        losses = -(probabilities * truth).sum(1).clamp_min(1e-300).log()
        source, target = weights[held.rows], held.mass * (math.nan if math.isnan(self.target_error) else 1)
        return replace(
            self,
            classes=len(classes),
            source_accuracy=float(source @ right / source.sum()),
            target_accuracy=float(target @ right / target.sum()),
            source_log_loss=float(source @ losses / source.sum()),
            target_log_loss=float(target @ losses / target.sum()),
        )

    def __repr__(self) -> str:
        sections = {
            "Data": [self._data(), *self._left_out(), *self._labels()],
            "Columns": self._columns(),
            "Groups": self._groups(),
            "Shift": self._shift(),
            "Ratio": self._ratio(),
            "Weights": [self._weights()],
            "Kernels": [f"{each.share:4.0%} {each.name}; penalty {each.penalty:.2g}" for each in self.kernels],
            "Penalty": [self._penalty()],
            "Solver": [self._solver()],
            "Error": [self._error() if self.classes is None else self._accuracy()],
            "Intervals" if self.classes is None else "Sets": self._intervals(),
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
            _count(self.outputs, "output") if self.classes is None else f"{self.classes:,} classes",
        )
        copies = f" {self.copies:,} source rows repeat another, and only add to its weight." if self.copies else ""
        return f"{', '.join(sizes)}.{copies}"

    def _left_out(self) -> list[str]:
        named = [f"{each.name!r} ({_LEFT_OUT[each.kind]})" for each in self.columns if each.kind in _LEFT_OUT]
        return [f"Left out: {_some(named, _MOST_LEFT_OUT)}."] if named else []

    def _columns(self) -> list[str]:
        used = [each for each in self.columns if each.kind not in _LEFT_OUT]
        rows = [
            f"{each.effect:<9.3g}{'' if math.isnan(each.shift) else format(each.shift, '.2f'):<7}{each.name!r}"
            + ("" if each.kind == "number" else f" ({each.kind})")
            for each in used[:_MOST_COLUMNS]
        ]
        rest = [f"and {len(used) - _MOST_COLUMNS:,} more"] * (len(used) > _MOST_COLUMNS)
        new = [
            f"{each.name!r} ({each.unseen:.1%})" for each in sorted(used, key=lambda each: -each.unseen) if each.unseen
        ]
        unseen = [f"Target rows with a level or a gap that the source lacks: {_some(new)}."] * bool(new)
        return ["effect   shift", *rows, *rest, *unseen] if rows else []

    def _labels(self) -> list[str]:
        if self.binary_labels:
            return ["The labels are 0 or 1, so predictions stay between those. ShiftClassifier suits classes better."]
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
        named = [f"{name!r} ({moves[name].change})" for name in shift.shifted]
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
        if all(len(each.penalties) == 1 for each in self.kernels):
            return "By marginal likelihood."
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

    def _accuracy(self) -> str:
        text = f"Accuracy {self.source_accuracy:.1%} and log loss {self.source_log_loss:.3f} on the source"
        if math.isnan(self.target_accuracy):
            text += ", and unknown on the target"
        elif self.ratio is not None:
            text += f", and about {self.target_accuracy:.1%} and {self.target_log_loss:.3f} on the target"
        return f"{text}, from {self.held_rows:,} held-out rows, which also calibrate the probabilities and the sets."

    def _intervals(self) -> list[str]:
        if self.share_infinite is None:
            return []
        if self.classes is not None:
            return [f"At {self.share_infinite:.1%} of the target's rows the source can rule out no class."]
        return [f"{self.share_infinite:.1%} of the target's 90% intervals are infinite."]


def _some(texts: Iterable[str], most: int = _MOST_NAMED) -> str:
    texts = list(texts)
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
