"""What each elementwise operation of a graph computes, on scalars."""

import math as real
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ..passes.core.signature import SIZE
from ..passes.ir.mlir import arith, ir, math
from ..passes.ir.scalars import (
    add,
    constant,
    convert,
    integer_type,
    is_integer,
    multiply,
    softmax_term,
    subtract,
    type_of,
)


def _times(x: ir.Value, factor: float) -> ir.Value:
    return arith.mulf(x, constant(x.type, factor))


def _plus(x: ir.Value, addend: float) -> ir.Value:
    return arith.addf(x, constant(x.type, addend))


def _clamp(x: ir.Value, low: float, high: float) -> ir.Value:
    """Clamps x by comparing and selecting, so NaN stays. Each side is one x86 instruction; `maximumf` is three."""
    for predicate, bound, none in (arith.CmpFPredicate.OLT, low, -real.inf), (arith.CmpFPredicate.OGT, high, real.inf):
        if bound != none:
            x = arith.select(arith.cmpf(predicate, x, limit := constant(x.type, bound)), limit, x)
    return x


def _over_one_plus_exp(numerator: ir.Value, exponent: ir.Value) -> ir.Value:
    return arith.divf(numerator, _plus(math.exp(exponent), 1))


def _hardsigmoid(x: ir.Value) -> ir.Value:
    return _times(_clamp(_plus(x, 3), 0, 6), 1 / 6)


def _gelu_tanh(x: ir.Value) -> ir.Value:
    """Emits GELU's tanh form as x sigmoid(2 u), since x (1 + tanh(u)) / 2 cancels in the negative tail."""
    cubic = arith.mulf(x, _plus(_times(arith.mulf(x, x), 0.044715), 1))
    return _over_one_plus_exp(x, _times(cubic, -2 * real.sqrt(2 / real.pi)))


def _leaky_relu(x: ir.Value, slope: float) -> ir.Value:
    return arith.select(arith.cmpf(arith.CmpFPredicate.OLT, x, constant(x.type, 0)), _times(x, slope), x)


def _inverse_root(squares: ir.Value, count: ir.Value, *rest: Any) -> ir.Value:
    """Emits one over a row's deviation, from the sum of its squares, any mean that it has, and eps."""
    *mean, eps = rest
    variance = arith.divf(squares, count)
    for each in mean:
        variance = _clamp(arith.subf(variance, arith.mulf(each, each)), 0, real.inf)
    return math.rsqrt(_plus(variance, eps))


def _either(of_floats: Callable[..., ir.Value], of_integers: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    return lambda *items: (of_integers if is_integer(items[0]) else of_floats)(*items)


def _comparison(of_floats: str, of_integers: str) -> Callable[..., ir.Value]:
    return _either(
        partial(arith.cmpf, arith.CmpFPredicate[of_floats]), partial(arith.cmpi, arith.CmpIPredicate[of_integers])
    )


def element_type(dtype: str) -> ir.Type:
    return integer_type(1) if dtype == "bool" else integer_type(8) if dtype == SIZE else type_of(dtype)


def as_type(x: ir.Value, element: ir.Type, is_unsigned: bool) -> ir.Value:
    """Converts as `ops.cast` does. A float that is past s64 becomes the nearest, and NaN becomes 0."""
    if x.type == element:
        return x
    if str(element) == "i1":
        x = x if is_integer(x) else convert(x, type_of("f32"))
        return BODIES["not_equal"](x, constant(x.type, 0))
    if isinstance(element, ir.IntegerType) and not is_integer(x):
        x = _clamp(convert(x, type_of("f32")), -(2.0**63), 2.0**63 - 2.0**39)
        return arith.fptosi(element, arith.select(arith.cmpf(arith.CmpFPredicate.UNO, x, x), constant(x.type, 0), x))
    if isinstance(element, ir.IntegerType) and element.width < x.type.width:
        return arith.trunci(element, x)
    return convert(x, element, is_unsigned or str(x.type) == "i1")


# Each takes its operands as scalars of one type, f32 unless all are integers, and then the op's parameters.
BODIES: dict[str, Callable[..., ir.Value]] = {
    "add": add,
    "bias": arith.addf,
    "subtract": subtract,
    "multiply": multiply,
    "divide": arith.divf,
    "relu": lambda x: _clamp(x, 0, real.inf),
    "gelu": lambda x: arith.mulf(_times(x, 0.5), _plus(math.erf(_times(x, real.sqrt(0.5))), 1)),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _over_one_plus_exp(x, arith.negf(x)),
    "sigmoid": lambda x: _over_one_plus_exp(constant(x.type, 1), arith.negf(x)),
    "tanh": math.tanh,
    **{name: getattr(math, name) for name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf", "floor", "ceil")},
    "rint": math.roundeven,
    "quotient": arith.divsi,
    "broadcast": lambda x: x,
    "softmax_term": softmax_term,
    "inverse_root": _inverse_root,
    "normed": lambda x, by, weight, *bias: reduce(arith.addf, bias, arith.mulf(arith.mulf(x, by), weight)),
    "power": math.powf,
    "abs": _either(math.absf, lambda x: arith.maxsi(x, arith.subi(constant(x.type, 0), x))),
    "maximum": _either(arith.maximumf, arith.maxsi),
    "minimum": _either(arith.minimumf, arith.minsi),
    "less": _comparison("OLT", "slt"),
    "less_equal": _comparison("OLE", "sle"),
    "greater": _comparison("OGT", "sgt"),
    "greater_equal": _comparison("OGE", "sge"),
    "equal": _comparison("OEQ", "eq"),
    "not_equal": _comparison("UNE", "ne"),
    "logical_and": arith.andi,
    "logical_or": arith.ori,
    "logical_not": lambda x: arith.xori(x, constant(x.type, 1)),
    "where": arith.select,
    "hardswish": lambda x: arith.mulf(x, _hardsigmoid(x)),
    "hardsigmoid": _hardsigmoid,
    "leaky_relu": _leaky_relu,
    "clamp": _clamp,
}
