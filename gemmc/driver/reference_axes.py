"""The reference for the operations that work along axes, in plain NumPy."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..ops.convolutions import require_room
from ..passes.core.errors import Error
from ..passes.core.geometry import Slide


def _extreme(name: str, x: Array, axes: tuple[int, ...]) -> Any:
    if any(x.shape[axis] == 0 for axis in axes):
        raise Error(f"'{name}' needs at least one element along its axis")
    return getattr(x, name)(axes, keepdims=True)


def _log_softmax(x: Array, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _rms_norm(x: Array, weight: Array, eps: float) -> Any:
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) * weight


def _layer_norm(x: Array, weight: Array, *rest: Any) -> Any:
    *bias, eps = rest
    return _rms_norm(x - x.sum(-1, keepdims=True) / x.shape[-1], weight, eps) + sum(bias)


def _take(table: Array, indices: Array, axis: int, *_: bool) -> Any:
    if ((indices < -table.shape[axis]) | (indices >= table.shape[axis])).any():
        raise Error(f"an index of 'take' is outside an axis of size {table.shape[axis]}")
    return table.take(indices.astype(np.intp), axis)


def _windows(op: str, x: Array, slides: Sequence[Slide], first: int, filler: float) -> Array:
    """Returns the image's windows, with their taps along a new last axis."""
    axes, margins = tuple(range(first, first + len(slides))), [(0, 0)] * x.ndim
    require_room(
        op,
        [x.shape[at] for at in axes],
        [each.windows(x.shape[at]) for at, each in zip(axes, slides, strict=True)],
        slides,
    )
    margins[first : first + len(slides)] = [(each.before, each.after) for each in slides]
    every = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, margins, constant_values=filler), tuple(each.span for each in slides), axes
    )
    strided: Any = every[*[slice(None)] * first, *(slice(None, None, each.stride) for each in slides)]
    taps = strided[..., *(slice(None, None, each.dilation) for each in slides)]
    return taps.reshape(*taps.shape[: x.ndim], math.prod(each.taps for each in slides))


def _max_pool(x: Array, slides: Sequence[Sequence[int]], first: int) -> Any:
    return _windows("max_pool", x, [Slide(*each) for each in slides], first, -np.inf).max(-1)


def _avg_pool(x: Array, slides: Sequence[Sequence[int]], first: int, counts_padding: bool) -> Any:
    windows = partial(_windows, "avg_pool", slides=[Slide(*each) for each in slides], first=first)
    return windows(x, filler=0).sum(-1) / windows(np.ones_like(x), filler=counts_padding).sum(-1)


# Each takes its operands, then the op's parameters.
OVER_AXES: dict[str, Callable[..., Any]] = {
    "sum": lambda x, axes: x.sum(axes, keepdims=True),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "softmax": lambda x, axis: np.exp(_log_softmax(x, axis)),
    "log_softmax": _log_softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "take": _take,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
}


def places_of(
    starts: Sequence[int], shape: Sequence[int], steps: Sequence[int], whole: Sequence[int], what: str
) -> Any:
    """Returns the index of a slice, which must lie in a tensor of the shape `whole`."""
    ranges = [range(start, start + count * step, step) for start, count, step in zip(starts, shape, steps, strict=True)]
    for each, size in zip(ranges, whole, strict=True):
        if each and not 0 <= min(each[0], each[-1]) <= max(each[0], each[-1]) < size:
            raise Error(f"{what} from {each.start} to {each.stop} does not lie in an axis of {size}")
    return np.ix_(*(np.array(each, np.intp) for each in ranges))


def attention(
    q: Array,
    k: Array,
    v: Array,
    added: list[Array],
    scale: float | None,
    soft_cap: float | None,
    band: tuple[int | None, int | None],
) -> Any:
    k, v = (each.repeat(q.shape[-3] // max(each.shape[-3], 1), -3) for each in (k, v))
    scores = q @ k.mT * (1 / np.sqrt(q.shape[-1]) if scale is None else scale)
    scores = scores if soft_cap is None else soft_cap * np.tanh(scores / soft_cap)
    for each in added:
        scores = np.where(each == -np.inf, each, scores + each)
    (queries, keys), (behind, ahead) = scores.shape[-2:], (np.inf if each is None else each for each in band)
    distances = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    scores = np.where((-behind <= distances) & (distances <= ahead), scores, -np.inf)
    return np.where((scores == -np.inf).all(-1, keepdims=True), 0, np.exp(_log_softmax(scores, -1))) @ v
