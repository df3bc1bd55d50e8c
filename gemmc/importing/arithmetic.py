"""Elementwise operations on any mix of dtypes, numbers and sizes. Integers are computed in s64, and floats in f32."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from .. import ops
from ..arrays.dtypes import FLOATS, promote
from ..graph.values import Value
from ..ops.elementwise import elementwise
from ..ops.operators import COMPARISONS
from ..passes.core.errors import Error
from ..passes.core.sizes import Dynamic, Shape, is_never_negative
from .contents import number_in
from .facts import facts

Operand = Value | Dynamic | float


def full(shape: Shape, number: Operand, dtype: str) -> Value:
    if isinstance(number, Value):
        return ops.broadcast_to(converted(number, dtype), shape)
    if dtype == "bool":
        return converted(full(shape, number if isinstance(number, Dynamic) else int(bool(number)), "s64"), dtype)
    held = "f32" if dtype in FLOATS else "s64"
    return converted(Value(tuple(shape), held, "broadcast", (_scalar(number, held),)), dtype)


def converted(x: Value, dtype: str) -> Value:
    """Casts x. Integers wrap round, as in both frameworks."""
    if x.dtype == dtype:
        return x
    if dtype == "fp8":
        raise Error("a cast to fp8 may overflow to NaN, where gemmc saturates")
    is_narrowed = dtype not in (*FLOATS, "s64", "bool") and x.dtype != "s64"
    return elementwise(x.shape, dtype, "cast", (ops.cast(x, "s64") if is_narrowed else x,))


def met(*shapes: Shape) -> Shape:
    """Returns the shape that all of them broadcast to."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        for size in others:
            facts().meet(first, size)
        result.append(first)
    return tuple(reversed(result))


def apply(op: str, *operands: Operand) -> Value:
    """Applies an op that has no parameters. The operands of a logical one, and `where`'s first, must be masks."""
    masks = 1 if op == "where" else len(operands) * op.startswith("logical")
    tensors, numbers = [each for each in operands if isinstance(each, Value)], operands[masks:]
    dtypes = [each.dtype for each in numbers if isinstance(each, Value)]
    floats = [each for each in dtypes if each in FLOATS]
    if any(not isinstance(each, Value) or each.dtype != "bool" for each in operands[:masks]) or "fp8" in dtypes:
        raise Error(f"{op} cannot take {', '.join(each.dtype for each in tensors)}")
    is_real = bool(floats) or any(isinstance(each, float) for each in numbers) or op in ("divide", "power")
    held = "f32" if is_real else "s64"
    dtype = "bool" if op in COMPARISONS or not numbers else promote(*floats) if floats else held
    shape = met(*(each.shape for each in tensors))
    return elementwise(shape, dtype, op, (*tensors[:masks], *(_as_operand(each, held) for each in numbers)))


add, subtract, multiply, divide, where = (
    functools.partial(apply, op) for op in ("add", "subtract", "multiply", "divide", "where")
)


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else multiply(x, factor)


def as_floats(x: Value) -> Value:
    return x if x.dtype in FLOATS else ops.cast(x, "f32")


def power(base: Operand, exponent: Operand) -> Value:
    """Small whole powers are products, which are exact for integers and for negative numbers."""
    known: Any = number_in(exponent) if isinstance(exponent, Value) else exponent
    if isinstance(base, Value) and known in (0.5, -0.5, -1, 1, 2, 3, 4):
        if known > 0.5:
            result = functools.reduce(multiply, [base] * int(known))
        else:
            result = 1 / as_floats(base) if known == -1 else (ops.sqrt if known > 0 else ops.rsqrt)(as_floats(base))
        return ops.broadcast_to(result, met(base.shape, getattr(exponent, "shape", ())))
    if not any(isinstance(each, float) or getattr(each, "dtype", "") in FLOATS for each in (base, exponent)):
        raise Error("gemmc has no powers of integers but the first four")
    return apply("power", base, exponent)


def clamped(x: Value, low: Operand | None, high: Operand | None) -> Value:
    known = [number_in(each) if isinstance(each, Value) and not each.shape else each for each in (low, high)]
    bounds: Any = [
        bound if given is None else each
        for each, given, bound in zip(known, (low, high), (-math.inf, math.inf), strict=True)
    ]
    if x.dtype in FLOATS and all(isinstance(each, int | float) for each in bounds) and bounds[0] <= bounds[1]:
        return ops.clamp(x, *bounds)
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def remainder(a: Operand, b: Operand, has_divisors_sign: bool) -> Value:
    """Returns the remainder of integers, with the sign of b or else of a."""
    if (whole := apply("quotient", a, b)).dtype != "s64":
        raise Error("gemmc has no exact remainder of floats")
    rest = subtract(a, multiply(whole, b))
    if not has_divisors_sign:
        return rest
    divisor = b if isinstance(b, Value) else full((), b, "s64")
    differs = apply("not_equal", apply("less", rest, 0), apply("less", divisor, 0))
    return where(apply("logical_and", differs, apply("not_equal", rest, 0)), add(rest, b), rest)


def sign(x: Value) -> Value:
    return where(apply("greater", x, 0), 1, where(apply("less", x, 0), -1, x))


def expm1(x: Value) -> Value:
    """Near 0 the difference would cancel, so a series takes its place."""
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return ops.where(abs(x) < 0.1, series, ops.exp(x) - 1)


def log1p(x: Value) -> Value:
    near = 1 + x  # the quotient below undoes its rounding
    return ops.where((near == 1) | (x == math.inf), x, ops.log(near) * (x / (near - 1)))


def softplus(x: Value) -> Value:
    return ops.relu(x) + log1p(ops.exp(-abs(x)))


def _scalar(number: Any, dtype: str) -> Value:
    if isinstance(number, Dynamic):
        return Value((), dtype, "size", _parameters=((str(number),),))
    if dtype == "s64" and not -(2**63) <= number < 2**63:
        raise Error(f"{number} is past the range of s64")
    with np.errstate(over="ignore"):
        return Value((), dtype, "number", _parameters=(int(number) if dtype == "s64" else float(np.float32(number)),))


def _as_operand(x: Operand, held: str) -> Value:
    """A constant that is one number becomes a literal, which the passes can read."""
    number = number_in(x) if isinstance(x, Value) else x
    is_tensor = isinstance(x, Value) and (
        number is None or (isinstance(number, Dynamic) and not is_never_negative(number))
    )
    return x if isinstance(x, Value) and is_tensor else _scalar(number, held)
