"""When float32 is enough. Each rule only says what to try first: residuals and probes then judge the result."""

import torch
from torch import Tensor

from ..operators import build_operator
from .probes import Probes
from .problem import Solution

FLOAT32_PREDICTION_ERROR = 1e-4  # a tenth of the promised 1e-3, which the solve's own error must share

_ENTRY_ERROR = 1e-7  # of a float32 kernel entry, relative to k(x, x)
_SAFE_LEVELS = (1e-20, 1e20)  # of w k(x, x): squares and sums then stay within float32's range of 1e-38 to 1e38
_ROUNDINGS_IN_DAMPING = 30  # each round of refinement then gains a factor of about this
_FEATURE_NOISE = 1.5e-4  # above this, rounds of refinement cost more than working in float64
_REFINEMENT_NOISE = 1e-3  # a round then still gains a factor of some hundreds
_REFINEMENT_BIAS = 3e-3  # of the damping: the same for the squares of the rounding, which do not average out
_PRECONDITIONER_NOISE = 0.3  # of the damping: more would raise the condition number by over a third
_VARIANCE_NOISE = 0.02  # of the damping, on the noisiest feature: a variance has but a small part of its size there
_GRADIENT_ROUNDING = 1e-5  # a gradient that is a single number can be 30 times as far off, and must be within 1e-3
_LEAST_PATCH_NOISE = 3e-4  # of k(x, x): whitening raises the errors of entries to about a hundredth of this
_LEAST_VARIANCE = 1e-4  # of k(z, z): it is what is left of terms of that size, each with an entry's error


def single_if(enough: bool | Tensor) -> torch.dtype:
    return torch.float32 if enough else torch.float64


def product_dtype(count: int, level: float, damping: float) -> torch.dtype:
    """For products with S K S, where ``level`` is the mean of w k(x, x).

    Independent errors in its entries make a matrix of norm about their size times sqrt(n), which the damping must hide.
    """
    rounding = _ENTRY_ERROR * level * count**0.5
    return single_if(damping >= _ROUNDINGS_IN_DAMPING * rounding and _SAFE_LEVELS[0] < level < _SAFE_LEVELS[1])


def preconditioner_dtype(count: int, level: float, damping: float) -> torch.dtype:
    """For a low-rank factor of S K S. The Woodbury identity cancels terms of its trace over the damping."""
    return single_if(damping >= _ENTRY_ERROR * level * count)


def patch_dtype(diagonal: Tensor, noise: Tensor) -> torch.dtype:
    """For a dense block of the kernel less its low-rank part, given k(x, x) and the noise variance at its rows."""
    return single_if((noise > _LEAST_PATCH_NOISE * diagonal).all())


def feature_dtypes(noise: Tensor, count: int) -> tuple[torch.dtype, torch.dtype]:
    """For the products of a system over features, and for its preconditioner, given `Design.noise` (m,)."""
    return single_if(noise.sum() / count < _FEATURE_NOISE**2), single_if(noise.max() < _PRECONDITIONER_NOISE)


def refinement_dtype(noise: Tensor, count: int) -> torch.dtype:
    """For the products of one round of refinement, which starts from a float64 residual."""
    return single_if((noise.sum() / count < _REFINEMENT_NOISE**2) & (noise.max() < _REFINEMENT_BIAS))


def sums_suit_float32(sums: Tensor) -> bool:
    """Whether sums (m, k) that were taken in float32 show that their terms neither overflowed nor vanished."""
    largest = sums.abs().amax(0)
    return bool((largest.isfinite() & (largest > _SAFE_LEVELS[0])).all())


def gradient_dtype(diagonal: Tensor, damping: float) -> torch.dtype:
    """For the products that `RidgeHead` differentiates, given the ``diagonal`` (n,) of S K S.

    Their rounding acts as a change in the matrix, which the adjoint solve divides by the damping.
    """
    return single_if(_ENTRY_ERROR * diagonal.norm() < _GRADIENT_ROUNDING * damping)


def variance_factor_dtype(count: int, level: float, damping: float) -> torch.dtype:
    """For the factor behind variances. Their first guess rests on it, so it needs more than a preconditioner."""
    return torch.promote_types(
        product_dtype(count, level, damping), preconditioner_dtype(count, level, damping / _ROUNDINGS_IN_DAMPING)
    )


def variance_dtype(variances: Tensor, priors: Tensor) -> torch.dtype:
    """For the products behind variances of about this size, at rows where k(z, z) is ``priors``."""
    return single_if((variances >= _LEAST_VARIANCE * priors).all())


def variance_feature_dtype(noise: Tensor) -> torch.dtype:
    """For the features' matrix behind variances, given `Design.noise` (m,), which acts as so much more damping."""
    return single_if(noise.max() < _VARIANCE_NOISE)


def sum_dtype(
    priors: Tensor, coefficients: Tensor, size: Tensor, share: float = FLOAT32_PREDICTION_ERROR
) -> torch.dtype:
    """For k(z, x) @ coefficients (n, c), if rounding may be a ``share`` of ``size``. ``priors`` (n,) is k(x, x)."""
    rounding = _ENTRY_ERROR * (priors[:, None] * coefficients).norm(dim=0) / 3  # entries average a third of k(x, x)
    return single_if((rounding <= share * size).all())


def prediction_dtype(solution: Solution, probes: Probes) -> torch.dtype:
    """For evaluating a fit. Large coefficients of opposite signs can cancel more digits than float32 has."""
    exact, rounded = (
        build_operator(solution.kernel, probes.points, solution.centers, dtype).multiply(
            solution.coefficients.flatten(1)
        )
        for dtype in (torch.float64, torch.float32)
    )
    error = probes.relative_error(exact, rounded - exact)
    return single_if(rounded.isfinite().all() & (error <= FLOAT32_PREDICTION_ERROR).all())


def label_dtype(labels: Tensor) -> torch.dtype:
    """The narrowest dtype in which to return predictions of float64 ``labels`` (n, k).

    It is float64 where float32 would round away the differences between them, as with prices near 412,345.67.
    """
    span = labels.amax(0) - labels.amin(0)
    lost = (labels.float() - labels).abs().amax(0) > FLOAT32_PREDICTION_ERROR * span
    return single_if(~(lost & (span > 0)).any())


def most_float32_monomial_condition(count: int) -> float:
    """An exact fit must also hold far from the probes, where nearly dependent monomials no longer cancel.

    Rounding grows by the condition number, so 1,000 leaves 1e-4. That number is a sum over the ``count`` features, in
    which each of a well-posed fit adds a few units.
    """
    return 1000 + 20 * count
