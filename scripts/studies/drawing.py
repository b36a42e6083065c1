"""What the figures share."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .sweeps import Sweep


def panels(*titles: str, rows: int = 1) -> tuple[Figure, list[Axes]]:
    columns = len(titles) // rows
    figure = Figure(figsize=(4.2 * columns, 3.5 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns).flat)
    for panel, title in zip(axes, titles):
        panel.set_title(title, fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curve(panel: Axes, sweep: Sweep, key: str, label: str | None = None, **style) -> None:
    """The mean over seeds, with bars of two standard errors."""
    results = sweep.results[key]
    spread = 2 * results.std(0, ddof=1) / len(results) ** 0.5
    panel.errorbar(sweep.values, results.mean(0), spread, label=label or key, **{"marker": "o", "ms": 4} | style)


def guide(panel: Axes, x: np.ndarray, y: np.ndarray, power: float, label: str | None = None) -> None:
    """The line of the predicted slope that lies nearest to y."""
    panel.plot(x, x**power * np.exp(np.log(y / x**power).mean()), "k--", lw=1, label=label, zorder=3)


def finish(panel: Axes, x_label: str, y_label: str = "target error", ticks: np.ndarray | None = None) -> None:
    panel.set(xscale="log", yscale="log", xlabel=x_label, ylabel=y_label)
    if ticks is not None:
        panel.set_xticks(ticks, [EngFormatter(sep="")(tick) for tick in ticks])
        panel.set_xticks([], minor=True)


def legend_below(figure: Figure, panel: Axes, columns: int = 4) -> None:
    """One panel's legend, for all."""
    figure.legend(
        *panel.get_legend_handles_labels(), loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )


def legends_inside(figure: Figure) -> None:
    for panel in figure.axes:
        if panel.get_legend_handles_labels()[0]:
            panel.legend(fontsize=8, frameon=False)
