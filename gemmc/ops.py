"""The operations of a graph. Each takes graph values, or arrays, which it copies as constants.

Arithmetic is in f32. A value is rounded to its dtype only where it is an output, an operand of a
matrix product or the result of `cast`.
"""

import itertools
import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from .arrays import Array, as_constant, as_number, as_reals, is_number
from .dtypes import CODES, FLOATS, dtype_name, numpy_dtype, promote
from .graph import Value, as_shape, constant_array
from .passes.support.errors import Error
from .passes.support.formats import FORMATS
from .passes.support.sizes import Shape, check_shape, factors, product, quotient, spell
from .weights import QuantizedWeight

__all__ = [
    "cast",
    "clamp",
    "dequantize",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "linear",
    "matmul",
    "quantize",
    "relu",
    "reshape",
    "sigmoid",
    "silu",
    "tanh",
    "transpose",
]


def linear(x: Any, w: Any, bias: Any = None, *, activations: str | None = None) -> Value:
    """`x @ w.T + bias`, for x of shape `[..., K]` and w of shape `[N, K]`. The result has x's dtype.

    With int4 or int8 weights, `activations="int8"` quantizes each row of x on the fly, and `"int8-block"` each
    32 values of a row.
    """
    x, w = _value(x, "linear's x"), _value(w, "linear's w")
    if len(w.shape) != 2 or x.shape[-1:] != w.shape[1:]:
        raise Error(
            f"linear takes x of shape [..., K] and w of shape [N, K], not {spell(x.shape)} and {spell(w.shape)}"
        )
    if w._op == "gather":  # the weights lie sorted by group, so it is x that is put in their order
        w, places = w._operands
        x = _gather(x, np.argsort(constant_array(places)))
    y = _product(x if activations is None else _on_the_fly(x, w, activations), w, x.dtype)
    if bias is None:
        return y
    if y.dtype == "s32":
        raise Error("a linear of integers takes no bias; dequantize its operands, or its result and then add one")
    bias = _operand(bias, "linear's bias")
    if _broadcast(y.shape, bias.shape) != y.shape:
        raise Error(f"linear's bias has shape {spell(bias.shape)}; expected {spell(y.shape[-1:])}")
    return Value(y.shape, y.dtype, "bias", (y, bias))


