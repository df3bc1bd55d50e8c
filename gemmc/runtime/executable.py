"""A program loaded into this process, with its constants prepared."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import jit
from ..arrays import Array, aligned_empty
from ..dtypes import numpy_dtype
from ..passes.support.errors import Error
from ..passes.support.signature import WORKSPACE_SUFFIX, Signature
from ..program import Program
from ..targets import missing_features
from .arguments import concrete_shape
from .entry import make_entry
from .native import native_symbols


class Executable:
    enter: Callable[..., Any]  # see `entry.py`

    def __init__(self, program: Program, constants: Sequence[Array]) -> None:
        code = jit.object_code(program.llvm_ir, program.target.features)
        self.code_bytes, self._layer = len(code), program.layer
        missing = ", ".join(missing_features(program.target))
        self.refusal = missing and f"this CPU cannot run code for {program.target.name}: it lacks {missing}"
        if self.refusal:
            self.enter = self._refuse
            return
        functions = [signature.name for signature in (program.layer, program.prepare) if signature]
        self._library = jit.link(code, [name + suffix for name in functions for suffix in ("", WORKSPACE_SUFFIX)])
        try:
            held = self._prepare(program.prepare, constants) if program.prepare else list(constants)
        except MemoryError as error:
            raise Error(f"there is not enough memory to pack the weights: {error}") from None
        name = program.layer.name
        symbols = {symbol: self._library[symbol] for symbol in (name, name + WORKSPACE_SUFFIX)}
        symbols |= {f"constant{position}": array.ctypes.data for position, array in enumerate(held)}
        self.enter = make_entry(program.layer, symbols | native_symbols(), keep_alive=(self._library, held))

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._call(self._layer.name + WORKSPACE_SUFFIX, sizes)

    def _refuse(self, *_: Any) -> None:
        raise Error(f"{self.refusal}; compile with target='host'")

    def _prepare(self, signature: Signature, constants: Sequence[Array]) -> list[Array]:
        outputs = [
            aligned_empty(concrete_shape(o.shape, {}), numpy_dtype(o.dtype)) for o in signature.with_role("output")
        ]
        workspace = aligned_empty((self._call(signature.name + WORKSPACE_SUFFIX, []),), np.dtype(np.uint8))
        addresses = [array.ctypes.data for array in (*constants, *outputs, workspace)]
        self._call(signature.name, [*addresses, native_symbols()["gemmc_parallel_for"]])
        return outputs

    def _call(self, name: str, words: Sequence[int]) -> int:
        return int(ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))(self._library[name])(*words))
