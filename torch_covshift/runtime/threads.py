"""CPU threads for work that releases the GIL.

torch's threads spin for milliseconds after each of its operations, and take cores from any second pool, be it
Numba's, a BLAS's or Python's. So the work runs on torch's own threads.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
Result = TypeVar("Result")

_FLOPS_PER_THREAD = 2e7  # less than this takes no longer than waking a thread
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_TORCH = ctypes.CDLL(torch._C.__file__)
_OPENMP_PARALLEL = getattr(_TORCH, "GOMP_parallel", None)  # absent on Windows

if _OPENMP_PARALLEL and hasattr(_TORCH, "omp_pause_resource_all"):
    # A forked child would wait for ever on OpenMP's idle threads, which it does not inherit. They restart on demand.
    os.register_at_fork(before=lambda: _TORCH.omp_pause_resource_all(1))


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
    """``[work(task) for task in tasks]``, one thread each. Overflow is silent, as in torch: callers check results."""
    work = np.errstate(all="ignore")(work)
    if len(tasks) == 1:
        return [work(tasks[0])]
    if _OPENMP_PARALLEL is None:
        with ThreadPoolExecutor(len(tasks)) as pool:
            return list(pool.map(work, tasks))
    pending, results, errors = iter(range(len(tasks))), list[Any]([None] * len(tasks)), []

    def take_tasks(_: object) -> None:
        try:
            for index in pending:
                results[index] = work(tasks[index])
        except BaseException as error:  # ctypes would print it and go on, an interrupt included
            errors.append(error)

    _OPENMP_PARALLEL(_CALLBACK(take_tasks), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return results
