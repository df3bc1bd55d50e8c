"""What each elementwise operation of a graph computes, on scalars."""

import math as real
from collections.abc import Callable

from ..passes.ir.mlir import arith, ir, math
from ..passes.ir.scalars import constant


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


# Each takes its operands as f32 scalars, then the op's parameters.
BODIES: dict[str, Callable[..., ir.Value]] = {
    "add": arith.addf,
    "bias": arith.addf,
    "subtract": arith.subf,
    "multiply": arith.mulf,
    "divide": arith.divf,
    "relu": lambda x: _clamp(x, 0, real.inf),
    "gelu": lambda x: arith.mulf(_times(x, 0.5), _plus(math.erf(_times(x, real.sqrt(0.5))), 1)),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _over_one_plus_exp(x, arith.negf(x)),
    "sigmoid": lambda x: _over_one_plus_exp(constant(x.type, 1), arith.negf(x)),
    "tanh": math.tanh,
    "rsqrt": math.rsqrt,
    "hardswish": lambda x: arith.mulf(x, _hardsigmoid(x)),
    "hardsigmoid": _hardsigmoid,
    "leaky_relu": _leaky_relu,
    "clamp": _clamp,
}
