"""Pictures of a fitted one-call model. Each draws on ``ax`` if given, and returns the figure. Needs matplotlib."""

import textwrap
from typing import Any, TypeVar

import numpy as np
import torch

from .classifier import ShiftClassifier
from .inputs import Data, as_labels, require_same_order
from .one_call import ShiftModel
from .regressor import ShiftRegressor

_BLUE, _ORANGE, _GREY = "#1f6fb4", "#d9701a", "#9aa0a6"
_DISTANCE = "largest gap in the share of rows below a value, or in a set of levels"
_MOST_FEATURES, _LONGEST_NAME = 15, 24
_BINS = 10  # of probability
_MOST_INTERVALS = 150
_DECADES = 6  # of ratios shown; smaller ones join the first bar

Kind = TypeVar("Kind")


def weights(model: ShiftModel, ax: Any = None) -> Any:
    """A histogram of the likelihood ratio at the source rows, with the truncation level.

    Args:
        model: a fitted one-call model.
        ax: the Matplotlib axes to draw on; by default new ones.
    """
    model = _unwrapped(model)
    ratios, diagnostics = model.ratios.cpu().numpy(), model.report.shift
    ax = _axes(ax, "Ratios at the source rows", "q / p", "source rows")
    top = max(ratios.max(), 1e-30)
    ratios = ratios.clip(top / 10**_DECADES)
    ax.hist(ratios, np.geomspace(ratios.min() / 1.2, top * 1.2, 40), color=_BLUE)
    ax.set_xscale("log")
    if diagnostics is not None:
        label = f"truncation level: {diagnostics.share_truncated:.1%} above"
        ax.axvline(diagnostics.threshold, color=_ORANGE, linestyle="--", label=label)
        ax.margins(y=0.25)
        ax.legend(title=f"effective sample size {diagnostics.effective_sample_size:,.0f}", loc="upper left", fontsize=8)
    return ax.figure


def shift(model: ShiftModel, ax: Any = None) -> Any:
    """How far the columns moved: the Kolmogorov-Smirnov distance, or for categories the total variation.

    Args:
        model: a fitted one-call model.
        ax: the Matplotlib axes to draw on; by default new ones.
    """
    diagnostics = _unwrapped(model).report.shift
    if diagnostics is None:
        raise ValueError("model was fitted without x_target, so it has no shift to draw")
    ax = _axes(ax, "Shift per feature", _DISTANCE, "")
    features = sorted(diagnostics.features, key=lambda feature: feature.distance)[-_MOST_FEATURES:]
    lacking, shifted = set(diagnostics.without_overlap), set(diagnostics.shifted)
    kinds = [
        "lacks overlap" if f.name in lacking else "shifted" if f.name in shifted else "within chance" for f in features
    ]
    for kind, colour in {"lacks overlap": _ORANGE, "shifted": _BLUE, "within chance": _GREY}.items():
        if places := [place for place, found in enumerate(kinds) if found == kind]:
            ax.barh(places, [features[place].distance for place in places], color=colour, label=kind)
    _name_rows(ax, [feature.name for feature in features])
    ax.legend(loc="lower right", fontsize=8)
    return ax.figure


def columns(model: ShiftModel, ax: Any = None) -> Any:
    """The columns with the greatest effect on the predictions, each beside its shift. Those with both need care.

    Args:
        model: a fitted one-call model.
        ax: the Matplotlib axes to draw on; by default new ones.
    """
    shown = _unwrapped(model).report.columns[:_MOST_FEATURES][::-1]
    if not shown:
        raise ValueError("this model was saved without its columns' effects: fit it again")
    ax = _axes(ax, "Effect and shift of each column", "", "")
    effects, shifts = np.array([(column.effect, column.shift) for column in shown]).T
    places, greatest = np.arange(len(shown)), effects.max()
    ax.barh(places + 0.2, effects / (greatest or 1), 0.4, color=_BLUE, label=f"effect, where 1 is {greatest:.3g}")
    if not np.isnan(shifts).all():
        ax.barh(places - 0.2, np.nan_to_num(shifts), 0.4, color=_ORANGE, label="shift, where 1 is no overlap")
    _name_rows(ax, [column.name for column in shown])
    ax.legend(loc="lower right", fontsize=8)
    return ax.figure


