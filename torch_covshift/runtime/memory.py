"""How much memory there is, and what to do when it runs out."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

FEWEST_HUGE_PAGE_VALUES = 2**20  # NumPy asks for huge pages from 4 MiB
_LITTLE = 2**24  # bytes: asking the system would take longer than a job this small
_MEMBERSHIP = Path("/proc/self/cgroup")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


class _Files(NamedTuple):
    """Where a version of Linux's control groups, by which containers and Slurm limit memory, keeps its numbers."""

    folder: str
    limit: str
    usage: str
    cached: tuple[str, ...]  # the lines of memory.stat that count cached files, which give way to a program


_BY_CONTROLLER = {
    "": _Files("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Files(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def free_bytes(device: torch.device) -> int:
    """What can still be allocated on ``device``, within the limits set for this process, its container or its job."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = min(
            free + torch.cuda.memory_reserved(device), torch.cuda.get_per_process_memory_fraction(device) * total
        )
        return int(allowed) - torch.cuda.memory_allocated(device)
    return min([int(psutil.virtual_memory().available), *(_room(*group) for group in _limiting_groups())])


def large_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """``torch.empty`` in float32 or float64. On a CPU it is NumPy's, which asks for huge pages and so fills faster."""
    if device.type != "cpu" or math.prod(shape) < FEWEST_HUGE_PAGE_VALUES:
        return torch.empty(*shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, f"f{dtype.itemsize}"))


def require_memory(needed: float, device: torch.device, job: str, alternative: str) -> None:
    """Refuse a job that needs more bytes than are free."""
    if needed > _LITTLE and needed > (free := free_bytes(device)):
        sizes = f"{needed / 2**30:,.1f} GiB of memory and {device} has {free / 2**30:,.1f} GiB free"
        raise ValueError(f"{job} needs {sizes}: {alternative}")


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """For a speed-up that the job can do without: leave the block quietly if an allocation fails.

    Free memory is only an estimate, since other programs share the device and what is free may lie in small pieces.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise


def is_out_of_memory(error: Exception) -> bool:
    """torch has a class for this only on CUDA, and only for its own allocator."""
    signs = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@cache
def _limiting_groups() -> list[tuple[Path, _Files]]:
    """The control groups of this process, and those above them, that allow less memory than the machine has."""
    groups = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, name = line.split(":", 2)
        for files in filter(None, map(_BY_CONTROLLER.get, controllers.split(","))):
            own = Path(name.lstrip("/"))
            for folder in (_CONTROL_GROUPS / files.folder / level for level in (own, *own.parents)):
                # A container sees only some of these folders, and a group without a limit says "max".
                with suppress(OSError, ValueError):
                    if int((folder / files.limit).read_text()) < psutil.virtual_memory().total:
                        _room(folder, files)
                        groups.append((folder, files))
    return groups


def _room(folder: Path, files: _Files) -> int:
    limit, usage = (int((folder / name).read_text()) for name in (files.limit, files.usage))
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return max(0, limit - usage + sum(int(statistics.get(name, 0)) for name in files.cached))
