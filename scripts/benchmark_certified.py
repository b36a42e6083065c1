"""The default, certified fit beside the full solve. Name parts to run only those: flights, normal, nystrom.

The kernel is RBF with lengthscale sqrt(d), and the penalty is 1e-6. A distance is the root mean square difference from
the full solve, over the spread of its predictions. Every fit runs in a new process.
"""

import numpy as np
from measure import header, in_new_process, row, scaled_parser, timed
from peers import Task

import torch_covshift as cs

QUERIES, OUTLIERS = 2000, 256


def make_task(name: str, rows: int) -> Task:
    if name != "normal":
        return Task.from_table(name, rows, penalty=1e-6)
    random = np.random.default_rng(0)
    x = random.standard_normal((rows + QUERIES, 8), np.float32)
    y = np.sin(x @ random.normal(size=8) / 8**0.5) + random.normal(0, 0.1, len(x))
    return Task.of(x, y, rows, penalty=1e-6)


def run(name: str, rows: int, solver: cs.solvers.Solver | None) -> tuple[float, str, float | None, list[np.ndarray]]:
    """The seconds of a fit and its predictions, how it went, and the predictions at new, far and outlying rows."""
    task = make_task(name, rows)
    model, query = cs.KernelRidge(task.kernel, task.penalty, solver), task.query[:QUERIES]
    model.fit(task.x[:3000], task.y[:3000])  # loads the compiled code
    seconds, found = timed(lambda: model.fit(task.x, task.y, task.weights).predict(query), budget=0)
    outlying = task.x[task.x.norm(dim=1).topk(OUTLIERS).indices]
    predictions = [part.numpy() for part in (found, model.predict(1.5 * query), model.predict(outlying))]
    return seconds, model.solution.method, model.solution.bound, predictions


def compare(name: str, rows: int, with_full_solve: bool) -> None:
    (seconds, method, bound, found), peak = in_new_process(run, name, rows, None)
    rest = [""] * 5
    if with_full_solve:
        (full_seconds, _, _, expected), full_peak = in_new_process(run, name, rows, cs.solvers.ConjugateGradient())
        distances = [float(np.sqrt(np.mean((a - b) ** 2)) / expected[0].std()) for a, b in zip(found, expected)]
        rest = [full_seconds, full_peak, *distances]
    row(name, rows, method, seconds, peak, bound, *rest)


def nystrom(scale: float) -> None:
    header("solver", "rows", "seconds", "peak GiB")
    for centers in (2000, 8000):
        (seconds, *_), peak = in_new_process(run, "flights", int(200_000 * scale), cs.solvers.Nystrom(centers))
        row(f"Nystrom({centers})", int(200_000 * scale), seconds, peak)


if __name__ == "__main__":
    parser = scaled_parser(__doc__, ["flights", "normal", "nystrom"])
    parser.add_argument("--full-rows", type=int, default=350_000, help="the most rows that also get the full solve")
    parser.add_argument("--most-rows", type=int, default=1_000_000, help="raise it to fit ten million rows too")
    options = parser.parse_args()
    sizes = {"flights": [100_000, 322_000], "normal": [1_000_000, 10_000_000]}
    header(
        "rows of",
        "rows",
        "method",
        "seconds",
        "peak GiB",
        "bound",
        "full solve, seconds",
        "its GiB",
        "distance",
        "far",
        "outlying",
    )
    for part in filter(sizes.get, options.parts):
        for count in (int(size * options.scale) for size in sizes[part]):
            if count <= options.most_rows:
                compare(part, count, count <= options.full_rows)
    if "nystrom" in options.parts:
        nystrom(options.scale)
