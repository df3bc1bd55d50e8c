"""Pooling, with the layouts and the options of `conv`."""

from collections.abc import Sequence
from typing import Any

from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.core.geometry import Slide
from ..passes.core.sizes import spell
from . import views
from .convolutions import each_axis, require_room, slides_of
from .operands import as_flag, as_real, as_value

_LEAST_CHANNELS = 16

Counts = int | Sequence[int]


def max_pool(
    x: Any,
    kernel_size: Counts,
    *,
    stride: Counts | None = None,
    padding: Counts | str = 0,
    dilation: Counts = 1,
    channels_last: bool = False,
) -> Value:
    """Takes the greatest element of each window. The stride is the kernel's size unless it is given."""
    return _pool("max_pool", x, kernel_size, stride, padding, dilation, channels_last)


def avg_pool(
    x: Any,
    kernel_size: Counts,
    *,
    stride: Counts | None = None,
    padding: Counts | str = 0,
    dilation: Counts = 1,
    channels_last: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """Takes the mean of each window. Padding counts as zeros, as in PyTorch, unless `count_include_pad` is False."""
    is_counted = as_flag(count_include_pad, "avg_pool's count_include_pad")
    return _pool("avg_pool", x, kernel_size, stride, padding, dilation, channels_last, is_counted)


def _pool(
    op: str, x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, channels_last: Any, *parameters: bool
) -> Value:
    x, is_last = as_value(x, f"{op}'s x"), as_flag(channels_last, f"{op}'s channels_last")
    if op != "max_pool" or x.dtype not in ("u8", "s8"):
        as_real(x, f"{op}'s x")
    if not 3 <= (rank := len(x.shape)) <= 5:
        raise Error(f"{op} takes an x that has 3, 4 or 5 axes, with a batch first, not {spell(x.shape)}")
    taps = each_axis(op, "kernel_size", kernel, rank - 2, least=1)
    slides = slides_of(op, taps, taps if stride is None else stride, padding, dilation)
    if any(2 * each.before > each.span for each in slides):
        raise Error(f"{op}'s padding, {padding!r:.60}, must be at most half of the kernel's size")
    return pooled(op, x, slides, is_last, *parameters)


def _gains_by_turning(x: Value, across: Slide) -> bool:
    """Whether the channels fill a vector, where the lanes along a row would have to gather each tap."""
    is_gathered = across.before > 0 or across.after > 0 or across.stride > 2
    return is_gathered and isinstance(x.shape[1], int) and x.shape[1] >= _LEAST_CHANNELS


def pooled(op: str, x: Value, slides: Sequence[Slide], is_last: bool, *parameters: bool) -> Value:
    rank = len(x.shape)
    # An image that a convolution has left with its channels last stays so.
    is_turned = not is_last and (x._op == "channels_first" or _gains_by_turning(x, slides[-1]))
    x, first = views.channels_last(x, rank) if is_turned else x, 1 if is_last or is_turned else 2
    sizes = x.shape[first:][: rank - 2]
    result = [each.windows(size) for each, size in zip(slides, sizes, strict=True)]
    require_room(op, sizes, result, slides)
    shape = *x.shape[:first], *result, *x.shape[first + rank - 2 :]
    y = Value(shape, x.dtype, op, (x,), (tuple(map(tuple, slides)), first, *parameters))
    return views.channels_first(y) if is_turned else y
