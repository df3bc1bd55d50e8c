"""Operations that move elements and compute nothing."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..graph.values import Value, as_shape, constant_array
from ..passes.core.errors import Error
from ..passes.core.sizes import Shape, product, quotient, spell
from ..weights.held import HeldArray
from .held_weights import held_constant
from .operands import as_value, codes_constant, constant


def reshape(x: Any, shape: Iterable[Any]) -> Value:
    """Gives x another shape. One size may be -1. Dynamic sizes multiply: `"B*S"`, or `x.shape[0] * x.shape[1]`."""
    x, asked = as_value(x, "reshape's x"), as_shape((shape,) if isinstance(shape, Integral) else shape)
    rest = quotient(product(x.shape), product(size for size in asked if size != -1))
    if rest is None or asked.count(-1) > 1 or (-1 not in asked and rest != 1):
        raise Error(f"cannot reshape {spell(x.shape)} to {spell(asked)}: they must always have as many elements")
    return Value(tuple(rest if size == -1 else size for size in asked), x.dtype, "reshape", (x,))


def transpose(x: Any, axes: Iterable[int] | None = None) -> Value:
    """Permutes the axes: axis i of the result is axis `axes[i]` of x. By default the axes are reversed."""
    x = as_value(x, "transpose's x")
    rank = len(x.shape)
    given = range(rank)[::-1] if axes is None else axes
    listed = list(itertools.islice(given, rank + 1)) if np.iterable(given) else [None]
    order = tuple(int(axis) % rank for axis in listed if isinstance(axis, Integral) and -rank <= int(axis) < rank)
    if len(listed) != rank or len(set(order)) != rank:
        raise Error(f"transpose's axes must name each of the {rank} axes of {spell(x.shape)} once, not {axes!r:.60}")
    return Value(tuple(x.shape[axis] for axis in order), x.dtype, "transpose", (x,), (order,))


def channels_first(x: Value) -> Value:
    """Moves the channels from the last axis to the second.

    `elementwise` moves this transpose past itself, until a convolution cancels it or an output needs it.
    """
    order = 0, len(x.shape) - 1, *range(1, len(x.shape) - 1)
    return Value(tuple(x.shape[axis] for axis in order), x.dtype, "channels_first", (x,), (order,))


def channels_last(x: Value, rank: int) -> Value:
    """Moves the channels last. x is an image of that rank with its channels first, or broadcasts to one."""
    if x._op == "channels_first" and len(x.shape) == rank:
        return x._operands[0]
    return rearranged(x, rank, lambda shape: shape, (0, *range(2, rank), 1))


def rearranged(x: Value, rank: int, split: Callable[[Shape], Shape], order: Sequence[int]) -> Value:
    """Gives x `rank` axes, reshapes it by `split` and transposes it. Constants move now, and codes move as codes."""
    if product(x.shape) == 1 and len(x.shape) < rank:
        return x
    shape = split((1,) * (rank - len(x.shape)) + x.shape)
    result = tuple(shape[axis] for axis in order)
    if x._op == "constant":
        return constant(constant_array(x).reshape(shape).transpose(order))  # type: ignore[arg-type]
    if x._op == "dequantize":
        return Value(result, x.dtype, x._op, tuple(rearranged(each, rank, split, order) for each in x._operands))
    moved = [axis for axis in order if shape[axis] != 1]
    return reshape(x, result) if moved == sorted(moved) else transpose(reshape(x, shape), order)


def rows_of(matrix: Value, start: int, count: int) -> Value:
    """Returns `count` rows of a matrix, from `start`. Constants are cut now, and codes stay codes."""
    if len(matrix.shape) < 2 or matrix.shape[0] == 1:  # it is broadcast to the rows
        return matrix
    shape = count, matrix.shape[1]
    match matrix._op:
        case "constant" | "codes" if isinstance(held := matrix._parameters[0], HeldArray):
            return held_constant(held.in_runs(count)[start // count])
        case "constant":
            return constant(constant_array(matrix)[start : start + count])
        case "codes":
            codes = matrix._parameters[0]
            return codes_constant(codes.with_rows(codes.starts[start : start + count]))
        case "weight" | "dequantize":
            operands = tuple(rows_of(each, start, count) for each in matrix._operands)
            return Value(shape, matrix.dtype, matrix._op, operands, matrix._parameters)
    return Value(shape, matrix.dtype, "slice", (matrix,), ((start, 0), (1, 1)))
