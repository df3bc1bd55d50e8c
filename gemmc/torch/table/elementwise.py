"""PyTorch's elementwise ops and reductions."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ... import ops
from ...arrays.dtypes import FLOATS
from ...graph.values import Value
from ...importing import arithmetic, images, movement
from ...importing.arithmetic import (
    Operand,
    add,
    apply,
    as_floats,
    clamped,
    converted,
    divide,
    multiply,
    subtract,
    where,
)
from ...passes.core.errors import Error
from ...passes.core.sizes import product
from .entries import VIEWS, axes_of, dtype_of, op

_OF_FLOATS: dict[str, Callable[[Value], Value]] = {
    **{name: getattr(ops, name) for name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf", "tanh", "sigmoid")},
    **{name: getattr(ops, name) for name in ("silu", "hardswish", "hardsigmoid")},
    "expm1": arithmetic.expm1,
    "log1p": arithmetic.log1p,
    "reciprocal": lambda x: 1 / x,
    "mish": lambda x: x * ops.tanh(arithmetic.softplus(x)),
    "log_sigmoid": lambda x: -arithmetic.softplus(-x),
}
_ROUNDINGS = {"floor": ops.floor, "ceil": ops.ceil, "round": ops.rint}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_LOGIC = {"and": "logical_and", "or": "logical_or", "xor": "not_equal", "not": "logical_not"}


def rounded(x: Value, dtype: str) -> Value:
    """Casts x. A narrow float is held in f32 inside a kernel, so it is first rounded to what PyTorch would hold."""
    is_unrounded = x.dtype in ("bf16", "f16") and x.dtype != dtype and x._op not in ("input", "cast")
    return converted(ops.cast(x, x.dtype) if is_unrounded else x, dtype)


def _compared(name: str, a: Value, other: Operand) -> Value:
    """PyTorch compares in the narrow dtype, where a number such as 0.1 is another."""
    pair = [a, other]
    for narrow in {each.dtype for each in pair if isinstance(each, Value)} & {"bf16", "f16"}:
        pair = [
            ops.cast(each, each.dtype if each.shape and each.dtype in FLOATS else narrow)
            if isinstance(each, Value)
            else arithmetic.full((), each, narrow)
            for each in pair
        ]
    return apply(name, *pair)


def _logical(name: str, *operands: Value) -> Value:
    return apply(name, *(converted(each, "bool") for each in operands))


def _bitwise(name: str, *operands: Value) -> Value:
    if any(each.dtype != "bool" for each in operands):
        raise Error("gemmc has no bitwise ops on integers")
    return apply(name, *operands)


def _of_floats(function: Callable[[Value], Value], x: Value) -> Value:
    return function(as_floats(x))


def _to_whole(function: Callable[[Value], Value], x: Value) -> Value:
    return function(rounded(x, "f32")) if x.dtype in FLOATS else x


for _name, _function in _OF_FLOATS.items():
    op(_name)(functools.partial(_of_floats, _function))
for _name, _rounding in _ROUNDINGS.items():
    op(_name)(functools.partial(_to_whole, _rounding))
for _name, _ours in _COMPARISONS.items():
    op(_name)(functools.partial(_compared, _ours))
for _name, _ours in _LOGIC.items():
    op(f"logical_{_name}")(functools.partial(_logical, _ours))
    op(f"bitwise_{_name}", "invert" if _name == "not" else _name)(functools.partial(_bitwise, _ours))
for _name in "maximum", "minimum", "abs":
    op(_name)(functools.partial(apply, _name))

op("add", "radd")(lambda a, other, alpha=1: add(a, other if alpha == 1 else multiply(other, alpha)))
op("sub", "subtract")(lambda a, other, alpha=1: subtract(a, other if alpha == 1 else multiply(other, alpha)))
op("rsub")(lambda a, other, alpha=1: subtract(other, arithmetic.scaled(a, alpha)))
op("mul", "rmul", "multiply")(lambda a, other: multiply(a, other))
op("neg", "negative")(lambda x: multiply(x, -1))
op("square")(lambda x: multiply(x, x))
op("pow")(lambda base, exponent: arithmetic.power(base, exponent))
op("rpow")(lambda exponent, base: arithmetic.power(base, exponent))
op("remainder", "mod")(lambda a, other: arithmetic.remainder(a, other, has_divisors_sign=True))
op("addcmul")(lambda x, a, b, value=1: add(x, arithmetic.scaled(multiply(a, b), value)))
op("sign")(lambda x: where(apply("not_equal", x, x), 0, arithmetic.sign(x)))
op("isnan")(lambda x: apply("not_equal", x, x))
op("isinf")(lambda x: abs(rounded(x, "f32")) == math.inf)
op("isfinite")(lambda x: abs(rounded(x, "f32")) < math.inf)
op("clamp", "clip")(lambda x, min=None, max=None: clamped(x, min, max))
op("clamp_min")(lambda x, min: clamped(x, min, None))
op("clamp_max")(lambda x, max: clamped(x, None, max))
op("hardtanh")(lambda x, min_val=-1, max_val=1: clamped(x, min_val, max_val))
op("relu")(lambda x: clamped(x, 0, None))
op("relu6")(lambda x: clamped(x, 0, 6))
op("gelu")(lambda x, approximate="none": ops.gelu(x, approximate))
op("leaky_relu")(lambda x, negative_slope=0.01: ops.leaky_relu(x, negative_slope))
op("prelu", "_prelu_kernel")(
    lambda x, w: where(x > 0, x, multiply(x, images.for_each_channel(x, w) if len(w.shape) == 1 else w))
)
op("masked_fill")(lambda x, mask, value: where(mask, value, x))
op("where")(lambda condition, input, other: where(condition, input, other))
op("softmax", "_softmax")(lambda x, dim, half_to_float=None, dtype=None: ops.softmax(_as(x, dtype), dim))
op("log_softmax", "_log_softmax")(lambda x, dim, half_to_float=None, dtype=None: ops.log_softmax(_as(x, dtype), dim))


@op("to", "_to_copy")
def _to(x: Value, dtype: Any = None, **_: Any) -> Value:
    return _as(x, dtype)


def _as(x: Value, dtype: Any) -> Value:
    return x if dtype is None else rounded(x, dtype_of(dtype))


@op("div", "divide", "true_divide", "truediv")
def _div(a: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return divide(a, other)
    rest = arithmetic.remainder(a, other, has_divisors_sign=rounding_mode == "floor")
    return apply("quotient", subtract(a, rest), other)


op("floor_divide", "floordiv")(functools.partial(_div, rounding_mode="floor"))


@op("elu")
def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return ops.where(x > 0, x, arithmetic.expm1(x * input_scale) * alpha) * scale


@op("softplus")
def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return ops.where(x * beta > threshold, x, arithmetic.softplus(x * beta) / beta)


@op("glu")
def _glu(x: Value, dim: int = -1) -> Value:
    value, gate = movement.split_evenly(x, dim, count=2)
    return value * ops.sigmoid(gate)


@op("dropout", "feature_dropout", "alpha_dropout", among=VIEWS)
def _dropout(x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise Error("it is in training mode")
    return x


@op("_safe_softmax")
def _safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    return ops.where(ops.min(x == -math.inf, dim, keepdims=True), 0, ops.softmax(_as(x, dtype), dim))


def _reduced(
    function: Callable[..., Value], x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x = _as(x, dtype)
    return images.reduced(function, x, axes_of(x, dim), keepdim)


def _of_masks(function: Callable[..., Value], x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _reduced(function, converted(x, "bool"), None if dim is None else int(dim), keepdim)


def _extreme(is_max: bool, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):
        return apply("maximum" if is_max else "minimum", x, dim)
    values = _reduced(ops.max if is_max else ops.min, x, dim, keepdim)
    return values if dim is None else [values, _place(is_max, x, dim, keepdim)]


def _place(is_max: bool, x: Value, dim: int, keepdim: bool = False) -> Value:
    return movement.place_of_extreme(rounded(x, "f32") if x.dtype in FLOATS else x, dim, is_max, keepdim)


for _name, _reduction in ("sum", ops.sum), ("mean", ops.mean), ("amax", ops.max), ("amin", ops.min):
    op(_name)(functools.partial(_reduced, _reduction))
for _name, _is_max in ("max", True), ("min", False):
    op(_name)(functools.partial(_extreme, _is_max))
    op(f"arg{_name}")(functools.partial(_place, _is_max))
    op("any" if _is_max else "all")(functools.partial(_of_masks, ops.max if _is_max else ops.min))


@op("var")
def _var(
    x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    centred, count = x - ops.mean(x, axes := axes_of(x, dim), keepdims=True), product(x.shape[axis] for axis in axes)
    rest = ops.relu(subtract(arithmetic.full((), count, "f32"), int(unbiased) if correction is None else correction))
    return ops.sum(centred * centred, axes, keepdim) / rest


op("std")(lambda *args, **kwargs: ops.sqrt(_var(*args, **kwargs)))


@op("linalg_vector_norm")
def _vector_norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if ord not in (1, 2):
        raise Error("gemmc has only the norms of order 1 and 2")
    x = _as(x, dtype)
    return _reduced(ops.sum, abs(x), dim, keepdim) if ord == 1 else ops.sqrt(_reduced(ops.sum, x * x, dim, keepdim))
