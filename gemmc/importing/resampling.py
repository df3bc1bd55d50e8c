"""Resizes an image along one axis, by the nearest element or linearly."""

import math
from collections.abc import Callable

from .. import ops
from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.core.sizes import Size, quotient
from .arithmetic import apply, clamped, converted, divide, full, multiply
from .facts import facts
from .movement import keeping_channels_last, positions, repeated, with_size

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": ops.floor,
    "ceil": ops.ceil,
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
}


@keeping_channels_last
def resized(
    x: Value, axis: int, alignment: str, rule: str, size: Size | None = None, scale: float | None = None
) -> Value:
    """Resizes to a size or by a scale. The alignment, and a rule other than "linear", have ONNX's names."""
    old = x.shape[axis]
    if size is None:
        assert scale is not None
        size = old * int(scale) if scale == int(scale) else math.floor(facts().fixed(old) * scale)
    if size == old and scale in (None, 1):
        return x
    if (
        (alignment, rule) == ("asymmetric", "floor")
        and isinstance(times := quotient(size, old), int)
        and scale in (None, times)
    ):
        return repeated(x, with_size((1,) * len(x.shape), axis, times), each_element=True)
    places, new = ops.cast(ops.arange(size), "f32"), full((), size, "f32")
    factor = divide(new, old) if scale is None else scale
    if alignment == "asymmetric":
        source = places / factor
    elif alignment == "align_corners" and (scale is None or scale == int(scale) or old * scale == size):  # type: ignore[operator]
        source = multiply(places, old - 1) / ops.maximum(new - 1, 1)
    elif alignment in ("half_pixel", "pytorch_half_pixel"):
        source = ops.where((new > 1) | (alignment == "half_pixel"), (places + 0.5) / factor - 0.5, 0)
    else:
        raise Error(f"gemmc does not align by {alignment!r:.60} here")
    source = clamped(source, 0, old - 1)

    def at(place: Value) -> Value:
        return ops.take(x, apply("minimum", ops.cast(place, "s64"), old - 1), axis)

    if rule != "linear":
        return at(_ROUNDINGS[rule](source))
    share = ops.reshape(source - (below := ops.floor(source)), positions(with_size(x.shape, axis, size), axis).shape)
    return converted(at(below) * (1 - share) + at(below + 1) * share, x.dtype)
