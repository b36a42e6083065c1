"""The compiled code that fills ROWS rows of the kernel matrix.

``left`` is (n, d). ``right`` is (m / lanes, d, lanes), so that one feature of consecutive rows is one vector. Both are
padded with zeros to whole vectors. ``plan`` has a `Line` for each factor of a sum of products, and is empty otherwise.
"""

import ast
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.extending import overload, register_jitable
from numpy.polynomial import Chebyshev, Polynomial

from ...runtime.process import WITHOUT_REFERENCE_COUNTS
from .simd import (
    add_to_exponent,
    binary_exponent,
    halves,
    joined,
    load,
    multiply_add,
    repeated,
    sqrt,
    store,
    where_less,
    zeros,
)

ROWS = 4
OPTIONS: dict[str, Any] = {"error_model": "numpy", **WITHOUT_REFERENCE_COUNTS}  # no checks of division by zero

_DEGREE = {32: 6, 64: 10}  # by bits: of the polynomials that give exp and cos to within rounding
_LOG_DEGREE = {32: 3, 64: 7}
_ROUNDER = {32: 1.5 * 2**23, 64: 1.5 * 2**52}  # adding it leaves the nearest integer in the lowest bits
_LARGEST_SQUARE = {32: 1e37, 64: 1e307}


class Variant(NamedTuple):
    """All that is compiled in."""

    bits: int
    lanes: int
    largest_exponent: float
    inner: bool  # whether a pair of rows gives its inner product, rather than its squared distance
    coefficients: tuple[float, ...] = ()  # those of a `Profile`; none for the cosine
    root: bool = False
    over_s: bool = False
    factors: tuple[tuple[Any, ...], ...] = ()  # of a sum of products, in place of the three above: `Shape` as tuples


class Shape(NamedTuple):
    """What is compiled in of one factor in a sum of products."""

    distance: int  # the number of the distance that it is a function of
    coefficients: tuple[float, ...]
    root: bool
    rational: bool  # whether it is (1 + s)^-alpha, and not a `Profile`
    last: bool  # whether it ends its product


class Line(NamedTuple):
    """What is read at run time of one factor."""

    rate: float  # s over the distance, or over its square
    alpha: float
    weight: float  # of its product
    start: int  # the features of its distance
    stop: int


_RATE, _ALPHA, _WEIGHT, _START, _STOP = range(len(Line._fields))


def fill(variant: Any, left: Any, right: Any, plan: Any, top: int, start: int, stop: int, out: Any, at: int) -> None:
    """Write rows top..top + ROWS and columns start..stop of the matrix to ``out``, from its flat index ``at``."""


@overload(fill, prefer_literal=True, jit_options=OPTIONS)
def _compile_fill(variant, left, right, plan, top, start, stop, out, at):  # type: ignore[no-untyped-def]
    fields = Variant(*ast.literal_eval(variant.literal_value))
    lanes, entries = fields.lanes, _planned_entries(fields) if fields.factors else _plain_entries(fields)

    def fill_rows(variant, left, right, plan, top, start, stop, out, at):  # type: ignore[no-untyped-def]
        stride = out.shape[1]
        for column in range(start, stop, lanes):
            # As one vector, the rows' long chains of dependent steps are interleaved, and none waits for its last.
            upper, lower = halves(entries(left, right, plan, top, column))
            (a, b), (c, d) = halves(upper), halves(lower)
            place = at + column - start
            store(out, place, a)
            store(out, place + stride, b)
            store(out, place + 2 * stride, c)
            store(out, place + 3 * stride, d)

    return fill_rows


def _plain_entries(variant: Variant) -> Any:
    pair_sums, entry = _pair_sums(variant), _profile(variant) if variant.coefficients else _wave(variant)
    return _inlined(lambda left, right, plan, top, column: entry(pair_sums(left, right, top, column, 0, left.shape[1])))


