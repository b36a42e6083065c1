"""Pictures of a fitted `ShiftRegressor`. Each draws on ``ax`` if given, and returns the figure. Needs matplotlib."""

import textwrap
from typing import Any

import numpy as np
import torch

from .inputs import Data, as_labels, require_same_order
from .regressor import ShiftRegressor

_BLUE, _ORANGE, _GREY = "#1f6fb4", "#d9701a", "#9aa0a6"
_MOST_FEATURES = 15
_MOST_INTERVALS = 150
_DECADES = 6  # of ratios shown; smaller ones join the first bar


def weights(model: ShiftRegressor, ax: Any = None) -> Any:
    """A histogram of the likelihood ratio at the source rows, with the truncation level.

    Args:
        model: a fitted one-call model.
        ax: the Matplotlib axes to draw on, which are returned; by default new ones.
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


def shift(model: ShiftRegressor, ax: Any = None) -> Any:
    """The Kolmogorov-Smirnov distance between source and target for the features that moved most.

    Args:
        model: a fitted one-call model.
        ax: the Matplotlib axes to draw on, which are returned; by default new ones.
    """
    diagnostics = _unwrapped(model).report.shift
    if diagnostics is None:
        raise ValueError("model was fitted without x_target, so it has no shift to draw")
    ax = _axes(ax, "Shift per feature", "largest gap between the distribution functions", "")
    features = sorted(diagnostics.features, key=lambda feature: feature.distance)[-_MOST_FEATURES:]
    lacking, shifted = set(diagnostics.without_overlap), set(diagnostics.shifted)
    kinds = [
        "lacks overlap" if f.name in lacking else "shifted" if f.name in shifted else "within chance" for f in features
    ]
    for kind, colour in {"lacks overlap": _ORANGE, "shifted": _BLUE, "within chance": _GREY}.items():
        if places := [place for place, found in enumerate(kinds) if found == kind]:
            ax.barh(places, [features[place].distance for place in places], color=colour, label=kind)
    names = [name if len(name) <= 24 else name[:23] + "…" for name in (feature.name for feature in features)]
    ax.set_yticks(range(len(features)), names, parse_math=False, usetex=False)
    ax.legend(loc="lower right", fontsize=8)
    return ax.figure


def selection(model: ShiftRegressor, ax: Any = None) -> Any:
    """Each kernel's estimated target risk against the penalty, with a dot at the one chosen.

    Args:
        model: a fitted one-call model.
        ax: the Matplotlib axes to draw on, which are returned; by default new ones.
    """
    kernels = _unwrapped(model).report.kernels
    ax = _axes(ax, "Choice of the penalty", "penalty", "estimated target risk / label variance")
    for kernel in kernels:
        label = textwrap.fill(f"{kernel.share:.0%} {kernel.name}", 42)
        (line,) = ax.plot(kernel.penalties, kernel.risks, label=label)
        ax.plot(kernel.penalty, kernel.risk, "o", color=line.get_color())
    ax.set(xscale="log", yscale="log" if all(min(kernel.risks) > 0 for kernel in kernels) else "linear")
    ax.legend(loc="upper left", fontsize=8)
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
        ax: the Matplotlib axes to draw on, which are returned; by default new ones.
    """
    model = _unwrapped(model)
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


def summary(model: ShiftRegressor, x: Data, y: Data = None, coverage: float = 0.9) -> Any:
    """All four pictures in one figure, with the intervals at rows x.

    Args:
        model: a fitted one-call model.
        x: (q, d) rows.
        y: (q,) or (q, k), their labels; default none.
        coverage: of the intervals; default 0.9.
    """
    figure, axes = _pyplot().subplots(2, 2, figsize=(11, 8), layout="constrained")
    for draw, ax in zip((shift, weights, selection), axes.flat):
        draw(model, ax)
    intervals(model, x, y, coverage, ax=axes[1, 1])
    return figure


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
