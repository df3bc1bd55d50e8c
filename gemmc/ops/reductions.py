"""Operations over whole axes: reductions, softmax and the norms."""

import math
from typing import Any

from ..arrays.conversion import as_number
from ..arrays.dtypes import FLOATS
from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.core.sizes import product, spell
from .operands import as_axis, as_flag, as_operand, as_real, as_value, broadcast
from .views import reshape


def total(x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    """Sums over an axis, a tuple of them, or all. Integers and masks are summed in s64."""
    return _reduce("sum", x, axis, keepdims)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    x = as_value(x, "mean's x")
    sums = _reduce("sum", x, axis, keepdims, "mean")
    return sums / product(x.shape[each] for each in _axes("mean", x, axis))


def greatest(x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return _reduce("max", x, axis, keepdims)


def least(x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return _reduce("min", x, axis, keepdims)


def softmax(x: Any, axis: int = -1) -> Value:
    x = as_real(x, "softmax's x")
    return Value(x.shape, x.dtype, "softmax", (x,), (as_axis(axis, x.shape, "softmax"),))


def log_softmax(x: Any, axis: int = -1) -> Value:
    x = as_real(x, "log_softmax's x")
    return Value(x.shape, x.dtype, "log_softmax", (x,), (as_axis(axis, x.shape, "log_softmax"),))


def layer_norm(x: Any, weight: Any, bias: Any = None, eps: float = 1e-5) -> Value:
    """Gives each row, along the last axis, a mean of 0 and a variance of 1, then applies the weight and the bias."""
    return _norm("layer_norm", x, {"weight": 1 if weight is None else weight, "bias": bias}, eps)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Value:
    """Divides each row, along the last axis, by its root mean square, and multiplies it by the weight."""
    return _norm("rms_norm", x, {"weight": 1 if weight is None else weight}, eps)


def _norm(op: str, x: Any, given: dict[str, Any], eps: Any) -> Value:
    x, eps = as_real(x, f"{op}'s x"), as_number(eps, f"{op}'s eps")
    if not x.shape or not 0 <= eps < math.inf:
        raise Error(
            f"{op} needs an x with at least one axis and an eps that is not negative, not {spell(x.shape)} and {eps}"
        )
    parameters = {name: as_operand(each, f"{op}'s {name}") for name, each in given.items() if each is not None}
    for name, each in parameters.items():
        if broadcast(x.shape, each.shape) != x.shape:
            raise Error(f"{op}'s {name} has shape {spell(each.shape)}; expected {spell(x.shape[-1:])}")
    return Value(x.shape, x.dtype, op, (x, *parameters.values()), (eps,))


def _axes(op: str, x: Value, axis: Any) -> list[int]:
    given = range(len(x.shape)) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted(as_axis(each, x.shape, op) for each in given)
    if len(set(axes)) < len(axes):
        raise Error(f"{op}'s axis names an axis twice: {axis!r:.60}")
    return axes


def _reduce(kind: str, x: Any, axis: Any, keepdims: Any, op: str = "") -> Value:
    """Reduces each run of neighbouring axes in turn, the last first."""
    x = as_value(x, f"{(op := op or kind)}'s x")
    axes, keepdims = _axes(op, x, axis), as_flag(keepdims, f"{op}'s keepdims")
    if x.dtype == "fp8":
        as_real(x, f"{op}'s x")
    dtype, remaining = "s64" if kind == "sum" and x.dtype not in FLOATS else x.dtype, list(axes)
    while remaining:
        run = [remaining.pop()]
        while remaining[-1:] == [run[0] - 1] and remaining != [0]:  # threads share the first
            run.insert(0, remaining.pop())
        x = Value(tuple(1 if at in run else size for at, size in enumerate(x.shape)), dtype, kind, (x,), (tuple(run),))
    return x if keepdims else reshape(x, [size for at, size in enumerate(x.shape) if at not in axes])
