"""Runs `@layer_prepare`, which makes a layer's packed constants from the user's."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..arrays.conversion import Array, aligned_empty
from ..arrays.dtypes import dtype_name, numpy_dtype
from ..arrays.held import HeldArray
from ..passes.core.errors import Error
from ..passes.core.signature import WORKSPACE_SUFFIX, Argument
from . import jit
from .arguments import concrete_shape
from .native import native_symbols
from .pages import empty_on_huge_pages
from .program import Program
from .unpacking import Unpacking

Constant = HeldArray | Callable[[], Array]

_loaded: WeakValueDictionary[tuple[bytes, ...], Any] = WeakValueDictionary()


def load(program: Program, code: tuple[bytes, ...]) -> Any:
    """Links a program's code. Layers with the same code share it, and so its place in the instruction cache."""
    if (library := _loaded.get(code)) is None:
        functions = {program.layer.name, *(part.function for part in program.parts if part.function)}
        exports = [name + suffix for name in functions for suffix in ("", WORKSPACE_SUFFIX)]
        library = _loaded[code] = jit.link(code, exports)
    return library


def prepare(
    library: Any,
    program: Program,
    constants: Sequence[Constant],
    parallel_for: int = 0,
    unpackings: Mapping[int, Unpacking] = {},
    share: Callable[[Array], Array] = lambda array: array,
) -> list[Array]:
    """Returns the layer's constants. Each of the user's is read only when its turn comes, and only if it is needed.

    `share` gives an equal array that is in use already, or the one that it was given.
    """
    kinds, results = program.layer.with_role("constant"), dict[int, Array]()
    recent: dict[int, Array] = {}  # since neighbouring parts may read the same codes
    for function, inputs, outputs in sorted(program.parts, key=lambda part: part.inputs):
        given = [constants[position] for position in inputs]
        held = [each for each in given if isinstance(each, HeldArray)]
        known = held[0].packed if held and len(held) == len(given) else {}
        keys = [(function, number, *(each.token for each in held[1:])) for number in range(len(outputs))]
        if len(packed := [array for key in keys if (array := known.get(key)) is not None]) < len(keys):
            recent = {at: array for at, array in recent.items() if inputs and at >= inputs[0]}
            recent |= {at: np.require(read(constants[at]), None, ["C", "A"]) for at in inputs if at not in recent}
            arrays = [recent[at] for at in inputs]
            wanted = [kinds[position] for position in outputs]
            packed = list(map(share, pack(library, function, arrays, wanted, parallel_for) if function else arrays))
            known.update(zip(keys, packed, strict=True))
        results.update(zip(outputs, packed, strict=True))
        for position, each in zip(inputs, given, strict=True):
            unpacking = unpackings.get(position)
            if isinstance(each, HeldArray) and not each.is_packed and unpacking and unpacking.packed in outputs:
                unpack = partial(unpacking.apply, shape=each.shape, dtype=dtype_name(each.dtype))
                each.keep_only(results[unpacking.packed], unpack)
    return [results[position] for position in range(len(kinds))]


def read(constant: Constant) -> Array:
    return constant.read() if isinstance(constant, HeldArray) else constant()


def pack(
    library: Any, function: str, constants: Sequence[Array], wanted: Sequence[Argument], parallel_for: int = 0
) -> list[Array]:
    """Runs `@layer_prepare`, or a part of it."""
    try:
        outputs = [empty_on_huge_pages(concrete_shape(each.shape, {}), numpy_dtype(each.dtype)) for each in wanted]
        workspace = aligned_empty((call(library[function + WORKSPACE_SUFFIX], []),), np.dtype(np.uint8))
    except MemoryError as error:
        raise Error(f"there is not enough memory to pack the weights: {error}") from None
    tensors = table_of(array.ctypes.data for array in (*constants, *outputs))
    threads = parallel_for or native_symbols()["gemmc_parallel_for"]
    call(library[function], [tensors.ctypes.data, 0, workspace.ctypes.data, threads])
    return outputs


def table_of(addresses: Iterable[int]) -> Array:
    """Returns the addresses as an array, which is the form in which a layer takes its tensors."""
    return np.fromiter(addresses, np.uint64)


def call(address: int, words: Sequence[int]) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))(address)(*words))
