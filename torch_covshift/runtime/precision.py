"""Shielding from the caller's mixed-precision settings."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_MATMUL_SETTINGS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


class _WithoutTF32:
    """The settings belong to the process, so only the last thread to leave may restore them."""

    def __init__(self) -> None:
        self._lock, self._inside, self._restore = threading.RLock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            for settings in _MATMUL_SETTINGS:
                if settings.fp32_precision not in ("ieee", "none"):
                    self._restore.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
                    settings.fp32_precision = "ieee"
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._restore.close()


_WITHOUT_TF32 = _WithoutTF32()


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn autocast and TF32 off inside the block or decorated function: their three digits cannot carry a solve."""
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(_WITHOUT_TF32)
        yield
