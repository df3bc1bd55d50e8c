"""Operations that pick elements, or put them side by side."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays.dtypes import FLOATS, promote
from ..graph.values import Value, as_size, constant_array, spelled
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_DIMENSION, MAX_ELEMENTS, MAX_VALUES
from ..passes.core.sizes import Dynamic, Size, derived, product, spell
from .operands import as_axis, as_value, gather
from .views import reshape


def arange(start: Any, stop: Any = None) -> Value:
    """Returns the s64 from `start`, or 0, up to `stop`. Each is an int or a size."""
    first, last = (0, as_size(start)) if stop is None else (as_size(start), as_size(stop))
    if isinstance(first, int) and abs(first) > MAX_ELEMENTS:
        raise Error(f"arange's start, {first}, is past the limit of 2^40")
    return Value((last - first,), "s64", "arange", _parameters=((spelled(first),),))


def take(table: Any, indices: Any, axis: int = 0) -> Value:
    """Picks along an axis, as NumPy does. Rows of a `QuantizedWeight` are picked as codes, and come out as f32."""
    table, indices = as_value(table, "take's table"), as_indices(indices, "take's indices")
    is_quantized = len(table.shape) == 2 and (table._operands[0] if table._op == "gather" else table)._op == "weight"
    axis = as_axis(axis, table.shape, "take")
    if indices._op == "constant" and isinstance(size := table.shape[axis], int):
        known = constant_array(indices)
        for outside in known[(known < -size) | (known >= size)][:1]:
            raise Error(f"take's index {outside} is outside an axis of size {size}")
    if not is_quantized or axis:
        return taken(table, indices, axis)
    rows, (stored, *order) = (
        reshape(indices, (product(indices.shape),)),
        table._operands if table._op == "gather" else [table],
    )
    parts = tuple(
        each if each.shape[0] == 1 and at else taken(each, rows, 0) for at, each in enumerate(stored._operands)
    )
    floats = Value(parts[0].shape, "f32", "weight", parts, stored._parameters)
    return reshape(gather(floats, *order) if order else floats, (*indices.shape, table.shape[1]))


def as_indices(indices: Any, what: str) -> Value:
    if isinstance(indices, Integral | list | tuple):
        try:
            indices = np.array(indices)
        except (ValueError, Error):
            raise Error(f"{what} must be whole numbers in an array, not {indices!r:.60}") from None
    if (indices := as_value(indices, what)).dtype not in ("s64", "s32", "s8", "u8"):
        raise Error(f"{what} are {indices.dtype}; expected s64, s32, s8 or u8")
    return indices


def taken(table: Value, indices: Value, axis: int, are_inside: bool = False) -> Value:
    """Picks along an axis. Indices that `are_inside` it, and not negative, get a clamp in place of a check."""
    shape = *table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]
    return Value(shape, table.dtype, "take", (table, indices), (axis, *[True] * are_inside))


def index(x: Value, key: Any) -> Value:
    """Returns `x[key]`. Of arrays of indices it takes one, and no int beside it."""
    keys = list(key) if isinstance(key, tuple) else [key]
    named, ellipses = (
        sum(each is not None and each is not ... for each in keys),
        [at for at, each in enumerate(keys) if each is ...],
    )
    if named > len(x.shape) or len(ellipses) > 1:
        raise Error(
            f"a value of shape {spell(x.shape)} takes up to {len(x.shape)} indices and one ..., not {key!r:.60}"
        )
    at = ellipses[0] if ellipses else len(keys)
    keys[at : at + 1] = [slice(None)] * (len(x.shape) - named)
    cuts, shape, arrays, sizes = list[tuple[Size, Size, int]](), list[Size](), list[tuple[int, Any]](), iter(x.shape)
    for each in keys:
        if each is None:
            shape.append(1)
        elif isinstance(each, Integral | Dynamic) and not isinstance(each, bool):
            cuts.append((_position(each, next(sizes)), 1, 1))
        else:
            arrays += [] if isinstance(each, slice) else [(len(shape), each)]
            cuts.append(_cut(each if isinstance(each, slice) else slice(None), next(sizes)))
            shape.append(cuts[-1][1])
    if arrays and (len(arrays) > 1 or any(isinstance(each, Integral | Dynamic) for each in keys)):
        raise Error("an index may hold one array, and then no int; apply the others in turn")
    result = reshape(sliced(x, cuts), shape)
    return take(result, arrays[0][1], arrays[0][0]) if arrays else result


def sliced(x: Value, cuts: Iterable[tuple[Size, Size, int]]) -> Value:
    """Takes so many elements of each axis, from a start and with a step."""
    starts, shape, steps = zip(*cuts, strict=True) if x.shape else ((), (), ())
    if shape == x.shape and set(starts) <= {0}:
        return x
    return Value(shape, x.dtype, "slice", (x,), (tuple(map(spelled, starts)), steps))


def _position(given: Any, size: Size) -> Size:
    position = as_size(given)
    if isinstance(position, int) and isinstance(size, int) and not -size <= position < size:
        raise Error(f"the index {position} is outside an axis of size {size}")
    return size + position if isinstance(position, int) and position < 0 else position


def _cut(part: slice, size: Size) -> tuple[Size, Size, int]:
    step = 1 if part.step is None else int(part.step) if isinstance(part.step, Integral) else 0
    if not 0 < abs(step) <= MAX_DIMENSION:
        raise Error(f"a slice's step must be an int other than 0, not {part.step!r:.60}")
    start, stop = (None if each is None else as_size(each) for each in (part.start, part.stop))
    if isinstance(size, int) and not isinstance(start, Dynamic) and not isinstance(stop, Dynamic):
        if not (picked := range(size)[start:stop:step]):
            raise Error(f"the slice {start}:{stop} of an axis of size {size} is empty")
        return picked[0], len(picked), step
    defaults = (0, size) if step > 0 else (size - 1, -1)
    first, last = (
        default if each is None else size + each if isinstance(each, int) and each < 0 else each
        for each, default in zip((start, stop), defaults, strict=True)
    )
    return first, derived(last - first if step > 0 else first - last, abs(step) - 1, abs(step)), step


def concatenate(values: Iterable[Any], axis: int = 0) -> Value:
    if not isinstance(values, list | tuple) or not 0 < len(values) <= MAX_VALUES:
        raise Error(f"concatenate takes a list or a tuple of one or more values, not {values!r:.60}")
    pieces = [as_value(each, "a piece of concatenate") for each in values]
    axis, dtypes = as_axis(axis, pieces[0].shape, "concatenate"), {each.dtype for each in pieces}
    if len({(len(each.shape), each.shape[:axis], each.shape[axis + 1 :]) for each in pieces}) > 1:
        shapes = ", ".join(dict.fromkeys(spell(each.shape) for each in pieces))
        raise Error(f"concatenate's pieces may differ only along axis {axis}, but they have the shapes {shapes:.300}")
    if len(dtypes) > 1 and not dtypes <= set(FLOATS):
        raise Error(f"concatenate's pieces must be floats, or have one dtype, not {', '.join(sorted(dtypes))}")
    shape = *pieces[0].shape[:axis], sum(each.shape[axis] for each in pieces), *pieces[0].shape[axis + 1 :]
    return Value(shape, promote(*dtypes), "concatenate", tuple(pieces), (axis,))


def update_cache(cache: Value, new: Any, start: Any, axis: int = -2) -> Value:
    """Writes `new` into an input, in place, from `start` along an axis. Returns the input up to the end of that.

    `start` is an int or a size, such as `graph.size("past")`. A call that would write past the end is refused.
    """
    if not isinstance(cache, Value) or cache._op != "input":
        raise Error("update_cache's cache must be an input of the graph, as graph.input returns it")
    if cache._updates:
        raise Error(
            f"the cache {cache._parameters[0]!r} is updated already; concatenate what is new, and write it once"
        )
    new, axis, start = as_value(new, "update_cache's new"), as_axis(axis, cache.shape, "update_cache"), as_size(start)
    if len(new.shape) != len(cache.shape) or any(
        new.shape[at] != size for at, size in enumerate(cache.shape) if at != axis
    ):
        shapes = f"{spell(new.shape)}, may differ from the cache, {spell(cache.shape)}"
        raise Error(f"update_cache's new, {shapes}, only along axis {axis}")
    if new.dtype != cache.dtype and not {new.dtype, cache.dtype} <= set(FLOATS):
        raise Error(f"update_cache cannot write {new.dtype} to a cache of {cache.dtype}")
    stop = start + new.shape[axis]
    if any(isinstance(each, int) and each < 0 for each in (start, cache.shape[axis] - stop)):
        raise Error(f"update_cache would write from {start} to {stop}, but the cache has room for {cache.shape[axis]}")
    starts = tuple(spelled(start) if at == axis else 0 for at in range(len(cache.shape)))
    updated = Value(cache.shape, cache.dtype, "update_cache", (cache, new), (starts,))
    return sliced(updated, [(0, stop if at == axis else size, 1) for at, size in enumerate(cache.shape)])