def _planned_entries(variant: Variant) -> Any:
    shapes = [Shape(*factor) for factor in variant.factors]
    distances, entry = _distances(variant, shapes, max(shape.distance for shape in shapes)), _sum(variant, shapes)
    return _inlined(lambda left, right, plan, top, column: entry(plan, distances(left, right, plan, top, column)))


# The next three unroll a plan by recursion, so that no branch is left in the loop and values stay in registers.


def _distances(variant: Variant, shapes: list[Shape], last: int) -> Any:
    """A tuple of the squared distances numbered up to ``last``."""
    if last < 0:
        return _inlined(lambda left, right, plan, top, column: ())
    earlier, pair_sums = _distances(variant, shapes, last - 1), _pair_sums(variant)
    line = [shape.distance for shape in shapes].index(last)

    @_inlined
    def distances(left: Any, right: Any, plan: Any, top: int, column: int) -> Any:
        squares = earlier(left, right, plan, top, column)
        square = pair_sums(left, right, top, column, int(plan[line, _START]), int(plan[line, _STOP]))
        return squares + (square,)  # noqa: RUF005  # Numba cannot unpack into a tuple

    return distances


def _sum(variant: Variant, shapes: list[Shape]) -> Any:
    """From a tuple of squared distances to the sum of the products. Each takes one exponential, of a sum."""
    line, largest, exp_minus = len(shapes) - 1, variant.largest_exponent, _exp_minus(variant)
    first = max((number + 1 for number, shape in enumerate(shapes[:-1]) if shape.last), default=0)
    product, several = _product(variant, shapes, first), first < line

    @_inlined
    def last_product(plan: Any, squares: Any) -> Any:
        exponent, polynomial = product(plan, squares)
        return exp_minus(where_less(largest, exponent, largest, exponent) if several else exponent) * polynomial

    if not first:
        return last_product
    earlier = _sum(variant, shapes[:first])
    return _inlined(lambda plan, squares: earlier(plan, squares) + last_product(plan, squares))


def _product(variant: Variant, shapes: list[Shape], first: int) -> Any:
    """The sum of the exponents of ``shapes[first:]``, and the product of their polynomials and the weight."""
    line, largest = len(shapes) - 1, variant.largest_exponent
    number, coefficients, root, rational, _ = shapes[-1]
    terms, padded = len(coefficients), (*coefficients, 0.0)[: max(2, len(coefficients))]
    distance, log1p = _distance(variant), _log1p(variant)

    @_inlined
    def factor(plan: Any, squares: Any, polynomial: Any) -> Any:
        s = (distance(squares[number]) if root else squares[number]) * plan[line, _RATE]  # LLVM shares equal roots
        if rational:
            s = log1p(s) * plan[line, _ALPHA]
        s = where_less(largest, s, largest, s)
        return s, _horner(padded, s) * polynomial if terms > 1 else polynomial

    if line == first:
        return _inlined(lambda plan, squares: factor(plan, squares, repeated(plan[line, _WEIGHT], squares[0])))
    earlier = _product(variant, shapes[:-1], first)

    @_inlined
    def product(plan: Any, squares: Any) -> Any:
        exponent, polynomial = earlier(plan, squares)
        s, polynomial = factor(plan, squares, polynomial)
        return exponent + s, polynomial

    return product


def _pair_sums(variant: Variant) -> Any:
    """Over some features, the squared distances or inner products of ROWS left rows with a vector of right ones.

    They come as one vector, row after row.
    """
    lanes, inner = variant.lanes, variant.inner

    @_inlined
    def add_feature(x: Any, z: Any, running: Any) -> Any:
        return multiply_add(z, x, running) if inner else multiply_add(z - x, z - x, running)

    @_inlined
    def pair_sums(left: Any, right: Any, top: int, column: int, start: int, stop: int) -> Any:
        a = b = c = d = zeros(right, lanes)
        for feature in range(np.uintp(start), np.uintp(stop)):  # unsigned, so that no index is tested for wrapping
            z = load(right, column * left.shape[1] + np.intp(feature) * lanes, a)
            a, b = add_feature(left[top, feature], z, a), add_feature(left[top + 1, feature], z, b)
            c, d = add_feature(left[top + 2, feature], z, c), add_feature(left[top + 3, feature], z, d)
        return joined(joined(a, b), joined(c, d))

    return pair_sums


