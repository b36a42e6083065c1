"""What the compiled loops need to know of a kernel: their variant, the rows that they read, and their plan."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.pairs import LARGEST_EXPONENT
from ..entries import FEWEST_INNER_FEATURES, Entries, RadialEntries
from ..stationary import StationaryEntries, Step
from .panel import Line, Shape, Variant

VECTOR_BYTES = 256 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64  # ROWS of these fit in registers
_FEWEST_INNER_ROWS = 65  # on each side; for fewer, preparing the inner products takes longer than they save
_COMPACT_RADIUS = 16.0  # within it, inner products in float64 move no entry by over 1e-13
_FEWEST_COMPACT_FEATURES = 5  # timed: from here they then save more than their two columns of norms cost

# Times for one float32 entry, in flops of a large matrix product.
_PROFILE_COST = 18  # the exponential and its polynomial
_FEATURE_COST = 2.3  # a subtraction and a fused multiply-add


class Program(NamedTuple):
    variant: Variant
    a: Tensor
    b: Tensor
    plan: np.ndarray
    entry_cost: float  # as if in float32


def program(entries: Entries) -> Program:
    dtype = entries.working_dtype
    variant = Variant(8 * dtype.itemsize, VECTOR_BYTES // dtype.itemsize, LARGEST_EXPONENT[dtype], inner=True)
    sides, lines = (entries.a, entries.b), []
    if isinstance(entries, RadialEntries):
        inner, (sides,) = _distance_rows([entries], dtype)
        variant = variant._replace(inner=inner, **dataclasses.asdict(entries.profile))
    elif isinstance(entries, StationaryEntries):
        inner, parts = _distance_rows(entries.distances, dtype)
        variant = variant._replace(inner=inner, factors=tuple(map(_shape, entries.steps)))
        sides = torch.cat([a for a, _ in parts], 1), torch.cat([b for _, b in parts], 1)
        edges = list(itertools.accumulate((a.shape[1] for a, _ in parts), initial=0))
        lines = [_line(step, edges) for step in entries.steps]
    cost = _PROFILE_COST * max(1, len(lines)) + _FEATURE_COST * sides[0].shape[1]
    plan = np.array(lines, f"f{dtype.itemsize}").reshape(-1, len(Line._fields))
    return Program(variant, sides[0].detach(), sides[1].detach(), plan, cost)


def _distance_rows(distances: list[RadialEntries], dtype: torch.dtype) -> tuple[bool, list[tuple[Tensor, Tensor]]]:
    """Whether inner products give the squared distances, and for each distance the two sets of rows to use."""
    rows = [(distance.a, distance.b) for distance in distances]
    compact = dtype == torch.float64 and all(distance.radius <= _COMPACT_RADIUS for distance in distances)
    fewest = _FEWEST_COMPACT_FEATURES * len(rows) if compact else FEWEST_INNER_FEATURES
    if max(a.shape[1] for a, _ in rows) < fewest or min(map(len, rows[0])) < _FEWEST_INNER_ROWS:
        return False, rows
    alike = (part if part.working_dtype == dtype else dataclasses.replace(part, dtype=dtype) for part in distances)
    factors = [part.factors for part in alike]
    return (False, rows) if None in factors else (True, list(filter(None, factors)))


def _line(step: Step, edges: list[int]) -> Line:
    rate = step.ratio if step.profile.root else step.ratio**2 / (step.alpha or 1)
    return Line(rate, step.alpha, step.weight, edges[step.distance], edges[step.distance + 1])


def _shape(step: Step) -> tuple[Any, ...]:
    return tuple(Shape(step.distance, step.profile.coefficients, step.profile.root, step.alpha > 0, step.last))
