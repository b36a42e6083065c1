"""A vector-of-floats type for Numba.

LLVM's automatic vectoriser neither keeps a block of sums in registers nor picks the widest unit, so the
loops name their vectors. LLVM splits a vector over as many machine registers as it needs.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

_LANE = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    blank = context.get_value_type(vector)(None)
    first = builder.insert_element(blank, context.cast(builder, value, given, vector.dtype), _LANE(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(_LANE, vector.lanes)(None))


def _lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """Signature and code of an operation on vectors, with scalar operands repeated in every lane."""
    vector = next(operand for operand in operands if isinstance(operand, Vector))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return emit(builder, *(_as_vector(context, builder, *pair, vector) for pair in zip(values, operands)))

    return vector(*operands), generate


def _call(builder: Any, name: str, *values: Any, returns: Any = None, flags: tuple[str, ...] = ()) -> Any:
    vector = values[-1].type
    signature = ir.FunctionType(returns or vector, [value.type for value in values])
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function = builder.module.globals.get(full_name) or ir.Function(builder.module, signature, full_name)
    return builder.call(function, values, fastmath=flags)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Vector) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), context.get_value_type(vector).as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """``array.flat[index : index + len(vector)]``, unchecked."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values[0], values[1], vector), align=1)

    return vector(array, types.intp, vector), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """``array.flat[index : index + len(vector)] = vector``, unchecked."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, values[0], values[1], vector), align=1)

    return types.void(array, types.intp, vector), generate


@intrinsic(prefer_literal=True)
def zeros(_: Any, array: Any, lanes: Any) -> Any:
    """A vector of zeros with the array's element type."""
    vector = Vector(array.dtype, lanes.literal_value)
    return vector(array, lanes), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        element = values[0].type.element
        return _call(builder, "vector.reduce.fadd", element(-0.0), values[0], returns=element, flags=("reassoc",))

    return vector.dtype(vector), generate


@intrinsic
def joined(_: Any, a: Any, b: Any) -> Any:
    """One vector of twice the length."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.shuffle_vector(*values, _lane_numbers(0, 2 * a.lanes))

    return Vector(a.dtype, 2 * a.lanes)(a, b), generate


@intrinsic
def halves(_: Any, a: Any) -> Any:
    """The two vectors that `joined` would make ``a`` of."""
    half = Vector(a.dtype, a.lanes // 2)
    pair = types.UniTuple(half, 2)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        numbers = (_lane_numbers(first, half.lanes) for first in (0, half.lanes))
        return context.make_tuple(builder, pair, [builder.shuffle_vector(*values, *values, each) for each in numbers])

    return pair(a), generate


def _lane_numbers(first: int, count: int) -> Any:
    return ir.VectorType(_LANE, count)(list(range(first, first + count)))


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(lambda builder, *values: _call(builder, "fmuladd", *values), a, b, c)


@intrinsic
def repeated(_: Any, number: Any, like: Any) -> Any:
    """A vector with ``number`` in every lane."""
    return _lanewise(lambda builder, value, _: value, number, like)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _lanewise(lambda builder, value: _call(builder, "sqrt", value), a)


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, left: Any, right: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return _lanewise(emit, a, b, then, otherwise)


@intrinsic
def add_to_exponent(_: Any, a: Any, low_bits: Any) -> Any:
    """``a * 2**k``, for the integer k held in the lowest mantissa bits of ``low_bits``."""
    integers = ir.VectorType(ir.IntType(a.dtype.bitwidth), a.lanes)
    mantissa = integers([23 if a.dtype.bitwidth == 32 else 52] * a.lanes)

    def emit(builder: Any, value: Any, bits: Any) -> Any:
        exponent = builder.shl(builder.bitcast(bits, integers), mantissa)
        return builder.bitcast(builder.add(builder.bitcast(value, integers), exponent), value.type)

    return _lanewise(emit, a, low_bits)


@intrinsic
def binary_exponent(_: Any, a: Any) -> Any:
    """floor(log2(a)), as floats, for positive normal a."""
    integers = ir.VectorType(ir.IntType(a.dtype.bitwidth), a.lanes)
    mantissa, bias = (23, 127) if a.dtype.bitwidth == 32 else (52, 1023)

    def emit(builder: Any, value: Any) -> Any:
        biased = builder.lshr(builder.bitcast(value, integers), integers([mantissa] * a.lanes))
        return builder.sitofp(builder.sub(biased, integers([bias] * a.lanes)), value.type)

    return _lanewise(emit, a)


@overload(len)
def _lanes(vector):  # type: ignore[no-untyped-def]  # Numba wants the signature of the lambda below
    lanes = getattr(vector, "lanes", None)
    return (lambda vector: lanes) if isinstance(vector, Vector) else None


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, *values: getattr(builder, instruction)(*values), a, b)

    @overload(symbol)
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba wants the signature of the lambda below
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
