"""Whatever users pass to an operation, as a graph value."""

import itertools
from collections.abc import Mapping
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..arrays.conversion import Array, as_constant, as_number, is_number
from ..arrays.dtypes import FLOATS, dtype_name, numpy_dtype, promote
from ..graph.values import Value, constant_array, encoding_name
from ..passes.core.errors import Error
from ..passes.core.sizes import Dynamic, Shape, check_shape, spell
from ..weights.kinds import element_type
from ..weights.placed import PlacedCodes
from ..weights.quantized import QuantizedWeight

_weights: WeakKeyDictionary[QuantizedWeight, Value] = WeakKeyDictionary()  # so that ops which take one weight share it


def as_value(x: Any, what: str) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, QuantizedWeight):
        if len(x.shape) > 2:
            raise Error(
                f"{what} is a stack of quantized matrices, {spell(x.shape)}, which only linear's w may be; "
                "w[i] is one of them"
            )
        return weight(x)
    array = as_constant(x, what)
    try:
        return constant(array)
    except (Error, MemoryError) as error:
        raise Error(f"{what}: {error}") from None


def weight(w: QuantizedWeight) -> Value:
    """Returns the floats that a quantized weight stands for, as a value that is computed from its codes."""
    if w not in _weights:
        codes = codes_constant((plain := w._plainest())._codes)  # first, which is its place in the layer's IR
        parameters = {
            name: Value(each.shape, dtype_name(each.dtype), "constant", _parameters=(np.ascontiguousarray(each),))
            for name, each in plain._parameters.items()
        }
        _weights[w] = weight_of(codes, parameters, w.group_size, w._places)
    return _weights[w]


def weight_of(codes: Value, parameters: Mapping[str, Value], group_size: int, places: Array | None) -> Value:
    """Does as `weight`, from the parts of one."""
    described = encoding_name(codes), group_size, *parameters
    floats = Value(codes.shape, "f32", "weight", (codes, *parameters.values()), described)
    return floats if places is None else gather(floats, constant(places.astype(np.int32)))


def codes_constant(codes: PlacedCodes) -> Value:
    return Value(codes.shape, element_type(codes.encoding), "codes", _parameters=(codes,))


def as_real(x: Any, what: str) -> Value:
    x = as_value(x, what)
    if x.dtype not in FLOATS:
        raise Error(f"{what} is {x.dtype}, but arithmetic takes floats; apply ops.dequantize or ops.cast first")
    return x


def as_operand(x: Any, what: str) -> Value:
    """Returns x as a value. A number takes on the dtype of what it is combined with, and keeps f32's precision."""
    if isinstance(x, Dynamic):
        return Value((), "f32", "size", _parameters=((str(x),),))
    return Value((), "f32", "number", _parameters=(as_number(x, what),)) if is_number(x) else as_real(x, what)


def as_operands(op: str, given: Mapping[str, Any], of_any_kind: bool = False) -> tuple[list[Value], str]:
    """Returns the operands of an op, and the dtype that they meet in: a float's, or s64 if one is an index.

    An op `of_any_kind` does no arithmetic, so it takes codes and masks too.
    """
    tensors = {name: as_value(x, f"{op}'s {name}") for name, x in given.items() if not _is_weak(x)}
    dtypes, is_whole = (
        {each.dtype for each in tensors.values()},
        all(isinstance(x, Integral | Dynamic | np.bool_) for x in given.values() if _is_weak(x)),
    )
    if dtypes.isdisjoint((*FLOATS, "fp8")) and is_whole and ("s64" in dtypes or of_any_kind):
        kinds = dtypes | {"bool" if isinstance(x, bool | np.bool_) else "s64" for x in given.values() if _is_weak(x)}
        dtype = kinds.pop() if len(kinds) == 1 else "s64"
        return [tensors[name] if name in tensors else _whole(x, f"{op}'s {name}") for name, x in given.items()], dtype
    for name, value in tensors.items():
        if value.dtype not in ("s64", "bool") and not of_any_kind:
            as_real(value, f"{op}'s {name}")
    floats = [each for each in dtypes if each in FLOATS]
    operands = [tensors[name] if name in tensors else as_operand(x, f"{op}'s {name}") for name, x in given.items()]
    return operands, promote(*floats) if floats else "f32"


def _is_weak(x: Any) -> bool:
    return is_number(x) or isinstance(x, Dynamic | np.bool_)


def _whole(x: Any, what: str) -> Value:
    if isinstance(x, Dynamic):
        return Value((), "s64", "size", _parameters=((str(x),),))
    if not -(2**63) <= int(x) < 2**63:
        raise Error(f"{what} is past the range of s64")
    return Value((), "s64", "number", _parameters=(int(x),))


def as_axis(axis: Any, shape: Shape, op: str) -> int:
    if isinstance(axis, bool) or not isinstance(axis, Integral) or not -len(shape) <= int(axis) < len(shape):
        raise Error(f"{op}'s axis must be one of the {len(shape)} axes of {spell(shape)}, not {axis!r:.60}")
    return int(axis) % len(shape)


def as_flag(flag: Any, what: str) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise Error(f"{what} must be True or False, not {flag!r:.60}")
    return bool(flag)


def constant(array: Array) -> Value:
    dtype = dtype_name(array.dtype)
    check_shape(array.shape)
    return Value(array.shape, dtype, "constant", _parameters=(np.array(array, numpy_dtype(dtype), order="C"),))


def gather(x: Value, columns: Value) -> Value:
    return Value(x.shape, x.dtype, "gather", (x, columns))


def as_stored(w: Value) -> tuple[Value, Value | None]:
    """Returns the weights as stored and, if a group index has sorted them, the order to put the activations in."""
    if w._op != "gather":
        return w, None
    return w._operands[0], constant(np.argsort(constant_array(w._operands[1])).astype(np.int32))


def broadcast(left: Shape, right: Shape) -> Shape | None:
    pairs = list(itertools.zip_longest(reversed(left), reversed(right), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in reversed(pairs))
