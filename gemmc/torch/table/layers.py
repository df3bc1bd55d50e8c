"""PyTorch's products, convolutions, pools, norms and attention."""

import functools
from collections.abc import Sequence
from typing import Any

from ... import ops
from ...arrays.dtypes import FLOATS
from ...graph.values import Value
from ...importing import images, layers, movement, resampling
from ...importing.arithmetic import add, apply, scaled
from ...importing.facts import equate_shapes, facts
from ...importing.movement import positions
from ...importing.ranking import greatest_few
from ...ops.convolutions import each_axis, slides_of
from ...passes.core.errors import Error
from ...passes.core.sizes import Size, quotient
from ..embedding import rows_at
from ..experts import projected
from ..tensors import DTYPES
from .entries import PRODUCTS, op

product = functools.partial(op, among=PRODUCTS)

ATTENTIONS = "scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"
_LEAST_EPS = 2.0**-126


@product("matmul", "mm", "bmm", "mv", "dot")
def _matmul(a: Value, b: Value) -> Value:
    if a.dtype not in FLOATS:
        raise Error("its integer sums may wrap round")
    return layers.matmul(a, b)


@product("linear")
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = _matmul(x, movement.swapped(weight))
    return y if bias is None else add(y, bias)


@product("addmm", "addmv")
def _addmm(addend: Value, mat1: Value, mat2: Value, beta: float = 1, alpha: float = 1) -> Value:
    if not alpha:
        raise Error("its alpha is 0, so PyTorch may not read the factors at all")
    y = scaled(_matmul(mat1, mat2), alpha)
    return add(y, scaled(addend, beta)) if beta else y


product("baddbmm")(lambda addend, batch1, batch2, **factors: _addmm(addend, batch1, batch2, **factors))


@product("einsum")
def _einsum(equation: str, *operands: Any) -> Value:
    values = operands[0] if isinstance(operands[0], list | tuple) else operands
    if any(each.dtype not in FLOATS for each in values):
        raise Error("its integer sums may wrap round")
    return layers.einsum(equation, *values)


op("outer")(lambda a, b: apply("multiply", movement.unsqueezed(a, 1), b))


@product("gemmc.linear")
def _converted_linear(x: Value, weight: Value, bias: Value | None, kernels: Any, trained: Any, n: int) -> Value:
    _require_fit(x, bias, kernels)
    return layers.linear(x, weight, bias, kernels.activations)


@product("gemmc.conv")
def _converted_conv(
    x: Value, weight: Value, bias: Value | None, kernels: Any, trained: Any, n: int, *rest: Any
) -> Value:
    _require_fit(x, bias, kernels)
    return images.convolved_by_groups(*kernels.geometry.operands(x, weight, bias, rest[-1]))


@product("gemmc.experts")
def _converted_experts(
    x: Value, stack: Value, bias: Value | None, kernels: Any, trained: Any, n: int, choices: Value, shares: Value | None
) -> Value:
    _require_fit(x, bias, kernels)
    for each in (x, shares) if shares is not None else (x,):
        facts().equate(each.shape[0], choices.shape[0])
    return projected(x, stack, bias, kernels.activations, choices, shares)


op("gemmc.embedding")(lambda indices, table, bias, kernels, trained, n, dtype: rows_at(table, indices, dtype))


def _require_fit(x: Value, bias: Value | None, kernels: Any) -> None:
    if any(DTYPES[each.dtype] is not kernels.matrix.layout.dtype for each in (x, bias) if each is not None):
        raise Error("its input or its bias does not have the layer's dtype")


