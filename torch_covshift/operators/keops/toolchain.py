"""Loads pykeops and runs its reductions, quietly and safely beside other threads and processes."""

import os
import shutil
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from ...runtime.process import captured_output, exit_handlers_locked, keops_folder

_compiled: set[tuple[Any, ...]] = set()


@cache
def lazy_tensor() -> Any:
    """The class ``pykeops.torch.LazyTensor``."""
    with exit_handlers_locked(_file_lock()), _building():  # KeOps rewrites its index files at exit
        from pykeops.torch import LazyTensor
    return LazyTensor


def column_sums(terms: Any, compensated: bool = False) -> Any:
    """The reduction sum_j terms_ij, not yet run, with correctly rounded arithmetic.

    Blocks of terms are added in float64. If ``compensated``, Kahan's scheme stays in the terms' dtype, and rounds less.
    Chunk mode is off: on a GPU it reads wide variables in pieces, and overwrites the formula's other parameters.
    """
    scheme = {"sum_scheme": "kahan_scheme"} if compensated else {"dtype_acc": "float64"}
    return terms.sum_reduction(terms.nbatchdims + 1, call=False, use_fast_math=False, enable_chunks=False, **scheme)


def sum_over_columns(terms: Any, device: torch.device, compensated: bool) -> Tensor:
    """Run `column_sums` on the device."""
    reduction = column_sums(terms, compensated)
    key = (reduction.formula, terms.nbatchdims, terms.dtype, device, compensated)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # KeOps runs on the default stream, whichever is current
    with (
        _thread_lock(os.getpid()),
        nullcontext() if key in _compiled else _building(),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.device("cpu"),  # KeOps reads back a tensor that it makes on the default device
    ):
        sums = reduction(backend="GPU" if device.type == "cuda" else "CPU")
    _compiled.add(key)
    return sums


def finds_cuda() -> bool:
    """Whether KeOps found the CUDA libraries. Without them it settles for the CPU, and says so only in print."""
    lazy_tensor()
    from pykeops.config import gpu_available

    return gpu_available


def missing_part(device: torch.device) -> str | None:
    """What KeOps lacks to compile for the device, if that can be told without trying, and how to get it."""
    if device.type not in ("cpu", "cuda"):
        return "it runs only on the CPU and on CUDA devices"
    if find_spec("pykeops") is None:
        return "pykeops is not installed (pip install pykeops; there is none for Windows)"
    if not any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "g++", "clang++")):
        return "there is no C++ compiler (install g++, or name one in CXX)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are missing (install python3-dev)"
    return None


@contextmanager
def _building() -> Iterator[None]:
    """KeOps has no lock on its cache, and prints the compiler's errors instead of raising them."""
    with _file_lock(), captured_output() as log:
        try:
            yield
        except Exception as error:  # a failed build surfaces as whatever trips over its missing output
            complaints = [line.strip() for line in log.getvalue().splitlines() if "error:" in line or "cannot" in line]
            raise RuntimeError(f"KeOps could not compile: {complaints[0] if complaints else error}") from error


@cache
def _thread_lock(process: int) -> threading.Lock:
    """A compiled formula keeps the arguments of its current call in itself."""
    return threading.Lock()


def _file_lock() -> FileLock:
    return FileLock(keops_folder() / "torch_covshift.lock")
