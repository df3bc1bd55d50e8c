"""ONNX's quantized ops. Each becomes a product of dequantized codes, which the passes turn into one of codes."""

from typing import Any

import numpy as np

from ... import ops
from ...arrays.dtypes import FLOATS, dtype_name
from ...files.contents import Entry
from ...files.onnx import NBITS_INPUTS, nbits_weight
from ...graph.values import Value, constant_array
from ...ops.operands import as_value
from ...passes.core.errors import Error
from ...weights.quantized import QuantizedWeight
from .. import layers, movement
from ..arithmetic import add, converted, multiply, subtract
from ..codes import once
from ..contents import number_in
from ..facts import facts
from ..movement import axis_of, reshaped, swapped, with_size
from .layers import Counts, conv
from .rounding import Round
from .table import MICROSOFT, Tensor, contrib, dtype_of, op

_NIBBLES = {"int4": np.int8, "uint4": np.uint8}


def _array(x: Tensor, what: str) -> Any:
    if isinstance(x, Value) and x._op != "constant":
        raise Error(f"its {what} must be constant")
    return constant_array(x) if isinstance(x, Value) else x


def _along(parameter: Tensor, x: Value, axis: int, block_size: int = 0) -> Any:
    """Shapes a scale or a zero point to broadcast to x. A constant stays an array, so that zeros are left out."""
    if not isinstance(parameter, Value):
        raise Error(f"gemmc takes a scale or a zero point of {parameter.dtype} only for a constant matrix")
    if block_size:
        spread = movement.repeated(parameter, with_size((1,) * len(x.shape), axis_of(x, axis), block_size), True)
        return movement.narrowed(spread, axis_of(x, axis), 0, x.shape[axis])
    if all(size == 1 for size in parameter.shape):
        shape: Any = ()
    else:
        is_vector = len(parameter.shape) == 1
        shape = with_size((1,) * len(x.shape), axis_of(x, axis), parameter.shape[0]) if is_vector else parameter.shape
    if parameter._op != "constant":
        return reshaped(parameter, shape)
    return constant_array(parameter).reshape(shape).astype(np.float32)