def matmul(a: Any, b: Any) -> Value:
    """`a @ b` by NumPy's rules, batches and their broadcasting included. 8-bit integers give exact s32."""
    a, b = _value(a, "matmul's a"), _value(b, "matmul's b")
    if not b.shape or a.shape[-1:] != b.shape[-2:][:1]:
        raise Error(
            f"matmul takes a of shape [..., K] and b of shape [K, N], or batches of them, "
            f"not {spell(a.shape)} and {spell(b.shape)}"
        )
    if len(b.shape) == 1:
        return reshape(matmul(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    if len(b.shape) == 2:
        return _product(a, transpose(b), promote(a.dtype, b.dtype))
    if len(a.shape) == 1:
        return reshape(matmul(reshape(a, (1, *a.shape)), b), (*b.shape[:-2], b.shape[-1]))
    if (batch := _broadcast(a.shape[:-2], b.shape[:-2])) is None:
        raise Error(f"matmul's batches, of {spell(a.shape)} and {spell(b.shape)}, do not broadcast")
    dtype = _dtype_of_product(a, b, promote(a.dtype, b.dtype))
    return Value((*batch, a.shape[-2], b.shape[-1]), dtype, "matmul", (a, b))


def cast(x: Any, dtype: Any) -> Value:
    """Rounds to a float `dtype`, to nearest even."""
    x, dtype = _value(x, "cast's x"), dtype_name(dtype)
    if dtype not in FLOATS:
        raise Error(f"cast gives {', '.join(FLOATS)}, not {dtype}; for codes use ops.quantize(x, 1, 0, dtype)")
    return Value(x.shape, dtype, "cast", (x,))


def dequantize(x: Any, scale: Any, zero_point: Any = 0) -> Value:
    """`(x - zero_point) * scale` in f32. The two broadcast to x, and each is a number, an array or a graph value."""
    x = _value(x, "dequantize's x")
    if x.dtype in FLOATS:
        raise Error(f"dequantize's x must be {', '.join(CODES)} or s32, not {x.dtype}")
    return Value(x.shape, "f32", "dequantize", (x, *_scale_and_zero_point("dequantize", x, x.dtype, scale, zero_point)))


def quantize(y: Any, scale: Any, zero_point: Any, dtype: Any) -> Value:
    """`y / scale`, rounded half to even, plus the zero point, saturated to u8, s8 or fp8."""
    y, dtype = _real(y, "quantize's y"), dtype_name(dtype)
    if dtype not in CODES:
        raise Error(f"quantize's dtype must be one of {', '.join(CODES)}, not {dtype}")
    return Value(y.shape, dtype, "quantize", (y, *_scale_and_zero_point("quantize", y, dtype, scale, zero_point)))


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
    """None leaves that side open."""
    low = -math.inf if low is None else as_number(low, "clamp's low")
    high = math.inf if high is None else as_number(high, "clamp's high")
    if not low <= high:
        raise Error(f"clamp needs low <= high, not {low} and {high}")
    return _unary("clamp", x, low, high)


def reshape(x: Any, shape: Iterable[Any]) -> Value:
    """One size may be -1. Dynamic sizes multiply: `"B*S"`, or `x.shape[0] * x.shape[1]`."""
    x, asked = _value(x, "reshape's x"), as_shape((shape,) if isinstance(shape, Integral) else shape)
    rest = quotient(product(x.shape), product(size for size in asked if size != -1))
    if rest is None or asked.count(-1) > 1 or (-1 not in asked and rest != 1):
        raise Error(f"cannot reshape {spell(x.shape)} to {spell(asked)}: they must always have as many elements")
    return Value(tuple(rest if size == -1 else size for size in asked), x.dtype, "reshape", (x,))


def transpose(x: Any, axes: Iterable[int] | None = None) -> Value:
    """Axis i of the result is axis `axes[i]` of x. By default the axes are reversed."""
    x = _value(x, "transpose's x")
    rank = len(x.shape)
    given = range(rank)[::-1] if axes is None else axes
    listed = list(itertools.islice(given, rank + 1)) if np.iterable(given) else [None]
    order = tuple(int(axis) % rank for axis in listed if isinstance(axis, Integral) and -rank <= int(axis) < rank)
    if len(listed) != rank or len(set(order)) != rank:
        raise Error(f"transpose's axes must name each of the {rank} axes of {spell(x.shape)} once, not {axes!r:.60}")
    return Value(tuple(x.shape[axis] for axis in order), x.dtype, "transpose", (x,), (order,))


def _product(x: Value, w: Value, dtype: str) -> Value:
    return Value((*x.shape[:-1], w.shape[0]), _dtype_of_product(x, w, dtype), "linear", (x, w))


def _dtype_of_product(a: Value, b: Value, of_floats: str) -> str:
    if {a.dtype, b.dtype} <= {"u8", "s8"}:
        return "s32"
    if not {a.dtype, b.dtype} <= set(FLOATS):
        raise Error(
            f"a matrix product takes two floats or two 8-bit integers, not {a.dtype} and {b.dtype}; "
            "give codes their scale with ops.dequantize or gemmc.QuantizedWeight"
        )
    return of_floats


def _on_the_fly(x: Value, w: Value, mode: Any) -> Value:
    if not isinstance(mode, str) or mode not in ("int8", "int8-block"):
        raise Error(f"linear's activations must be None, 'int8' or 'int8-block', not {mode!r:.60}")
    if any(factors(size)[1] for size in w.shape):
        raise Error(f"activations={mode!r} needs a static N and K, not N = {w.shape[0]} and K = {w.shape[1]}")
    while w._op in ("reshape", "transpose"):
        [w] = w._operands
    if w._op not in ("weight", "dequantize") or w._operands[0].dtype not in ("u8", "s8"):
        raise Error(f"activations={mode!r} needs int4 or int8 weights; make them with gemmc.quantize_weight")
    return Value(x.shape, "f32", "on_the_fly", (_real(x, "linear's x"),), (mode,))


def _scale_and_zero_point(op: str, x: Value, dtype: str, scale: Any, zero_point: Any) -> list[Value]:
    """A zero point that is known to be 0 is left out."""
    what, format = f"{op}'s zero_point", FORMATS[dtype]
    given = {
        "scale": _real(scale, f"{op}'s scale")
        if isinstance(scale, Value)
        else _constant(as_reals(scale, f"{op}'s scale"))
    }
    if isinstance(zero_point, Value):
        if not FORMATS[zero_point.dtype].is_integer:
            raise Error(f"{what} must be u8, s8 or s32, not {zero_point.dtype}")
        given["zero_point"] = zero_point
    elif zero_point is not None and (known := as_reals(zero_point, what)).any():
        low, high = max(format.low, -(2**24) + 1), min(format.high, 2**24 - 1)
        if format.is_integer and (known != np.rint(known).clip(low, high)).any():
            raise Error(f"{what} must be whole, and from {low} to {high} for {dtype}")
        given["zero_point"] = _constant(known.astype(np.int32))
    if "zero_point" in given and not format.is_integer:
        raise Error(f"fp8 codes have no zero point, so {what} must be 0")
    for name, value in given.items():
        if _broadcast(x.shape, value.shape) != x.shape:
            raise Error(
                f"{op}'s {name} has shape {spell(value.shape)}, which does not broadcast to {spell(x.shape)}; "
                "one value for each row needs a last axis of 1"
            )
    return list(given.values())


def _gather(x: Value, columns: Array) -> Value:
    return Value(x.shape, x.dtype, "gather", (x, _constant(columns.astype(np.int32))))


def _unary(op: str, x: Any, *parameters: float) -> Value:
    x = _real(x, f"{op}'s x")
    return Value(x.shape, x.dtype, op, (x,), parameters)


def _binary(op: str, left: Any, right: Any) -> Value:
    operands = _operand(left, f"{op}'s left operand"), _operand(right, f"{op}'s right operand")
    shape = _broadcast(operands[0].shape, operands[1].shape)
    if shape is None:
        raise Error(
            f"cannot {op} shapes {spell(operands[0].shape)} and {spell(operands[1].shape)}: they do not broadcast"
        )
    return Value(shape, promote(*(value.dtype for value in operands if value._op != "number")), op, operands)


def _broadcast(left: Shape, right: Shape) -> Shape | None:
    pairs = list(itertools.zip_longest(reversed(left), reversed(right), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


def _operand(x: Any, what: str) -> Value:
    """A number takes on the dtype of what it is combined with, and keeps f32's precision."""
    return Value((), "f32", "number", _parameters=(as_number(x, what),)) if is_number(x) else _real(x, what)


def _real(x: Any, what: str) -> Value:
    x = _value(x, what)
    if x.dtype not in FLOATS:
        raise Error(f"{what} is {x.dtype}, but arithmetic takes floats; apply ops.dequantize or ops.cast first")
    return x


def _value(x: Any, what: str) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, QuantizedWeight):
        parameters = x._centred_parameters()
        codes = Value(x.shape, "s8" if x._format.is_integer else "fp8", "codes", _parameters=(x,))
        operands = codes, *map(_constant, parameters.values())
        weight = Value(x.shape, "f32", "weight", operands, (x.bits, x.group_size, *parameters))
        return weight if x._places is None else _gather(weight, x._places)
    array = as_constant(x, what)
    try:
        return _constant(array)
    except (Error, MemoryError) as error:
        raise Error(f"{what}: {error}") from None


def _constant(array: Array) -> Value:
    dtype = dtype_name(array.dtype)
    check_shape(array.shape)
    return Value(array.shape, dtype, "constant", _parameters=(np.array(array, numpy_dtype(dtype), order="C"),))
