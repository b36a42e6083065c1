"""CPU threads for work that releases the GIL.

torch's threads spin for milliseconds after each of its operations, and take cores from any second pool, be it
Numba's, a BLAS's or Python's. So the work runs on torch's own threads.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from .process import has_torch_threads, on_torch_threads

Task = TypeVar("Task")
Result = TypeVar("Result")

_FLOPS_PER_THREAD = 2e7  # less than this takes no longer than waking a thread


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
    if not has_torch_threads():
        with ThreadPoolExecutor(len(tasks)) as pool:
            return list(pool.map(work, tasks))
    pending = iter(range(len(tasks)))
    results: list[Any] = [None] * len(tasks)
    errors = []

    def take_tasks() -> None:
        try:
            for index in pending:
                results[index] = work(tasks[index])
        except BaseException as error:  # ctypes would print it and go on, an interrupt included
            errors.append(error)

    on_torch_threads(take_tasks)
    if errors:
        raise errors[0]
    return results
