"""Shielding from the caller's mixed-precision settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_MATMUL_SETTINGS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn autocast and TF32 off inside the block or decorated function: their three digits cannot carry a solve."""
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        for settings in _MATMUL_SETTINGS:
            if settings.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
                settings.fp32_precision = "ieee"
        yield
