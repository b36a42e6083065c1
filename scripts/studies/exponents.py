"""Fitted against predicted exponents."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .sweeps import Sweep


class Exponent(NamedTuple):
    quantity: str
    axis: str
    predicted: float | None
    fitted: float
    standard_error: float


def fit_exponent(
    quantity: str, sweep: Sweep, key: str, predicted: float | None, statistic: Callable = np.asarray
) -> Exponent:
    """The log-log slope of a statistic of the mean over seeds, with the jackknife's standard error."""

    def slope(mean: np.ndarray) -> float:
        return np.polyfit(np.log(sweep.values), np.log(statistic(mean)), 1)[0]

    results = sweep.results[key]
    seeds = len(results)
    without_one = [slope(mean) for mean in (results.sum(0) - results) / (seeds - 1)]
    return Exponent(quantity, sweep.axis, predicted, slope(results.mean(0)), np.std(without_one) * (seeds - 1) ** 0.5)


def table(exponents: list[Exponent]) -> str:
    lines = ["| quantity | power of | predicted | fitted | standard error |", "|---|---|--:|--:|--:|"]
    for quantity, axis, *numbers in exponents:
        cells = [quantity, axis, *("none" if number is None else f"{number:.3f}" for number in numbers)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"
