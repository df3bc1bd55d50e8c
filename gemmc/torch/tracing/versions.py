"""Tells in one step which of many objects may have changed, by words that CPython or PyTorch keeps in each.

A model has thousands of dicts, and to look into each would take as long as a token does.
"""

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...arrays.conversion import Array
from ..calls import PLAIN

_WORD = 8
CLASS = object.__basicsize__ - _WORD  # where an object has its class
DICT_VERSION = object.__basicsize__ + _WORD  # up to Python 3.13, where a dict has a number that any change renews
_HANDLE = object.__basicsize__  # where a tensor points to its `TensorImpl`
_FIELDS = range(2 * _WORD, 22 * _WORD, _WORD)  # of that, after its counts of references
_MOST_INLINE_AXES = 5  # the sizes of more lie elsewhere


def fields_of(thing: object) -> range:
    """Returns the offsets of an object's class and of all its own fields, such as its slots."""
    return range(CLASS, type(thing).__basicsize__, _WORD)


class Words:
    """The words at some addresses, in objects that the caller keeps alive."""

    def __init__(self, addresses: Sequence[int] | Array) -> None:
        places = np.array(addresses if len(addresses) else [id(None) + CLASS], np.int64)
        self._places = (places - (first := int(places.min()))) // _WORD
        span = (ctypes.c_uint64 * (int(self._places.max()) + 1)).from_address(first)
        self._memory = np.frombuffer(memoryview(span), np.uint64)

    def read(self) -> Array:
        return self._memory.take(self._places)


class Forms:
    """The words in which PyTorch keeps some tensors' sizes, dtypes and storages, as they were when this was made."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        handles = Words([id(each) + _HANDLE for each in tensors])
        fields = Words(np.add.outer(np.array([each._cdata for each in tensors], np.int64), _FIELDS).ravel())
        # In this order, since the fields may have been freed once the handles have changed.
        self._seen = [(words, words.read().tobytes()) for words in (handles, fields)]

    @staticmethod
    def can_follow(tensor: Tensor) -> bool:
        return type(tensor) in PLAIN and tensor.layout is torch.strided and tensor.ndim <= _MOST_INLINE_AXES

    def are_untouched(self) -> bool:
        return all(words.read().tobytes() == seen for words, seen in self._seen)


@functools.cache
def dicts_have_versions() -> bool:
    """Tries each way to change a dict, often enough for the interpreter to specialize it."""
    holder = type("Holder", (), {})()
    tables: list[Any] = [vars(holder), {}, OrderedDict()]
    words = Words([id(each) + DICT_VERSION for each in tables])
    for number in range(100):
        before = words.read()
        holder.value = tables[1][0] = tables[2][0] = number
        if (words.read() == before).any():
            return False
    return True
