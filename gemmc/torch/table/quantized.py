"""PyTorch's quantized ops, as far as gemmc's give the same codes and values."""

from typing import Any

import torch

from ... import ops
from ...graph.values import Value
from ...importing import layers
from ...passes.core.errors import Error
from ...passes.machine.formats import FORMATS
from ..tensors import NAMES
from .elementwise import rounded
from .entries import PRODUCTS, op

_F32 = torch.finfo(torch.float32)
BYTES = torch.uint8, torch.int8


@op("quantized_decomposed.quantize_per_tensor")
def _quantize(x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Value:
    """Quantizes x as PyTorch does, by multiplying by the scale's reciprocal.

    That rounds some ties the other way than a division would. A scale that is a value is that reciprocal
    already: the backend checks it and takes that.
    """
    if dtype not in BYTES:
        raise Error("PyTorch rounds to whole numbers before it converts them to fp8, and gemmc does not")
    format = FORMATS[NAMES[dtype]]
    steps = rounded(x, "f32") * (scale if isinstance(scale, Value) else 1 / checked_scale(scale))
    if (low, high) != (format.low, format.high):
        if any(isinstance(each, Value) for each in (zero_point, low, high)):
            raise Error("a narrower range needs a zero point and bounds that are numbers")
        steps = ops.clamp(steps, low - zero_point, high - zero_point)
    return ops.quantize(steps, 1, zero_point, format.name)


@op("quantized_decomposed.dequantize_per_tensor")
def _dequantize(x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: Any, out_dtype: Any = None) -> Value:
    """Builds PyTorch's dequantize op, or refuses it if the results would differ.

    PyTorch converts the codes to `out_dtype` before it shifts them. Only 8 bits come through that unchanged.
    """
    if x.dtype == "s32" and (out_dtype not in (None, torch.float32) or isinstance(zero_point, Value) or zero_point):
        raise Error("PyTorch would round the codes")
    return ops.dequantize(x, scale, zero_point)


def checked_scale(scale: float) -> float:
    if not _F32.tiny <= abs(scale) <= _F32.max:
        raise Error(f"a scale is {scale}, and gemmc takes only normal f32 numbers")
    return scale


@op("_int_mm", among=PRODUCTS)
def _int_mm(a: Value, b: Value) -> Value:
    if not isinstance(depth := b.shape[0], int) or depth * 255 * 255 >= 2**31:
        raise Error("its integer sums may wrap round")
    return layers.matmul(a, b)


@op("_weight_int8pack_mm", "_weight_int4pack_mm_for_cpu", among=PRODUCTS)
def _packed_mm(x: Value, weights: Value, *_: Any) -> Value:
    if weights._op != "weight":
        raise Error("its codes or scales are computed in each call, or have a dynamic shape")
    return layers.linear(x, weights)
