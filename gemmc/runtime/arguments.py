"""Checks a call's arguments, and brings those that the native entry will not take to a form that it will."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays.conversion import Array, as_array, as_number
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error, InternalError
from ..passes.core.limits import MAX_DIMENSION, MAX_ELEMENTS
from ..passes.core.signature import SIZE, Argument, Floor, Signature
from ..passes.core.sizes import Shape, evaluate, names_in, product, sources, spell
from ..passes.machine.formats import FORMATS

SizeValues = dict[str, int]


def concrete_shape(shape: Shape, sizes: SizeValues) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes, int) for size in shape)


def size_of(argument: Argument, sizes: SizeValues) -> int:
    """Returns an argument's size in bytes."""
    return math.prod(concrete_shape(argument.shape, sizes)) * numpy_dtype(argument.dtype).itemsize


def in_order(names: Sequence[str], given: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Merges inputs that were given by position and by name into one tuple."""
    if len(given) > len(names) or named.keys() != set(names[len(given) :]):
        got = f"{len(given)} by position" + (f" and {', '.join(named)} by name" if named else "")
        raise Error(f"the layer takes {len(names)} input{'s' * (len(names) != 1)} ({', '.join(names)}), but got {got}")
    return (*given, *map(named.__getitem__, names[len(given) :]))


def bind_inputs(
    expected: Sequence[Argument], given: Sequence[Any], named: Mapping[str, Any]
) -> tuple[list[Array], SizeValues]:
    """Checks the inputs. Returns them in order, as arrays, and the value of each dynamic size."""
    values = in_order([argument.name for argument in expected], given, named)
    arrays = [_input_array(value, argument) for value, argument in zip(values, expected, strict=True)]
    for value, array, argument in zip(values, arrays, expected, strict=True):
        if argument.is_updated:
            _require_writable(value, array, f"the cache {argument.name!r}", "pass a writable array")
            if sum(np.shares_memory(array, other) for other in arrays) > 1:
                raise Error(f"the cache {argument.name!r} overlaps another input; give it memory of its own")
    return arrays, bind_sizes(expected, [array.shape for array in arrays])


def bind_sizes(expected: Sequence[Argument], shapes: Sequence[tuple[int, ...]]) -> SizeValues:
    """Finds and checks each dynamic size, from the inputs' shapes, which must already have the right ranks."""
    found = sources(argument.shape for argument in expected)
    sizes = {name: shapes[position][axis] // factor for name, (position, axis, factor) in found.items()}
    for floor in (floor for argument in expected for floor in argument.floors):
        require_floor(floor, sizes)
    for shape, argument in zip(shapes, expected, strict=True):
        check_shape_of(shape, argument, sizes, f"the input {argument.name!r}")
    for name, size in sizes.items():
        if size > MAX_DIMENSION:
            raise Error(f"the size {name} = {size} is past the limit of {MAX_DIMENSION}")
    for depth, most in (limit for argument in expected for limit in argument.limits):
        if (count := evaluate(depth, sizes, int)) > most:
            raise Error(f"{depth} = {count} products of 8-bit codes could overflow s32; at most {most} fit, so split K")
    return sizes


def require_floor(floor: Floor, sizes: SizeValues) -> None:
    if evaluate(floor.size, sizes, int) < floor.least:
        given = ", ".join(f"{name} = {sizes[name]}" for name in names_in(floor.size))
        raise Error(f"{floor.purpose} needs {floor.condition}, but this call has {given}")


def _input_array(value: Any, argument: Argument) -> Array:
    what = f"the input {argument.name!r}"
    if argument.dtype == SIZE:
        if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= MAX_DIMENSION:
            raise Error(f"{what} is a size, so it must be an int from 0 to {MAX_DIMENSION}, not {value!r:.60}")
        return np.broadcast_to(np.int8(0), int(value))
    if argument.shape == () and argument.dtype == "bool" and type(value) is bool:
        value = np.array(value)
    if argument.shape == () and argument.dtype in FORMATS and type(value) in (int, float):
        format = FORMATS[argument.dtype]
        if format.is_integer and not (type(value) is int and format.low <= value <= format.high):
            raise Error(f"{what} must be an int from {format.low} to {format.high}, since it is {format}")
        value = np.array(
            value if format.is_integer or format.bits == 64 else as_number(value, what), numpy_dtype(argument.dtype)
        )
    return _checked(as_array(value, what), argument, what)


def _checked(array: Array, argument: Argument, what: str) -> Array:
    dtype = numpy_dtype(argument.dtype)
    if array.dtype.type is not dtype.type and array.dtype.name != dtype.name:
        raise Error(
            f"{what} has dtype {array.dtype}; expected {argument.dtype} ({dtype}), so convert it with .astype()"
        )
    if array.ndim != len(argument.shape):
        raise Error(f"{what} has shape {spell(array.shape)}; expected {spell(argument.shape)}")
    return array


def check_shape_of(shape: tuple[int, ...], argument: Argument, sizes: SizeValues, what: str) -> None:
    if shape != concrete_shape(argument.shape, sizes):
        bound = ", ".join(f"{name} = {sizes[name]}" for name in names_in(product(argument.shape)))
        raise Error(
            f"{what} has shape {spell(shape)}; expected {spell(argument.shape)}" + f" with {bound}" * bool(bound)
        )


def check_output_sizes(outputs: Sequence[Argument], sizes: SizeValues) -> None:
    for argument in outputs:
        if evaluate(product(argument.shape), sizes, int) > MAX_ELEMENTS:
            raise Error(
                f"an output of shape {spell(concrete_shape(argument.shape, sizes))} is past the limit of 2^40 elements"
            )


def listed_outputs(expected: Sequence[Argument], out: Any) -> dict[str, Any]:
    """Returns the tensors in `out`, by the name that an error message gives each."""
    given = out if isinstance(out, tuple | list) else (out,)
    if len(given) != len(expected):
        raise Error(
            f"out must hold one array for each of the layer's {len(expected)} outputs, but it holds {len(given)}"
        )
    return {f"out[{position}]" if given is out else "out": value for position, value in enumerate(given)}


def bind_outputs(expected: Sequence[Argument], out: Any, sizes: SizeValues) -> list[Array]:
    arrays = []
    for (what, value), argument in zip(listed_outputs(expected, out).items(), expected, strict=True):
        array = _checked(as_array(value, what), argument, what)
        check_shape_of(array.shape, argument, sizes, what)
        _require_writable(value, array, what, "pass a writable array, or leave out unset")
        arrays.append(array)
    if any(np.shares_memory(one, other) for one, other in itertools.combinations(arrays, 2)):
        raise Error("the arrays in out overlap each other; give each output memory of its own")
    return arrays


def _require_writable(value: Any, array: Array, what: str, advice: str) -> None:
    if isinstance(value, np.generic) or not array.flags.writeable:
        raise Error(f"{what} is read-only; {advice}")
    if _overlaps_itself(array):
        raise Error(f"{what} is a view whose elements share memory; pass an array of its own")


def _overlaps_itself(array: Array) -> bool:
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < span:
            return array.size > 0
        span += stride * (size - 1)
    return False


def _is_plain(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative)


def _for_entry(array: Array, argument: Argument) -> Any:
    """Returns the array as the entry takes it, copied unless it is plain.

    The entry knows a dtype by identity, hence the view.
    """
    if argument.dtype == SIZE:
        return len(array)
    dtype = numpy_dtype(argument.dtype)
    return (array if _is_plain(array) else np.array(array, dtype, order="C")).view(dtype)


def call_with_any_arrays(enter: Callable[..., Any], signature: Signature, given: Sequence[Any], out: Any) -> Any:
    """Checks the arguments and calls the layer, copying whatever is strided, misaligned or in an output's way."""
    inputs, outputs = signature.with_role("input"), signature.with_role("output")
    arrays, sizes = bind_inputs(inputs, given, {})
    check_output_sizes(outputs, sizes)
    destinations = [] if out is None else bind_outputs(outputs, out, sizes)
    plain = list(map(_for_entry, arrays, inputs))
    caches = [pair for *pair, argument in zip(arrays, plain, inputs, strict=True) if argument.is_updated]
    if any(np.shares_memory(cache, each) for cache, _ in caches for each in destinations):
        raise Error("out overlaps a cache; give each output memory of its own")
    results = _call(enter, plain, outputs, destinations)
    for cache, copy in caches:
        if not _is_plain(cache):
            cache[...] = copy
    return results if out is None else out


def _call(enter: Callable[..., Any], arrays: list[Any], outputs: list[Argument], destinations: list[Array]) -> Any:
    if destinations and all(map(_is_plain, destinations)):
        views = tuple(map(_for_entry, destinations, outputs))
        if enter(views if len(views) > 1 else views[0], *arrays) is not None:
            return None
    # What the entry can still have refused is an output that overlaps an input.
    results = enter(None, *arrays)
    if results is None:
        raise InternalError("the native entry refused arguments that passed every check")
    for destination, result in zip(destinations, results if len(outputs) > 1 else [results], strict=False):
        destination[...] = result
    return results
