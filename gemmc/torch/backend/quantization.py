"""`quantized_decomposed`'s ops on activations, as far as gemmc's give the same codes and values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ... import ops
from ...graph.values import Value
from ...passes.core.errors import Error
from ...passes.machine.formats import FORMATS
from ..tensors import NAMES

_F32 = torch.finfo(torch.float32)
_BYTES = torch.uint8, torch.int8


class ParameterCheck(NamedTuple):
    """Checks a scale or a zero point that is a tensor, and gives it as a kernel takes it. Kernels check nothing."""

    dtype: torch.dtype
    read: Callable[[torch.Tensor], torch.Tensor]


def rounded(x: Value, dtype: str) -> Value:
    """Casts x. A narrow float is held in f32 inside a kernel, so it is first rounded to what PyTorch would hold."""
    is_unrounded = x.dtype in ("bf16", "f16") and x._op not in ("input", "cast")
    return ops.cast(ops.cast(x, x.dtype) if is_unrounded else x, dtype)


def quantize(x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Value:
    """Quantizes x as PyTorch does, by multiplying by the scale's reciprocal.

    That rounds some ties the other way than a division would. A scale that is a value has been through its reader, and
    is that reciprocal.
    """
    if dtype not in _BYTES:
        raise Error("PyTorch rounds to whole numbers before it converts them to fp8, and gemmc does not")
    format = FORMATS[NAMES[dtype]]
    steps = rounded(x, "f32") * (scale if isinstance(scale, Value) else 1 / _checked_scale(scale))
    if (low, high) != (format.low, format.high):
        if any(isinstance(each, Value) for each in (zero_point, low, high)):
            raise Error("a narrower range needs a zero point and bounds that are numbers")
        steps = ops.clamp(steps, low - zero_point, high - zero_point)
    return ops.quantize(steps, 1, zero_point, format.name)


def dequantize(x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: Any, out_dtype: Any) -> Value:
    """Builds PyTorch's dequantize op, or refuses it if the results would differ.

    PyTorch converts the codes to `out_dtype` before it shifts them. Only 8 bits come through that unchanged.
    """
    if x.dtype == "s32" and (out_dtype not in (None, torch.float32) or isinstance(zero_point, Value) or zero_point):
        raise Error("PyTorch would round the codes")
    return ops.dequantize(x, scale, zero_point)


def parameter_layouts(op: str, arguments: list[Any]) -> list[str | None]:
    """Returns the key of the reader for each argument after the first, or None where it must not be a tensor."""
    codes = arguments[5]
    scale = "reciprocal" if op == "quantize_per_tensor" else "scale"
    return [scale, f"zero point of {codes}" if codes in _BYTES else None, *[None] * (len(arguments) - 3)]


def _checked_scale(scale: float) -> float:
    if not _F32.tiny <= abs(scale) <= _F32.max:
        raise Error(f"a scale is {scale}, and gemmc takes only normal f32 numbers")
    return scale


def _scale(tensor: torch.Tensor) -> torch.Tensor:
    _checked_scale(tensor.item())
    return tensor if tensor.dtype is torch.float32 else tensor.float()


def _reciprocal(tensor: torch.Tensor) -> torch.Tensor:
    """Returns 1 / scale, computed before it is rounded to f32, as PyTorch does."""
    return torch.scalar_tensor(1 / _checked_scale(tensor.item()), dtype=torch.float32, device="cpu")


def _zero_point(low: float, high: float, tensor: torch.Tensor) -> torch.Tensor:
    if not low <= (value := tensor.item()) <= high or value != math.floor(value):
        raise Error(f"a zero point is {value}, and gemmc takes only whole ones from {low} to {high}")
    return tensor if tensor.dtype is torch.int32 else tensor.int()


READERS = {
    "scale": ParameterCheck(torch.float32, _scale),
    "reciprocal": ParameterCheck(torch.float32, _reciprocal),
    **{
        f"zero point of {dtype}": ParameterCheck(
            torch.int32, partial(_zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        for dtype in _BYTES
    },
}
