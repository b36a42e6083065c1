"""Solves with the covariance of Brownian motion, min(x_i, x_j), in linear time. Importing this loads Numba.

The matrix has a tridiagonal inverse, but that divides by the gaps between points and so fails on near ties. A
Kalman filter and smoother do the same elimination with no such division and no cancellation.
"""

import numpy as np

from ..runtime.compiled import compiled


def _smooth(gaps: np.ndarray, weights: np.ndarray, y: np.ndarray, dampings: np.ndarray, alpha: np.ndarray,
            slack: np.ndarray) -> None:  # fmt: skip
    """Set alpha (n, k, p) to (K + damping W^-1)^-1 y, and slack (n, p) to 1 less each row's leverage."""
    count, outputs, paths = alpha.shape
    variance, mean = np.zeros(paths), np.zeros((outputs, paths))
    for i in range(count):
        for p in range(paths):
            slack[i, p] = variance[p] + gaps[i]  # kept for the way back
            variance[p] = slack[i, p] * dampings[p] / (weights[i] * slack[i, p] + dampings[p])
        for k in range(outputs):
            for p in range(paths):
                alpha[i, k, p] = (y[i, k] - mean[k, p]) * weights[i] / (weights[i] * slack[i, p] + dampings[p])
                mean[k, p] += slack[i, p] * alpha[i, k, p]
    later, information, gain = np.zeros((outputs, paths)), np.zeros(paths), np.zeros(paths)
    for i in range(count - 1, -1, -1):
        for p in range(paths):
            prior, inverse = slack[i, p], 1 / (weights[i] * slack[i, p] + dampings[p])
            gain[p], kept = weights[i] * prior * inverse, dampings[p] * inverse
            slack[i, p] = kept * (1 + gain[p] * prior * information[p])
            information[p] = weights[i] * inverse + kept * kept * information[p]
        for k in range(outputs):
            for p in range(paths):
                alpha[i, k, p] -= gain[p] * later[k, p]
                later[k, p] += alpha[i, k, p]


def _filter(gaps: np.ndarray, weights: np.ndarray, dampings: np.ndarray, variances: np.ndarray) -> None:
    """From ``variances[0]``, set each later row of variances (n + 1, p) to the variance at a point given all so far."""
    for i in range(len(gaps)):
        for p in range(len(dampings)):
            variances[i + 1, p] = 1 / (1 / (variances[i, p] + gaps[i]) + weights[i] / dampings[p])


smooth = compiled(_smooth, error_model="numpy")
filter_variances = compiled(_filter, error_model="numpy")
