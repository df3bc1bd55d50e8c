"""PyTorch's views, and its ops that make, move or pick elements."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...arrays.dtypes import FLOATS
from ...graph.values import Value, sizes_in, spelled
from ...importing import movement
from ...importing.arithmetic import Operand, add, converted, full, multiply, where
from ...importing.contents import number_in
from ...importing.facts import equate_shapes, facts
from ...importing.movement import axis_of, never_negative, permuted, reshaped, swapped, unsqueezed, with_size
from ...ops.operands import constant
from ...passes.core.errors import Error
from ...passes.core.sizes import Dynamic, Size, derived, product
from .entries import VIEWS, op, sizes_of

view = functools.partial(op, among=VIEWS)

op("clone", "lift_fresh_copy")(lambda x, memory_format=None: x)
view("contiguous", "detach", "alias", "data")(lambda x, memory_format=None: x)
view("view", "reshape", "_unsafe_view")(lambda x, *shape: reshaped(x, sizes_of(*shape)))
view("view_as", "reshape_as")(lambda x, other: reshaped(x, other.shape))
view("unsqueeze")(lambda x, dim: unsqueezed(x, dim))
view("transpose", "swapaxes", "swapdims")(lambda x, dim0, dim1: swapped(x, dim0, dim1))
view("t", "T")(lambda x: permuted(x, range(len(x.shape))[::-1]))
view("mT")(swapped)
view("permute")(lambda x, *order, dims=None: permuted(x, _axes(order, dims)))
view("expand_as")(lambda x, other: movement.expanded(x, other.shape))
view("slice")(lambda x, dim=0, start=None, end=None, step=1: movement.sliced(x, dim, start, end, step))
view("select")(lambda x, dim, index: movement.selected(x, dim, index))
view("chunk")(lambda x, chunks, dim=0: movement.split_evenly(x, dim, count=chunks))
view("unbind")(lambda x, dim=0: [movement.selected(x, dim, at) for at in range(facts().fixed(x.shape[dim]))])
op("triu")(lambda x, diagonal=0: movement.triangle(x, diagonal, is_upper=True))
op("tril")(lambda x, diagonal=0: movement.triangle(x, diagonal, is_upper=False))
op("gather")(lambda x, dim, index: movement.taken_along(x, never_negative(index, x.shape[dim]), dim))
op("index_select")(lambda x, dim, index: ops.take(x, never_negative(reshaped(index, (-1,)), x.shape[dim]), dim))
op("embedding")(lambda table, indices, *_: ops.take(table, never_negative(indices, table.shape[0])))
op("index", "_unsafe_index")(lambda x, indices: _picked(x, list(indices)))
op("copy")(lambda x, source, non_blocking=False: movement.expanded(source, x.shape))
op("fill")(lambda x, value: full(x.shape, value, x.dtype))
op("zero")(lambda x: full(x.shape, 0, x.dtype))


@view("flatten")
def _flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, last = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return reshaped(x, (*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]))


@view("unflatten")
def _unflatten(x: Value, dim: int, sizes: Sequence[Size]) -> Value:
    return reshaped(x, with_size(x.shape, axis_of(x, dim), *sizes))


@view("squeeze")
def _squeeze(x: Value, dim: Any = None) -> Value:
    axes = range(len(x.shape)) if dim is None else [axis_of(x, axis) for axis in sizes_of(dim)]  # type: ignore[arg-type]
    ones = [axis for axis in axes if facts().is_at_most(x.shape[axis], 1, likely=False)]
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in ones])


@view("movedim", "moveaxis")
def _movedim(x: Value, source: int, destination: int) -> Value:
    order = list(range(len(x.shape)))
    order.insert(axis_of(x, destination), order.pop(source))
    return permuted(x, order)


@view("expand", "broadcast_to")
def _expand(x: Value, *shape: Any, implicit: bool = False) -> Value:
    return movement.expanded(x, [1 if size == -1 else size for size in sizes_of(*shape)])


@view("narrow")
def _narrow(x: Value, dim: int, start: Size, length: Size) -> Value:
    first = x.shape[dim] + start if facts().is_negative(start) else start
    return movement.narrowed(x, axis_of(x, dim), first, length)


@view("split", "split_with_sizes")
def _split(x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    if isinstance(sizes, list | tuple):
        return movement.split(x, dim, sizes)
    return movement.split_evenly(x, dim, each=facts().fixed(sizes))


@view("getitem")
def _getitem(x: Value, key: Any) -> Value:
    indices, axis = list[Value | None](), 0
    for each in _in_full(x, key):
        if each is None:
            x = unsqueezed(x, axis)
        elif isinstance(each, slice):
            x = movement.sliced(x, axis, each.start, each.stop, 1 if each.step is None else each.step)
        elif not isinstance(each, Value):
            x = movement.selected(x, axis, each)
            continue
        indices.append(each if isinstance(each, Value) else None)
        axis += 1
    return _picked(x, indices)


def _in_full(x: Value, key: Any) -> list[Any]:
    """Returns an index with its ellipsis written out."""
    keys = list(key) if isinstance(key, tuple) else [key]
    if any(
        isinstance(each, bool | list | tuple) or getattr(each, "dtype", "s64") not in ("s64", "s32") for each in keys
    ):
        raise Error("its index has a mask or a list")
    if any(
        isinstance(part, Value)
        for each in keys
        if isinstance(each, slice)
        for part in (each.start, each.stop, each.step)
    ):
        raise Error("a bound of its slice is a tensor")
    rest = [slice(None)] * (len(x.shape) - sum(each is not None and each is not ... for each in keys))
    at = next((at for at, each in enumerate(keys) if each is ...), len(keys))
    return keys[:at] + rest + keys[at + 1 :]


def _picked(x: Value, indices: list[Value | None]) -> Value:
    axes, tensors = (
        [at for at, each in enumerate(indices) if each is not None],
        [each for each in indices if each is not None],
    )
    if any(each.dtype not in ("s64", "s32") for each in tensors):
        raise Error("its index has a mask")
    if not axes or axes == list(range(axes[0], axes[-1] + 1)):
        return movement.picked(x, tensors, axes[0]) if axes else x
    return movement.picked(permuted(x, axes + [at for at in range(len(x.shape)) if at not in axes]), tensors)


@op("setitem")
def _setitem(x: Value, key: Any, new: Operand) -> Value:
    if isinstance(key, Value) and key.dtype == "bool" and not getattr(new, "shape", ()):
        return where(reshaped(key, (*key.shape, *[1] * (len(x.shape) - len(key.shape)))), new, x)
    keys = _in_full(x, key)
    if any(isinstance(each, Value) or getattr(each, "step", None) not in (None, 1) for each in keys):
        raise Error("it writes through tensors or with a step")
    part = _getitem(x, key)
    filled = (
        movement.expanded(converted(new, x.dtype), part.shape)
        if isinstance(new, Value)
        else full(part.shape, new, x.dtype)
    )

    def written(whole: Value, axis: int, cuts: list[Any]) -> Value:
        if not cuts:
            return reshaped(filled, whole.shape)
        size, cut = whole.shape[axis], cuts[0]
        start = (cut.start or 0) if isinstance(cut, slice) else cut
        count = movement.sliced(whole, axis, cut.start, cut.stop).shape[axis] if isinstance(cut, slice) else 1
        start = 0 if count == size else size + start if facts().is_negative(start) else start
        pieces = [written(movement.narrowed(whole, axis, start, count), axis + 1, cuts[1:])]
        pieces[:0] = [movement.narrowed(whole, axis, 0, start)] if start != 0 else []
        pieces += [movement.narrowed(whole, axis, start + count, size - start - count)] if start + count != size else []
        return movement.concatenated(pieces, axis)

    return written(x, 0, [each for each in keys if each is not None])


@op("slice_scatter")
def _slice_scatter(x: Value, new: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return _setitem(x, (*[slice(None)] * axis_of(x, dim), slice(start, end, step)), new)


@op("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    if len({each.dtype for each in tensors}) > 1:
        dtype = "f32" if any(each.dtype in FLOATS for each in tensors) else "s64"
        tensors = [converted(each, dtype) for each in tensors]
    return movement.concatenated(tensors, dim)


def _start_of(places: Value) -> Size:
    start: Size = 0
    if places.shape == (1,) and (only := number_in(places)) is not None:
        return only
    while places._op == "add" and isinstance(shift := number_in(places._operands[1]), int | Dynamic):
        places, start = places._operands[0], start + shift
    if places._op != "arange":
        raise Error("its places may not follow one another")
    return facts().simplest(start + sizes_in(places)[0])


@op("index_copy")
def _index_copy(x: Value, dim: int, places: Value, new: Value) -> Value:
    start = _start_of(places)
    return _slice_scatter(x, new, dim, start, start + places.shape[0])


@op("write_cache")
def _write_cache(cache: Value, dim: int, places: Value, new: Value) -> Value:
    """`index_copy_` into an argument."""
    if cache._op != "input":
        raise Error("its axes are not in order in memory")
    axis, start = axis_of(cache, dim), _start_of(places)
    equate_shapes(new.shape, with_size(cache.shape, axis, *places.shape))
    starts = tuple(map(spelled, with_size((0,) * len(cache.shape), axis, start)))
    return Value(cache.shape, cache.dtype, "update_cache", (cache, new), (starts,))


@op("repeat")
def _repeat(x: Value, *counts: Any) -> Value:
    sizes = sizes_of(*counts)
    return movement.repeated(reshaped(x, (*[1] * (len(sizes) - len(x.shape)), *x.shape)), sizes)


@op("repeat_interleave")
def _repeat_interleave(x: Value, repeats: Size, dim: int, output_size: Any = None) -> Value:
    counts = with_size((1,) * len(x.shape), axis_of(x, dim), *sizes_of(repeats))
    return movement.repeated(x, counts, each_element=True)


@op("stack")
def _stack(tensors: Any, dim: int = 0) -> Value:
    return _cat([unsqueezed(each, dim) for each in tensors], dim)


def _axes(positional: Any, by_keyword: Any) -> list[int]:
    return list(map(facts().fixed, sizes_of(*positional) or by_keyword))


@op("flip")
def _flip(x: Value, *axes: Any, dims: Any = None) -> Value:
    for axis in _axes(axes, dims):
        x = movement.sliced(x, axis, None, None, -1)
    return x


@op("roll")
def _roll(x: Value, shifts: Any, dims: Any) -> Value:
    for shift, axis in zip(sizes_of(shifts), sizes_of(dims), strict=True):
        size = facts().fixed(x.shape[axis := axis_of(x, axis)])  # type: ignore[arg-type]
        if moved := facts().fixed(shift) % size:
            x = movement.concatenated(movement.split(x, axis, [size - moved, moved])[::-1], axis)
    return x


@op("pad")
def _pad(x: Value, pad: Sequence[Size], mode: str = "constant", value: float | None = None) -> Value:
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    for at in range(len(pad) // 2):
        x = movement.padded(x, len(x.shape) - 1 - at, pad[2 * at], pad[2 * at + 1], mode, value or 0)
    return x


op("constant_pad_nd")(lambda x, pad, value=0: _pad(x, pad, value=value))
op("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(lambda x, padding: _pad(x, padding, "reflect"))
op("replication_pad1d", "replication_pad2d", "replication_pad3d")(lambda x, padding: _pad(x, padding, "replicate"))


@op("arange")
def _arange(*bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Value:
    if end is None:
        start, end, step = {1: (0, *bounds, step), 2: (*bounds, step), 3: bounds}[len(bounds)]
    elif bounds:
        [start] = bounds
    start, end = sizes_of(start, end)
    step = facts().fixed(*sizes_of(step))
    if not facts().is_at_most(*(start, end) if step > 0 else (end, start), likely=True):
        raise Error("it is empty")
    if step == 1:
        return ops.arange(start, end)
    count = derived(end - start if step > 0 else start - end, abs(step) - 1, abs(step))
    return add(multiply(ops.arange(count), step), start)


def _filled(shape: Any, number: Any) -> Value:
    if isinstance(number, Value):
        return movement.expanded(number, sizes_of(shape))
    return full(tuple(sizes_of(shape)), number, "f32" if isinstance(number, float) else "s64")


for _name, _number in ("zeros", 0), ("ones", 1), ("empty", 0):
    op(_name)(lambda *shape, size=None, _number=_number, **_: _filled(size or sizes_of(*shape), _number))
    op(f"new_{_name}")(lambda x, *shape, size=None, _number=_number, **_: _filled(size or sizes_of(*shape), _number))
    op(f"{_name}_like")(lambda x, _number=_number, **_: _filled(x.shape, _number))
op("full")(lambda size, fill_value, **_: _filled(size, fill_value))
op("new_full")(lambda x, size, fill_value, **_: _filled(size, fill_value))
op("full_like")(lambda x, fill_value, **_: _filled(x.shape, fill_value))


@op("tensor", "scalar_tensor")
def _tensor(data: Any, **_: Any) -> Value:
    if not isinstance(data, list | tuple):
        return _filled((), data)
    array = np.array(data)
    return constant(array.astype(np.float32) if array.dtype.kind == "f" else array)
