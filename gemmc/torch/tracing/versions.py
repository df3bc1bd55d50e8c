"""Tells in one step which of many objects may have changed, by a word that CPython keeps in each.

A model has thousands of dicts, and to look into each would take as long as a token does.
"""

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...arrays.conversion import Array

_WORD = 8
CLASS = object.__basicsize__ - _WORD  # where an object has its class
DICT_VERSION = object.__basicsize__ + _WORD  # up to Python 3.13, where a dict has a number that any change renews


class Words:
    """The words at one offset in some objects, which the caller keeps alive."""

    def __init__(self, objects: Sequence[Any], offset: int) -> None:
        addresses = np.array([id(each) + offset for each in objects] or [id(None)], np.int64)
        self._places = (addresses - (first := int(addresses.min()))) // _WORD
        span = (ctypes.c_uint64 * (int(self._places.max()) + 1)).from_address(first)
        self._memory = np.frombuffer(memoryview(span), np.uint64)

    def read(self) -> Array:
        return self._memory.take(self._places)


@functools.cache
def dicts_have_versions() -> bool:
    """Tries each way to change a dict, often enough for the interpreter to specialize it."""
    holder = type("Holder", (), {})()
    tables: list[Any] = [vars(holder), {}, OrderedDict()]
    words = Words(tables, DICT_VERSION)
    for number in range(100):
        before = words.read()
        holder.value = tables[1][0] = tables[2][0] = number
        if (words.read() == before).any():
            return False
    return True
