"""CPU threads for work that releases the GIL.

Plain threads, unlike Numba's or a BLAS's, survive a fork and do not spin against torch's own while idle.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
Result = TypeVar("Result")

_FLOPS_PER_THREAD = 2e7  # less than this takes no longer than waking a thread


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torch_covshift")


@cache
def _blas_lock(process: int) -> threading.RLock:
    return threading.RLock()


@cache
def _blas_libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # its BLAS must be loaded to be found

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep NumPy's and SciPy's BLAS on the calling thread."""
    with _blas_lock(os.getpid()), _blas_libraries().limit(limits=1):
        yield


def thread_count(flops: float) -> int:
    """How many of ``torch.get_num_threads()`` a job of this size can use."""
    return max(1, min(torch.get_num_threads(), int(flops / _FLOPS_PER_THREAD)))


def split(length: int, parts: int) -> list[slice]:
    return [slice(length * part // parts, length * (part + 1) // parts) for part in range(parts)]


def in_parallel(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """``[work(task) for task in tasks]``, one thread each."""
    others = [_pool(os.getpid()).submit(work, task) for task in tasks[1:]]
    return [work(tasks[0]), *(other.result() for other in others)]
