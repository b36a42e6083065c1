"""Labels brought to unit scale, and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..state import saved_as
from .scaling import column_spread

_FEWEST_AT_A_CAP = 8


def label_limits(y: Tensor) -> tuple[Tensor, Tensor]:
    """For each output, the least and the greatest label if rows pile up there, as at a cap or at 0; else infinite."""
    return -_cap(-y), _cap(y)


def _cap(y: Tensor) -> Tensor:
    top = y.amax(0)
    second = y.where(y < top, -torch.inf).amax(0)
    return top.where((y == top).sum(0) >= (2 * (y == second).sum(0)).clamp_min(_FEWEST_AT_A_CAP), torch.inf)


@saved_as("Link")
@dataclass(frozen=True)
class Link:
    """Labels as a model sees them: standardised, with ``root`` after a square root of their height above the least."""

    root: bool
    origin: Tensor  # (k,), as are the others
    unit: Tensor
    centre: Tensor
    spread: Tensor

    def __call__(self, y: Tensor) -> Tensor:
        values = (y - self.origin) / self.unit.where(self.unit != 0, 1)
        return ((values.sqrt() if self.root else values) - self.centre) / self.spread

    def inverse(self, fitted: Tensor) -> Tensor:
        values = fitted * self.spread + self.centre
        return (values.clamp_min(0).square() if self.root else values) * self.unit + self.origin


def label_link(y: Tensor, root: bool = False) -> Link:
    """The link for labels (n, k)."""
    unit, zeros = column_spread(y), torch.zeros_like(y[0])
    if not root:
        return Link(False, y.mean(0), unit, zeros, zeros + 1)
    origin = y.amin(0) - unit / 10
    roots = Link(True, origin, unit, zeros, zeros + 1)(y)
    spread = column_spread(roots)
    return Link(True, origin, unit, roots.mean(0), spread.where(spread > 0, 1))
