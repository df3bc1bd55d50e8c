"""Runs `@layer_prepare`, which makes a layer's packed constants from the user's."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..arrays.conversion import Array, aligned_empty
from ..arrays.dtypes import dtype_name, numpy_dtype
from ..arrays.pages import empty_on_huge_pages
from ..machine import jit
from ..passes.core.errors import Error
from ..passes.core.signature import WORKSPACE_SUFFIX, Argument
from ..weights.held import HeldArray, ReadBack
from ..weights.placed import Packing, PlacedCodes
from ..weights.placement import Placement
from .arguments import concrete_shape
from .native import native_symbols
from .program import KernelFacts, Program
from .unpacking import Unpacking

Constant = HeldArray | PlacedCodes | Callable[[], Array]

LOADED_KERNELS: dict[int, KernelFacts] = {}  # a profile may outlive their layers
_loaded: WeakValueDictionary[tuple[bytes, ...], Any] = WeakValueDictionary()


def load(program: Program, code: tuple[bytes, ...]) -> Any:
    """Links a program's code. Layers with the same code share it, and so its place in the instruction cache."""
    if (library := _loaded.get(code)) is None:
        functions = {program.layer.name, *(part.function for part in program.parts if part.function)}
        exports = [name + suffix for name in functions for suffix in ("", WORKSPACE_SUFFIX)]
        library = _loaded[code] = jit.link(code, exports, native_symbols())
        LOADED_KERNELS.update(program.kernels)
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
    for function, inputs, outputs, packing in sorted(program.parts, key=lambda part: part.inputs):
        given = [constants[position] for position in inputs]
        if packing:
            [kind] = (kinds[position] for position in outputs)
            packed = _packed_codes(given[0], packing, share).view(numpy_dtype(kind.dtype))
            results[outputs[0]] = packed.reshape(concrete_shape(kind.shape, {}))
            continue
        held = [each for each in given if isinstance(each, HeldArray)]
        known = held[0].packed if held and len(held) == len(given) else {}
        keys = [(function, number, *(each.token for each in held[1:])) for number in range(len(outputs))]
        if len(made := [array for key in keys if (array := known.get(key)) is not None]) < len(keys):
            recent = {at: array for at, array in recent.items() if inputs and at >= inputs[0]}
            recent |= {at: np.require(read(constants[at]), None, ["C", "A"]) for at in inputs if at not in recent}
            arrays = [recent[at] for at in inputs]
            wanted = [kinds[position] for position in outputs]
            made = list(map(share, pack(library, function, arrays, wanted, parallel_for) if function else arrays))
            known.update(zip(keys, made, strict=True))
        results.update(zip(outputs, made, strict=True))
        for position, each in zip(inputs, given, strict=True):
            unpacking = unpackings.get(position)
            if isinstance(each, HeldArray) and not each.is_packed and unpacking and unpacking.packed in outputs:
                packed = results[unpacking.packed]
                each.keep_only(
                    ReadBack(partial(unpacking.apply, packed, each.shape, dtype_name(each.dtype)), packed.nbytes)
                )
    return [results[position] for position in range(len(kinds))]


def _packed_codes(constant: Constant, packing: Packing, share: Callable[[Array], Array]) -> Array:
    """Moves codes into their panels from wherever they lie. A held array then keeps only those."""
    held = constant if isinstance(constant, HeldArray) else None
    if held and (known := held.packed.get(packing)) is not None:
        return known
    codes = held.placed if held else constant if isinstance(constant, PlacedCodes) else None
    if not codes or (codes.k, codes.encoding.bits) != (packing.shape[-1], packing.encoding.bits):
        rows, placement = read(constant).reshape(packing.shape), Placement.in_bytes(packing.encoding.bits)
        codes = PlacedCodes.in_rows(rows, packing.shape[-1], packing.encoding, placement)
    packed = share(codes.packed(packing))
    if held:
        held.packed[packing] = packed
    if held and not held.is_packed:
        read_back = ReadBack(
            partial(Unpacking(0, packing, ()).apply, packed, held.shape, dtype_name(held.dtype)), packed.nbytes
        )
        is_same_shape = held.encoding and (held.shape, held.encoding.bits) == (packing.shape, packing.encoding.bits)
        held.keep_only(
            PlacedCodes.in_panels(packed, packing, held.encoding) if held.encoding and is_same_shape else read_back
        )
    return packed


def read(constant: Constant) -> Array:
    return constant.read() if isinstance(constant, HeldArray | PlacedCodes) else constant()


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
