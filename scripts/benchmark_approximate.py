"""Nyström, random features, penalty paths and streams. Name parts to run only those: fit, path, stream, centers."""

from functools import partial

import numpy as np
import peers
import torch
from measure import header, in_new_process, row, run_parts, timed
from peers import Task
from tables import standardised

import torch_covshift as cs
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, RandomFeatures


def fit(scale: float) -> None:
    settings = {
        "Nystroem": {
            "Nystrom()": Nystrom(),
            "tol=1e-2": Nystrom(tol=1e-2),
            'centers="pivoted"': Nystrom(centers="pivoted"),
        },
        "RBFSampler": {"RandomFeatures()": RandomFeatures(), "tol=1e-2": RandomFeatures(tol=1e-2)},
    }
    header("solver", "dtype", "seconds", "scikit-learn", "ratio", "test error", "scikit-learn's")
    for dtype in ("float32", "float64"):
        task = Task.from_table("flights", int(200_000 * scale), penalty=1e-6, dtype=getattr(torch, dtype))
        for peer, solvers in settings.items():
            base, (_, theirs) = timed(partial(peers.scikit_learn_features, task, peer, 2000), 20, most_runs=2)
            for name, solver in solvers.items():
                seconds, (_, found) = timed(partial(peers.ours, task, solver, True), 20, most_runs=2)
                row(name, dtype, seconds, base, base / seconds, task.error(found), task.error(theirs))


def path(scale: float) -> None:
    header("solver", "rows", "one fit at 1e-6, seconds", "30 penalties up to 1", "ratio")
    penalties = np.geomspace(1e-6, 1, 30)
    cases = (Cholesky(), 4000), (ConjugateGradient(), 20_000), (Nystrom(), 200_000), (RandomFeatures(), 200_000)
    for solver, rows in cases:
        task = Task.from_table("flights", int(rows * scale))
        one, many = (
            timed(partial(cs.ridge_path, task.kernel, task.x, task.y, chosen, task.weights, solver), budget=3)[0]
            for chosen in (penalties[:1], penalties)
        )
        row(type(solver).__name__, len(task.x), one, many, many / one)


def streamed_fit(solver: cs.solvers.Solver, rows: int) -> float:
    """The flights, drawn again and again with a little noise."""
    (x, y), random = standardised("flights"), np.random.default_rng(0)
    x, model = x.astype(np.float32), cs.KernelRidge(cs.kernels.RBF(3), 1e-6, solver)

    def batches(count: int):
        for _ in range(count // 10_000):
            picks = random.integers(len(x), size=10_000)
            yield x[picks] + 0.01 * random.standard_normal((10_000, x.shape[1]), np.float32), y[picks]

    model.fit(batches(20_000))  # loads the compiled code
    return timed(lambda: model.fit(batches(rows)), budget=0)[0]


def stream(scale: float) -> None:
    header("solver", "rows", "seconds", "peak GiB")
    for solver in (Nystrom(1000), RandomFeatures(1000)):
        for rows in (int(1e6 * scale), int(1e7 * scale)):
            row(type(solver).__name__, rows, *in_new_process(streamed_fit, solver, rows))


def centers(scale: float) -> None:
    """Target error over that of the exact fit, when the target is the rows that are high on the first feature."""
    solvers = {rule: partial(Nystrom, 150, rule) for rule in ("uniform", "weighted", "pivoted", "target")}
    solvers |= {f"orthogonal={choice}": partial(RandomFeatures, 150, choice) for choice in (False, True)}
    header("table", *solvers)
    for name in ("flights", "diamonds", "wages", "computers", "health"):
        task = Task.from_table(name, int(3000 * scale), penalty=1e-4)
        chosen = task.query[:, 0] > task.query[:, 0].median()
        query, labels = task.query[chosen], task.query_y[chosen]
        errors = []
        for make in (lambda seed: None, *solvers.values()):
            models = (cs.KernelRidge(task.kernel, task.penalty, make(seed=seed)) for seed in range(5))
            fits = (model.fit(task.x, task.y, task.weights, x_target=query).predict(query) for model in models)
            errors.append(np.mean([float((found - labels).square().mean()) for found in fits]))
        row(name, *(np.array(errors[1:]) / errors[0]))


if __name__ == "__main__":
    run_parts(__doc__, fit, path, stream, centers)
