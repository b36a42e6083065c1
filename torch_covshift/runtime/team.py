"""The processes that share one fit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import ConvergenceError
from .threads import split

Value = TypeVar("Value")

_UNUSED_TAG = 0x5EED


@dataclass(frozen=True)
class Team:
    """Collectives over a process group. Without a group each is the identity, so solvers have one code path."""

    group: Any = None

    def __post_init__(self) -> None:
        if self.group is not None and not isinstance(self.group, dist.ProcessGroup):
            raise TypeError(f"group must be a torch.distributed group that holds this process, not {self.group!r}")

    @property
    def process(self) -> int:
        """This process's number in the group, which torch.distributed calls its rank."""
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    def share(self, length: int) -> slice:
        """This process's even part of ``range(length)``."""
        return split(length, self.size)[self.process]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.group is not None:
            total = tensor.to(self._carrier(tensor.device), copy=True, memory_format=torch.contiguous_format)
            with self._in_contact():
                dist.all_reduce(total, group=self.group)
            return total.to(tensor.device)
        return tensor

    def join(self, share: Tensor, length: int, start: int | None = None) -> Tensor:
        """All ``length`` rows, from each process's rows at ``start`` (by default those of its even share)."""
        if self.group is None:
            return share
        start = self.share(length).start if start is None else start
        whole = share.new_zeros(length, *share.shape[1:])
        whole[start : start + len(share)] = share
        return self.sum(whole)

    def gather(self, rows: Tensor) -> Tensor:
        """Every process's rows, from the first process to the last, however many each has."""
        lengths = self.collect(len(rows))
        return self.join(rows, sum(lengths), sum(lengths[: self.process]))

    def collect(self, value: Value) -> list[Value]:
        """Every process's small Python value."""
        values = [value] * self.size
        if self.group is not None:
            with self._in_contact():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def agree(self, what: str, value: object) -> None:
        values = self.collect(value)
        if any(other != values[0] for other in values):
            raise ValueError(f"the processes disagree on {what}: {values}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every process if the block raises on any. The block itself must call no collective."""
        try:
            yield
        except Exception as error:
            self.collect(f"process {self.process}: {error}")
            raise
        if faults := [fault for fault in self.collect("") if fault]:
            raise ValueError("; ".join(faults))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """For a block with collectives: if this process alone fails, say for memory, the others must not wait."""
        try:
            yield
        except (ConvergenceError, TypeError, ValueError, Warning):
            raise  # these follow from values that all processes share
        except BaseException:
            self._leave()
            raise

    def _carrier(self, device: torch.device) -> torch.device:
        """Where a tensor from ``device`` must be for the group to send it: NCCL takes none from the host."""
        served = [entry.partition(":")[0] for entry in dist.get_backend_config(self.group).split(",")]
        if device.type in served:
            return device
        return self.group.bound_device_id or torch.device(served[0])  # with no number, the current device

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._leave()  # others may be waiting for this process, and not for the lost one
            raise RuntimeError(
                f"process {self.process} lost contact with its group, which is now closed: {error}"
            ) from error

    def _leave(self) -> None:
        """Close this process's connections, so that the others' collectives fail."""
        if self.size == 1:
            return
        if "gloo" in dist.get_backend_config(self.group):
            # Gloo ignores abort, but closes every connection when a wait times out.
            for peer in set(range(self.size)) - {self.process}:
                with suppress(RuntimeError):
                    self.group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self.group.abort()


ALONE = Team()
