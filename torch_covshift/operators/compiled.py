"""The base of backends that compile their products. Each variant must match float64 tiles before it is trusted.

The code that runs is made on the user's machine, by compilers and for devices that our tests may never have met.
"""

import dataclasses
import warnings
from abc import abstractmethod
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..runtime.memory import is_out_of_memory
from ..runtime.team import ALONE, Team
from .entries import Entries
from .tiled import TiledOperator

_CHECKED_ROWS = 24
# Of the size of a sum's terms. Rounding stays well below these, and a wrong program is off by about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-4}
_ROUNDINGS = 10  # times the rounding of the entries themselves, which is allowed on top
_UNDECIDED = -1.0
_SMALLEST_ENTRY = 1e-15  # backends round smaller entries towards 0, each in its own way

_FAULTS: dict[Hashable, str | None] = {}  # by backend, device and variant: why it is not trusted, or None if it is


class CompiledOperator(TiledOperator):
    """Tiles stand in, with a warning, for a variant that does not compile or that fails its check."""

    @abstractmethod
    def launch(self, v: Tensor, team: Team = ALONE) -> Tensor:
        """`multiply` by the compiled code, unchecked."""

    @abstractmethod
    def variant(self, outputs: int) -> Hashable:
        """All that is compiled into a product with this many outputs."""

    def summand(self, v: Tensor, team: Team) -> Tensor:
        if v.numel() == 0 or self.shape[0] == 0:
            return super().summand(v, team)
        checked: list[Tensor] = []
        if self.trusts(self.variant(v.shape[1]), lambda: self.trial(v, checked)):
            return checked[0] if checked and team.size == 1 else self.launch(v, team)
        if team.size > 1:
            raise RuntimeError(
                f"backend {self.backend!r} failed on {self.device}, and tiles cannot take over from it in one process "
                "of a group: use backend='tiled'"
            )
        return super().summand(v, team)

    def trial(self, v: Tensor, checked: list[Tensor]) -> float:
        """The `excess_error` of a product. If it is the whole of K @ v, it is appended to ``checked`` for reuse.

        The launch is the real one, because the program that is chosen can depend on the shape of the matrix.
        """
        checked.append(self.launch(v))
        return excess_error(self.entries, v, checked[0])

    def trusts(self, variant: Hashable, trial: Callable[[], float]) -> bool:
        """Whether ``variant`` may run. Until that is known, ``trial`` is called for its `excess_error`."""
        key = self.backend, self.device, variant
        if key in _FAULTS or self.shape.numel() == 0:
            return _FAULTS.get(key) is None
        try:
            excess = trial()
        except Exception as error:  # compilers and drivers raise classes of their own
            if is_out_of_memory(error):
                raise
            fault = f"{type(error).__name__}: {error}"
        else:
            if excess <= 1:
                if excess >= 0:
                    _FAULTS[key] = None
                return True
            fault = "its results differ from those of float64 tiles"
        _FAULTS[key] = fault
        message = f"backend {self.backend!r} failed its check on {self.device} ({fault}). Using tiles, which are slower"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False


@torch.no_grad()
def excess_error(entries: Entries, v: Tensor, product: Tensor) -> float:
    """The error of ``product`` as K @ v on some rows, over what rounding allows.

    It is negative where that would show nothing: if v or K is 0, not finite, or lost to rounding.
    """
    count = len(entries.a)
    rows = torch.linspace(0, count - 1, min(count, _CHECKED_ROWS), dtype=torch.float64, device=v.device).long()
    v = v.double()
    exact = TiledOperator(dataclasses.replace(entries, a=entries.a[rows], dtype=torch.float64))
    expected, squares, rounding = (v.new_zeros(len(rows), v.shape[1]) for _ in range(3))
    for down, across in exact.tiles():
        tile = exact.entries.tile(down, across)
        expected[down] += tile @ v[across]
        squares[down] += tile.square() @ v[across].square()
        rounding[down] += entries.rounding(rows[down], across, tile).square() @ v[across].square()
    size = squares.sum().sqrt()
    if not _SMALLEST_ENTRY * v.norm() < size < torch.finfo(entries.working_dtype).max ** 0.5:
        return _UNDECIDED
    allowed = _TOLERANCE[entries.working_dtype] * (size + expected.norm()) + _ROUNDINGS * rounding.sum().sqrt()
    excess = float((product[rows] - expected).norm() / allowed)
    return _UNDECIDED if excess <= 1 and allowed > size / 2 + expected.norm() / 2 else excess
