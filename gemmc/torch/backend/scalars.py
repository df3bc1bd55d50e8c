"""Scales and zero points that are tensors. Each is checked in each call, since kernels check nothing."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...passes.core.errors import Error
from ..programs.nodes import Kind, Node
from ..table.quantized import BYTES, checked_scale


def with_checked_parameters(name: str, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Node]]:
    """Returns the arguments of an op as a kernel takes them, and the nodes that give those."""
    if not name.endswith("quantize_per_tensor"):
        return args, []
    x, scale, zero_point, *rest = args
    if any(isinstance(each, Node) for each in rest) or (isinstance(zero_point, Node) and rest[2] not in BYTES):
        raise Error("its bounds, or the zero point of codes that are not bytes, are tensors")
    added = []

    def read(given: Any, function: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype) -> Any:
        if not isinstance(given, Node):
            return given
        if given.kind is None or set(given.kind.shape) - {1}:
            raise Error("its scale or its zero point is not one number")
        added.append(Node("parameter", function, (given,), kind=Kind((), dtype, ()), why_not=""))
        return added[-1]

    scale = read(scale, _scale if "dequantize" in name else _reciprocal, torch.float32)
    return (x, scale, read(zero_point, partial(_zero_point, rest[2]), torch.int32), *rest), added


def _scale(tensor: torch.Tensor) -> torch.Tensor:
    return torch.scalar_tensor(checked_scale(tensor.item()), dtype=torch.float32, device="cpu")


def _reciprocal(tensor: torch.Tensor) -> torch.Tensor:
    """Returns 1 / scale, computed before it is rounded to f32, as PyTorch does."""
    return torch.scalar_tensor(1 / checked_scale(tensor.item()), dtype=torch.float32, device="cpu")


def _zero_point(codes: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    low, high = torch.iinfo(codes).min, torch.iinfo(codes).max
    if not low <= (value := tensor.item()) <= high or value != math.floor(value):
        raise Error(f"a zero point is {value}, and gemmc takes only whole ones from {low} to {high}")
    return torch.scalar_tensor(value, dtype=torch.int32, device="cpu")