def selection(model: ShiftModel, ax: Any = None) -> Any:
    """Each kernel's estimated target risk against the penalty, with a dot at the one chosen.

    Args:
        model: a fitted one-call model.
        ax: the Matplotlib axes to draw on; by default new ones.
    """
    kernels = _unwrapped(model).report.kernels
    ax = _axes(ax, "Choice of the penalty", "penalty", "estimated target risk / label variance")
    for kernel in kernels:
        label = textwrap.fill(f"{kernel.share:.0%} {kernel.name}", 42)
        (line,) = ax.plot(kernel.penalties, kernel.risks, label=label)
        ax.plot(kernel.penalty, kernel.risk, "o", color=line.get_color())
    ax.set(xscale="log", yscale="log" if all(min(kernel.risks) > 0 for kernel in kernels) else "linear")
    ax.tick_params("x", which="minor", labelsize=6)
    ax.legend(fontsize=8)
    return ax.figure


def intervals(
    model: ShiftRegressor, x: Data, y: Data = None, coverage: float = 0.9, output: int = 0, ax: Any = None
) -> Any:
    """Intervals at rows x in the order of their predictions, with the labels y if they are known.

    The share covered is that of the finite intervals alone.

    Args:
        model: a fitted `ShiftRegressor`.
        x: (q, d) rows.
        y: (q,) or (q, k), their labels; default none.
        coverage: of the intervals; default 0.9.
        output: which one to draw; default 0.
        ax: the Matplotlib axes to draw on; by default new ones.
    """
    model = _of_kind(model, ShiftRegressor, "sets")
    require_same_order(x, y)
    parts = [torch.as_tensor(part, device="cpu") for part in (model.predict(x), *model.interval(x, coverage))]
    if len(parts[0]) == 0:
        raise ValueError("x has no rows")
    parts += [] if y is None else [as_labels(y, parts[0]).detach()]
    middle, low, high, *known = (part.reshape(len(part), -1)[:, output].numpy() for part in parts)
    labels = known[0] if known else None
    title = f"{coverage:.0%} intervals"
    bounded = np.isfinite(high)
    if labels is not None and bounded.any():
        covered = np.mean(((low <= labels) & (labels <= high))[bounded])
        title = f"{title if bounded.all() else 'Finite ' + title} cover {covered:.1%} of their labels"
    if not bounded.all():
        title += f"; {np.mean(~bounded):.1%} are infinite"
    ax = _axes(ax, title, "percentile of the prediction", "label")
    places = np.linspace(0, 1, min(len(middle), _MOST_INTERVALS))
    shown = middle.argsort()[(places * (len(middle) - 1)).round().astype(int)]
    finite = bounded[shown]
    if finite.any():
        ax.vlines(100 * places[finite], low[shown][finite], high[shown][finite], _BLUE, alpha=0.35, label="interval")
    if not finite.all():
        label = f"infinite ({np.mean(~bounded):.0%})"
        ax.vlines(100 * places[~finite], 0, 1, _GREY, alpha=0.35, transform=ax.get_xaxis_transform(), label=label)
    ax.plot(100 * places, middle[shown], color=_BLUE, label="prediction")
    if labels is not None:
        ax.plot(100 * places, labels[shown], ".", color=_ORANGE, markersize=4, label="label")
    ax.legend(loc="upper left", fontsize=8)
    return ax.figure


def sets(model: ShiftClassifier, x: Data, y: Data = None, coverage: float = 0.9, ax: Any = None) -> Any:
    """How many classes the prediction sets hold, and with labels how often sets of each size miss.

    Args:
        model: a fitted `ShiftClassifier`.
        x: (q, d) rows with the columns of the source.
        y: (q,) labels at those rows; default none.
        coverage: of the sets; default 0.9.
        ax: the Matplotlib axes to draw on; by default new ones.
    """
    model = _of_kind(model, ShiftClassifier, "intervals")
    require_same_order(x, y)
    chosen = _on_host(model.prediction_sets(x, coverage))
    sizes, title = chosen.sum(1), f"{coverage:.0%} sets"
    missed = None if y is None else ~(chosen & _is_each_class(model, y, len(chosen))).any(1)
    if missed is not None:
        title += f" cover {1 - missed.mean():.1%} of their labels"
    ax = _axes(ax, f"{title}; mean size {sizes.mean():.2f}", "classes in the set", "share of rows")
    places = np.arange(sizes.max() + 1)
    ax.bar(places, np.bincount(sizes) / len(sizes), color=_BLUE)
    if missed is not None:
        ax.bar(places, np.bincount(sizes, missed) / len(sizes), color=_ORANGE, label="miss the label")
        ax.legend(fontsize=8)
    ax.locator_params("x", integer=True)
    return ax.figure


