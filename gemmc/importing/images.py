"""Convolutions, pools and norms of images, as the frameworks define them.

The frameworks have an image's channels first, and the kernels want them last. So a convolution's result is
`views.channels_first` of one that has them last, and each op here works on that one, ready for the next convolution.
"""

from collections.abc import Callable, Sequence

from .. import ops
from ..graph.values import Value
from ..ops import convolutions, pooling, views
from ..passes.core.errors import Error
from ..passes.core.geometry import Slide
from ..passes.core.sizes import quotient
from .arithmetic import add, multiply
from .codes import before_rounding
from .contents import number_in
from .facts import facts
from .movement import padded, permuted, repeated, reshaped, with_channels_last


def convolved(op: str, x: Value, w: Value, bias: Value | None, slides: Sequence[Slide], groups: int) -> Value:
    """Convolves an image that has its channels first. w is in the frameworks' layout."""
    for size in w.shape:
        facts().fixed(size)
    return convolved_by_groups(op, x, convolutions.in_groups(op, w, groups), bias, slides)


def convolved_by_groups(op: str, x: Value, w: Value, bias: Value | None, slides: Sequence[Slide]) -> Value:
    if not 3 <= len(x.shape) == len(slides) + 2 <= 5:
        raise Error("gemmc convolves a batch of images that have 1, 2 or 3 axes")
    facts().equate(x.shape[1], w.shape[0] * w.shape[-1])
    x, slides = _without_zero_margins(x, slides) if op == "conv" else (x, slides)
    return views.channels_first(convolutions.convolution(op, with_channels_last(x), w, bias, slides))


def _without_zero_margins(x: Value, slides: Sequence[Slide]) -> tuple[Value, Sequence[Slide]]:
    """Moves zeros that an image has been joined to into a convolution's own padding, which is not stored."""
    is_turned = x._op == "channels_first"
    image = x._operands[0] if is_turned else x
    if found := before_rounding(image):  # which leaves zeros as they are
        core, margins = _without_zero_margins(views.channels_first(found[0]) if is_turned else found[0], slides)
        return (x, slides) if margins == slides else (found[1].rounded(core), margins)
    if image._op != "concatenate" or not 0 <= (at := (axis := image._parameters[0]) - 2 + is_turned) < len(slides):
        return x, slides
    pieces = image._operands
    kept = [place for place, each in enumerate(pieces) if not (isinstance(each.shape[axis], int) and _is_zero(each))]
    if len(kept) != 1 or (core := facts().refreshed(pieces[kept[0]])).dtype != image.dtype:
        return x, slides
    before, after = (sum(each.shape[axis] for each in side) for side in (pieces[: kept[0]], pieces[kept[0] + 1 :]))
    wider = slides[at]._replace(before=slides[at].before + before, after=slides[at].after + after)
    return _without_zero_margins(
        views.channels_first(core) if is_turned else core, [*slides[:at], wider, *slides[at + 1 :]]
    )


def _is_zero(x: Value) -> bool:
    return bool(number_in(x._operands[0] if x._op == "cast" else x) == 0)


