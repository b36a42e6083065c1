"""Every solver, shape and interface beside a peer, on tables that nothing was tuned to.

Name parts to run only those: small, medium, large, linear, calls. The other features have benchmarks of their own.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import peers
import torch
from measure import header, row, timed
from peers import Task
from sklearn import kernel_approximation, kernel_ridge, linear_model
from tables import standardised

import torch_covshift as cs
from torch_covshift.interop.sklearn import KernelRidge as ScikitInterface

VARIANTS = {
    "d = 2": {"width": 2},
    "d = 20": {},
    "d = 768": {"width": 768},
    "100 outputs": {"outputs": 100},
    "float64": {"dtype": torch.float64},
    "Matern 1/2": {"nu": 0.5},
    "short lengthscale": {"reach": 0.2},
    "heavy weights": {"tilt": 3.0},
}
LARGE_CASES = ("d = 2", "d = 20", "d = 768", "100 outputs", "float64")

clock = time.perf_counter


def make_task(rows: int, width: int = 20, outputs: int = 1, **options) -> Task:
    """Rows of a real table, embedded by a fixed random layer, as an encoder would, to reach any width."""
    x, y = standardised("health" if rows <= 20_000 else "census", rows + min(rows, 2000))
    random = np.random.default_rng(0)
    x = np.tanh(x @ random.normal(size=(x.shape[1], width)) / x.shape[1] ** 0.5 + random.normal(size=width))
    x = (x - x.mean(0)) / x.std(0)
    y = y if outputs == 1 else y[:, None] + np.sin(x @ random.normal(size=(width, outputs)) / width**0.5)
    return Task.of(x, y, rows, **options)


def compare(case: str, ours: Callable, peer_name: str, peer: Callable, error: Callable = lambda _: "") -> None:
    ours()
    (seconds, found), (base, theirs) = (timed(job, 0.5, 30, clock) for job in (ours, peer))
    row(case, peer_name, 1e3 * seconds, 1e3 * base, base / seconds, error(found), error(theirs))


def compare_fits(case: str, task: Task, ours: Callable, peer_name: str, peer: Callable) -> None:
    compare(case, partial(ours, task), peer_name, partial(peer, task), lambda result: task.error(result[1]))


def small() -> None:
    for case, options in VARIANTS.items():
        compare_fits(f"200 rows, {case}", make_task(200, **options), peers.ours, "KernelRidge", peers.scikit_learn)
    task = make_task(200)
    arrays = [part.numpy() for part in (task.x, task.y, task.weights, task.query)]
    frames = [pd.DataFrame(part) if part.ndim == 2 else pd.Series(part) for part in arrays]
    ours = cs.KernelRidge(task.kernel, task.penalty, intercept=False)
    wrapped = ScikitInterface(kernel=task.kernel, alpha=task.damping, fit_intercept=False)
    peer = kernel_ridge.KernelRidge(task.damping, kernel="rbf", gamma=0.5 / task.lengthscale**2)
    for case, model, data in (("NumPy", ours, arrays), ("DataFrame", ours, frames), ("scikit-learn", wrapped, arrays)):
        runs = [partial(fit_and_predict, each, *data) for each in (model, peer)]
        compare(f"200 rows, {case} interface", runs[0], "KernelRidge", runs[1], task.error)


def fit_and_predict(model, x, y, weights, query):
    return model.fit(x, y, weights).predict(query)


def medium() -> None:
    peers.rlaopt_pcg(make_task(500), rank=20)  # imports
    for case, options in VARIANTS.items():
        peer = partial(peers.rlaopt_pcg, rank=40 if case == "d = 2" else 200)  # it fails past the matrix's own rank
        compare_fits(f"20,000 rows, {case}", make_task(20_000, **options), peers.ours, "rlaopt", peer)


def large() -> None:
    for case in LARGE_CASES:
        task = make_task(200_000, **VARIANTS[case])
        for solver, kind in ((cs.solvers.Nystrom(1000), "Nystroem"), (cs.solvers.RandomFeatures(1000), "RBFSampler")):
            ours = partial(peers.ours, solver=solver, intercept=True)
            peer = partial(peers.scikit_learn_features, kind=kind, size=1000)
            compare_fits(f"200,000 rows, {case}", task, ours, f"{kind} + Ridge", peer)


def linear() -> None:
    for case in LARGE_CASES:
        task = make_task(200_000, **VARIANTS[case])
        data = [part.numpy() for part in (task.x, task.y, task.weights, task.query)]
        models = cs.KernelRidge(cs.kernels.Linear(), task.penalty), linear_model.Ridge(task.damping)
        runs = [partial(fit_and_predict, model, *data) for model in models]
        compare(f"200,000 rows, {case}, linear", runs[0], "Ridge", runs[1], task.error)


def calls() -> None:
    task = make_task(20_000)
    x, gamma = task.x.numpy(), 0.5 / task.lengthscale**2
    model = cs.KernelRidge(task.kernel, task.penalty).fit(task.x, task.y)
    peer = kernel_ridge.KernelRidge(kernel="rbf", gamma=gamma).fit(x[:9], x[:9, 0])
    peer.X_fit_, peer.dual_coef_ = x, model.coefficients.float().numpy()
    for count in (1, 2000):
        runs = [partial(each.predict, x[:count]) for each in (model, peer)]
        compare(f"predict {count:,} from 20,000 rows", runs[0], "KernelRidge", runs[1])
    for kind, name in ((cs.features.Nystrom, "Nystroem"), (cs.features.RandomFourier, "RBFSampler")):
        maps = kind(task.kernel, 1000), getattr(kernel_approximation, name)(gamma=gamma, n_components=1000)
        runs = [lambda each=each: each.fit(x).transform(x) for each in maps]
        compare("1,000 features of 20,000 rows", runs[0], name, runs[1])
    first_fits = (
        "import torch_covshift as cs; model = cs.KernelRidge(cs.kernels.RBF())",
        "from sklearn.kernel_ridge import KernelRidge; model = KernelRidge(kernel='rbf')",
    )
    for rows in (200, 3000):
        ours, theirs = (min(first_call(setup, rows) for _ in range(3)) for setup in first_fits)
        row(f"import and first fit, {rows:,} rows", "KernelRidge", 1e3 * ours, 1e3 * theirs, theirs / ours, "", "")


def first_call(setup: str, rows: int) -> float:
    """Seconds after importing torch, in a new process."""
    code = (
        f"import time, torch; x = torch.rand({rows}, 8).numpy(); start = time.{clock.__name__}(); {setup}; "
        f"model.fit(x, x[:, 0]).predict(x); print(time.{clock.__name__}() - start)"
    )
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (small, medium, large, linear, calls)}
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else clock
    header("case", "peer", "ours, ms", "peer, ms", "ratio", "our error", "peer's error")
    for name in options.parts:
        parts[name]()
