"""ONNX's products, convolutions, pools, norms and LSTM, and ONNX Runtime's fused forms of them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...arrays.dtypes import FLOATS
from ...graph.values import Value, constant_array
from ...ops.operands import constant
from ...passes.core.errors import Error
from ...passes.core.geometry import Slide
from .. import images, layers, movement, resampling
from ..arithmetic import add, converted, full, scaled
from ..contents import listed, number_in
from ..facts import facts
from ..movement import axis_of, reshaped, swapped
from .rounding import Round
from .table import OPS, Tensor, contrib, op

Counts = list[int] | None


def product(a: Value, b: Value, rounding: Round) -> Value:
    if a.dtype not in FLOATS:
        raise Error(f"gemmc multiplies {a.dtype} only in MatMulInteger")
    if len(b.shape) != 2:
        return layers.matmul(a, b)
    w, activations = rounding(swapped(b))
    return layers.linear(a, w, activations=activations)


@op("MatMul")
def _mat_mul(a: Value, b: Value, *, rounding: Round) -> Value:
    return product(a, b, rounding)


@op("Gemm")
@contrib("FusedMatMul")
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
    rounding: Round,
) -> Value:
    def turned(x: Value, in_batch: int, in_matrix: int) -> Value:
        x = movement.permuted(x, (*range(1, len(x.shape) - 1), 0, -1)) if in_batch else x
        return swapped(x) if in_matrix and len(x.shape) > 1 else x

    y = scaled(product(turned(a, transBatchA, transA), turned(b, transBatchB, transB), rounding), alpha)
    return y if c is None or not beta else add(y, scaled(c, beta))


@op("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    return converted(layers.einsum(equation, *operands), operands[0].dtype)


def slides_of(
    x: Value, taps: Sequence[Any], strides: Counts, dilations: Counts, pads: Counts, auto_pad: str
) -> list[Slide]:
    ones, pads = [1] * len(taps), pads if pads and auto_pad == "NOTSET" else [0] * 2 * len(taps)
    parts = taps, strides or ones, dilations or ones, pads[: len(taps)], pads[len(taps) :]
    slides = [Slide(*each) for each in zip(*parts, strict=True)]
    if any(min(each[:3]) < 1 or min(each[3:]) < 0 for each in slides) or len(slides) != len(x.shape) - 2:
        raise Error("its kernel, strides, dilations or pads do not fit its image")
    if auto_pad in ("NOTSET", "VALID"):
        return slides
    rests = [
        (facts().fixed(size) - 1) % each.stride if each.stride > 1 else 0
        for size, each in zip(x.shape[2:], slides, strict=True)
    ]
    return [
        _with_margins(each, max(each.span - 1 - rest, 0), auto_pad) for each, rest in zip(slides, rests, strict=True)
    ]


def _with_margins(slide: Slide, total: int, auto_pad: str) -> Slide:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return slide._replace(before=before, after=total - before)


@op("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    pads: Counts = None,
    strides: Counts = None,
    dilations: Counts = None,
    kernel_shape: Counts = None,
    rounding: Round | None = None,
) -> Value:
    slides = slides_of(x, w.shape[2:], strides, dilations, pads, auto_pad)
    if rounding and w._op == "constant":
        moved = movement.permuted(w, (0, *range(2, len(w.shape)), 1))
        if (rounded := rounding(matrix := reshaped(moved, (w.shape[0], -1)))[0]) is not matrix:
            by_groups = ops.reshape(rounded, (group, -1, *moved.shape[1:]))
            return images.convolved_by_groups("conv", x, by_groups, bias, slides)
    return images.convolved("conv", x, w, bias, slides, group)


@contrib("FusedConv")
def _fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    group: int = 1,
    auto_pad: str = "NOTSET",
    pads: Counts = None,
    strides: Counts = None,
    dilations: Counts = None,
    kernel_shape: Counts = None,
    rounding: Round,
) -> Value:
    y = conv(
        x, w, bias, group=group, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations, rounding=rounding
    )
    return _activated(y if z is None else add(y, z), activation, *activation_params)


@contrib("FusedGemm")
def _fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "Identity",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    rounding: Round,
) -> Value:
    y = _gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, rounding=rounding)
    return _activated(y, activation, activation_alpha, activation_beta)


def _activated(y: Value, name: str, *parameters: float | None) -> Value:
    if name not in ("Identity", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "HardSwish", "Softplus", "Clip"):
        raise Error(f"gemmc does not know its activation, {name!r:.60}")
    named = {key: each for key, each in zip(("alpha", "beta"), parameters, strict=False) if each is not None}
    return ops.clamp(y, *parameters) if name == "Clip" else OPS[name](y, **named)


@op("ConvTranspose")
def _conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    pads: Counts = None,
    strides: Counts = None,
    dilations: Counts = None,
    kernel_shape: Counts = None,
    output_padding: Counts = None,
    output_shape: Counts = None,
) -> Value:
    slides = slides_of(x, w.shape[2:], strides, dilations, pads, "NOTSET" if auto_pad == "NOTSET" else "VALID")
    for axis, (slide, extra) in enumerate(zip(list(slides), output_padding or [0] * len(slides), strict=True)):
        if output_shape or auto_pad.startswith("SAME"):
            total = slide.span + extra - slide.stride
            if output_shape:
                total += slide.stride * facts().fixed(x.shape[2 + axis]) - output_shape[axis - len(slides)]
            slide = _with_margins(slide, total, auto_pad) if total >= 0 else slide._replace(before=0, after=total)
        slides[axis] = slide._replace(after=slide.after - extra)
    return images.convolved("conv_transpose", x, w, bias, slides, group)


def _pool(
    kind: str,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    pads: Counts = None,
    strides: Counts = None,
    dilations: Counts = None,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> Value:
    slides = slides_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and count_include_pad and max(dilations or [1]) > 1:
        raise Error("ONNX and ONNX Runtime disagree on how many elements a dilated window past the end has")
    return images.pooled(kind, x, slides, bool(ceil_mode) and auto_pad == "NOTSET", bool(count_include_pad))


op("MaxPool")(functools.partial(_pool, "max_pool"))
op("AveragePool")(functools.partial(_pool, "avg_pool"))
op("GlobalAveragePool")(functools.partial(images.over_the_image, ops.mean))
op("GlobalMaxPool")(functools.partial(images.over_the_image, ops.max))


@op("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    if mode not in ("DCR", "CRD"):
        raise Error(f"its mode is {mode!r:.40}, and not DCR or CRD")
    return images.channels_to_pixels(x, blocksize, is_channel_first=mode == "CRD")


@op("Resize", takes_arrays=True)
def _resize(
    x: Value,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Counts = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Value:
    if antialias or keep_aspect_ratio_policy != "stretch" or mode not in ("nearest", "linear"):
        raise Error("gemmc stretches by the nearest element or linearly, with no antialiasing")
    has_sizes = sizes is not None and 0 not in sizes.shape
    given = listed(sizes if has_sizes else scales, "sizes" if has_sizes else "scales")  # type: ignore[arg-type]
    for axis, each in zip(axes or range(len(x.shape)), given, strict=True):
        wanted = {"size": each} if has_sizes else {"scale": each}
        rule = nearest_mode if mode == "nearest" else mode
        x = resampling.resized(x, axis_of(x, axis), coordinate_transformation_mode, rule, **wanted)
    return x


@op("BatchNormalization")
def _batch_normalization(
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise Error("it is in training mode")
    return converted(images.batch_norm(x, weight, bias, mean, variance, epsilon), x.dtype)


@op("InstanceNormalization")
def _instance_normalization(x: Value, weight: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    facts().equate(x.shape[1], weight.shape[0])
    return images.instance_norm(x, weight, bias, epsilon)


@op("GroupNormalization")
def _group_normalization(
    x: Value, weight: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return images.group_norm(x, num_groups, weight, bias, epsilon)


@op("LayerNormalization")
@contrib("LayerNormalization")
def _layer_normalization(
    x: Value, weight: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    axes = tuple(range(axis_of(x, axis), len(x.shape)))
    mean = ops.mean(wide := converted(x, "f32"), axes, keepdims=True)
    inverse = ops.rsqrt(ops.mean((wide - mean) ** 2, axes, keepdims=True) + epsilon)
    return [layers.norm(x, len(axes), weight, bias, epsilon), mean, inverse]


@op("RMSNormalization")
@contrib("SimplifiedLayerNormalization")
def _rms_normalization(x: Value, weight: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    y = layers.norm(x, len(x.shape) - axis_of(x, axis), weight, None, epsilon, is_centred=False)
    return converted(y, weight.dtype)


@op("LpNormalization")
def _lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = ops.sum(abs(x), axis, keepdims=True) if p == 1 else ops.sqrt(ops.sum(x * x, axis, keepdims=True))
    return ops.where(norm == 0, 0, x / norm)


@contrib("SkipLayerNormalization")
def _skip_layer_normalization(
    x: Value,
    skip: Value,
    weight: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = add(x if bias is None else add(x, bias), skip)
    return [layers.norm(total, 1, weight, shift, epsilon), None, None, total]


@contrib("SkipSimplifiedLayerNormalization")
def _skip_rms_normalization(
    x: Value, skip: Value, weight: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    total = add(x if bias is None else add(x, bias), skip)
    return [layers.norm(total, 1, weight, None, epsilon, is_centred=False), None, None, total]


@contrib("EmbedLayerNormalization")
def _embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    weight: Value,
    bias: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Value]:
    def rows(table: Value, indices: Value) -> Value:
        return ops.take(table, movement.never_negative(indices, table.shape[0]))

    total = add(rows(words, ids), rows(places, ops.arange(ids.shape[1]) if positions is None else positions))
    if segments is not None and segment_ids is not None:
        total = add(total, rows(segments, segment_ids))
    lengths = full(ids.shape[:1], 0, "s32") if mask is None else converted(ops.sum(mask == 1, 1), "s32")
    return [layers.norm(total, 1, weight, bias, epsilon), lengths, total]


@op("LSTM")
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    input_forget: int = 0,
    rounding: Round,
) -> list[Value]:
    x, h, c = (swapped(each, 0, 1) if layout and each is not None else each for each in (x, h, c))  # type: ignore[assignment]
    if input_forget or (lengths is not None and number_in(lengths) != x.shape[0]):
        raise Error("gemmc has no coupled gates, and no sequences of several lengths")

    def gates(whole: Value, number: int) -> Value:
        """Takes one direction, and reorders input, output, forget and cell."""
        order = np.arange(4 * facts().fixed(r.shape[-1])).reshape(4, -1)[[0, 2, 3, 1]].reshape(-1)
        if whole._op == "constant":
            return constant(constant_array(whole)[number, order])
        return ops.take(whole[number], order)

    results, zeros = [], full((x.shape[1], r.shape[-1]), 0, x.dtype)
    for number, is_reversed in enumerate(
        {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    ):
        first_h, first_c = (zeros if each is None else reshaped(each[number], zeros.shape) for each in (h, c))
        added = None if bias is None else gates(add(*movement.split_evenly(bias, 1, count=2)), number)
        for_x, for_h = (rounding(gates(each, number))[0] for each in (w, r))
        results.append(ops.lstm(x, first_h, first_c, for_x, for_h, added, reverse=is_reversed))
    y, h, c = (
        movement.concatenated([movement.unsqueezed(each, axis) for each in parts], axis)
        for axis, parts in zip((1, 0, 0), zip(*results, strict=True), strict=True)
    )
    return [movement.permuted(y, (2, 0, 1, 3)), swapped(h, 0, 1), swapped(c, 0, 1)] if layout else [y, h, c]
