"""Operations that move or pick elements, with the frameworks' rules for sizes and indices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .. import ops
from ..graph.values import Value
from ..ops import indexing, views
from ..ops.operands import as_axis
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import Shape, Size, derived, product, quotient
from .arithmetic import Operand, add, apply, full, met, multiply, where
from .facts import equate_shapes, facts


class Empty(Error):
    """A result has no elements, and so cannot be a graph value."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        super().__init__("its result is always empty")
        self.shape, self.dtype = shape, dtype


def axis_of(x: Value, axis: int) -> int:
    return as_axis(axis, x.shape, "it")


def with_size(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """Returns the shape with those sizes in place of the one on that axis."""
    return *shape[:axis], *sizes, *shape[axis + 1 :]


def keeping_channels_last(function: Callable[..., Value]) -> Callable[..., Value]:
    """Has a function of a value and an axis work on a convolution's result as that lies, ready for the next one."""

    @functools.wraps(function)
    def on_image(x: Value, axis: int, *args: Any, **options: Any) -> Value:
        if x._op != "channels_first":
            return function(x, axis, *args, **options)
        try:
            return views.channels_first(function(x._operands[0], x._parameters[0][axis], *args, **options))
        except Empty:  # which must name its shape with the channels first
            return function(x, axis, *args, **options)

    return on_image


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    whole, given = product(x.shape), product(size for size in shape if size != -1)
    if -1 not in shape:
        facts().equate(whole, given)
    elif quotient(whole, given) is None:
        facts().cannot_divide(whole, given)
    result = ops.reshape(source := x._operands[0] if x._op == "reshape" else x, shape)
    result = facts().reshapes.setdefault((id(source), result.shape), result)  # so that products share their activations
    return next((each for each in (x, source) if each.shape == result.shape), result)


def unsqueezed(x: Value, *axes: int) -> Value:
    rank, sizes = len(x.shape) + len(axes), iter(x.shape)
    new = {as_axis(axis, (1,) * rank, "it") for axis in axes}
    return reshaped(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def permuted(x: Value, order: Sequence[int]) -> Value:
    result = ops.transpose(x, order)
    [order] = result._parameters
    if x._op in ("transpose", "channels_first"):
        return permuted(x._operands[0], [x._parameters[0][axis] for axis in order])
    if list(order) == [0, *range(2, len(order)), 1] and (image := _image_behind(x)) is not None:
        return image
    return x if list(order) == sorted(order) else result


def with_channels_last(x: Value) -> Value:
    return views.channels_last(x, len(x.shape)) if (image := _image_behind(x)) is None else image


def _image_behind(x: Value) -> Value | None:
    """Returns x with its channels last, if it was made by moving them first and perhaps regrouping its pixels."""
    turned = x._operands[0] if x._op == "reshape" else x
    if turned._op not in ("transpose", "channels_first") or turned.shape[:2] != x.shape[:2] or len(x.shape) < 3:
        return None
    if list(turned._parameters[0]) != [0, last := len(turned.shape) - 1, *range(1, last)]:
        return None
    return reshaped(facts().refreshed(turned._operands[0]), (x.shape[0], *x.shape[2:], x.shape[1]))


def swapped(x: Value, first: int = -2, second: int = -1) -> Value:
    order, first, second = list(range(len(x.shape))), axis_of(x, first), axis_of(x, second)
    order[first], order[second] = second, first
    return permuted(x, order)


def expanded(x: Value, shape: Sequence[Size]) -> Value:
    return ops.broadcast_to(x, met(x.shape, tuple(shape)))


def repeated(x: Value, counts: Sequence[Size], each_element: bool = False) -> Value:
    """Repeats the whole along each axis, or each element."""
    for axis, count in ((axis, count) for axis, count in enumerate(counts) if count != 1):
        size = x.shape[axis]
        pair = (size, count) if each_element else (count, size)
        spread = ops.broadcast_to(unsqueezed(x, axis + each_element), with_size(x.shape, axis, *pair))
        x = reshaped(spread, with_size(x.shape, axis, size * count))
    return x


@keeping_channels_last
def narrowed(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    if isinstance(count, int) and count <= 0:
        raise Empty(with_size(x.shape, axis, 0), x.dtype)
    if (
        isinstance(size := x.shape[axis], int)
        and isinstance(last := start + (count - 1) * abs(step) * (step > 0), int)
        and last >= size
    ):
        raise Error(f"it reads element {last} of an axis of size {size}")
    if axis and set(x.shape[:axis]) == {1}:  # so that what is left stays contiguous
        part = narrowed(reshaped(x, x.shape[axis:]), 0, start, count, step)
        return reshaped(part, with_size(x.shape, axis, count))
    return indexing.sliced(x, [(start, count, step) if at == axis else (0, n, 1) for at, n in enumerate(x.shape)])


def sliced(x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Value:
    """Slices as Python does: a negative bound counts from the end, and one past an end is that end."""
    size, is_at_most = x.shape[axis := axis_of(x, axis)], facts().is_at_most
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def within(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if isinstance(bound, int) and abs(bound) >= MAX_DIMENSION:
            return high if bound > 0 else low
        if facts().is_negative(bound):
            return size + bound if is_at_most(low, size + bound, likely=True) else low
        return bound if is_at_most(bound, high, likely=True) else high

    first, last = (within(start, low), within(stop, high)) if step > 0 else (within(start, high), within(stop, low))
    length = last - first if step > 0 else first - last
    if not step or not is_at_most(0, length, likely=True):
        raise Empty(with_size(x.shape, axis, 0), x.dtype) if step else Error("its step is 0")
    return narrowed(x, axis, first, derived(length, abs(step) - 1, abs(step)), step)


def selected(x: Value, axis: int, index: Size) -> Value:
    size = x.shape[axis := axis_of(x, axis)]
    place = size + index if facts().is_negative(index) else index
    if not facts().is_at_most(0, place, likely=True) or not facts().is_at_most(place + 1, size, likely=True):
        raise Error(f"the index {index} is outside an axis of size {size}")
    return reshaped(narrowed(x, axis, place, 1), with_size(x.shape, axis))


def split(x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    facts().equate(x.shape[axis := axis_of(x, axis)], sum(sizes))
    return [narrowed(x, axis, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


def split_evenly(x: Value, axis: int, each: int | None = None, count: int = 1) -> list[Value]:
    """Splits into runs of `each`, or into at most `count` runs. The last may be short."""
    size = x.shape[axis_of(x, axis)]
    if each is None and (share := quotient(size, count)) is not None:
        return split(x, axis, [share] * count)
    size = facts().fixed(size)
    each = -(-size // count) if each is None else each
    return split(x, axis, [min(each, size - start) for start in range(0, size, each)])


def concatenated(pieces: Sequence[Value], axis: int) -> Value:
    axis = axis_of(pieces[0], axis)
    for piece in pieces[1:]:
        equate_shapes(with_size(pieces[0].shape, axis), with_size(piece.shape, axis))
    if orders := [each._parameters[0] for each in pieces if each._op == "channels_first"]:
        moved = [views.channels_last(each, len(each.shape)) for each in pieces]
        return views.channels_first(concatenated(moved, orders[0][axis]))
    return ops.concatenate(list(pieces), axis) if len(pieces) > 1 else pieces[0]


@keeping_channels_last
def padded(x: Value, axis: int, before: Size, after: Size, mode: str = "constant", filler: Operand = 0) -> Value:
    """Pads one axis, as NumPy's mode of that name does. A negative margin cuts."""
    cuts = [-each if isinstance(each, int) and each < 0 else 0 for each in (before, after)]
    x = narrowed(x, axis, cuts[0], x.shape[axis] - sum(cuts))
    before, after, size = before + cuts[0], after + cuts[1], x.shape[axis]

    def margin(count: Size, is_after: bool) -> Value:
        if mode == "constant":
            return full(with_size(x.shape, axis, count), filler, x.dtype)
        if mode == "edge":
            return ops.broadcast_to(narrowed(x, axis, (size - 1) * is_after, 1), with_size(x.shape, axis, count))
        if mode not in ("reflect", "wrap") or not facts().is_at_most(count + (mode == "reflect"), size, likely=True):
            raise Error(f"gemmc cannot pad an axis of {size} by {count} in the mode {mode!r:.40}")
        if mode == "wrap":
            return narrowed(x, axis, 0 if is_after else size - count, count)
        return narrowed(x, axis, size - 2 if is_after else count, count, -1)

    left, right = (
        [margin(count, is_after)] if count != 0 else [] for count, is_after in ((before, False), (after, True))
    )
    return concatenated([*left, x, *right], axis)


def positions(shape: Shape, axis: int) -> Value:
    """Returns each element's place along an axis, as a value that broadcasts to the shape."""
    return reshaped(ops.arange(shape[axis]), with_size((1,) * len(shape), axis, shape[axis]))


def triangle(x: Value, diagonal: Operand, is_upper: bool) -> Value:
    rows, columns = (positions(x.shape[-2:], axis) for axis in (0, 1))
    return where(apply("greater_equal" if is_upper else "less_equal", columns, add(rows, diagonal)), x, 0)


def never_negative(indices: Value, size: Size) -> Value:
    """Moves a negative index outside the axis, so that it is refused and does not count from the end."""
    own = _before_broadcasts(indices)
    return ops.broadcast_to(where(apply("less", own, 0), size, own), indices.shape)


def _before_broadcasts(x: Value) -> Value:
    while x._op == "broadcast" and x._operands[0].dtype == x.dtype:
        x = facts().refreshed(x._operands[0])
    return x


def picked(x: Value, indices: Sequence[Value], first: int = 0) -> Value:
    """Indexes neighbouring axes, from `first`, with values that broadcast together."""
    if x._op == "channels_first" and first >= 2:  # as a resize does. Each pixel's channels are then one load.
        return views.channels_first(picked(facts().refreshed(x._operands[0]), indices, first - 1))
    if len(indices) == 1:
        return ops.take(x, indices[0], first)
    sizes, flat = x.shape[first:][: len(indices)], list[Value]()
    for at, (index, size) in enumerate(zip(indices, sizes, strict=True)):
        checked = ops.take(ops.arange(size), _before_broadcasts(index))
        flat.append(multiply(checked, product(sizes[at + 1 :])))
    table = reshaped(x, (*x.shape[:first], product(sizes), *x.shape[first + len(sizes) :]))
    places = expanded(functools.reduce(add, flat), met(*(each.shape for each in indices)))
    return indexing.taken(table, places, first, are_inside=True)


def taken_along(x: Value, indices: Value, axis: int) -> Value:
    axis = axis_of(x, axis)
    return picked(x, [indices if at == axis else positions(indices.shape, at) for at in range(len(x.shape))])


def place_of_extreme(x: Value, axis: int, is_greatest: bool, keepdims: bool, is_last: bool = False) -> Value:
    """Returns argmax or argmin. NaN counts as the extreme."""
    axis = axis_of(x, axis)
    extreme = (ops.max if is_greatest else ops.min)(x, axis, keepdims=True)
    is_found = apply("logical_or", apply("equal", x, extreme), apply("not_equal", x, x))
    places = where(is_found, positions(x.shape, axis), -1 if is_last else MAX_DIMENSION)
    return (ops.max if is_last else ops.min)(places, axis, keepdims)


def running_sums(x: Value, axis: int, is_exclusive: bool = False, is_reversed: bool = False) -> Value:
    """Returns the cumulative sums. Each is summed by itself, so the time is quadratic in the axis."""
    axis = axis_of(x, axis)
    terms = unsqueezed(swapped(x, axis, -1), -2)
    ends, places = (positions((x.shape[axis],) * 2, each) for each in (0, 1))
    order: Any = {(0, 0): "less_equal", (1, 0): "less", (0, 1): "greater_equal", (1, 1): "greater"}
    return swapped(ops.sum(where(apply(order[is_exclusive, is_reversed], places, ends), terms, 0), -1), axis, -1)
