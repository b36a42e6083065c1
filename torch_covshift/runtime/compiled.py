"""Compilation by Numba. Importing this loads it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit


def compiled(function: Callable[..., None], **options: Any) -> Callable[..., None]:
    """The function compiled on first use, releasing the GIL, and kept on disk."""
    dispatcher = njit(function, nogil=True, **options)
    with suppress(RuntimeError):  # with no folder to write to, each process compiles for itself
        dispatcher.enable_caching()
    return dispatcher
