"""Operations on each element."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..arrays.conversion import as_number, as_reals, is_number
from ..arrays.dtypes import CODES, FLOATS, dtype_name
from ..graph.values import Value, as_shape
from ..passes.core.errors import Error
from ..passes.core.sizes import Shape, spell
from ..passes.machine.formats import FORMATS
from .operands import as_operands, as_real, as_value, broadcast, constant
from .views import channels_first, channels_last


def elementwise(
    shape: Shape, dtype: str, op: str, operands: tuple[Value, ...], parameters: tuple[Any, ...] = ()
) -> Value:
    """Returns the value of an elementwise op. After a convolution it works with the channels last, so it fuses."""
    for each in operands:
        if each._op == "channels_first" and each.shape == shape:
            moved = tuple(channels_last(operand, len(shape)) for operand in operands)
            return channels_first(Value(each._operands[0].shape, dtype, op, moved, parameters))
    return Value(shape, dtype, op, operands, parameters)


def cast(x: Any, dtype: Any) -> Value:
    """Rounds to a float `dtype`, to nearest even. To s64 it rounds towards zero, and a bool says that x is not 0."""
    x, dtype = as_value(x, "cast's x"), dtype_name(dtype)
    if dtype not in (*FLOATS, "s64", "bool"):
        raise Error(
            f"cast gives {', '.join(FLOATS)}, s64 or bool, not {dtype}; for codes use ops.quantize(x, 1, 0, dtype)"
        )
    return elementwise(x.shape, dtype, "cast", (x,))


def dequantize(x: Any, scale: Any, zero_point: Any = 0) -> Value:
    """Returns `(x - zero_point) * scale` in f32.

    The scale and the zero point broadcast to x, and each is a number, an array or a graph value.
    """
    x = as_value(x, "dequantize's x")
    if x.dtype not in (*CODES, "s32"):
        raise Error(f"dequantize's x must be {', '.join(CODES)} or s32, not {x.dtype}")
    return elementwise(
        x.shape, "f32", "dequantize", (x, *_scale_and_zero_point("dequantize", x, x.dtype, scale, zero_point))
    )


def quantize(y: Any, scale: Any, zero_point: Any, dtype: Any) -> Value:
    """Returns `y / scale`, rounded half to even, plus the zero point, saturated to u8, s8 or fp8."""
    y, dtype = as_real(y, "quantize's y"), dtype_name(dtype)
    if dtype not in CODES:
        raise Error(f"quantize's dtype must be one of {', '.join(CODES)}, not {dtype}")
    return elementwise(y.shape, dtype, "quantize", (y, *_scale_and_zero_point("quantize", y, dtype, scale, zero_point)))


def relu(x: Any) -> Value:
    return _unary("relu", x)


def gelu(x: Any, approximate: str = "none") -> Value:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise Error(f"gelu's approximate must be 'none' or 'tanh', not {approximate!r:.60}")
    return _unary("gelu" if approximate == "none" else "gelu_tanh", x)


def silu(x: Any) -> Value:
    return _unary("silu", x)


def sigmoid(x: Any) -> Value:
    return _unary("sigmoid", x)


def tanh(x: Any) -> Value:
    return _unary("tanh", x)


def hardswish(x: Any) -> Value:
    return _unary("hardswish", x)


def hardsigmoid(x: Any) -> Value:
    return _unary("hardsigmoid", x)


def leaky_relu(x: Any, slope: float = 0.01) -> Value:
    return _unary("leaky_relu", x, as_number(slope, "leaky_relu's slope"))


def clamp(x: Any, low: float | None = None, high: float | None = None) -> Value:
    """Limits x to the range from `low` to `high`. None leaves that side open."""
    low = -math.inf if low is None else as_number(low, "clamp's low")
    high = math.inf if high is None else as_number(high, "clamp's high")
    if not low <= high:
        raise Error(f"clamp needs low <= high, not {low} and {high}")
    return _unary("clamp", x, low, high)


def exp(x: Any) -> Value:
    return _unary("exp", x)


def log(x: Any) -> Value:
    return _unary("log", x)


def sqrt(x: Any) -> Value:
    return _unary("sqrt", x)


def rsqrt(x: Any) -> Value:
    return _unary("rsqrt", x)


def sin(x: Any) -> Value:
    return _unary("sin", x)


def cos(x: Any) -> Value:
    return _unary("cos", x)


def erf(x: Any) -> Value:
    return _unary("erf", x)


def floor(x: Any) -> Value:
    return _unary("floor", x)


def ceil(x: Any) -> Value:
    return _unary("ceil", x)


def rint(x: Any) -> Value:
    """Rounds to the nearest whole number, and a half to the even one."""
    return _unary("rint", x)


def broadcast_to(x: Any, shape: Iterable[Any]) -> Value:
    x, wanted = as_value(x, "broadcast_to's x"), as_shape(shape)
    if broadcast(x.shape, wanted) != wanted:
        raise Error(f"cannot broadcast {spell(x.shape)} to {spell(wanted)}")
    return x if x.shape == wanted else Value(wanted, x.dtype, "broadcast", (x,))


def absolute(x: Any) -> Value:
    [x], dtype = as_operands("abs", {"x": x})
    return elementwise(x.shape, dtype, "abs", (x,))


def maximum(a: Any, b: Any) -> Value:
    return binary("maximum", a, b)


def minimum(a: Any, b: Any) -> Value:
    return binary("minimum", a, b)


def where(condition: Any, if_true: Any, if_false: Any) -> Value:
    """Takes each element from one of two operands. All three broadcast."""
    operands, dtype = as_operands("where", {"if_true": if_true, "if_false": if_false}, of_any_kind=True)
    return _broadcasting("where", dtype, _as_mask(condition, "where's condition"), *operands)


def binary(op: str, left: Any, right: Any) -> Value:
    operands, dtype = as_operands(op, {"left operand": left, "right operand": right})
    return _broadcasting(op, "f32" if dtype == "s64" and op == "divide" else dtype, *operands)


def power(base: Any, exponent: Any) -> Value:
    operands, dtype = as_operands("power", {"base": base, "exponent": exponent})
    if dtype == "s64":
        raise Error("a power of integers is not supported; apply ops.cast first")
    if is_number(exponent) and exponent in (0.5, 2):  # which NumPy too computes by themselves
        return (
            _broadcasting("sqrt", dtype, operands[0])
            if exponent == 0.5
            else _broadcasting("multiply", dtype, *[operands[0]] * 2)
        )
    return _broadcasting("power", dtype, *operands)


def compare(op: str, left: Any, right: Any) -> Value:
    operands, _ = as_operands(op, {"left operand": left, "right operand": right}, of_any_kind=True)
    return _broadcasting(op, "bool", *operands)


def logical(op: str, *masks: Any) -> Value:
    return _broadcasting(op, "bool", *(_as_mask(each, f"an operand of {op}") for each in masks))


def _as_mask(x: Any, what: str) -> Value:
    if (x := as_value(np.array(x) if isinstance(x, bool) else x, what)).dtype != "bool":
        raise Error(f"{what} is {x.dtype}; expected bool, as a comparison gives")
    return x


def _broadcasting(op: str, dtype: str, *operands: Value) -> Value:
    shape: Shape | None = ()
    for each in operands:
        shape = None if shape is None else broadcast(shape, each.shape)
    if shape is None:
        shapes = " and ".join(spell(each.shape) for each in operands)
        action = op if op in ("add", "subtract", "multiply", "divide") else f"apply {op} to"
        raise Error(f"cannot {action} shapes {shapes}: they do not broadcast")
    return elementwise(shape, dtype, op, operands)


def _unary(op: str, x: Any, *parameters: float) -> Value:
    x = as_real(x, f"{op}'s x")
    return elementwise(x.shape, x.dtype, op, (x,), parameters)


def _scale_and_zero_point(op: str, x: Value, dtype: str, scale: Any, zero_point: Any) -> list[Value]:
    """Checks the scale and the zero point, and returns them as values. A zero point known to be 0 is left out."""
    what, format = f"{op}'s zero_point", FORMATS[dtype]
    given = {
        "scale": as_real(scale, f"{op}'s scale")
        if isinstance(scale, Value)
        else constant(as_reals(scale, f"{op}'s scale"))
    }
    if isinstance(zero_point, Value):
        if zero_point.dtype not in ("u8", "s8", "s32"):
            raise Error(f"{what} must be u8, s8 or s32, not {zero_point.dtype}")
        given["zero_point"] = zero_point
    elif zero_point is not None and (known := as_reals(zero_point, what)).any():
        low, high = max(format.low, -(2**24) + 1), min(format.high, 2**24 - 1)
        if format.is_integer and (known != np.rint(known).clip(low, high)).any():
            raise Error(f"{what} must be whole, and from {low} to {high} for {dtype}")
        given["zero_point"] = constant(known.astype(np.int32))
    if "zero_point" in given and not format.is_integer:
        raise Error(f"fp8 codes have no zero point, so {what} must be 0")
    for name, value in given.items():
        if broadcast(x.shape, value.shape) != x.shape:
            raise Error(
                f"{op}'s {name} has shape {spell(value.shape)}, which does not broadcast to {spell(x.shape)}; "
                "one value for each row needs a last axis of 1"
            )
    return list(given.values())
