"""Tensors that stand for Python objects, so that a traced graph takes those as inputs and serves any of them."""

import secrets
from typing import Any
from weakref import WeakValueDictionary

import torch

from ..passes.core.errors import Error
from .changes import announce
from .tensors import ordinary_tensors

_things: WeakValueDictionary[int, Any] = WeakValueDictionary()
_keys: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # by their ids


def new_key(thing: object) -> torch.Tensor:
    """Returns a tensor that stands for `thing`. It is random, so that a graph that was saved finds nothing."""
    _things[number := secrets.randbits(63)] = thing
    with ordinary_tensors():
        key = torch.tensor(number, device="cpu")
    _keys[id(key)] = key
    return key


def rebind(key: torch.Tensor, thing: object) -> None:
    """Makes the key stand for `thing`, even in graphs that were already traced with it."""
    with ordinary_tensors():
        _things[key.item()] = thing
    announce()


def resolve(tensor: torch.Tensor) -> Any:
    """Returns the object that a key stands for. A tensor of floats is no key, and stands for itself."""
    if tensor.dtype is not torch.int64:
        return tensor
    if (thing := _things.get(tensor.item())) is None:
        raise Error("this graph was traced from a converted model that is gone; save the model, not its trace")
    return thing


def is_key(tensor: torch.Tensor) -> bool:
    return id(tensor) in _keys
