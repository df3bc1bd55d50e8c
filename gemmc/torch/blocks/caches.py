"""Adds keys and values to a `DynamicCache` in place. Its own `update` copies all the earlier ones, for every token."""

from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

_LEAST_ROOM, _SHARE_OF_ROOM = 64, 8  # tokens; and one for each so many that are held


class _Room:
    """Longer buffers that start with a layer's keys and values, and that only the layer keeps alive."""

    def __init__(self, layer: Any, count: int) -> None:
        batch, heads, self.length, size = layer.keys.shape
        self.kind = (batch, heads, size), layer.keys.dtype
        self.capacity = self.length + count + max(self.length // _SHARE_OF_ROOM, _LEAST_ROOM)
        with torch.inference_mode(False), torch.no_grad():  # so that they can be written to in either mode
            layer.keys, layer.values = (self._with_room(each) for each in (layer.keys, layer.values))
        self.strides, self.keys, self.values = layer.keys.stride(), ref(layer.keys), ref(layer.values)

    def _with_room(self, held: Tensor) -> Tensor:
        buffer = held.new_zeros((*held.shape[:2], self.capacity, held.shape[3]))
        return buffer.narrow(2, 0, self.length).copy_(held)

    def serves(self, layer: Any, count: int) -> bool:
        return self.keys() is layer.keys and self.values() is layer.values and self.length + count <= self.capacity


_rooms: WeakKeyDictionary[Any, _Room] = WeakKeyDictionary()


def extend(layer: Any, keys: Tensor, values: Tensor) -> bool:
    """Appends keys and values to a cache layer in place, with no change to the tensors that it held before.

    Returns False if the cache's own `update` must start the layer, or refuse these tensors.
    """
    if layer.keys is None:
        return False
    room, (batch, heads, count, size) = _rooms.get(layer), (shape := keys.shape)
    if room is None or not room.serves(layer, count):
        if layer.keys.ndim != 4 or layer.keys.shape != layer.values.shape:
            return False
        room = _rooms[layer] = _Room(layer, count)
    if room.kind != ((batch, heads, size), keys.dtype):
        return False
    layer.keys.as_strided(shape, room.strides, room.length * size).copy_(keys)
    layer.values.as_strided(shape, room.strides, room.length * size).copy_(values)
    room.length += count
    longer = batch, heads, room.length, size
    layer.keys, layer.values = (
        layer.keys.as_strided(longer, room.strides),
        layer.values.as_strided(longer, room.strides),
    )
    room.keys, room.values = ref(layer.keys), ref(layer.values)
    return True
