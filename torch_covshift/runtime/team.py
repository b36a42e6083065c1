"""The ranks that share one fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .threads import split

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    """Collectives over a process group. Without a group each is the identity, so solvers have one code path."""

    group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    def share(self, length: int) -> slice:
        """This rank's even part of ``range(length)``."""
        return split(length, self.size)[self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.group is not None:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def join(self, share: Tensor, length: int, start: int | None = None) -> Tensor:
        """All ``length`` rows, from each rank's rows at ``start`` (by default those of its even share)."""
        if self.group is None:
            return share
        start = self.share(length).start if start is None else start
        whole = share.new_zeros(length, *share.shape[1:])
        whole[start : start + len(share)] = share
        return self.sum(whole)

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in rank order, whatever their numbers."""
        lengths = self.collect(len(rows))
        return self.join(rows, sum(lengths), sum(lengths[: self.rank]))

    def collect(self, value: Value) -> list[Value]:
        """Every rank's small Python value."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def agree(self, what: str, value: object) -> None:
        values = self.collect(value)
        if any(other != values[0] for other in values):
            raise ValueError(f"the ranks disagree on {what}: {values}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any. The block itself must call no collective."""
        try:
            yield
        except Exception as error:
            self.collect(f"rank {self.rank}: {error}")
            raise
        if faults := [fault for fault in self.collect("") if fault]:
            raise ValueError("; ".join(faults))


ALONE = Team()
