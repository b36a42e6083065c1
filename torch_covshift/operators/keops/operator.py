"""Products by KeOps reductions."""

import math
from collections.abc import Hashable
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels import RBF
from ...runtime.rates import slowdown
from ...runtime.team import ALONE, Team
from ..base import EVERYTHING
from ..compiled import CompiledOperator
from ..entries import Entries, KernelEntries, RadialEntries
from ..occupancy import column_slices
from ..tiled import TiledOperator
from .pairs import Layout
from .toolchain import column_sums, finds_cuda, missing_part, sum_over_columns

_OUTPUT_COUNTS = (1, 4, 16, 32)  # each is compiled apart, so others are padded; more would not fit in registers
_MOST_COMPENSATED_OUTPUTS = 4  # each costs three more instructions an entry
_BLOCK = 192  # the threads that KeOps starts together, and the columns that they load at once
# Flops for one entry, from the instructions of the compiled code, at two flops an instruction.
_FORMULA_COST = 40
_FEATURE_COST = 5
_OUTPUT_COST = 2.5
_CPU_SLOWDOWN = 10  # KeOps does not vectorise on the CPU
_TOOLKIT_REMEDY = "install the CUDA toolkit, set CUDA_PATH to it, and put its lib64 on LD_LIBRARY_PATH"


class KeopsOperator(CompiledOperator):
    backend = "keops"
    divides_by_rows = True

    @staticmethod
    @cache
    def fault(device: torch.device) -> str | None:
        """Why KeOps cannot run on the device, and how to mend that."""
        if missing := missing_part(device):
            return missing
        rows = torch.eye(3, dtype=torch.float64, device=device)
        remedy = f" ({_TOOLKIT_REMEDY})" if device.type == "cuda" else ""
        try:
            if device.type == "cuda" and not finds_cuda():
                return f"it finds no CUDA libraries{remedy}"
            KeopsOperator(RadialEntries(rows, rows, torch.float32, RBF.profile)).launch(rows[:, :1])
        except RuntimeError as error:
            return f"{error}{remedy}"
        return None

    @staticmethod
    def expresses(entries: Entries) -> bool:
        """Not a kernel with only ``forward``, nor a formula that calls what only tensors have."""
        if not isinstance(entries, KernelEntries) or 0 in (len(entries.a), len(entries.b)):
            return True
        try:
            return hasattr(Layout(1).matrix(entries, slice(2), slice(2)), "sum_reduction")
        except (AttributeError, TypeError):
            return False

    def summand(self, v: Tensor, team: Team) -> Tensor:
        return TiledOperator.summand(self, v, team) if self._prefers_tiles(v.shape[1]) else super().summand(v, team)

    def launch(self, v: Tensor, team: Team = ALONE) -> Tensor:
        """``team`` is always of one process, because the rows have been divided by then."""
        product = v.new_zeros(self.shape[0], v.shape[1], dtype=torch.float64)
        layout, most = Layout(self._slices), _OUTPUT_COUNTS[-1]
        matrix = layout.matrix(self.entries, EVERYTHING, EVERYTHING)
        for part, out in zip(v.to(self.entries.working_dtype).split(most, 1), product.split(most, 1)):
            count = _padded_count(part.shape[1])
            terms = matrix * layout.across(pad(part, (0, count - part.shape[1])), zeros=True)
            sums = sum_over_columns(terms, self.device, self._compensates(count)).view(layout.slices, -1, count)
            out.copy_(sums[:, : self.shape[0], : part.shape[1]].sum(0, dtype=torch.float64))
        return product

    def variant(self, outputs: int) -> Hashable:
        most = _OUTPUT_COUNTS[-1]
        counts = _padded_count(min(outputs, most)), _padded_count(outputs % most or most)
        return self._formula, self.entries.working_dtype, self._slices > 1, counts

    def _compensates(self, outputs: int) -> bool:
        """Where float64 is slow, closer float32 sums can spare a solver its check in float64."""
        slow = slowdown(torch.float64, self.device) > 2
        return slow and self.entries.working_dtype == torch.float32 and outputs <= _MOST_COMPENSATED_OUTPUTS

    @cached_property
    def _formula(self) -> str:
        return column_sums(Layout(1).matrix(self.entries, slice(2), slice(2))).formula

    @property
    def _slices(self) -> int:
        return column_slices(max(self.shape[0], _BLOCK), self.shape[1] // (2 * _BLOCK), self.device)

    def cost(self, outputs: int) -> float:
        return super().cost(outputs) if self._prefers_tiles(outputs) else self._lazy_cost(outputs)

    def _prefers_tiles(self, outputs: int) -> bool:
        """KeOps computes the entries again for each group of outputs, where tiles hand all of them to cuBLAS."""
        many = self.device.type == "cuda" and outputs > _OUTPUT_COUNTS[-1]
        return many and super().cost(outputs) < self._lazy_cost(outputs)

    def _lazy_cost(self, outputs: int) -> float:
        launches = math.ceil(outputs / _OUTPUT_COUNTS[-1])
        entry = launches * (_FORMULA_COST + _FEATURE_COST * self.entries.a.shape[1]) + _OUTPUT_COST * outputs
        return self.shape.numel() * entry * (_CPU_SLOWDOWN if self.device.type == "cpu" else self.slowdown)


def _padded_count(outputs: int) -> int:
    return next(count for count in _OUTPUT_COUNTS if count >= outputs)
