"""Whatever users pass to an operation, as a graph value."""

import itertools
from typing import Any

import numpy as np

from ..arrays.conversion import Array, as_constant, as_number, is_number
from ..arrays.dtypes import FLOATS, dtype_name, numpy_dtype
from ..graph.values import Value, constant_array
from ..passes.core.errors import Error
from ..passes.core.sizes import Shape, check_shape
from ..weights.quantized import QuantizedWeight


def as_value(x: Any, what: str) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, QuantizedWeight):
        parameters = x._centred_parameters()
        codes = Value(x.shape, "s8" if x._format.is_integer else "fp8", "codes", _parameters=(x,))
        operands = codes, *map(constant, parameters.values())
        weight = Value(x.shape, "f32", "weight", operands, (x.bits, x.group_size, *parameters))
        return weight if x._places is None else gather(weight, constant(x._places.astype(np.int32)))
    array = as_constant(x, what)
    try:
        return constant(array)
    except (Error, MemoryError) as error:
        raise Error(f"{what}: {error}") from None


def as_real(x: Any, what: str) -> Value:
    x = as_value(x, what)
    if x.dtype not in FLOATS:
        raise Error(f"{what} is {x.dtype}, but arithmetic takes floats; apply ops.dequantize or ops.cast first")
    return x


def as_operand(x: Any, what: str) -> Value:
    """A number takes on the dtype of what it is combined with, and keeps f32's precision."""
    return Value((), "f32", "number", _parameters=(as_number(x, what),)) if is_number(x) else as_real(x, what)


def constant(array: Array) -> Value:
    dtype = dtype_name(array.dtype)
    check_shape(array.shape)
    return Value(array.shape, dtype, "constant", _parameters=(np.array(array, numpy_dtype(dtype), order="C"),))


def gather(x: Value, columns: Value) -> Value:
    return Value(x.shape, x.dtype, "gather", (x, columns))


def as_stored(w: Value) -> tuple[Value, Value | None]:
    """Weights with a group index lie sorted by group. Then this also gives the order to put the activations in."""
    if w._op != "gather":
        return w, None
    return w._operands[0], constant(np.argsort(constant_array(w._operands[1])).astype(np.int32))


def broadcast(left: Shape, right: Shape) -> Shape | None:
    pairs = list(itertools.zip_longest(reversed(left), reversed(right), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in reversed(pairs))
