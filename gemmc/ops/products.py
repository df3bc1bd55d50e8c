"""Matrix products."""

from typing import Any

from ..arrays.dtypes import FLOATS, promote
from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.core.sizes import factors, spell
from ..weights.quantized import QuantizedWeight
from .operands import as_operand, as_real, as_stored, as_value, broadcast, gather, weight
from .views import reshape, transpose


def linear(x: Any, w: Any, bias: Any = None, *, activations: str | None = None) -> Value:
    """Returns `x @ w.T + bias`, for x of shape `[..., K]` and w of shape `[N, K]`. The result has x's dtype.

    A stack of weights, `[E..., N, K]`, takes x of shape `[E..., M, K]` and a bias of `[N]` or `[E..., 1, N]`.
    With quantized weights other than fp8, `activations="int8"` quantizes each row of x on the fly, and `"int8-block"`
    each 32 values of a row.
    """
    x, w = as_value(x, "linear's x"), weight(w) if isinstance(w, QuantizedWeight) else as_value(w, "linear's w")
    if len(w.shape) > 2:
        bias = None if bias is None else as_operand(bias, "linear's bias")
        _check_stack(x, w, bias)
    elif len(w.shape) != 2 or x.shape[-1:] != w.shape[1:]:
        raise Error(
            f"linear takes x of shape [..., K] and w of shape [N, K], not {spell(x.shape)} and {spell(w.shape)}"
        )
    w, order = as_stored(w)
    x = x if order is None else gather(x, order)
    y = _product(x if activations is None else on_the_fly(x, w, activations), w, x.dtype)
    return with_bias("linear", y, bias)


def matmul(a: Any, b: Any) -> Value:
    """Returns `a @ b` by NumPy's rules, batches and their broadcasting included. 8-bit integers give exact s32."""
    a, b = as_value(a, "matmul's a"), as_value(b, "matmul's b")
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
    if (batch := broadcast(a.shape[:-2], b.shape[:-2])) is None:
        raise Error(f"matmul's batches, of {spell(a.shape)} and {spell(b.shape)}, do not broadcast")
    dtype = dtype_of_product(a, b, promote(a.dtype, b.dtype))
    return Value((*batch, a.shape[-2], b.shape[-1]), dtype, "matmul", (a, b))


def with_bias(op: str, y: Value, bias: Any, is_vector: bool = False) -> Value:
    if bias is None:
        return y
    if y.dtype == "s32":
        raise Error(f"a {op} of integers takes no bias; dequantize its operands, or its result and then add one")
    bias = as_operand(bias, f"{op}'s bias")
    if broadcast(y.shape, bias.shape) != y.shape or (is_vector and len(bias.shape) > 1):
        raise Error(f"{op}'s bias has shape {spell(bias.shape)}; expected {spell(y.shape[-1:])}")
    return Value(y.shape, y.dtype, "bias", (y, bias))


def _check_stack(x: Value, w: Value, bias: Value | None) -> None:
    *leading, n, k = w.shape
    if not all(isinstance(size, int) for size in leading):
        raise Error(f"linear's w is a stack, {spell(w.shape)}, whose leading axes must be static")
    if x.shape[:-2] != w.shape[:-2] or x.shape[-1] != k:
        raise Error(
            f"linear takes x of shape [E..., M, K] for a stack w of shape [E..., N, K], with the same leading axes, "
            f"not {spell(x.shape)} and {spell(w.shape)}"
        )
    # Broadcasting would give the rows of an [E, N] bias to the rows of x, and not to the matrices.
    if bias is not None and 1 < len(bias.shape) < len(w.shape):
        raise Error(f"linear's bias has shape {spell(bias.shape)}; expected [{n}] or {spell((*leading, 1, n))}")


def _product(x: Value, w: Value, dtype: str) -> Value:
    return Value((*x.shape[:-1], w.shape[-2]), dtype_of_product(x, w, dtype), "linear", (x, w))


def dtype_of_product(a: Value, b: Value, of_floats: str) -> str:
    if {a.dtype, b.dtype} <= {"u8", "s8"}:
        return "s32"
    if not {a.dtype, b.dtype} <= set(FLOATS):
        raise Error(
            f"a matrix product takes two floats or two 8-bit integers, not {a.dtype} and {b.dtype}; "
            "give codes their scale with ops.dequantize or gemmc.QuantizedWeight"
        )
    return of_floats


def on_the_fly(x: Value, w: Value, mode: Any) -> Value:
    if not isinstance(mode, str) or mode not in ("int8", "int8-block"):
        raise Error(f"linear's activations must be None, 'int8' or 'int8-block', not {mode!r:.60}")
    if any(factors(size)[1] for size in w.shape):
        raise Error(f"activations={mode!r} needs a static N and K, not N = {w.shape[-2]} and K = {w.shape[-1]}")
    while w._op in ("reshape", "transpose"):
        [w] = w._operands
    if w._op not in ("weight", "dequantize") or w._operands[0].dtype not in ("u8", "s8"):
        raise Error(
            f"activations={mode!r} needs int4 or int8 weights, or other codes that are not fp8; "
            "make them with gemmc.quantize_weight"
        )
    return Value(x.shape, "f32", "on_the_fly", (as_real(x, "linear's x"),), (mode,))
