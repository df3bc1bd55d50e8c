"""Keys and values that grow in place. `torch.cat` would copy all the earlier ones, for every token.

A cache's tensor is the start of a longer buffer. Only what lies past every tensor that has been handed out is written.
"""

import torch
from torch import Tensor

_LEAST_ROOM, _SHARE_OF_ROOM = 64, 8  # tokens; and one for each so many that are held

# An attribute of each buffer's storage: its batch, heads and strides, and where the last tensor handed out ends.
_END = "_gemmc_end"


def extended(old: Tensor, count: int) -> tuple[Tensor, int]:
    """Returns `[B, H, L, D]` with `count` more rows, not yet written, and the rows that a head has room for."""
    (batch, heads, length, size), strides, notes = old.shape, old.stride(), old.untyped_storage().__dict__
    end = old.storage_offset() + length * size
    # Taken out, so that of two threads that extend one tensor only one does so in place.
    if (
        (known := notes.pop(_END, None)) == (batch, heads, strides, end)
        and strides[2] == size
        and end + count * size <= strides[1]
    ):
        notes[_END] = batch, heads, strides, end + count * size
        return old.as_strided((batch, heads, length + count, size), strides), strides[1] // size
    if known:
        notes[_END] = known
    room = length + count + max(length // _SHARE_OF_ROOM, _LEAST_ROOM)
    with torch.inference_mode(False):  # so that it can be used in either mode
        buffer = torch.empty((batch, heads, room, size), dtype=old.dtype, device="cpu")
    buffer[:, :, :length] = old
    buffer[:, :, length + count :] = 0  # since a pickle of any part holds the whole
    setattr(buffer.untyped_storage(), _END, (batch, heads, buffer.stride(), (length + count) * size))
    return buffer[:, :, : length + count], room


def in_its_room(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns `[B, H, L, D]`, copied unless it lies as it would in a longer buffer, and that buffer's length."""
    (_, heads, length, size), (outer, middle, inner, last) = tensor.shape, tensor.stride()
    if (last, inner, middle % size, outer) == (1, size, 0, heads * middle) and middle >= length * size:
        return tensor, middle // size
    return tensor.contiguous(), length
