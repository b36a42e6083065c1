"""Packs rows for the GPU program and cuts a product into launches that fill the card."""

from functools import cached_property
from subprocess import CalledProcessError

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from ...runtime.team import ALONE, Team
from ..entries import RadialEntries
from ..occupancy import column_slices
from ..tiled import TiledOperator
from .pieces import Side, piece_count, split_rows, unit_length
from .program import radial_product

_PADDING = 512  # a multiple of every block of rows and span of columns
_TILES_IN_SPAN = 8
_MOST_OUTPUTS = 32  # of one launch, whose float64 totals must fit in registers
_STRIP = 8192  # rows of one launch over the upper triangle; the mirrored sums take a float for every block of them
_FEWEST_STRIPS = 4  # with fewer, the extra launches cost more than symmetry saves


class TritonOperator(TiledOperator):
    backend = "triton"
    entries: RadialEntries

    @staticmethod
    def fault(device: torch.device) -> str | None:
        """Why Triton cannot run on the device, and how to mend that."""
        if triton.knobs.runtime.interpret:
            return None
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs a CUDA device of compute capability 8.0 or more, or TRITON_INTERPRET=1 for slow checks"
        try:
            triton.runtime.driver.active.get_current_target()
        except (AssertionError, CalledProcessError, OSError, RuntimeError) as error:
            return f"its driver did not build (install gcc and python3-dev): {error}"
        return None

    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
        product = v.new_zeros(len(self._left.rows), v.shape[1], dtype=torch.float64)
        for first in range(0, v.shape[1] if self.shape.numel() else 0, _MOST_OUTPUTS):
            group = slice(first, first + _MOST_OUTPUTS)
            self._add_product(v[:, group].detach().T.to(self.entries.working_dtype), product[:, group], team)
        return product[: self.shape[0]]

    def cost(self, outputs: int) -> float:
        width, launches = self.entries.a.shape[1], -(-outputs // _MOST_OUTPUTS)
        entry = 20 + 0.4 * self._pieces * width if self._pieces else (30 + 5 * width) * self._constants.itemsize / 4
        return self.shape.numel() * (0.65 * entry if self._mirrors(outputs) else launches * entry + 2 * outputs)

    def _add_product(self, v: Tensor, product: Tensor, team: Team) -> None:
        """For v of shape (k, m), with k at most `_MOST_OUTPUTS`."""
        outputs, height, left, right = len(v), self._height(len(v)), self._left, self._right
        v = pad(v, (0, len(right.rows) - v.shape[1], 0, 0 if outputs == 1 else -outputs % 16)).contiguous()
        if not self._mirrors(outputs):
            blocks = team.share(-(-self.shape[0] // height))
            rows = slice(blocks.start * height, blocks.stop * height)
            if blocks.start < blocks.stop:
                product[rows] = self._launch(left.part(rows), right, v, self.shape[1])[:, :outputs]
            return
        for top in range(team.process * _STRIP, self.shape[0], team.size * _STRIP):
            rows, columns = slice(top, top + _STRIP), slice(top, None)
            strip = left.part(rows)
            mirrored = v.new_empty(len(strip.rows) // height, v.shape[1] - top)
            product[rows] += self._launch(strip, right.part(columns), v[:, columns], v.shape[1] - top, mirrored)
            product[rows.stop :, 0] += mirrored[:, _STRIP:].sum(0)

    def _launch(self, left: Side, right: Side, v: Tensor, columns: int, mirrored: Tensor | None = None) -> Tensor:
        profile, rows, height = self.entries.profile, len(left.rows), self._height(len(v))
        tile_width = 64 if self._pieces else 16
        span = _TILES_IN_SPAN * tile_width
        spans = -(-columns // span)
        share = -(-spans // column_slices(rows, spans, self.device))
        sums = v.new_empty(-(-spans // share), rows, len(v), dtype=torch.float64)
        with torch.cuda.device_of(v):
            radial_product[rows // height, len(sums)](
                *left,
                *right,
                self._constants,
                v,
                sums,
                mirrored,
                v.shape[1],
                share * span,
                WIDTH=left.rows.shape[-1],
                PIECES=self._pieces,
                TERMS=len(profile.coefficients),
                ROOT=profile.root,
                OVER_S=profile.over_s,
                OUTPUTS=len(v),
                ROWS=height,
                COLUMNS=tile_width,
                SPAN=span,
                num_warps=8 if self._pieces else 4,
                num_stages=2,
            )
        return sums.sum(0)

    def _mirrors(self, outputs: int) -> bool:
        """Whether to compute one triangle only. With more outputs, the product costs as much as the entries."""
        return self.symmetric and outputs == 1 and self._pieces > 0 and self.shape[0] >= _FEWEST_STRIPS * _STRIP

    def _height(self, outputs: int) -> int:
        """Rows in a block. Subtraction reads each column once for all of a thread's rows, so it likes more."""
        return 256 if self._pieces == 0 and outputs == 1 else 128

    @cached_property
    def _pieces(self) -> int:
        return piece_count(self.entries)

    @cached_property
    def _constants(self) -> Tensor:
        values = [-2 * unit_length(self.entries) ** 2, *reversed(self.entries.profile.coefficients)]
        return torch.tensor(values, dtype=self.entries.working_dtype, device=self.device)

    @cached_property
    def _left(self) -> Side:
        return self._packed(self.entries.a)

    @cached_property
    def _right(self) -> Side:
        return self._left if self.symmetric else self._packed(self.entries.b)

    def _packed(self, rows: Tensor) -> Side:
        rows = pad(rows.detach(), (0, 0, 0, -len(rows) % _PADDING))
        if self._pieces:
            return split_rows(rows / unit_length(self.entries), self._pieces)
        return Side(rows.to(self.entries.working_dtype).contiguous())
