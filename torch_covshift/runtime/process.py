"""Every call that changes the whole process, or reaches a private part of torch, Numba, OpenMP, the BLAS or KeOps.

These are what an upgrade of a dependency is most likely to break. docs/process.md tells users their effects.
"""

import atexit
import ctypes
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.nn.utils.stateless import _reparametrize_module

# torch's private state


def keeps_graph() -> bool:
    """Inside a backward pass: whether the caller asked for ``retain_graph``, so that it may run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_traced() -> bool:
    """Whether ``torch.compile`` or a ``torch.func`` transform is running, so that code must not branch on values."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def forward_mode() -> Any:
    """A block with forward derivatives on. torch turns them off in a ``jvp`` rule, and a second one would then be 0."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def break_graph(reason: str) -> None:
    """End the graph that ``torch.compile`` is tracing. With ``fullgraph=True``, it fails and gives the reason."""
    torch._dynamo.graph_break(msg=reason)


def run_with(
    module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], job: Callable[[], torch.Tensor]
) -> torch.Tensor:
    """The result of ``job``, during which the module holds these tensors in place of those with the same names."""
    # What torch.func.functional_call does, but for any job. A module made to wrap the job could not be compiled.
    with _reparametrize_module(module, dict(tensors), tie_weights=True):
        return job()


# torch's global generators


@contextmanager
def seeded_generator(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the device's global generator for the block, and then restore it. Dropout has no generator of its own."""
    on_card = device.type == "cuda"
    with torch.random.fork_rng([device] if on_card else []):
        (torch.cuda.default_generators[device.index] if on_card else torch.default_generator).manual_seed(seed)
        yield


# Numba

WITHOUT_REFERENCE_COUNTS = {"_nrt": False}  # an option of njit, for loops that allocate nothing


# OpenMP, as loaded by torch

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_SOFT_PAUSE = 1  # omp_pause_soft in the OpenMP standard


@cache
def _openmp(name: str) -> Any:
    """A function of torch's OpenMP runtime, or None where it has none of that name, as on Windows."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def has_torch_threads() -> bool:
    """Whether `on_torch_threads` can be used."""
    return _openmp("GOMP_parallel") is not None


def on_torch_threads(work: Callable[[], None]) -> None:
    """Call ``work``, which must not raise, once on each of torch's threads, and wait for them all."""
    allow_forks()
    _openmp("GOMP_parallel")(_CALLBACK(lambda _: work()), None, torch.get_num_threads(), 0)


@cache
def allow_forks() -> None:
    """From now on, stop OpenMP's idle threads before each fork. They restart on demand.

    A forked child does not inherit those threads, and would wait for them for ever.
    """
    if has_torch_threads() and (pause := _openmp("omp_pause_resource_all")):
        os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))


# The BLAS of NumPy and SciPy


def serial_blas() -> AbstractContextManager[None]:
    """Keep NumPy's and SciPy's BLAS on the calling thread."""
    return blas_threads(1)


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Give NumPy's and SciPy's BLAS so many threads. The limit holds for every thread until the block ends."""
    with _blas_lock(os.getpid()), _blas_libraries().limit(limits=count):
        yield


@cache
def _blas_lock(process: int) -> threading.RLock:
    """One for each process, because a forked child may inherit a lock that is held."""
    return threading.RLock()


@cache
def _blas_libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # its BLAS must be loaded to be found

    return ThreadpoolController().select(user_api="blas")


# TF32 and bfloat16 inside float32 products


class _Ieee:
    """Makes float32 products round as float32. The switches are global, so the last thread to leave restores them.

    torch has two sets of them. The new ones form a tree, in which a switch that is "none" follows its parent. The
    old ones, such as ``allow_tf32``, raise when they are read unless they agree with the new ones.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._inside = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        backends: Any = torch.backends
        with self._lock:
            # Parents first: a switch that is still on after that has a value of its own, and does not only follow.
            self._turn_off(backends, backends.cudnn, backends.mkldnn.conv, backends.mkldnn.rnn)
            self._turn_off_matmul(backends)
            self._turn_off_cudnn(backends.cudnn)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._restore.close()

    def _turn_off(self, *switches: Any) -> bool:
        """Returns whether any of the new switches was on."""
        changed = False
        for switch in switches:
            if switch.fp32_precision not in ("ieee", "none"):
                self._restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
                changed = True
        return changed

    def _turn_off_matmul(self, backends: Any) -> None:
        switches = backends.cuda.matmul, backends.mkldnn.matmul
        if self._turn_off(*switches) and (old := torch.get_float32_matmul_precision()) != "highest":
            for switch, parent in zip(switches, (backends.cudnn, backends.mkldnn)):  # the old setter writes to both
                own = "none" if switch.fp32_precision == parent.fp32_precision else switch.fp32_precision
                self._restore.callback(setattr, switch, "fp32_precision", own)
            self._restore.callback(torch.set_float32_matmul_precision, old)
            torch.set_float32_matmul_precision("highest")

    def _turn_off_cudnn(self, cudnn: Any) -> None:
        with suppress(RuntimeError):  # the caller has used the new switches, so the old one is unreadable already
            if cudnn.allow_tf32:
                self._restore.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        self._turn_off(cudnn.conv, cudnn.rnn)


IEEE_FLOAT32 = _Ieee()


# KeOps


@cache
def keops_folder() -> Path:
    """The cache folder of KeOps, or one for this process alone if that cannot be written to."""
    folder = Path(os.environ.get("KEOPS_CACHE_FOLDER") or os.path.expanduser(f"~/.cache/keops{version('keopscore')}"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="keops"))
        os.environ["KEOPS_CACHE_FOLDER"] = str(folder)
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextmanager
def exit_handlers_locked(lock: Any) -> Iterator[None]:
    """Exit handlers that the block registers will run while ``lock`` is held. They run from last to first."""
    atexit.register(lock.release)
    try:
        yield
    finally:
        atexit.register(lock.acquire)


def captured_output() -> redirect_stdout[io.StringIO]:
    """A block in which whatever any thread prints goes to the buffer that it gives."""
    return redirect_stdout(io.StringIO())
