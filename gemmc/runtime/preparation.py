"""Runs `@layer_prepare`, which makes a layer's packed constants from the user's."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..arrays.conversion import Array, aligned_empty
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error
from ..passes.core.signature import WORKSPACE_SUFFIX, Signature
from . import jit
from .arguments import concrete_shape
from .native import native_symbols
from .pages import empty_on_huge_pages
from .program import Program

_loaded: WeakValueDictionary[tuple[bytes, ...], Any] = WeakValueDictionary()


def load(program: Program, code: tuple[bytes, ...]) -> Any:
    """Links a program's code. Layers with the same code share it, and so its place in the instruction cache."""
    if (library := _loaded.get(code)) is None:
        functions = [signature.name for signature in (program.layer, program.prepare) if signature]
        exports = [name + suffix for name in functions for suffix in ("", WORKSPACE_SUFFIX)]
        library = _loaded[code] = jit.link(code, exports)
    return library


def prepare(library: Any, signature: Signature, constants: Sequence[Array], parallel_for: int = 0) -> list[Array]:
    try:
        packed = signature.with_role("output")
        outputs = [empty_on_huge_pages(concrete_shape(each.shape, {}), numpy_dtype(each.dtype)) for each in packed]
        workspace = aligned_empty((call(library[signature.name + WORKSPACE_SUFFIX], []),), np.dtype(np.uint8))
    except MemoryError as error:
        raise Error(f"there is not enough memory to pack the weights: {error}") from None
    tensors = table_of(array.ctypes.data for array in (*constants, *outputs))
    threads = parallel_for or native_symbols()["gemmc_parallel_for"]
    call(library[signature.name], [tensors.ctypes.data, 0, workspace.ctypes.data, threads])
    return outputs


def table_of(addresses: Iterable[int]) -> Array:
    """Returns the addresses as an array, which is the form in which a layer takes its tensors."""
    return np.fromiter(addresses, np.uint64)


def call(address: int, words: Sequence[int]) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))(address)(*words))
