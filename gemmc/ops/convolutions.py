"""Convolutions. In a graph the image has its channels last, and w is `[groups, filters, taps..., channels]`."""

import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..graph.values import Value
from ..passes.core.errors import Error, require_count
from ..passes.core.geometry import Slide
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import Shape, spell
from ..weights.quantized import QuantizedWeight
from . import views
from .operands import as_flag, as_value
from .products import dtype_of_product, with_bias


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Value:
    """Convolves as PyTorch's `conv1d`, `conv2d` or `conv3d` does, with w of shape `[filters, C / groups, taps...]`.

    x is `[N, C, sizes...]` or, with `channels_last`, `[N, sizes..., C]`. The result has x's layout and dtype.
    """
    x, w = _operands("conv", x, w, channels_last)
    slides = slides_of("conv", w.shape[2:], stride, padding, dilation)
    y = convolution("conv", x, in_groups("conv", w, groups), bias, slides)
    return y if channels_last else views.channels_first(y)


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Value:
    """Computes PyTorch's `conv_transpose1d`, `2d` or `3d`, with w of `[C, filters / groups, taps...]`. See `conv`."""
    op = "conv_transpose"
    x, w = _operands(op, x, w, channels_last)
    slides = slides_of(op, w.shape[2:], stride, padding, dilation, output_padding)
    y = convolution(op, x, in_groups(op, w, groups), bias, slides)
    return y if channels_last else views.channels_first(y)


def convolution(op: str, x: Value, w: Value, bias: Any, slides: Sequence[Slide]) -> Value:
    """Builds a convolution from operands that are already in the graph's layout, with the channels last."""
    (batch, *sizes, given), (groups, filters, *_, channels) = x.shape, w.shape
    if given != groups * channels:
        in_all = f" ({groups} groups of {channels})" * (groups != 1)
        raise Error(
            f"{op}'s x has {given} channels, but its w takes {groups * channels}{in_all}; "
            "x is [N, C, ...], or [N, ..., C] with channels_last=True"
        )
    result = [(each.windows if op == "conv" else each.covered)(size) for each, size in zip(slides, sizes, strict=True)]
    require_room(op, sizes, result, slides)
    shape, dtype = (batch, *result, groups * filters), dtype_of_product(x, w, x.dtype)
    return with_bias(op, Value(shape, dtype, op, (x, w), tuple(map(tuple, slides))), bias, is_vector=True)


def require_room(op: str, sizes: Sequence[Any], result: Sequence[Any], slides: Sequence[Slide]) -> None:
    if any(isinstance(size, int) and size < 1 for size in (*sizes, *result)):
        spans, padding = spell(each.span for each in slides), spell(each.before + each.after for each in slides)
        raise Error(
            f"{op}'s image of {spell(sizes)} is too small for a kernel that spans {spans} with {padding} of padding "
            f"in all: the result would be {spell(result)}"
        )


def _operands(op: str, x: Any, w: Any, channels_last: Any) -> tuple[Value, Value]:
    as_flag(channels_last, f"{op}'s channels_last")
    if isinstance(w, QuantizedWeight):
        raise Error(f"a QuantizedWeight is a matrix; give {op} codes in its w's shape, by ops.dequantize(codes, scale)")
    x, w = as_value(x, f"{op}'s x"), as_value(w, f"{op}'s w")
    if not 3 <= len(w.shape) == len(x.shape) <= 5:
        raise Error(
            f"{op} takes x and w that both have 3, 4 or 5 axes, with a batch first in x, "
            f"not {spell(x.shape)} and {spell(w.shape)}"
        )
    if not all(isinstance(size, int) for size in w.shape):
        raise Error(f"{op}'s w must have a static shape, not {spell(w.shape)}")
    return x if channels_last else views.channels_last(x, len(x.shape)), w


def in_groups(op: str, w: Value, groups: Any) -> Value:
    """Rearranges weights from PyTorch's layout to the graph's, `[groups, filters, taps..., channels]`."""
    groups, first = require_count(f"{op}'s groups", groups, MAX_DIMENSION), w.shape[0]
    if isinstance(first, int) and first % groups:
        what = "filters" if op == "conv" else "input channels"
        raise Error(f"{op}'s w of shape {spell(w.shape)} has {first} {what}, which {groups} groups do not divide")

    def split(shape: Shape) -> Shape:
        return (1, *shape) if shape[0] == 1 else (groups, shape[0] // groups, *shape[1:])

    filters, channels = (1, 2) if op == "conv" else (2, 1)
    return views.rearranged(w, len(w.shape), split, (0, filters, *range(3, len(w.shape) + 1), channels))


def slides_of(
    op: str, taps: Sequence[Any], stride: Any, padding: Any, dilation: Any, output_padding: Any = 0
) -> list[Slide]:
    def counts(name: str, given: Any, least: int) -> list[int]:
        return each_axis(op, name, given, len(taps), least)

    slides = list(map(Slide, taps, counts("stride", stride, 1), counts("dilation", dilation, 1)))
    if op != "conv_transpose" and isinstance(padding, str) and padding in ("same", "valid"):
        if padding == "same" and any(each.stride > 1 for each in slides):
            raise Error(f"{op}'s padding='same' needs a stride of 1, not {stride!r:.60}")
        return (
            [each._replace(before=(each.span - 1) // 2, after=each.span // 2) for each in slides]
            if padding == "same"
            else slides
        )
    margins, extras = counts("padding", padding, 0), counts("output_padding", output_padding, 0)
    if any(extra >= max(each.stride, each.dilation) for each, extra in zip(slides, extras, strict=True)):
        raise Error(f"{op}'s output_padding, {spell(extras)}, must be less than either the stride or the dilation")
    return [
        each._replace(before=margin, after=margin - extra)
        for each, margin, extra in zip(slides, margins, extras, strict=True)
    ]


def each_axis(op: str, name: str, given: Any, count: int, least: int) -> list[int]:
    numbers = list(itertools.islice(given, count + 1)) if np.iterable(given) else [given]
    is_whole = all(isinstance(each, Integral) and not isinstance(each, bool) for each in numbers)
    if len(numbers) not in (1, count) or not is_whole or not all(least <= n <= MAX_DIMENSION for n in numbers):
        raise Error(
            f"{op}'s {name} must be an int from {least} to {MAX_DIMENSION}, "
            f"or one for each of the {count} spatial axes, not {given!r:.60}"
        )
    return list(map(int, numbers)) * (count // len(numbers))
