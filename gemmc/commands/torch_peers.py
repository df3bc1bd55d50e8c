"""PyTorch's own linear ops, and oneDNN's and FBGEMM's through it."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ..arrays.conversion import Array
from ..weights.quantized import QuantizedWeight
from .timed_linear import STATIC_SCALE, STATIC_ZERO_POINT, TimedCall, TimedLinear, as_signed

Peers = Iterator[tuple[str, TimedCall]]


def torch_peers(problem: TimedLinear, threads: int) -> Peers:
    torch.set_num_threads(threads)
    x, w, bias = _tensor(problem.x), problem.w, None if problem.bias is None else _tensor(problem.bias)
    if not isinstance(w, QuantizedWeight):
        yield from _floats(x, _tensor(w), bias)
        return
    if w.group_index is not None:
        return
    (n, k), (codes, zero_point) = w.shape, as_signed(w)
    offset = (0 if w.offset is None else w.offset) - zero_point * w.scale
    if problem.activations:  # its weight-only ops are fast in bf16 alone, which is then no loss of precision
        x, bias = x.bfloat16(), None if bias is None else bias.bfloat16()
    if w.bits == 4 and n % 16 == 0 and w.group_size in (32, 64, 128, 256) and k % w.group_size == 0:
        packed = torch._convert_weight_to_int4pack_for_cpu(_tensor(codes).int() + 8, 1)
        scales_and_zeros = _tensor(np.stack([w.scale.T, offset.T], axis=-1)).to(x.dtype)
        yield (
            "torch",
            _plus(partial(torch._weight_int4pack_mm_for_cpu, x, packed, w.group_size, scales_and_zeros), bias),
        )
    elif w.bits == 8 and codes.dtype == np.int8 and w.group_size == k and not offset.any():
        yield from _int8(problem, x, _tensor(codes), _tensor(w.scale[:, 0]), bias)


def _floats(x: Any, w: Any, bias: Any) -> Peers:
    yield "torch", partial(torch.nn.functional.linear, x, w, bias)
    onednn = torch.ops.mkldnn
    supports = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    if torch.backends.mkldnn.is_available() and (x.dtype == torch.float32 or getattr(onednn, supports[x.dtype])()):
        reordered = onednn._reorder_linear_weight(w, len(x))
        yield "onednn", partial(onednn._linear_pointwise.default, x, reordered, bias, "none", [], "")
    if x.dtype == torch.float16 and _has_fbgemm():
        # Its weights are f16, and its activations and results f32.
        prepacked = torch.ops.quantized.linear_prepack_fp16(w.float(), None if bias is None else bias.float())
        yield "fbgemm", partial(torch.ops.quantized.linear_dynamic_fp16.default, x.float(), prepacked)


def _int8(problem: TimedLinear, x: Any, codes: Any, scale: Any, bias: Any) -> Peers:
    zeros, wide_bias = torch.zeros(len(codes), dtype=torch.int64), None if bias is None else bias.float()
    if problem.is_static:
        weights = torch.ops.onednn.qlinear_prepack(codes, list(x.shape)), scale, zeros, wide_bias
        output: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""
        yield (
            "onednn",
            partial(torch.ops.onednn.qlinear_pointwise.default, x, STATIC_SCALE, STATIC_ZERO_POINT, *weights, *output),
        )
        return
    if codes.shape[1] % 16 == 0:  # it reads past the end of any other K
        yield "torch", _plus(partial(torch._weight_int8pack_mm, x, codes, scale.to(x.dtype)), bias)
    if problem.activations and _has_fbgemm():
        with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated, but its only way in
            quantized = torch._make_per_channel_quantized_tensor(codes, scale.double(), zeros, 0)
        prepacked = torch.ops.quantized.linear_prepack(quantized, wide_bias)
        yield "fbgemm", partial(torch.ops.quantized.linear_dynamic.default, _tensor(problem.real_x()), prepacked)


def _has_fbgemm() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


def _plus(run: TimedCall, bias: Any) -> TimedCall:
    return run if bias is None else lambda: run().add_(bias)


def _tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(np.ascontiguousarray(array))
