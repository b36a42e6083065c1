"""Shielding from the caller's mixed-precision settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .process import IEEE_FLOAT32, allow_forks


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn autocast and TF32 off inside the block or decorated function: their three digits cannot carry a solve."""
    if torch.compiler.is_exporting():  # a program records no settings, and what is exported works in float64
        yield
        return
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(IEEE_FLOAT32)
        if not torch.compiler.is_compiling():
            allow_forks()  # every fit and prediction passes here, and may start torch's threads
        yield
