"""Kernels for log odds. A class label holds little information, so these are plainer than those for measurements."""

import copy
import math

from torch import Tensor, nn

from ..kernels import Linear, Warped
from ..kernels.transforms import MonotoneWarp, Rescale
from ..preprocessing.copies import Source
from ..state import saved_as
from .families import Family, Layout, curves, table_families, with_levels
from .learning import Learned

_NARROWEST_PIECE = 1e-9  # of a feature's range


@saved_as("RankWarp")
class RankWarp(MonotoneWarp):
    """A fixed map of each feature of x (n, d) to about its standardised rank. It is flat beyond the range of x."""

    centre: Tensor

    def __init__(self, x: Tensor) -> None:
        super().__init__(x)
        self.requires_grad_(False)
        widths = self.knots.diff()
        shares = (widths / widths.sum(1, keepdim=True)).nan_to_num(0)
        self._start_with(shares.where(shares > _NARROWEST_PIECE, 1).reciprocal(), x)
        self.register_buffer("centre", super()._warp(x).mean(0))

    def _warp(self, x: Tensor) -> Tensor:
        return super()._warp(x.clamp(self.knots[:, 0], self.knots[:, -1])) - self.centre


def pilot_family(pilot: Learned) -> Family:
    """The kernel that was learned on the indicators of the classes, with only its amplitude left to learn."""
    kernel = copy.deepcopy(pilot.kernel).requires_grad_(False)
    return Family(pilot.family.name, kernel, isotropic=pilot.family.isotropic)


class Transferred(Learned):
    """The `pilot_family` learned on ``source``, such that learning from other rows learns the pilot's kernel anew."""

    def __init__(self, pilot: Learned, source: Source, rows: Tensor | slice = slice(None)) -> None:
        super().__init__(pilot_family(pilot), source, pilot.flexible, pilot.seed, rows)
        self.pilot = pilot
        self.family = pilot.family

    def from_rows(self, rows: Tensor) -> Learned:
        return Transferred(self.pilot.from_rows(rows), self.source, rows)


def rank_family(x: Tensor, layout: Layout) -> Family:
    """The regressor's first kernel on the ranks of scaled rows (n, p), which like a tree is not misled by skew."""
    if not layout.numbers:
        return table_families(x, layout)[0]
    ranks = RankWarp(x[:, : layout.numbers])
    plain = table_families(ranks(x[:, : layout.width]), layout)[0]
    return Family(f"{plain.name}, on ranks", with_levels(Warped(plain.kernel, ranks), x, layout))


def additive_family(x: Tensor, layout: Layout) -> Family:
    """A sum of lines, curves and level effects, each with its own shrinkage, for scaled rows (n, p)."""
    gain = 1 / math.sqrt(layout.units)
    kernel: nn.Module = Warped(Linear(), Rescale(x[:, : layout.width], gain, layout.ties))
    if layout.numbers:
        kernel = kernel + curves(x[:, : layout.numbers], gain)
    return Family("additive lines and curves", with_levels(kernel, x, layout))