def dequantized(x: Value, scale: Tensor | None, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Value:
    if x.dtype == "fp8" and isinstance(zero_point, Value) and zero_point._op != "constant":
        raise Error("its zero point must be a constant 0 for fp8")
    given = (each if each is None else _along(each, x, axis, block_size) for each in (scale, zero_point))
    scale, zero_point = given
    return ops.dequantize(x, 1 if scale is None else scale, zero_point)


@op("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear", takes_arrays=True)
def _dequantize_linear(
    x: Tensor,
    scale: Value,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else dtype_name(scale.dtype)
    is_matrix = len(x.shape) == 2 and getattr(scale, "_op", None) == "constant"
    if isinstance(x, Value) and not (block_size and is_matrix and x._op == "constant" and x.dtype != "s32"):
        return converted(dequantized(x, scale, zero_point, axis, block_size), dtype)
    codes = _array(x, "codes")
    if not is_matrix or codes.dtype.name not in (*_NIBBLES, "int8", "uint8", "float8_e4m3fn"):
        raise Error(f"gemmc dequantizes {codes.dtype} only as a constant matrix of 4 or 8 bits")
    is_turned = axis % 2 == (0 if block_size else 1)  # so that a row of the weights has the groups
    parameters = (_array(each, "zero point").astype(np.float32) for each in (scale, zero_point) if each is not None)
    scales, *zeros = ((each.T if is_turned else each) if block_size else each.reshape(-1, 1) for each in parameters)
    bits, codes = 4 if codes.dtype.name in _NIBBLES else 8, codes.astype(_NIBBLES.get(codes.dtype.name, codes.dtype))
    parts = codes.T if is_turned else codes, scales, next(iter(zeros), None)
    w = as_value(QuantizedWeight(*parts, bits=bits, group_size=block_size or None), "x")
    return converted(swapped(w) if is_turned else w, dtype)


@op("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear")
def _quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else "u8" if zero_point is None else zero_point.dtype
    if dtype == "fp8" and (not saturate or (zero_point is not None and zero_point._op != "constant")):
        raise Error("gemmc saturates fp8, and needs its zero point to be a constant 0")
    parameters = (each if each is None else _along(each, x, axis, block_size) for each in (scale, zero_point))
    return once(ops.quantize(x if x.dtype in FLOATS else ops.cast(x, "f32"), *parameters, dtype))  # type: ignore[call-arg]


@op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    low, high = (
        ops.minimum(ops.min(ops.min(x, -1) if x.shape else x), 0),
        ops.maximum(ops.max(ops.max(x, -1) if x.shape else x), 0),
    )
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero_point = ops.quantize(-low, scale, 0, "u8")
    return [ops.quantize(x, scale, zero_point, "u8"), scale, zero_point]


def real_product(
    a: Value, a_scale: Value | None, a_zero: Value | None, b: Value, b_scale: Value | None, b_zero: Value | None
) -> Value:
    return layers.matmul(dequantized(a, a_scale, a_zero, -2), dequantized(b, b_scale, b_zero, -1))


@op("MatMulInteger")
def _mat_mul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    sums = layers.matmul(a, b)
    if b_zero is not None and number_in(b_zero) != 0:
        sums = subtract(sums, multiply(ops.sum(a, -1, keepdims=True), b_zero))
    if a_zero is not None and number_in(a_zero) != 0:
        columns = ops.sum(b if b_zero is None else subtract(b, b_zero), -2, keepdims=len(b.shape) > 2)
        sums = subtract(sums, multiply(columns, reshaped(a_zero, (-1, 1)) if len(a_zero.shape) == 1 else a_zero))
    facts().as_floats[exact := converted(sums, "s32")] = real_product(a, None, a_zero, b, None, b_zero)
    return exact


@op("ConvInteger")
def _conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    pads: Counts = None,
    strides: Counts = None,
    dilations: Counts = None,
    kernel_shape: Counts = None,
) -> Value:
    operands = dequantized(x, None, x_zero, 1), dequantized(w, None, w_zero, 0)
    sums = conv(*operands, group=group, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    facts().as_floats[whole := converted(sums, "s32")] = sums
    return whole


@op("QLinearMatMul")
def _q_linear_mat_mul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero_point: Value
) -> Value:
    return _quantize_linear(real_product(a, a_scale, a_zero, b, b_scale, b_zero), scale, zero_point, axis=-1)


@op("QLinearConv")
def _q_linear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    pads: Counts = None,
    strides: Counts = None,
    dilations: Counts = None,
    kernel_shape: Counts = None,
) -> Value:
    added = None if bias is None else multiply(multiply(bias, w_scale), reshaped(x_scale, ()))
    operands = dequantized(x, x_scale, x_zero, 1), dequantized(w, w_scale, w_zero, 0), added
    y = conv(*operands, group=group, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    return _quantize_linear(y, scale, zero_point)


@contrib("MatMulIntegerToFloat")
def _mat_mul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = real_product(a, a_scale, a_zero, b, b_scale, b_zero)
    return converted(y if bias is None else add(y, bias), a_scale.dtype)


@contrib("DynamicQuantizeMatMul")
def _dynamic_quantize_mat_mul(
    a: Value, b: Value, scale: Value, zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    codes, a_scale, a_zero = dynamic_quantize_linear(a)
    return _mat_mul_integer_to_float(codes, b, a_scale, scale, a_zero, zero_point, bias)


@contrib("MatMulNBits")
def _mat_mul_n_bits(
    x: Value,
    *inputs: Value | None,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
    rounding: Round,
) -> Value:
    arrays = {part: _array(each, part) for part, each in zip(NBITS_INPUTS, inputs, strict=False) if each is not None}
    parts = {part: Entry(each.shape, each.dtype.name, each.view) for part, each in arrays.items()}
    attributes = {"K": K, "N": N, "block_size": block_size, "bits": bits, "weight_prepacked": weight_prepacked}
    [bias] = inputs[len(NBITS_INPUTS) :] or [None]
    w, activations = rounding(as_value(nbits_weight(parts, attributes).read(), "its weights"))
    return layers.linear(x, w, bias, activations or ("int8-block" if accuracy_level == 4 else None))
