"""The compiled loops. Each fills a panel of ROWS rows of the kernel matrix and uses it while it is in the cache.

``left`` is (n, d). ``right`` is (m / lanes, d, lanes), so that one feature of consecutive rows is one vector.
Vectors to multiply are (k, m). All are padded with zeros to whole vectors. Shapes are not compiled in.
"""

import ast
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.extending import overload, register_jitable
from numpy.polynomial import Chebyshev, Polynomial

from ...runtime.compiled import compiled
from ...runtime.process import WITHOUT_REFERENCE_COUNTS
from .simd import add_to_exponent, load, multiply_add, sqrt, store, total, where_less, zeros

ROWS = 4

_OPTIONS: dict[str, Any] = {"error_model": "numpy", **WITHOUT_REFERENCE_COUNTS}  # no checks of division by zero


class Variant(NamedTuple):
    """All that is compiled in."""

    bits: int
    lanes: int
    inner: bool  # whether a pair of rows gives its inner product, rather than its squared distance
    coefficients: tuple[float, ...]  # those of a `Profile`; none for the cosine
    root: bool
    over_s: bool
    largest_exponent: float


class Loops(NamedTuple):
    multiply: Callable[..., None]
    multiply_twice: Callable[..., None]
    block: Callable[..., None]


@register_jitable(forceinline=True, **_OPTIONS)
def _horner(coefficients: Any, x: Any) -> Any:
    value = multiply_add(x, coefficients[-1], coefficients[-2])
    for power in range(len(coefficients) - 3, -1, -1):
        value = multiply_add(value, x, coefficients[power])
    return value


def _interpolant(function: Callable[..., Any], degree: int, low: float, high: float) -> tuple[float, ...]:
    return tuple(map(float, Chebyshev.interpolate(function, degree, [low, high]).convert(kind=Polynomial).coef))


def _entry_function(variant: Variant) -> Any:
    """From a vector of squared distances or inner products to one of kernel entries."""
    bits, _, inner, coefficients, root, over_s, largest = variant
    degree = 6 if bits == 32 else 10
    rounder = 1.5 * 2 ** (23 if bits == 32 else 52)  # adding it leaves the nearest integer in the lowest bits
    exp2 = (1.0, *_interpolant(np.exp2, degree, -0.5, 0.5)[1:])
    cos_of_square = _interpolant(lambda square: np.cos(math.tau * np.sqrt(square)), degree, 0, 0.25)
    rate, terms, constant = -math.log2(math.e), len(coefficients), (*coefficients, 0.0, 0.0)[0]
    polynomial = (*coefficients, 0.0, 0.0)[: max(2, terms)]

    def wave(turns: Any) -> Any:
        fraction = turns - ((turns + rounder) - rounder)
        return _horner(cos_of_square, fraction * fraction)

    def profile(s: Any) -> Any:
        if root:
            s = sqrt(where_less(s, 0.0, 0.0, s) if inner else s)
        s = where_less(largest, s, largest, s)
        whole = multiply_add(s, rate, rounder)
        value = add_to_exponent(_horner(exp2, multiply_add(s, rate, rounder - whole)), whole)
        value = value * (_horner(polynomial, s)) if terms > 1 else value * constant
        return where_less(0.0, s, value / s, 0.0) if over_s else value

    return njit(profile if terms else wave, forceinline=True, **_OPTIONS)


def _fill(variant: Any, left: Any, right: Any, top: int, start: int, stop: int, out: Any, at: int) -> None:
    """Write rows top..top + ROWS and columns start..stop of the matrix to ``out``, from its flat index ``at``."""


