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


def fields_of(thing: object) -> range:
    """Returns the offsets of an object's class and of all its own fields, such as its slots."""
    return range(CLASS, type(thing).__basicsize__, _WORD)


class Words:
    """Words at some offsets in some objects, which the caller keeps alive."""

    def __init__(self, places: Sequence[tuple[Any, int]]) -> None:
        addresses = np.array([id(thing) + offset for thing, offset in places] or [id(None) + CLASS], np.int64)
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
    words = Words([(each, DICT_VERSION) for each in tables])
    for number in range(100):
        before = words.read()
        holder.value = tables[1][0] = tables[2][0] = number
        if (words.read() == before).any():
            return False
    return True
