"""Packs rows for the GPU program and cuts a product into launches that fill the card."""

import math
from collections.abc import Hashable
from functools import cached_property
from subprocess import CalledProcessError
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.pairs import LARGEST_EXPONENT
from ...runtime.team import ALONE, Team
from ..compiled import CompiledOperator
from ..entries import RadialEntries
from ..occupancy import column_slices
from .pieces import Side, piece_count, split_rows, unit_length
from .program import radial_product, radial_triangle

_PADDING = 512  # a multiple of every block of rows and span of columns
_TILES_IN_SPAN = 8
_MOST_OUTPUTS = 32  # of one launch, whose float64 totals must fit in registers
_STRIP = 8192  # rows of one launch over the upper triangle; the mirrored sums take a float for every block of them
_FEWEST_STRIPS = 4  # with fewer, the extra launches cost more than symmetry saves
_MOST_MIRRORED = 2**26  # floats, beyond which strips get shorter
_TRIANGLE_TILE = 64  # the largest square whose terms fit in the registers of four warps
_TRIANGLE_SPANS = 8  # 64 terms pile up in each float32 sum
_TRIANGLE_COST = 0.55  # half the entries, at 1.1 times the instructions: see tests/operators/count_triton.py
_LOG2_E = math.log2(math.e)


class TritonOperator(CompiledOperator):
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

    def variant(self, outputs: int) -> Hashable:
        sizes = _padded(min(outputs, _MOST_OUTPUTS)), _padded(outputs % _MOST_OUTPUTS)  # of the first and last launches
        entries = self.entries
        return (
            entries.working_dtype,
            entries.profile,
            self._options["WIDTH"],
            self._pieces,
            sizes,
            self._mirrors(outputs),
        )

    def launch(self, v: Tensor, team: Team = ALONE) -> Tensor:
        product = v.new_zeros(len(self._left.rows), v.shape[1], dtype=torch.float64)
        for first in range(0, v.shape[1], _MOST_OUTPUTS):
            group = slice(first, first + _MOST_OUTPUTS)
            self._add_product(v[:, group].detach().T.to(self.entries.working_dtype), product[:, group], team)
        return product[: self.shape[0]] * (self._polynomial[0] if len(self._polynomial) == 1 else 1)

    def cost(self, outputs: int) -> float:
        width, launches = self.entries.a.shape[1], -(-outputs // _MOST_OUTPUTS)
        entry = 20 + 0.4 * self._pieces * width if self._pieces else (30 + 5 * width) * self.slowdown
        each = _TRIANGLE_COST * entry if self._mirrors(outputs) else launches * entry + 2 * outputs
        return self.shape.numel() * each

    def _add_product(self, v: Tensor, product: Tensor, team: Team) -> None:
        """For v of shape (k, m), with k at most `_MOST_OUTPUTS`."""
        outputs, height = len(v), self._height(len(v))
        v = pad(v, (0, len(self._right.rows) - v.shape[1], 0, _padded(outputs) - outputs)).contiguous()
        if self._mirrors(outputs):
            strip = min(_STRIP, _PADDING * max(1, _MOST_MIRRORED * _TRIANGLE_TILE // (_PADDING * v.shape[1])))
            for top in range(team.process * strip, self.shape[0], team.size * strip):
                self._add_strip(self._left.part(slice(top, None)), v[0, top:], product[top:, 0], strip)
            return
        blocks = team.share(-(-self.shape[0] // height))
        rows = slice(blocks.start * height, blocks.stop * height)
        if blocks.start < blocks.stop:
            product[rows] = self._rectangle(self._left.part(rows), v)[:, :outputs]

    def _rectangle(self, left: Side, v: Tensor) -> Tensor:
        """Some rows of K @ v.T."""
        rows, height = len(left.rows), self._height(len(v))
        tile_width = 64 if self._pieces else 16
        span = _TILES_IN_SPAN * tile_width
        slices, share = self._slices(rows, self.shape[1], span)
        sums = v.new_empty(slices, rows, len(v), dtype=torch.float64)
        with torch.cuda.device_of(v):
            radial_product[rows // height, slices](
                *left,
                *self._right,
                self._constants,
                v,
                sums,
                v.shape[1],
                share,
                OVER_S=self.entries.profile.over_s,
                OUTPUTS=len(v),
                ROWS=height,
                COLUMNS=tile_width,
                SPAN=span,
                num_warps=8 if self._pieces else 4,
                **self._options,
            )
        return sums.sum(0)

    def _add_strip(self, rest: Side, v: Tensor, product: Tensor, strip: int) -> None:
        """Add the part of K @ v in which the first ``strip`` of the remaining rows take part, as rows or as columns."""
        rows = min(strip, len(v))
        slices, share = self._slices(rows, len(v), _PADDING)
        sums = v.new_empty(slices, rows, dtype=torch.float64)
        mirrored = v.new_empty(rows // _TRIANGLE_TILE, len(v))
        with torch.cuda.device_of(v):
            radial_triangle[len(mirrored), slices](
                *rest,
                self._constants,
                v,
                sums,
                mirrored,
                len(v),
                share,
                ROWS=_TRIANGLE_TILE,
                COLUMNS=_TRIANGLE_TILE,
                SPAN=_PADDING,
                SPANS=_TRIANGLE_SPANS,
                num_warps=4,
                **self._options,
            )
        product[:rows] += sums.sum(0)
        product[rows:] += mirrored[:, rows:].sum(0)

    def _slices(self, rows: int, columns: int, span: int) -> tuple[int, int]:
        """How many slices of the columns fill the card, and the columns in each: a multiple of ``span``."""
        spans = -(-columns // span)
        share = -(-spans // column_slices(rows, spans, self.device))
        return -(-spans // share), share * span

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
    def _options(self) -> dict[str, Any]:
        """What both programs are compiled for."""
        return {
            "WIDTH": self._left.rows.shape[-1],
            "PIECES": self._pieces,
            "TERMS": len(self._polynomial),
            "ROOT": self.entries.profile.root,
            "num_stages": 2,
            "enable_fp_fusion": True,  # Triton 3.10 no longer fuses a multiplication and an addition unless asked
        }

    @cached_property
    def _polynomial(self) -> list[float]:
        """The profile's, from the constant upwards, in t = s log2(e): the card's exponential is to base 2."""
        profile = self.entries.profile
        return [value / _LOG2_E ** (power - profile.over_s) for power, value in enumerate(profile.coefficients)]

    @cached_property
    def _constants(self) -> Tensor:
        dtype = self.entries.working_dtype
        to_squared = -2 * unit_length(self.entries) ** 2 if self._pieces else 1.0
        scale = to_squared * _LOG2_E ** (1 + self.entries.profile.root)
        values = [scale, LARGEST_EXPONENT[dtype] * _LOG2_E, *reversed(self._polynomial)]
        return torch.tensor(values, dtype=dtype, device=self.device)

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


def _padded(outputs: int) -> int:
    """Tensor cores multiply by 16 columns at a time."""
    return outputs if outputs == 1 else outputs + -outputs % 16