def _profile(variant: Variant) -> Any:
    """From a vector of squared distances to the entries of a `Profile`."""
    root, over_s, largest = variant.root, variant.over_s, variant.largest_exponent
    terms, constant = len(variant.coefficients), variant.coefficients[0]
    polynomial = (*variant.coefficients, 0.0)[: max(2, terms)]
    distance, exp_minus = _distance(variant), _exp_minus(variant)

    @_inlined
    def profile(s: Any) -> Any:
        if root:
            s = distance(s)
        s = where_less(largest, s, largest, s)
        value = exp_minus(s) * _horner(polynomial, s) if terms > 1 else exp_minus(s) * constant
        return where_less(0.0, s, value / s, 0.0) if over_s else value

    return profile


def _wave(variant: Variant) -> Any:
    """From a vector of inner products t to cos(2 pi t)."""
    rounder = _ROUNDER[variant.bits]
    of_square = _interpolant(lambda square: np.cos(math.tau * np.sqrt(square)), _DEGREE[variant.bits], 0, 0.25)

    @_inlined
    def wave(turns: Any) -> Any:
        fraction = turns - ((turns + rounder) - rounder)
        square = fraction * fraction  # above 1/4 only where t is too large to have a fraction
        return _horner(of_square, where_less(square, 0.25, square, 0.25))

    return wave


def _distance(variant: Variant) -> Any:
    """The root of a squared distance, which inner products can round to below 0."""
    inner = variant.inner
    return _inlined(lambda squared: sqrt(where_less(squared, 0.0, 0.0, squared) if inner else squared))


def _exp_minus(variant: Variant) -> Any:
    """exp(-s) = 2^whole * 2^fraction, for s up to the largest exponent."""
    rate, rounder = -math.log2(math.e), _ROUNDER[variant.bits]
    exp2 = (1.0, *_interpolant(np.exp2, _DEGREE[variant.bits], -0.5, 0.5)[1:])

    @_inlined
    def exp_minus(s: Any) -> Any:
        whole = multiply_add(s, rate, rounder)
        return add_to_exponent(_horner(exp2, multiply_add(s, rate, rounder - whole)), whole)

    return exp_minus


def _log1p(variant: Variant) -> Any:
    """log(1 + s) = whole * log(2) + 2 artanh(t), where 1 + s = 2^whole (1 + t) / (1 - t) and |t| < 0.172."""
    rounder, largest, root_two, log_two = _ROUNDER[variant.bits], _LARGEST_SQUARE[variant.bits], 2**0.5, math.log(2)
    series = _interpolant(lambda square: 2 * np.arctanh(square**0.5) / square**0.5, _LOG_DEGREE[variant.bits], 0, 0.03)

    @_inlined
    def log1p(s: Any) -> Any:
        s = where_less(largest, s, largest, s)
        whole = binary_exponent((s + 1.0) * root_two)
        # A small s is used as it is, because adding 1 would round it.
        excess = where_less(whole, 0.5, s, add_to_exponent(s + 1.0, rounder - whole) - 1.0)
        t = excess / (excess + 2.0)
        return multiply_add(whole, log_two, t * _horner(series, t * t))

    return log1p


def _inlined(function: Callable[..., Any]) -> Any:
    return njit(function, forceinline=True, **OPTIONS)


@register_jitable(forceinline=True, **OPTIONS)
def _horner(coefficients: Any, x: Any) -> Any:
    value = multiply_add(x, coefficients[-1], coefficients[-2])
    for power in range(len(coefficients) - 3, -1, -1):
        value = multiply_add(value, x, coefficients[power])
    return value


def _interpolant(function: Callable[..., Any], degree: int, low: float, high: float) -> tuple[float, ...]:
    return tuple(map(float, Chebyshev.interpolate(function, degree, [low, high]).convert(kind=Polynomial).coef))
