"""New York flights of 2013: learn arrival delays mostly from early flights, and predict them mostly for late ones."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from tables import data_file, table

import torch_covshift as cs

LABEL = "arrival_delay"
KNOWN_AT_DEPARTURE = ["time_hour", "sched_dep_time", "dep_delay", "carrier", "origin", "dest", "distance"]


def split(flights: pd.DataFrame, hour: str) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """Source rows, target rows, and the true ratio q / p at the source rows, which follows from the rule."""
    random = np.random.default_rng(0)
    flights = flights.iloc[random.permutation(len(flights))]
    hours = flights[hour].to_numpy()
    odds = np.exp(1.5 * (hours - hours.mean()) / hours.std())
    to_target = random.random(len(flights)) < odds / (1 + odds)
    return flights[~to_target], flights[to_target], odds[~to_target] * (1 - to_target.mean()) / to_target.mean()


def one_call(rows: int, picture: Path) -> None:
    """On the file as it is read, with airlines, airports and times as text."""
    flights = pd.read_csv(data_file("flights.csv.zip"), usecols=[*KNOWN_AT_DEPARTURE, "arr_delay"])
    source, target, _ = split(flights[flights.arr_delay.notna()], "sched_dep_time")
    x, x_target = source[:rows], target[:5000]
    y, y_target = x.pop("arr_delay"), x_target.pop("arr_delay")
    start = time.perf_counter()
    model = cs.ShiftRegressor().fit(x, y, x_target)
    print(f"ShiftRegressor on {len(x):,} raw rows: {time.perf_counter() - start:.1f} s\n\n{model.report}\n")
    low, high = model.interval(x_target, coverage=0.9)
    print(f"Target error (RMSE): {np.sqrt(np.mean((model.predict(x_target) - y_target) ** 2)):.2f} minutes")
    print(f"The 90% intervals cover {y_target.between(low, high).mean():.1%} of the target's labels")
    print(f"Mean delay in the target: {model.target_mean()}, truly {y_target.mean():.2f}; {y.mean():.2f} in the source")
    picture.parent.mkdir(parents=True, exist_ok=True)
    cs.plots.summary(model, x_target, y_target).savefig(picture)
    print(f"Picture: {picture}\n")


def exact_fits(source: pd.DataFrame, target: pd.DataFrame, ratios: np.ndarray) -> None:
    x, x_target = source.drop(columns=LABEL), target.drop(columns=LABEL)
    # The label follows the departure delay almost linearly, so that feature gets a long lengthscale.
    kernel = cs.kernels.RBF(x.std() * np.where(x.columns == "departure_delay", 30, 3))
    print(f"Exact kernel ridge regression on {len(x):,} rows\n")
    print(f"{'weights':<18}{'seconds':>8}{'method':>21}{'iterations':>12}{'checked by':>18}{'target RMSE':>13}")
    for name, weights in (("truncated ratios", cs.truncate(ratios)), ("none", None)):
        start = time.perf_counter()
        model = cs.KernelRidge(kernel, penalty=1e-6).fit(x, source[LABEL], weights)
        seconds, solution = time.perf_counter() - start, model.solution
        error = np.sqrt(np.mean((model.predict(x_target) - target[LABEL]) ** 2))
        check = f"residual {solution.residual:.1e}" if solution.bound is None else f"bound {solution.bound:.1e}"
        print(f"{name:<18}{seconds:>8.1f}{solution.method:>21}{solution.iterations:>12}{check:>18}{error:>13.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="source rows of the exact fits")
    parser.add_argument("--picture", type=Path, default=Path("results/demo.png"))
    options = parser.parse_args()
    print(__doc__, "\n")
    one_call(min(options.rows, 2000), options.picture)
    source, target, ratios = split(table("flights"), "departure_hour")
    exact_fits(source[: options.rows], target[:20_000], ratios[: options.rows])