def reliability(model: ShiftClassifier, x: Data, y: Data, ax: Any = None) -> Any:
    """How often a class is the label against its predicted probability, with bars of two standard errors.

    Two classes show the second. More are pooled.

    Args:
        model: a fitted `ShiftClassifier`.
        x: (q, d) rows that the fit did not see, with the columns of the source.
        y: (q,) labels at those rows.
        ax: the Matplotlib axes to draw on; by default new ones.
    """
    model = _of_kind(model, ShiftClassifier, "intervals")
    require_same_order(x, y)
    probabilities = _on_host(model.predict_proba(x))
    first = int(probabilities.shape[1] == 2)
    predicted, seen = (
        part[:, first:].ravel() for part in (probabilities, _is_each_class(model, y, len(probabilities)))
    )
    bins = np.unique((predicted * _BINS).astype(int).clip(max=_BINS - 1), return_inverse=True)[1]
    counts = np.bincount(bins)
    means, shares = (np.bincount(bins, part) / counts for part in (predicted, seen))
    ax = _axes(ax, "Reliability", "predicted probability", "observed share")
    ax.errorbar(means, shares, 2 * np.sqrt(means * (1 - means) / counts), fmt="o-", color=_BLUE)
    ax.plot([0, 1], [0, 1], color=_GREY, linestyle="--")
    return ax.figure


def summary(model: ShiftModel, x: Data, y: Data = None, coverage: float = 0.9) -> Any:
    """`shift`, `weights`, `columns` (or `selection`, for a fit saved without them), and `intervals` or `sets`.

    Args:
        model: a fitted one-call model.
        x: (q, d) rows.
        y: (q,) or (q, k), their labels; default none.
        coverage: of the intervals or sets; default 0.9.
    """
    figure, axes = _pyplot().subplots(2, 2, figsize=(11, 8), layout="constrained")
    model = _unwrapped(model)
    for draw, ax in zip((shift, weights, columns if model.report.columns else selection), axes.flat):
        draw(model, ax)
    last: Any = sets if isinstance(model, ShiftClassifier) else intervals
    last(model, x, y, coverage, ax=axes[1, 1])
    return figure


def _name_rows(ax: Any, names: list[str]) -> None:
    short = [name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…" for name in names]
    ax.set_yticks(range(len(names)), short, parse_math=False, usetex=False)


def _is_each_class(model: ShiftClassifier, y: Data, count: int) -> np.ndarray:
    """(q, classes) bool. A label that the source lacks has a row of False."""
    found = model.state.classes.indicators(y)
    if len(found) != count:
        raise ValueError(f"y has {len(found)} rows, but x has {count}: their lengths must match")
    return found


def _of_kind(model: Any, kind: type[Kind], instead: str) -> Kind:
    model = _unwrapped(model)
    if not isinstance(model, kind):
        raise TypeError(f"model must be a {kind.__name__}, not a {type(model).__name__}: see plots.{instead}")
    return model


def _on_host(values: Any) -> np.ndarray:
    if len(values) == 0:
        raise ValueError("x has no rows")
    return torch.as_tensor(values, device="cpu").numpy()


def _unwrapped(model: Any) -> Any:
    """The model itself, or the one that a scikit-learn estimator has fitted."""
    return getattr(model, "_fitted", model)


def _axes(ax: Any, title: str, xlabel: str, ylabel: str) -> Any:
    ax = ax or _pyplot().subplots(figsize=(6, 4), layout="constrained")[1]
    ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots needs matplotlib: pip install matplotlib") from error
    return pyplot