@product("convolution")
def _convolution(
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Value:
    if x.dtype not in FLOATS:
        raise Error("its integer sums may wrap round")
    kind = "conv_transpose" if transposed else "conv"
    slides = slides_of(kind, w.shape[2:], stride, padding, dilation, output_padding if transposed else 0)
    return images.convolved(kind, x, w, bias, slides, groups)


@product("conv1d", "conv2d", "conv3d")
def _conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    return _convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


@product("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    return _convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _pooled(
    kind: str, count: int, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, *options: bool
) -> Value:
    taps = each_axis(kind, "kernel_size", kernel, count, least=1)
    if len(x.shape) != count + 2:
        raise Error("its image has no batch")
    return images.pooled(kind, x, slides_of(kind, taps, stride or taps, padding, dilation), *options)


def _max_pool(
    count: int,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    return _pooled("max_pool", count, x, kernel_size, stride, padding, dilation, ceil_mode)


def _avg_pool(
    count: int,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override is not None:
        raise Error("it has a divisor of its own")
    return _pooled("avg_pool", count, x, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


def _adaptive_avg_pool(count: int, x: Value, output_size: Any) -> Value:
    wanted = each_axis("a pool", "output_size", output_size, count, least=1)
    if set(wanted) == {1} and len(x.shape) == count + 2:
        return images.over_the_image(ops.mean, x)
    taps, rests = zip(*map(divmod, map(facts().fixed, x.shape[-count:]), wanted), strict=True)
    if any(rests):
        raise Error("its windows differ in size")
    return _avg_pool(count, x, taps)


for _count in 1, 2, 3:
    op(f"max_pool{_count}d")(functools.partial(_max_pool, _count))
    op(f"max_pool{_count}d_with_indices")(lambda *args, _count=_count: [_max_pool(_count, *args), None])
    op(f"avg_pool{_count}d")(functools.partial(_avg_pool, _count))
    op(f"adaptive_avg_pool{_count}d", f"_adaptive_avg_pool{_count}d")(functools.partial(_adaptive_avg_pool, _count))


def _upsampled(
    rule: str, alignment: str, x: Value, sizes: Sequence[Size] | None, scales: Sequence[float] | None
) -> Value:
    for at in range(len(x.shape) - 2):
        size, scale = None if sizes is None else sizes[at], scales and scales[at]
        if scale and (scale != int(scale) or sizes):
            raise Error("its scale is not whole")
        x = resampling.resized(x, 2 + at, alignment, rule, size, scale or None)
    return x


@op("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def _upsample_nearest(x: Value, sizes: Sequence[Size] | None, scales: Sequence[float] | None = None) -> Value:
    if sizes is not None and any(quotient(new, old) is None for new, old in zip(sizes, x.shape[2:], strict=True)):
        raise Error("its scale is not whole")
    return _upsampled("floor", "asymmetric", x, sizes, scales)


@op("upsample_linear1d", "upsample_bilinear2d")
def _upsample_linear(
    x: Value, sizes: Sequence[Size] | None, align_corners: bool, scales: Sequence[float] | None = None
) -> Value:
    return _upsampled("linear", "align_corners" if align_corners else "half_pixel", x, sizes, scales)


@op("layer_norm")
def _layer_norm(
    x: Value,
    shape: Any,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    equate_shapes(x.shape[-len(shape) :], shape)
    return layers.norm(x, len(shape), weight, bias, eps)


@op("native_layer_norm")
def _native_layer_norm(x: Value, shape: Any, weight: Value | None, bias: Value | None, eps: float) -> list[Value]:
    mean = ops.mean(x, axes := tuple(range(-len(shape), 0)), keepdims=True)
    return [_layer_norm(x, shape, weight, bias, eps), mean, ops.rsqrt(ops.mean((x - mean) ** 2, axes, True) + eps)]


@op("rms_norm")
def _rms_norm(x: Value, shape: Any, weight: Value | None = None, eps: float | None = None) -> Value:
    equate_shapes(x.shape[-len(shape) :], shape)
    return layers.norm(x, len(shape), weight, None, 2.0**-23 if eps is None else eps, is_centred=False)


@op("group_norm")
def _group_norm(
    x: Value, groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5, *_: bool
) -> Value:
    facts().equate(x.shape[1], facts().fixed(x.shape[1]) if weight is None else weight.shape[0])
    return images.group_norm(x, groups, weight, bias, eps)


op("native_group_norm")(lambda x, w, bias, n, c, size, groups, eps: [_group_norm(x, groups, w, bias, eps), None, None])


@op("instance_norm")
def _instance_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    has_own_moments: bool,
    momentum: float,
    eps: float,
    *_: bool,
) -> Value:
    if mean is None or variance is None:
        return _group_norm(x, facts().fixed(x.shape[1]), weight, bias, eps)
    return _batch_norm(x, weight, bias, mean, variance, has_own_moments, momentum, eps)


@op("_native_batch_norm_legit")
def _norm_of_a_batch(x: Value, weight: Value | None, bias: Value | None, *options: Any) -> list[Value | None]:
    """Takes the form that AOTAutograd gives an instance norm: a batch of one, with no running moments."""
    if x.shape[0] != 1 or options[0] is not True:
        raise Error("it is in training mode")
    return [_group_norm(x, facts().fixed(x.shape[1]), weight, bias, options[-1]), None, None]


@op("_weight_norm")
def _weight_norm(v: Value, g: Value, dim: int = 0) -> Value:
    kept = None if dim == -1 else movement.axis_of(v, dim)  # PyTorch's way to ask for one norm of it all
    axes, wide = tuple(axis for axis in range(len(v.shape)) if axis != kept), ops.cast(v, "f32")
    return wide * (ops.cast(g, "f32") / ops.sqrt(ops.sum(wide * wide, axes, keepdims=True)))


op("pixel_shuffle")(lambda x, upscale_factor: images.channels_to_pixels(x, upscale_factor))


@op("batch_norm")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: float,
    *_: bool,
) -> Value:
    if training or eps < _LEAST_EPS:
        raise Error("it is in training mode" if training else "its eps is 0 in f32")
    return images.batch_norm(x, weight, bias, mean, variance, eps)


op("_native_batch_norm_legit_no_training")(lambda *args: [_batch_norm(*args[:5], False, *args[5:]), None, None])


@product(ATTENTIONS[0])
def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise Error("it has dropout")
    if len(query.shape) == 2:
        return _attention(query[None], key[None], value[None], attn_mask, 0, is_causal, scale)[0]
    queries, keys, bias = query.shape[-2], key.shape[-2], None
    if is_causal and not all(facts().is_at_most(*pair, likely=False) for pair in ((queries, keys), (keys, queries))):
        # PyTorch pairs the first query with the first key, and gemmc the last with the last.
        bias, attn_mask = attn_mask, apply("less_equal", *(positions((queries, keys), axis) for axis in (1, 0)))
        is_causal = False
    # One query sees every key either way, and so a token's graph is a prompt's.
    is_causal = is_causal or (attn_mask is None and facts().is_one(queries))
    return layers.attention(query, key, value, attn_mask, bias, causal=is_causal, scale=scale)


@product(ATTENTIONS[1])
def _flash_attention(
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value | None]:
    return [_attention(q, k, v, attn_mask, dropout_p, is_causal, scale), None]


@op("topk")
def _topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    if not (largest and sorted) or dim not in (-1, len(x.shape) - 1) or x.dtype not in FLOATS or not isinstance(k, int):
        raise Error("gemmc finds only the greatest floats of the last axis, in order")
    return greatest_few(x, k)
