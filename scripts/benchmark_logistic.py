"""KernelLogistic beside scikit-learn's Nystroem + LogisticRegression, on whether a flight arrives late.

Both get the same float32 rows, centres, kernel and penalty, so they minimise one objective. The first row is our
default fit. The other two are at equal log loss: each library runs at the loosest of one series of tolerances that
brings its held-out log loss within 0.1% of that fit's. Every row runs in a new process; scikit-learn's needs about 4
GiB.
"""

import time

import numpy as np
import tables
from measure import header, in_new_process, row, scaled_parser
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import torch_covshift as cs

ROWS, CENTERS, HELD_OUT = 200_000, 2000, 50_000
LENGTHSCALE, PENALTY = 2.83, 1e-6
LATE_MINUTES = {2: [15], 3: [0, 30]}  # of arrival delay, where the classes are cut
EQUAL_LOSS = 1.001
TOLERANCES = [0.3, 0.1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6]


def problem(count, classes):
    """Rows and labels to fit, and others to score."""
    x, delay = tables.standardised("flights", count + HELD_OUT)
    minutes = tables.table("flights").arrival_delay
    cuts = np.quantile(delay, [(minutes <= cut).mean() for cut in LATE_MINUTES[classes]])
    x, y = x.astype(np.float32), np.digitize(delay, cuts)
    return x[:count], y[:count], x[count:], y[count:]


def ours(count, centers, classes, loss_to_reach):
    x, y, query, truth = problem(count, classes)
    kernel = cs.kernels.RBF(LENGTHSCALE)
    warm_up = cs.KernelLogistic(kernel, PENALTY, cs.solvers.Nystrom(centers // 4, method="cg", tol=0.1))
    warm_up.fit(x, y)  # compiles the kernel's loops
    for options in [{"tol": tol} for tol in TOLERANCES] if loss_to_reach else [{}]:
        start = time.perf_counter()
        model = cs.KernelLogistic(kernel, PENALTY, cs.solvers.Nystrom(centers=x[:centers], **options)).fit(x, y)
        seconds = time.perf_counter() - start
        if (loss := log_loss(truth, model.predict_proba(query))) <= (loss_to_reach or np.inf):
            break
    return seconds, model.solver.tol, model.solution.iterations, loss


def scikit_learn(count, centers, classes, loss_to_reach):
    x, y, query, truth = problem(count, classes)
    start = time.perf_counter()
    mapping = Nystroem(gamma=0.5 / LENGTHSCALE**2, n_components=centers, random_state=0).fit(x[:centers])
    features = mapping.transform(x)
    mapping_seconds = time.perf_counter() - start
    held_out = mapping.transform(query)
    for tol in TOLERANCES:
        start = time.perf_counter()
        model = LogisticRegression(C=1 / (2 * count * PENALTY), tol=tol, max_iter=5000).fit(features, y)
        seconds = mapping_seconds + time.perf_counter() - start
        if (loss := log_loss(truth, model.predict_proba(held_out))) <= loss_to_reach:
            break
    return seconds, tol, int(model.n_iter_[0]), loss


def main():
    parser = scaled_parser(__doc__)
    parser.add_argument("--classes", type=int, default=2, choices=LATE_MINUTES)
    options = parser.parse_args()
    sizes = round(ROWS * options.scale), round(CENTERS * options.scale), options.classes
    header(f"{sizes[0]:,} rows, {sizes[1]:,} centres", "seconds", "tol", "steps", "log loss", "peak GiB")
    loss_to_reach = None
    for name, job in {"KernelLogistic, default": ours, "KernelLogistic": ours, "scikit-learn": scikit_learn}.items():
        (*figures, loss), peak = in_new_process(job, *sizes, loss_to_reach)
        loss_to_reach = loss_to_reach or EQUAL_LOSS * loss
        row(name, *figures, f"{loss:.5f}", peak)


if __name__ == "__main__":
    main()
