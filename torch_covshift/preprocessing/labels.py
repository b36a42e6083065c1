"""Labels: their floor and cap, their wild values, and a link to unit scale and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..state import saved_as
from .scaling import column_spread

_FEWEST_AT_A_CAP = 8
_PILE = 2.0  # times the rows at the next value
_PILE_AT_ZERO = 0.25  # counts stop at 0 even where 1 is more common, as for a Poisson law of mean up to 4
_WILD_GAP = 5.0  # times the range of the labels on the other side of the gap
_MOST_WILD = 0.1  # of the rows, at each end


def label_limits(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The floor and the cap of labels (n, k), (k,) each: the ends at which rows x (n, d) pile up, or else infinite."""
    return -_cap(x, -y), _cap(x, y)


def _cap(x: Tensor, y: Tensor) -> Tensor:
    top = y.amax(0)
    second = y.where(y < top, -torch.inf).amax(0)
    needed = (y == second).sum(0) * torch.where(top == 0, _PILE_AT_ZERO, _PILE)
    piled = (y == top).sum(0) >= needed.clamp_min(_FEWEST_AT_A_CAP)
    for output in piled.nonzero()[:, 0].tolist():
        piled[output] = not _at_the_end_of_a_feature(x, y[:, output] == top[output])
    return top.where(piled, torch.inf)


def _at_the_end_of_a_feature(x: Tensor, chosen: Tensor) -> bool:
    """Whether the chosen rows all have the least or the greatest value of a feature that is no indicator.

    Their labels then pile up because the feature ends there, and may well go on where it does.
    """
    low, high = x.amin(0), x.amax(0)
    graded = ((low < x) & (x < high)).any(0)
    return bool((graded & ((x[chosen] == low).all(0) | (x[chosen] == high).all(0))).any())


def wild_labels(y: Tensor) -> Tensor:
    """(n, k) bool: the few labels that a wide gap parts from all others, as it does a code such as -999."""
    ordered = y.sort(0).values
    count = min(1 + int(_MOST_WILD * len(y)), len(y) // 4)
    if count == 0:
        return torch.zeros_like(y, dtype=torch.bool)
    return (y >= _first_wild(ordered, count)) | (-y >= _first_wild(-ordered.flip(0), count))


def _first_wild(ordered: Tensor, count: int) -> Tensor:
    """(k,): the least of the ``count`` greatest labels to follow a wide gap, and infinite if none does."""
    before, after = ordered[-count - 1 : -1], ordered[-count:]
    span = before - ordered[count]
    return after.where((after - before > _WILD_GAP * span) & (span > 0), torch.inf).amin(0)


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
