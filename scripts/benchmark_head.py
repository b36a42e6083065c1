"""The cost of gradients through RidgeHead, against a forward fit and against GPyTorch.

The loss is the squared error on held-out flights. Its gradient is taken in the features, labels, queries, penalty and
lengthscale. GPyTorch gets a larger preconditioner and a tighter tolerance than its defaults, so that its gradient is
about as accurate as ours. Errors are against a float64 solve to 1e-8. Every row runs in a new process;
GPyTorch's dense one needs about 7 GiB.

The second table is few-shot learning: 256 tasks of 25 rows and 5 outputs, forward and backward, beside the same ridge
head with an intercept in a few lines of plain torch. Both take float32 features and solve in float64.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import tables
import torch
from measure import header, in_new_process, row, timed

import torch_covshift as cs

LENGTHSCALE, PENALTY, QUERIES = 2.0, 1e-4, 1000
GPYTORCH_RANK, GPYTORCH_TOLERANCE = 400, 1e-3


def problem(count, dtype=torch.float32):
    x, y = (torch.tensor(part, dtype=dtype) for part in tables.standardised("flights", count + QUERIES))
    return x[:count].requires_grad_(), y[:count].requires_grad_(), x[count:].requires_grad_(), y[count:]


def forward_fit(count):
    x, y, _, _ = problem(count)
    model = cs.KernelRidge(cs.kernels.RBF(LENGTHSCALE), PENALTY, intercept=False)
    return timed(lambda: model.fit(x, y), budget=6)[0], None


def head_gradient(count, tol=None):
    x, y, query, truth = problem(count, torch.float64 if tol else torch.float32)
    solver = cs.solvers.ConjugateGradient(tol=tol) if tol else None
    head = cs.RidgeHead(cs.kernels.RBF(LENGTHSCALE), PENALTY, solver, intercept=False, learn_penalty=True)

    def step():
        return torch.autograd.grad((head(x, y, query) - truth).square().mean(), [x, y, query, *head.parameters()])

    seconds, gradients = timed(step, budget=0 if tol else 10)
    return seconds, gradients[0].numpy()


def gpytorch_gradient(count, keops, rank=GPYTORCH_RANK, tolerance=GPYTORCH_TOLERANCE):
    import gpytorch

    kernel = (gpytorch.kernels.keops if keops else gpytorch.kernels).RBFKernel().initialize(lengthscale=LENGTHSCALE)
    penalty, settings = torch.tensor(PENALTY, requires_grad=True), gpytorch.settings

    def step(x, y, query, truth):
        coefficients = kernel(x).add_diagonal(len(x) * penalty).solve(y)
        loss = (kernel(query, x) @ coefficients - truth).square().mean()
        return torch.autograd.grad(loss, [x, y, query, penalty, *kernel.parameters()])

    with settings.max_preconditioner_size(rank), settings.cg_tolerance(tolerance), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(*problem(1000))  # KeOps compiles here
        data, start = problem(count), time.perf_counter()
        gradients = step(*data)
    return time.perf_counter() - start, gradients[0].numpy()


def large_table(options):
    count = 2000 if options.quick else 20_000
    jobs = {
        "KernelRidge.fit": (forward_fit, count),
        "RidgeHead, forward and backward": (head_gradient, count),
        "GPyTorch, dense": (gpytorch_gradient, count, False),
    } | ({"GPyTorch, KeOps": (gpytorch_gradient, count, True)} if options.keops else {})
    _, exact = head_gradient(count, tol=1e-8)
    header(f"n = {count:,}", "seconds", "in forward fits", "peak GiB", "error of the feature gradient")
    unit = None
    for name, job in jobs.items():
        (seconds, gradient), peak = in_new_process(*job)
        unit = unit or seconds
        error = "" if gradient is None else float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact))
        row(name, seconds, seconds / unit, peak, error)


def plain_head(x, y, query, log_lengthscale):
    x, y, query = x.double(), y.double(), query.double()

    def kernel(a, b):
        if log_lengthscale is None:
            return a @ b.mT
        return (torch.cdist(a, b).square() * (-0.5 * (-2 * log_lengthscale).exp())).exp()

    matrix = kernel(x, x) + x.shape[1] * PENALTY * torch.eye(x.shape[1], dtype=x.dtype)
    fits = torch.linalg.solve(matrix, torch.cat([y, torch.ones_like(y[..., :1])], 2))
    bias = fits[..., :-1].sum(1, keepdim=True) / fits[..., -1:].sum(1, keepdim=True)
    return (kernel(query, x) @ (fits[..., :-1] - fits[..., -1:] * bias) + bias).float()


def few_shot(kernel, width, queries, tasks=256, rows=25, outputs=5):
    """The milliseconds of our head and of the plain one, and the gap between their gradients."""
    generator = torch.Generator().manual_seed(0)
    x, query = (torch.randn(tasks, count, width, generator=generator).requires_grad_() for count in (rows, queries))
    y = torch.eye(outputs).repeat(tasks, rows // outputs, 1)
    head = cs.RidgeHead(kernel, PENALTY)

    def step(predict):
        return torch.autograd.grad(predict(x, y, query).square().sum(), [x, query, *head.parameters()])[0]

    heads = head, partial(plain_head, log_lengthscale=next(head.parameters(), None))
    (ours, found), (plain, expected) = (timed(partial(step, predict), 1.0, 30) for predict in heads)
    return 1e3 * ours, 1e3 * plain, float((found - expected).norm() / expected.norm())


def few_shot_table():
    header("few-shot kernel", "features", "queries", "RidgeHead, ms", "plain torch, ms", "ratio", "gradient gap")
    for width, queries in ((4, 25), (16, 25), (64, 75)):
        for name, kernel in {"RBF": cs.kernels.RBF(width**0.5), "linear": cs.kernels.Linear()}.items():
            ours, plain, gap = few_shot(kernel, width, queries)
            row(name, width, queries, ours, plain, ours / plain, gap)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2,000 rows, to check that it runs")
    parser.add_argument("--keops", action="store_true", help="also time GPyTorch's KeOps kernel, which takes minutes")
    parser.add_argument("--few-shot", action="store_true", help="only the second table")
    options = parser.parse_args()
    if not options.few_shot:
        large_table(options)
    few_shot_table()


if __name__ == "__main__":
    main()