@overload(_fill, prefer_literal=True, jit_options=_OPTIONS)
def _compile_fill(variant, left, right, top, start, stop, out, at):  # type: ignore[no-untyped-def]
    fields = Variant(*ast.literal_eval(variant.literal_value))
    entry, lanes, inner = _entry_function(fields), fields.lanes, fields.inner

    @njit(forceinline=True, **_OPTIONS)
    def add_feature(x: Any, z: Any, running: Any) -> Any:
        return multiply_add(z, x, running) if inner else multiply_add(z - x, z - x, running)

    def fill(variant, left, right, top, start, stop, out, at):  # type: ignore[no-untyped-def]
        width, stride = left.shape[1], out.shape[1]
        for column in range(start, stop, lanes):
            a = b = c = d = zeros(right, lanes)
            for feature in range(width):
                z = load(right, column * width + feature * lanes, a)
                a, b = add_feature(left[top, feature], z, a), add_feature(left[top + 1, feature], z, b)
                c, d = add_feature(left[top + 2, feature], z, c), add_feature(left[top + 3, feature], z, d)
            place = at + column - start
            store(out, place, entry(a))
            store(out, place + stride, entry(b))
            store(out, place + 2 * stride, entry(c))
            store(out, place + 3 * stride, entry(d))

    return fill


@register_jitable(forceinline=True, **_OPTIONS)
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


@register_jitable(forceinline=True, **_OPTIONS)
def _add_column_sums(panel: Any, length: int, u: Any, sums: Any, at: int, zero: Any) -> None:
    """sums.flat[at : at + length] += u @ panel[:, :length]."""
    for j in range(0, length, len(zero)):
        running = load(sums, at + j, zero)
        for row in range(ROWS):
            running = multiply_add(load(panel, row * panel.shape[1] + j, zero), u[row], running)
        store(sums, at + j, running)


@register_jitable(**_OPTIONS)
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

    def multiply(left: Any, right: Any, tiles: Any, v: Any, out: Any, panel: Any, sums: Any) -> None:
        zero = zeros(panel, lanes)
        for tile in range(len(tiles)):
            first, last, mirrored = tiles[tile, 0], tiles[tile, 1], tiles[tile, 4]
            for start in range(tiles[tile, 2], tiles[tile, 3], panel.shape[1]):
                length = min(panel.shape[1], tiles[tile, 3] - start)
                for top in range(first, last, ROWS):
                    _fill(name, left, right, top, start, start + length, panel, 0)
                    for k in range(len(v)):
                        found = _row_sums(panel, length, v, k * v.shape[1] + start, zero)
                        for row in range(ROWS):
                            out[k, top + row] += found[row]
                        if mirrored:
                            u = v[k, top], v[k, top + 1], v[k, top + 2], v[k, top + 3]
                            _add_column_sums(panel, length, u, sums, k * sums.shape[1], zero)
                if mirrored:
                    _flush(sums, length, out, start)

    def multiply_twice(
        left: Any, right: Any, v: Any, weights: Any, offset: Any, out: Any, panel: Any, sums: Any
    ) -> None:
        zero, length = zeros(panel, lanes), v.shape[1]
        for top in range(0, len(left), ROWS):
            _fill(name, left, right, top, 0, length, panel, 0)
            for k in range(len(v)):
                a, b, c, d = _row_sums(panel, length, v, k * length, zero)
                u = (
                    weights[top] * (a - offset[top, k]),
                    weights[top + 1] * (b - offset[top + 1, k]),
                    weights[top + 2] * (c - offset[top + 2, k]),
                    weights[top + 3] * (d - offset[top + 3, k]),
                )
                _add_column_sums(panel, length, u, sums, k * length, zero)
            if top % 256 == 256 - ROWS:
                _flush(sums, length, out, 0)
        _flush(sums, length, out, 0)

    def block(left: Any, right: Any, first: int, last: int, start: int, stop: int, step: int, out: Any) -> None:
        for column in range(start, stop, step):
            for top in range(first, last, ROWS):
                at = (top - first) * out.shape[1] + column - start
                _fill(name, left, right, top, column, min(column + step, stop), out, at)

    return Loops(*(compiled(loop, **_OPTIONS) for loop in (multiply, multiply_twice, block)))
