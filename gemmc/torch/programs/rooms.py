"""Keys and values that grow in place. `torch.cat` would copy all the earlier ones, for every token.

A cache's tensor is the start of a longer buffer. Only what lies past every tensor that has been handed out is written.
"""

from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _reinterpret_tensor

_LEAST_ROOM, _SHARE_OF_ROOM = 64, 8  # tokens; and one for each so many that are held

# An attribute of each buffer's storage: its batch, heads and strides, and where the last tensor handed out ends.
_END = "_gemmc_end"


class Rooms:
    """The sole right to write past the ends of some tensors `[B, H, L, D]` of one shape.

    It may be made for every token, so all the tensors take each step together.
    """

    def __init__(self, olds: list[Tensor], count: int) -> None:
        """Moves them to new buffers, unless `count` more rows can go where they lie."""
        (batch, heads, length, size), strides, start = olds[0].shape, olds[0].stride(), olds[0].storage_offset()
        end, notes = start + length * size, _notes_of(olds)
        # Taken out, so that of two threads that extend one tensor only one does so in place.
        known: list[Any] = list(map(dict.pop, notes, repeat(_END), repeat(None)))
        are_alike = set(map(Tensor.stride, olds)) == {strides} and set(map(Tensor.storage_offset, olds)) == {start}
        are_latest = are_alike and known.count((batch, heads, strides, end)) == len(olds) and strides[2] == size
        if not are_latest or end + count * size > strides[1]:
            for note, each in zip(notes, known, strict=True):
                note.update({_END: each} if each else {})
            # What was reordered or cut, as in a search of beams, will be so again before it could use any room.
            spare = max(length // _SHARE_OF_ROOM, _LEAST_ROOM) if are_latest or not length else 0
            olds = [_in_new_room(old, count, spare) for old in olds]
            notes, strides, start = _notes_of(olds), olds[0].stride(), 0
        self.buffers = olds  # which begin where the rows do, and whose own lengths mean nothing
        self.shape = [batch, heads, length, size]  # of the rows that have been written
        self.pitch = strides[1] // size  # the rows from one head to the next
        self._notes, self._strides, self._start = notes, strides, start

    def have_room_for(self, count: int) -> bool:
        return bool(self._start + (self.shape[2] + count) * self.shape[3] <= self._strides[1])

    def add(self, count: int) -> None:
        self.shape[2] += count

    def close(self) -> list[Tensor]:
        """Returns the tensors as they now are, and passes the right on to those."""
        batch, heads, length, size = self.shape
        latest = batch, heads, self._strides, self._start + length * size
        for note in self._notes:
            note[_END] = latest
        with torch.inference_mode(False):  # so that they can be used in either mode
            return list(map(_reinterpret_tensor, self.buffers, repeat(tuple(self.shape)), repeat(self._strides)))


def _notes_of(tensors: list[Tensor]) -> list[Any]:
    return list(map(vars, map(Tensor.untyped_storage, tensors)))


def _in_new_room(old: Tensor, count: int, spare: int) -> Tensor:
    """Returns a buffer that starts with those rows, and has room for `count` and then `spare` more."""
    batch, heads, length, size = old.shape
    with torch.inference_mode(False):
        buffer = torch.empty((batch, heads, length + count + spare, size), dtype=old.dtype, device="cpu")
    buffer.narrow(2, 0, length).copy_(old)
    if spare:
        buffer.narrow(2, length + count, spare).zero_()  # since a pickle of any part holds the whole
    return buffer


def in_its_room(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns `[B, H, L, D]`, copied unless it lies as it would in a longer buffer, and that buffer's length."""
    (_, heads, length, size), (outer, middle, inner, last) = tensor.shape, tensor.stride()
    if (last, inner, middle % size, outer) == (1, size, 0, heads * middle) and middle >= length * size:
        return tensor, middle // size
    return tensor.contiguous(), length
