"""The mean label of the target population, with its standard error."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..intervals import check_coverage
from ..ratios.samples import Sample
from ..state import saved_as
from .calibration import HeldOut, effective_groups, student


@saved_as("TargetMean")
@dataclass(frozen=True, repr=False)
class TargetMean:
    """The doubly robust estimate: the mean prediction on the target, plus the weighted mean held-out residual.

    Attributes:
        value: a float for one output, and else an array with one value for each output or class.
        standard_error: likewise. It is infinite if the overlap is poor, as ``value`` is then an extrapolation.
        freedom: the degrees of freedom behind the standard error.
    """

    value: Any
    standard_error: Any
    freedom: float

    @property
    def known(self) -> bool:
        """Whether the source covers the target, so that the standard error is finite."""
        return bool(np.isfinite(self.standard_error).all())

    def interval(self, coverage: float = 0.9) -> tuple[Any, Any]:
        """The ends of Student's confidence interval.

        Args:
            coverage: the chance that it holds the true mean; default 0.9.
        """
        radius = self.standard_error * student(self.freedom, check_coverage(coverage))
        return self.value - radius, self.value + radius

    def __repr__(self) -> str:
        value, error = (np.array2string(np.asarray(part), precision=4) for part in (self.value, self.standard_error))
        if not self.known:
            return f"TargetMean(unknown, as the source does not cover the target; extrapolation gives {value})"
        return f"TargetMean({value} +- {error})"


def doubly_robust_mean(target: Sample, held: HeldOut, residuals: Tensor, covered: bool) -> TargetMean:
    """From the predictions (m, k) that are the rows of ``target``, and the residuals (h, k) of the held-out rows."""
    if not held.mass.any():
        return TargetMean(target.mean(target.rows).cpu().numpy(), np.full(residuals.shape[1], math.inf), 1.0)
    source = Sample.of(residuals, held.mass, held.groups[held.rows])
    value = target.mean(target.rows) + source.mean(residuals)
    # The errors are the residuals, raised by as much as learning the kernel has flattered them.
    parts = torch.stack([source.variance_of_mean(held.errors), target.variance_of_mean(target.rows)])
    # Welch and Satterthwaite's degrees of freedom, with each sample worth its effective number of groups.
    counts = parts.new_tensor([max(1.0, effective_groups(each.weights, each.codes) - 1) for each in (source, target)])
    freedom = (parts.sum(0).square() / (parts.square() / counts[:, None]).sum(0)).nan_to_num(1).min()
    errors = parts.sum(0).sqrt() if covered else torch.full_like(value, math.inf)
    return TargetMean(value.cpu().numpy(), errors.cpu().numpy(), float(freedom))
