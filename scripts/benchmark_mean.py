"""`target_mean` over many tilted draws from real tables: its error, and how often its 90% interval covers.

Each table is the population. A row is drawn for the target with probability in proportion to sigmoid(1.5 s), and for
the source to 1 less that, where s is the normal score of one column. So the target's true mean is known exactly.
"""

import argparse
import warnings
from collections.abc import Iterator

import numpy as np
from measure import header, row
from raw_tables import Table, Task, chances_of_target, load
from scipy.stats import norm

import torch_covshift as cs

TABLES = {
    "diamond prices": Table("ggplot2", "diamonds", "price", "carat", ("x", "y", "z")),
    "weekly wages": Table("AER", "CPS1988", "wage", "education"),
    "wives' hours": Table("Ecdat", "HI", "whrswk", "experience", ("wght",)),
}
METHODS = ("source mean", "weighting alone", "target_mean")


def draws(table: Table, count: int, rows: int, target_rows: int) -> Iterator[tuple[Task, float]]:
    """Samples of the source and the target, each with the target population's mean."""
    x = load(table)
    chances, y = chances_of_target(x[table.tilt]), x.pop(table.label)
    for seed in range(count):
        random = np.random.default_rng(seed)
        source = random.choice(len(x), rows, replace=False, p=(1 - chances) / (1 - chances).sum())
        target = random.choice(len(x), target_rows, replace=False, p=chances / chances.sum())
        yield Task(x.iloc[source], y.iloc[source], x.iloc[target], y.iloc[target]), np.average(y, weights=chances)


def errors(task: Task, truth: float) -> list[float]:
    """The error of each of `METHODS`, and the last one's standard error."""
    with warnings.catch_warnings(action="ignore", category=cs.OverlapWarning):
        model = cs.ShiftRegressor().fit(task.x, task.y, task.x_target)
        mean = model.target_mean()
    weighted = np.average(task.y, weights=cs.truncate(model.ratios).numpy())
    return [task.y.mean() - truth, weighted - truth, mean.value - truth, mean.standard_error]


def summary(results: np.ndarray) -> list[float]:
    """Root mean square errors and standard error; the share of finite intervals that cover, and of finite ones."""
    known = results[np.isfinite(results[:, -1])]
    covered = np.abs(known[:, -2]) <= norm.ppf(0.95) * known[:, -1]
    return [*np.sqrt(np.mean(known**2, 0)), float(covered.mean()), len(known) / len(results)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--rows", type=int, default=250)
    parser.add_argument("--target-rows", type=int, default=500)
    options = parser.parse_args()
    header("table", *METHODS, "standard error", "covered", "finite")
    for name in options.tables:
        samples = draws(TABLES[name], options.draws, options.rows, options.target_rows)
        row(name, *summary(np.array([errors(*each) for each in samples])))
