"""Dense float64 answers in NumPy, with distances by subtraction, that share no code with the library."""

import numpy as np
import torch
from scipy.spatial.distance import cdist


def array(values):
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values, dtype=np.float64)


def distances(x, z, lengthscale=1.0):
    x, z = (array(rows).reshape(len(rows), -1) for rows in (x, z))
    return cdist((x - z[:1]) / array(lengthscale), (z - z[:1]) / array(lengthscale))


def rbf(lengthscale=1.0):
    return lambda x, z: np.exp(-(distances(x, z, lengthscale) ** 2) / 2)


def matern(nu, lengthscale=1.0):
    def kernel(x, z):
        s = np.sqrt(2 * nu) * distances(x, z, lengthscale)
        return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s**2 / 3}[nu] * np.exp(-s)

    return kernel


def polynomial(degree, offset):
    return lambda x, z: (offset + array(x) @ array(z).T) ** degree


def sobolev(x, z):
    x, z = (array(rows).reshape(len(rows), -1) for rows in (x, z))
    return np.minimum(x[:, None], z[None]).prod(-1)


def ridge(kernel, x, y, query, penalty, weights=None, intercept=True):
    """Predictions at ``query`` from the optimality conditions (W K + n penalty I) a + W 1 b = W y, sum(a) = 0."""
    y, n = array(y), len(x)
    w = np.ones(n) if weights is None else array(weights)
    system = np.block([[w[:, None] * kernel(x, x) + n * penalty * np.eye(n), w[:, None]], [np.ones((1, n)), 0]])
    rhs = np.vstack([w[:, None] * y.reshape(n, -1), np.zeros((1, y.size // n))])
    size = n + intercept
    solution = np.linalg.solve(system[:size, :size], rhs[:size])
    return (kernel(query, x) @ solution[:n] + solution[n:].sum(0)).reshape(len(query), *y.shape[1:])


def relative_error(found, expected):
    return np.linalg.norm(array(found) - array(expected)) / np.linalg.norm(array(expected))


def problem(n=300, d=3, outputs=None, device="cpu", dtype=torch.float64, seed=0, queries=50):
    """Rows, noisy labels, uneven weights and shifted queries."""
    random = np.random.default_rng(seed)
    x, query = random.normal(size=(n, d)), random.normal(0.4, 1, size=(queries, d))
    y = np.sin(x @ random.normal(size=(d, outputs or 1)) / np.sqrt(d)) + 0.1 * random.normal(size=(n, outputs or 1))
    parts = x, y if outputs else y[:, 0], np.exp(0.8 * x[:, 0] - 0.32), query
    return tuple(torch.tensor(part, dtype=dtype, device=device) for part in parts)


def variance(kernel, x, query, penalty, weights=None, intercept=True):
    """The posterior variance at ``query`` of a Gaussian process with noise n penalty / w, by ordinary kriging."""
    w = np.ones(len(x)) if weights is None else array(weights)
    damping, x, w = len(x) * penalty, array(x)[w > 0], w[w > 0]
    system = np.block([[kernel(x, x) + np.diag(damping / w), np.ones((len(x), 1))], [np.ones((1, len(x))), 0]])
    columns, size = np.vstack([kernel(x, query), np.ones((1, len(query)))]), len(x) + intercept
    return np.diag(kernel(query, query)) - (columns[:size] * np.linalg.solve(system[:size, :size], columns[:size])).sum(
        0
    )
