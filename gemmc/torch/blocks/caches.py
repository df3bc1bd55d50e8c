"""Adds keys and values to a `DynamicCache` in place. Its own `update` copies all the earlier ones, for every token."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_LEAST_ROOM, _SHARE_OF_ROOM = 64, 8  # tokens; and one for each so many that are held


class _Room:
    """Buffers that begin with a layer's keys and values."""

    def __init__(self, layer: Any, count: int) -> None:
        self.keys, self.values = layer.keys, layer.values  # as the layer was left with them
        batch, heads, self.length, size = self.keys.shape
        self.kind = (batch, heads, size), self.keys.dtype
        self.capacity = self.length + count + max(self.length // _SHARE_OF_ROOM, _LEAST_ROOM)
        with torch.inference_mode(False), torch.no_grad():  # so that they can be written to in either mode
            self.buffers = [each.new_empty((batch, heads, self.capacity, size)) for each in (self.keys, self.values)]
            for buffer, held in zip(self.buffers, (self.keys, self.values), strict=True):
                buffer[:, :, : self.length], buffer[:, :, self.length :] = held, 0


_rooms: WeakKeyDictionary[Any, _Room] = WeakKeyDictionary()


def extend(layer: Any, keys: Tensor, values: Tensor) -> bool:
    """Whoever holds the layer's earlier tensors sees no change. False if `update` must start it, or refuse these."""
    room, (batch, heads, count, size) = _rooms.get(layer), keys.shape
    if (
        not room
        or room.keys is not layer.keys
        or room.values is not layer.values
        or room.length + count > room.capacity
    ):
        if layer.keys is None or layer.keys.ndim != 4 or layer.keys.shape != layer.values.shape:
            return False
        room = _rooms[layer] = _Room(layer, count)
    if room.kind != ((batch, heads, size), keys.dtype):
        return False
    (all_keys, all_values), start = room.buffers, room.length
    all_keys.narrow(2, start, count).copy_(keys)
    all_values.narrow(2, start, count).copy_(values)
    room.length += count
    layer.keys = room.keys = all_keys.narrow(2, 0, room.length)
    layer.values = room.values = all_values.narrow(2, 0, room.length)
    return True
