"""Lets `as_kernel` take GPyTorch's kernels, without importing GPyTorch before the user has."""

import sys
from typing import Any

from .base import ADAPTERS


def _from_gpytorch(kernel: Any) -> Any:
    if "gpytorch" in sys.modules and isinstance(kernel, sys.modules["gpytorch"].kernels.Kernel):
        from .borrowed import borrow

        return borrow(kernel)
    return kernel


ADAPTERS.append(_from_gpytorch)
