"""The operations that are emitted as simpler ones. `recognize-attention` finds attention again, in any linalg."""

import math
from collections.abc import Callable
from typing import Any

from .. import ops
from ..arrays.dtypes import promote
from ..graph.values import Value
from ..ops.operands import as_operand
from ..passes.core.sizes import quotient
from ..passes.machine.formats import F32_MAX


def _shifted(x: Value, axis: int, lowest: float = -math.inf) -> Value:
    """Takes each row's greatest element from it. That one may pass NaN over, which reaches the sum anyway."""
    return x - Value((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype, "peak", (x,), ((axis,), lowest))


def _powers(shifted: Value) -> Value:
    return Value(shifted.shape, shifted.dtype, "softmax_term", (shifted,))


def _softmax(x: Value, axis: int) -> Value:
    powers = _powers(_shifted(x, axis))
    return powers * (1 / ops.sum(powers, axis, keepdims=True))


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = _shifted(x, axis)
    return shifted - ops.log(ops.sum(_powers(shifted), axis, keepdims=True))


def _fused(op: str, *operands: Value, eps: float | None = None) -> Value:
    """Returns one of the bodies that do several steps of a norm, with the shape of its first operand."""
    return Value(operands[0].shape, "f32", op, operands, () if eps is None else (eps,))


def _mean(x: Value) -> Value:
    return ops.mean(x, -1, keepdims=True)


def _inverse_root(squares: Value, eps: float, *mean: Value) -> Value:
    count = as_operand(squares.shape[-1], "the length of a row")
    return _fused("inverse_root", ops.sum(squares, -1, keepdims=True), count, *mean, eps=eps)


def _rms_norm(x: Value, weight: Value, eps: float) -> Value:
    return _fused("normed", x, _inverse_root(x * x, eps), weight)


def _layer_norm(x: Value, weight: Value, *rest: Any) -> Value:
    """Takes the mean twice, since far from zero the first one's rounding is large beside the deviations."""
    *bias, eps = rest
    near = x - _mean(x)
    error = _mean(near)
    return _fused("normed", near - error, _inverse_root(near * near, eps, error), weight, *bias)


def _attention(q: Value, k: Value, v: Value, *rest: Any) -> Value:
    *added, scale, soft_cap, band = rest
    (*batch, heads, queries, depth), (shared, keys) = q.shape, k.shape[-3:-1]
    grouped, rank = (*batch, shared, quotient(heads, shared) or 1, queries), len(q.shape) + 1
    k, v = (ops.reshape(each, (*each.shape[:-2], 1, *each.shape[-2:])) for each in (k, v))
    turned = ops.transpose(k, (*range(rank - 2), rank - 1, rank - 2))
    products = Value((*grouped, keys), "f32", "matmul", (ops.reshape(q, (*grouped, depth)), turned))
    if scale is None:
        scale = depth**-0.5 if isinstance(depth, int) else ops.rsqrt(as_operand(depth, "the size of a head"))
    scores = ops.reshape(products, (*q.shape[:-1], keys)) * scale
    scores = scores if soft_cap is None else ops.tanh(scores * (1 / soft_cap)) * soft_cap
    for each in added:
        scores = ops.where(each, scores, -math.inf) if each.dtype == "bool" else scores + each
    scores = scores if band == (None, None) else Value(scores.shape, "f32", "band", (scores,), band)
    powers = _powers(_shifted(scores, rank - 2, -F32_MAX))
    weights = powers * (1 / ops.maximum(ops.sum(powers, -1, keepdims=True), 1))
    weights = Value((*grouped, keys), promote(q.dtype, v.dtype), "reshape", (weights,))
    return ops.reshape(weights @ v, (*q.shape[:-1], v.shape[-1]))


# Each takes its operands, then the op's parameters.
COMPOSITES: dict[str, Callable[..., Value]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "attention": _attention,
}
