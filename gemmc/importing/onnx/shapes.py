"""ONNX's ops that give a shape, or move or pick elements."""

import numpy as np

from ... import ops
from ...arrays.conversion import Array
from ...arrays.dtypes import FLOATS, dtype_name
from ...graph.values import Value
from ...passes.core.errors import Error
from ...passes.core.sizes import Size, derived, product
from .. import movement
from ..arithmetic import add, apply, converted, full, multiply, where
from ..contents import integers, listed, number_in
from ..facts import facts
from ..movement import axis_of, reshaped, with_size
from .table import Tensor, op


def _value(x: Tensor) -> Value:
    if not isinstance(x, Value):
        raise Error(f"its input is a constant of {x.dtype}" if x.size else "its input is always empty")
    return x


@op("Shape", takes_arrays=True)
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = x.shape[start:end]
    if all(isinstance(size, int) for size in sizes):
        return np.array(sizes, np.int64)
    return movement.concatenated([full((1,), size, "s64") for size in sizes], 0)


@op("Size", takes_arrays=True)
def _size(x: Tensor) -> Value:
    return full((), product(x.shape), "s64")


@op("ConstantOfShape", takes_arrays=True)
def _constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    value, sizes = np.zeros(1, np.float32) if value is None else value, listed(shape, "shape")
    return np.empty(sizes, value.dtype) if 0 in sizes else full(tuple(sizes), value.item(), dtype_name(value.dtype))


@op("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    [first], [last], [step] = listed(start, "start"), listed(limit, "limit"), listed(delta, "delta")
    if start.dtype in FLOATS:
        count: Size = int(np.ceil(np.float32(last - first) / np.float32(step)))
    elif not isinstance(step, int):
        raise Error("its delta is dynamic")
    elif step == 1:
        return converted(ops.arange(first, last), start.dtype)
    else:
        count = derived(last - first if step > 0 else first - last, abs(step) - 1, abs(step))
    return converted(add(multiply(ops.arange(count), step), first), start.dtype)


@op("Reshape", takes_arrays=True)
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Value:
    sizes = enumerate(listed(shape, "shape"))
    return reshaped(_value(x), [x.shape[axis] if size == 0 and not allowzero else size for axis, size in sizes])


@op("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Value:
    return reshaped(x, (product(x.shape[:axis]), -1))


@op("Squeeze", takes_arrays=True)
def _squeeze(x: Tensor, axes: Tensor | None = None) -> Value:
    x = _value(x)
    if axes is None:  # a dynamic size that happened to be 1 would change the rank
        return reshaped(x, [size for size in x.shape if facts().fixed(size) != 1])
    chosen = {axis_of(x, axis) for axis in integers(axes, "axes")}
    for axis in chosen:
        facts().equate(x.shape[axis], 1)
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@op("Unsqueeze")
def _unsqueeze(x: Value, axes: Value) -> Value:
    return movement.unsqueezed(x, *integers(axes, "axes"))


@op("Transpose")
def _transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return movement.permuted(x, range(len(x.shape))[::-1] if perm is None else perm)


@op("Expand", takes_arrays=True)
def _expand(x: Tensor, shape: Tensor) -> Value:
    return movement.expanded(_value(x), listed(shape, "shape"))


@op("Tile")
def _tile(x: Value, repeats: Value) -> Value:
    return movement.repeated(x, listed(repeats, "repeats"))


@op("Concat", takes_arrays=True)
def _concat(*pieces: Tensor, axis: int) -> Tensor:
    kept = [_value(each) for each in pieces if 0 not in each.shape]
    return movement.concatenated(kept, axis) if kept else np.concatenate(pieces, axis)  # type: ignore[arg-type]


@op("Split")
def _split(x: Value, sizes: Value | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Value]:
    if sizes is not None:
        return movement.split(x, axis, listed(sizes, "sizes"))
    return movement.split_evenly(x, axis, count=num_outputs or outputs)


@op("Slice")
def _slice(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    firsts, lasts = listed(starts, "starts"), listed(ends, "ends")
    chosen = range(len(firsts)) if axes is None else integers(axes, "axes")
    strides = [1] * len(firsts) if steps is None else integers(steps, "steps")
    for cut in zip(chosen, firsts, lasts, strides, strict=True):
        x = movement.sliced(x, *cut)
    return x


@op("Pad")
def _pad(
    x: Value, pads: Value, filler: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    margins, chosen = listed(pads, "pads"), range(len(x.shape)) if axes is None else integers(axes, "axes")
    for axis, before, after in zip(chosen, margins[: len(chosen)], margins[len(chosen) :], strict=True):
        x = movement.padded(x, axis_of(x, axis), before, after, mode, 0 if filler is None else reshaped(filler, ()))
    return x


@op("Gather")
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    if not indices.shape and (index := number_in(indices)) is not None:
        return movement.selected(x, axis, index)
    if x._op == "dequantize" and axis == 0 and all(number_in(each) is not None for each in x._operands[1:]):
        return ops.dequantize(ops.take(x._operands[0], indices), *(reshaped(each, ()) for each in x._operands[1:]))
    return ops.take(x, indices, axis)


@op("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return movement.taken_along(x, indices, axis)


@op("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch = [movement.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    own = [movement.selected(indices, -1, at) for at in range(facts().fixed(indices.shape[-1]))]
    return movement.picked(x, batch + own)


@op("Trilu")
def _trilu(x: Value, diagonal: Value | None = None, *, upper: int = 1) -> Value:
    return converted(movement.triangle(x, 0 if diagonal is None else reshaped(diagonal, ()), bool(upper)), x.dtype)


@op("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    [count], spread = listed(depth, "depth"), movement.unsqueezed(converted(indices, "s64"), axis)
    count, axis = int(count) if isinstance(count, float) else count, axis_of(spread, axis)
    places = movement.positions(with_size(spread.shape, axis, count), axis)
    is_hot = apply("logical_or", apply("equal", spread, places), apply("equal", add(spread, count), places))
    return converted(where(is_hot, values[1], values[0]), values.dtype)
