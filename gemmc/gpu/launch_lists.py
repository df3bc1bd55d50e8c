"""Runs a program's host function, to learn the launches of a call.

That function only does arithmetic on addresses. So it gets made-up ones, whose high bits number the call's buffers,
and what it lists holds for any call with the same sizes.
"""

import ctypes
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from ..arrays.conversion import Array
from ..machine import jit
from ..passes.core.errors import Error
from ..passes.core.signature import WORKSPACE_SUFFIX, Signature
from ..passes.gpu.machine.frames import COPY, Frame
from ..runtime.preparation import call, table_of

_OFFSET_BITS = 48  # a real address has no more
_MOST_BUFFERS = 2 ** (63 - _OFFSET_BITS) - 2
_MOST_THREADS = 2**32 - 1  # of a launch, in HIP
_Launcher = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)


class Address(NamedTuple):
    buffer: Any  # in a launch list, a number: the function's arguments, its workspace, then the list's literals
    offset: int


class Launch(NamedTuple):
    kernel: int
    blocks: int
    words: list[Address | int]


class LaunchList(NamedTuple):
    workspace_bytes: int
    launches: list[Launch]
    literals: list[Array]  # of the MLIR, which lie in the host's code
    library: Any  # that code


class LaunchLister:
    def __init__(self, code: bytes, signature: Signature, frames: tuple[Frame, ...]) -> None:
        self._library = jit.link(code, [signature.name, signature.name + WORKSPACE_SUFFIX])
        self.launch_list = functools.lru_cache(64)(functools.partial(_list_launches, self._library, signature, frames))


def _list_launches(library: Any, signature: Signature, frames: tuple[Frame, ...], *sizes: int) -> LaunchList:
    launches, literals = [], list[Array]()

    def address(word: int, size: int) -> Address:
        number, offset = divmod(word, 1 << _OFFSET_BITS)
        if number:
            return Address(number - 1, offset)
        # Only a copy's source is a real one. A view of it stays valid for as long as the layer does.
        literals.append(np.asarray((ctypes.c_uint8 * size).from_address(word)))
        return Address(len(signature.arguments) + len(literals), 0)

    def note(kernel: int, words: Any, blocks: int) -> None:
        kinds = (True, True) if kernel == COPY else frames[kernel].addresses
        split = (address(words[at], blocks) if kind else words[at] for at, kind in enumerate(kinds))
        launches.append(Launch(kernel, blocks, list(split)))

    if len(signature.arguments) > _MOST_BUFFERS:
        raise Error(f"on a GPU, a layer and its packing may each have up to {_MOST_BUFFERS} tensors; split the graph")
    *tensors, workspace = (number << _OFFSET_BITS for number in range(1, len(signature.arguments) + 2))
    placed = list(zip(tensors, signature.arguments, strict=True))
    tables = [
        table_of(at for at, each in placed if (each.role == "constant") == is_constant) for is_constant in (False, True)
    ]
    # ctypes drops any exception in `note`, even a Ctrl-C. So the launches are also counted, by what runs no Python.
    counter = itertools.count()
    for launcher in _Launcher(note), ctypes.CFUNCTYPE(ctypes.c_int64)(counter.__next__):
        call(
            library[signature.name],
            [
                *(table.ctypes.data for table in tables),
                *sizes,
                workspace,
                ctypes.cast(launcher, ctypes.c_void_p).value or 0,
            ],
        )
    if next(counter) != len(launches):
        raise Error("the call was interrupted before anything was launched")
    for kernel, blocks, _ in launches:
        if kernel != COPY and blocks * frames[kernel].threads > _MOST_THREADS:
            raise Error(f"this call needs {blocks} blocks, which is past the limit of 2^32 threads; split its batch")
    workspace_bytes = call(library[signature.name + WORKSPACE_SUFFIX], sizes)
    return LaunchList(workspace_bytes, [each for each in launches if each.blocks], literals, library)
