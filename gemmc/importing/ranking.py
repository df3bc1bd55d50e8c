"""The greatest few of a short axis, as a router picks its experts. It counts ranks, and sorts nothing."""

import math

from .. import ops
from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.machine.formats import F32_MAX

_LONGEST = 512  # the work grows with the square of the length


def greatest_few(x: Value, count: int) -> list[Value]:
    """Returns the last axis's greatest elements in order, and their indices. NaN is greatest; the first wins a tie."""
    if not x.shape or not isinstance(length := x.shape[-1], int) or not 0 < count <= length <= _LONGEST:
        raise Error(f"gemmc ranks only a last axis of a static length, up to {_LONGEST}")
    keys, places = ops.cast(x, "f32"), ops.arange(length)
    keys = ops.where(keys == keys, ops.minimum(keys, F32_MAX), math.inf)
    own, other = keys[..., None], keys[..., None, :]
    is_ahead = (other > own) | ((other == own) & (places < places[:, None]))
    ranks = ops.sum(ops.where(is_ahead, 1.0, 0.0), -1)
    is_picked = ranks[..., None, :] == ops.arange(count)[:, None]
    indices = ops.cast(ops.sum(ops.where(is_picked, ops.cast(places, "f32"), 0.0), -1), "s64")
    return [ops.sum(ops.where(is_picked, x[..., None, :], 0.0), -1), indices]
