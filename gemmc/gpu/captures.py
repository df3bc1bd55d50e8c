"""Keeps what a captured graph has the addresses of, until the driver says that the graph and its copies are gone.

The driver says so on a thread of its own, which may neither block nor call the driver, and so runs no Python. It
writes a number to a pipe, and a thread of gemmc's lets go of what was kept under that number.
"""

import functools
import itertools
import os
import struct
import threading
from typing import NamedTuple

from ..machine import jit

_NUMBER = struct.Struct("=Q")
_DESTRUCTOR = """
declare i64 @write(i32, ptr, i64)
define void @destructor(ptr %number) {{
  %message = alloca ptr
  store ptr %number, ptr %message
  call i64 @write(i32 {pipe}, ptr %message, i64 8)
  ret void
}}
"""

_kept: dict[int, object] = {}
_numbers = itertools.count(1)


class Release(NamedTuple):
    """A C function and its argument."""

    function: int
    argument: int


def keep(things: object) -> Release:
    """Keeps `things` alive until the returned function is called."""
    release = Release(_destructor(), next(_numbers))
    _kept[release.argument] = things
    return release


@functools.cache
def _destructor() -> int:
    reading, writing = os.pipe()
    library = jit.link(jit.glue_code(_DESTRUCTOR.format(pipe=writing)), ["destructor"])
    library.detach()  # the driver may call it after the interpreter has ended
    threading.Thread(target=_let_go, args=(reading,), name="gemmc-graphs", daemon=True).start()
    return library["destructor"]


def _let_go(pipe: int) -> None:
    while message := os.read(pipe, _NUMBER.size):
        _kept.pop(_NUMBER.unpack(message)[0], None)