def pooled(op: str, x: Value, slides: Sequence[Slide], rounds_up: bool, counts_padding: bool = False) -> Value:
    """Pools an image that has its channels first. With `rounds_up`, a last window may hang over the padding."""
    longer = list(slides)
    for axis, slide in enumerate(slides if rounds_up else ()):
        size = facts().fixed(x.shape[2 + axis])
        count = -(-(size + slide.before + slide.after - slide.span) // slide.stride) + 1
        count -= (count - 1) * slide.stride >= size + slide.before
        longer[axis] = slide._replace(after=max((count - 1) * slide.stride + slide.span - size - slide.before, 0))
    if op == "max_pool":
        return pooling.pooled(op, x, longer, False)
    if counts_padding and any(new.after > old.after for new, old in zip(longer, slides, strict=True)):
        for axis, (new, old) in enumerate(zip(list(longer), slides, strict=True)):
            x = padded(x, 2 + axis, old.before, min(old.after, new.after))
            longer[axis] = new._replace(before=0, after=max(new.after - old.after, 0))
        counts_padding = False
    return pooling.pooled(op, x, longer, False, counts_padding)


def channels_to_pixels(x: Value, side: int, is_channel_first: bool = True) -> Value:
    """Spreads each pixel's channels over a square of pixels. They count through the square last, or else first."""
    if len(x.shape) != 4:
        raise Error("its image does not have a batch and two axes")
    (batch, channels, height, width), square = x.shape, side * side
    if side < 1 or (depth := quotient(channels, square)) is None:
        raise Error(f"its {channels} channels do not fill squares of {side} by {side} pixels")
    split = (depth, side, side) if is_channel_first else (side, side, depth)
    order = (0, 1, 4, 2, 5, 3) if is_channel_first else (0, 1, 3, 2, 4, 5)
    spread = permuted(reshaped(with_channels_last(x), (batch, height, width, *split)), order)
    return views.channels_first(reshaped(spread, (batch, height * side, width * side, depth)))


def over_the_image(reduce: Callable[..., Value], x: Value) -> Value:
    """Reduces all axes after the channels, and keeps them."""
    return reduced(reduce, x, tuple(range(2, len(x.shape))), True)


def reduced(reduce: Callable[..., Value], x: Value, axes: tuple[int, ...] | None, keepdims: bool) -> Value:
    """Applies a reduction. One over all the pixels of a convolution's result reads that as it lies."""
    rank = len(x.shape)
    if x._op != "channels_first" or {axis % rank for axis in axes or ()} != set(range(2, rank)):
        return reduce(x, axes, keepdims)
    return reshaped(reduce(x._operands[0], tuple(range(1, rank - 1))), (*x.shape[:2], *[1] * (rank - 2) * keepdims))


def for_each_channel(x: Value, parameter: Value) -> Value:
    return reshaped(parameter, (-1, *[1] * (len(x.shape) - 2)))


def scaled_by_channel(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else multiply(x, for_each_channel(x, weight))
    return x if bias is None else add(x, for_each_channel(x, bias))


def batch_norm(x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, eps: float) -> Value:
    scale = ops.rsqrt(add(ops.cast(variance, "f32"), eps))
    scale = scale if weight is None else multiply(scale, weight)
    shift = -multiply(mean, scale)
    return scaled_by_channel(x, scale, shift if bias is None else add(shift, bias))


def group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> Value:
    rows = reshaped(x, (x.shape[0], groups, -1))
    if x._op != "channels_first":
        return scaled_by_channel(reshaped(ops.layer_norm(rows, None, None, eps), x.shape), weight, bias)

    def by_channel(moment: Value) -> Value:
        spread = repeated(moment, (1, x.shape[1] // groups, 1), each_element=True)
        return reshaped(spread, (*x.shape[:2], *[1] * (len(x.shape) - 2)))

    # Only the moments of several groups take a transposed copy, so that the image keeps its channels last.
    rows = ops.cast(reshaped(x._operands[0], rows.shape) if groups == 1 else rows, "f32")
    mean = ops.mean(rows, -1, keepdims=True)
    scale = ops.rsqrt(ops.mean((centred := rows - mean) * centred, -1, keepdims=True) + eps)
    return scaled_by_channel(ops.cast((x - by_channel(mean)) * by_channel(scale), x.dtype), weight, bias)


def instance_norm(x: Value, weight: Value, bias: Value, eps: float) -> Value:
    """Normalizes each channel. Exporters write a norm of groups so too, on an image reshaped to a row for each."""
    image, groups = facts().refreshed(x._operands[0]) if x._op == "reshape" else x, facts().fixed(x.shape[1])
    size = quotient(image.shape[1], groups) if image._op == "channels_first" and image.shape[0] == x.shape[0] else None
    if not isinstance(size, int):
        return group_norm(x, groups, weight, bias, eps)
    weight, bias = (repeated(each, [size], each_element=True) for each in (weight, bias))
    return reshaped(group_norm(image, groups, weight, bias, eps), x.shape)
