"""ONNX's elementwise ops and reductions."""

import functools
import math
from collections.abc import Callable

import onnx

from ... import ops
from ...arrays.dtypes import FLOATS, numpy_dtype
from ...graph.values import Value
from ...passes.core.errors import Error
from ...passes.core.sizes import product
from .. import arithmetic, images, movement
from ..arithmetic import add, apply, converted, multiply, where
from ..contents import integers, listed, number_in
from ..facts import facts
from .table import Tensor, contrib, dtype_of, op

_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: getattr(ops, name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt")},
    **{name: getattr(ops, name.lower()) for name in ("Sin", "Cos", "Erf", "Floor", "Ceil")},
    "Round": ops.rint,
    "HardSwish": ops.hardswish,
    "Softplus": arithmetic.softplus,
    "Expm1": arithmetic.expm1,
    "Log1p": arithmetic.log1p,
    "Sign": arithmetic.sign,
    "Abs": lambda x: apply("abs", x),
    "Neg": lambda x: multiply(x, -1),
    "Reciprocal": lambda x: 1 / x,
}
_ARITHMETIC = {"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Max": "maximum", "Min": "minimum"}
_TESTS = {
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "not_equal",
}
_REDUCTIONS = {"ReduceSum": ops.sum, "ReduceMean": ops.mean, "ReduceMax": ops.max, "ReduceMin": ops.min}


def _unary(function: Callable[[Value], Value], x: Value) -> Value:
    return converted(function(x), x.dtype)


def _combined(name: str, *operands: Value) -> Value:
    return converted(functools.reduce(functools.partial(apply, name), operands), operands[0].dtype)


def _reduced(
    function: Callable[..., Value],
    x: Value,
    axes: Tensor | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = () if axes is None else tuple(integers(axes, "axes"))
    if not isinstance(x, Value):
        raise Error("its input is empty, or of a dtype that gemmc does not have")
    if not chosen and noop_with_empty_axes:
        return x
    return converted(images.reduced(function, x, chosen or None, bool(keepdims)), x.dtype)


def _arg_extreme(is_max: bool, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return movement.place_of_extreme(x, axis, is_max, bool(keepdims), bool(select_last_index))


for _name, _function in _UNARY.items():
    op(_name)(functools.partial(_unary, _function))
for _name, _ours in _ARITHMETIC.items():
    op(_name)(functools.partial(_combined, _ours))
for _name, _ours in (*_TESTS.items(), ("Not", "logical_not")):
    op(_name)(functools.partial(apply, _ours))
for _name, _reduction in _REDUCTIONS.items():
    op(_name, takes_arrays=True)(functools.partial(_reduced, _reduction))
op("ArgMax")(functools.partial(_arg_extreme, True))
op("ArgMin")(functools.partial(_arg_extreme, False))


@op("ReduceProd")
def _reduce_prod(x: Value, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    if len(x.shape) != 1 or x.dtype in FLOATS or (axes is None and noop_with_empty_axes):
        raise Error("gemmc multiplies out only a shape")
    return arithmetic.full((1,) * keepdims, product(listed(x, "input")), x.dtype)


@op("Div")
def _div(a: Value, b: Value) -> Value:
    return _combined("divide" if a.dtype in FLOATS else "quotient", a, b)


@op("Mod")
def _mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return converted(arithmetic.remainder(a, b, has_divisors_sign=not fmod), a.dtype)


@op("Pow")
def _pow(a: Value, b: Value) -> Value:
    if a.dtype not in FLOATS and b.dtype in FLOATS:
        raise Error("gemmc would round a power of integers through f32")
    return converted(arithmetic.power(a, b), a.dtype)


@op("Mean")
def _mean(*operands: Value) -> Value:
    return _combined("add", *operands) / len(operands)


@op("Where")
def _where(condition: Value, if_true: Value, if_false: Value) -> Value:
    return converted(where(condition, if_true, if_false), if_true.dtype)


@op("Clip")
def _clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return converted(arithmetic.clamped(x, low, high), x.dtype)


@op("IsNaN")
def _is_nan(x: Value) -> Value:
    return apply("not_equal", x, x)


@op("IsInf")
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (x == (-math.inf if detect_negative else math.nan)) | (x == (math.inf if detect_positive else math.nan))


@op("Cast", takes_arrays=True)
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if isinstance(x, Value):
        return _converted(x, dtype_of(to))
    if (wanted := onnx.helper.tensor_dtype_to_np_dtype(to)).kind not in "biuf" or x.dtype.kind not in "biuf":
        raise Error(f"gemmc does not cast {x.dtype} to {wanted}")
    return x.astype(wanted)


@op("CastLike", takes_arrays=True)
def _cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = numpy_dtype(like.dtype) if isinstance(like, Value) else like.dtype
    return _cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))


def _converted(x: Value, dtype: str) -> Value:
    return converted(facts().as_floats.get(x, x) if dtype in FLOATS else x, dtype)


@op("Identity", takes_arrays=True)
def _identity(x: Tensor) -> Tensor:
    return x


@op("Dropout")
def _dropout(x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int = 0) -> list[Value]:
    if training is not None and number_in(training) != 0:
        raise Error("it may be in training mode")
    return [x, arithmetic.full(x.shape, True, "bool")]


@op("LeakyRelu")
def _leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha)


@op("HardSigmoid")
def _hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clamp(x * alpha + beta, 0, 1)


@op("Gelu")
@contrib("Gelu")
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, approximate)


@contrib("BiasGelu")
def _bias_gelu(x: Value, bias: Value) -> Value:
    return ops.gelu(add(x, bias))


@contrib("FastGelu")
def _fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(x if bias is None else add(x, bias), "tanh")


@contrib("QuickGelu")
def _quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@op("Softmax")
def _softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.softmax(x, axis)


@op("LogSoftmax")
def _log_softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.log_softmax(x, axis)


@op("CumSum")
def _cum_sum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return converted(movement.running_sums(x, integers(axis, "axis")[0], bool(exclusive), bool(reverse)), x.dtype)
