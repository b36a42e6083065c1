"""The compiled loops. Each fills a panel of ROWS rows of the kernel matrix and uses it while it is in the cache.

``left``, ``right`` and ``plan`` are as in `panel`. Vectors to multiply are (k, m), padded with zeros to whole vectors.
Shapes are not compiled in.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from numba.extending import register_jitable

from ...runtime.compiled import compiled
from .panel import OPTIONS, ROWS, Variant, fill
from .simd import load, multiply_add, store, total, zeros

_ROWS_IN_SUM = 64  # added in the working precision: longer sums would round more than the entries do


class Loops(NamedTuple):
    multiply: Callable[..., None]
    multiply_twice: Callable[..., None]
    block: Callable[..., None]


@register_jitable(forceinline=True, **OPTIONS)
def _row_sums(panel: Any, length: int, v: Any, at: int, zero: Any) -> Any:
    """panel[:, :length] @ v.flat[at : at + length]."""
    a = b = c = d = zero
    stride = panel.shape[1]
    for j in range(0, length, len(zero)):
        part = load(v, at + j, zero)
        a, b = multiply_add(load(panel, j, zero), part, a), multiply_add(load(panel, stride + j, zero), part, b)
        c = multiply_add(load(panel, 2 * stride + j, zero), part, c)
        d = multiply_add(load(panel, 3 * stride + j, zero), part, d)
    return total(a), total(b), total(c), total(d)


@register_jitable(forceinline=True, **OPTIONS)
def _add_column_sums(panel: Any, length: int, u: Any, sums: Any, at: int, zero: Any) -> None:
    """sums.flat[at : at + length] += u @ panel[:, :length]."""
    for j in range(0, length, len(zero)):
        running = load(sums, at + j, zero)
        for row in range(ROWS):
            running = multiply_add(load(panel, row * panel.shape[1] + j, zero), u[row], running)
        store(sums, at + j, running)


@register_jitable(**OPTIONS)
def _flush(sums: Any, length: int, out: Any, start: int) -> None:
    """Move short sums in the working precision to the long ones in float64."""
    for output in range(len(sums)):
        for j in range(length):
            out[output, start + j] += sums[output, j]
            sums[output, j] = 0


@cache
def loops(variant: Variant) -> Loops:
    """The loops for one variant, each compiled on first use and kept on disk."""
    name, lanes = repr(tuple(variant)), variant.lanes  # Numba's cache tells closures apart by such plain values

    def multiply(left: Any, right: Any, plan: Any, tiles: Any, v: Any, out: Any, panel: Any, sums: Any) -> None:
        zero = zeros(panel, lanes)
        for tile in range(len(tiles)):
            first, last, mirrored = tiles[tile, 0], tiles[tile, 1], tiles[tile, 4]
            for start in range(tiles[tile, 2], tiles[tile, 3], panel.shape[1]):
                length = min(panel.shape[1], tiles[tile, 3] - start)
                for top in range(first, last, ROWS):
                    fill(name, left, right, plan, top, start, start + length, panel, 0)
                    for k in range(len(v)):
                        found = _row_sums(panel, length, v, k * v.shape[1] + start, zero)
                        for row in range(ROWS):
                            out[k, top + row] += found[row]
                        if mirrored:
                            u = v[k, top], v[k, top + 1], v[k, top + 2], v[k, top + 3]
                            _add_column_sums(panel, length, u, sums, k * sums.shape[1], zero)
                    if mirrored and ((top + ROWS) % _ROWS_IN_SUM == 0 or top + ROWS >= last):
                        _flush(sums, length, out, start)

    def multiply_twice(
        left: Any, right: Any, plan: Any, v: Any, weights: Any, offset: Any, out: Any, panel: Any, sums: Any
    ) -> None:
        zero, length = zeros(panel, lanes), v.shape[1]
        for top in range(0, len(left), ROWS):
            fill(name, left, right, plan, top, 0, length, panel, 0)
            for k in range(len(v)):
                found = _row_sums(panel, length, v, k * length, zero)
                for row in range(ROWS):
                    offset[top + row, k] = found[row] - offset[top + row, k]
                u = (
                    weights[top] * offset[top, k],
                    weights[top + 1] * offset[top + 1, k],
                    weights[top + 2] * offset[top + 2, k],
                    weights[top + 3] * offset[top + 3, k],
                )
                _add_column_sums(panel, length, u, sums, k * length, zero)
            if top % 256 == 256 - ROWS:
                _flush(sums, length, out, 0)
        _flush(sums, length, out, 0)

    def block(
        left: Any, right: Any, plan: Any, first: int, last: int, start: int, stop: int, step: int, out: Any
    ) -> None:
        for column in range(start, stop, step):
            for top in range(first, last, ROWS):
                at = (top - first) * out.shape[1] + column - start
                fill(name, left, right, plan, top, column, min(column + step, stop), out, at)

    return Loops(*(compiled(loop, **OPTIONS) for loop in (multiply, multiply_twice, block)))
