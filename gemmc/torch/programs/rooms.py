"""Keys and values that grow in place. `torch.cat` would copy all the earlier ones, for every token.

A cache's tensor is the start of a longer buffer. Only what lies past every tensor that has been handed out is written.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

_LEAST_ROOM, _SHARE_OF_ROOM = 64, 8  # tokens; and one for each so many that are held

# For each buffer: its batch, heads and strides, and where the last tensor that was handed out ends.
_ends: WeakKeyDictionary[UntypedStorage, tuple[int, int, tuple[int, ...], int]] = WeakKeyDictionary()


def extended(old: Tensor, count: int) -> tuple[Tensor, int]:
    """Returns `[B, H, L, D]` with `count` more rows, not yet written, and the rows that a head has room for."""
    (batch, heads, length, size), strides, start = old.shape, old.stride(), old.storage_offset()
    storage, end = old.untyped_storage(), start + length * size
    # Taken out, so that of two threads that extend one tensor only one does so in place.
    if (
        (known := _ends.pop(storage, None)) == (batch, heads, strides, end)
        and strides[2] == size
        and end + count * size <= strides[1]
    ):
        _ends[storage] = batch, heads, strides, end + count * size
        return old.as_strided((batch, heads, length + count, size), strides), strides[1] // size
    if known:
        _ends[storage] = known
    room = length + count + max(length // _SHARE_OF_ROOM, _LEAST_ROOM)
    with torch.inference_mode(False):  # so that it can be used in either mode
        buffer = torch.empty((batch, heads, room, size), dtype=old.dtype, device="cpu")
    buffer[:, :, :length] = old
    buffer[:, :, length + count :] = 0  # since a pickle of any part holds the whole
    _ends[buffer.untyped_storage()] = batch, heads, buffer.stride(), (length + count) * size
    return buffer[:, :, : length + count], room


def in_its_room(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns `[B, H, L, D]`, copied unless it lies as it would in a longer buffer, and that buffer's length."""
    (_, heads, length, size), (outer, middle, inner, last) = tensor.shape, tensor.stride()
    if (last, inner, middle % size, outer) == (1, size, 0, heads * middle) and middle >= length * size:
        return tensor, middle // size
    return tensor.contiguous(), length
