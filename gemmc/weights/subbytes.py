"""Codes of under 8 bits, stored several to a byte along the last axis, the first in the lowest bits."""

import numpy as np

from ..arrays.conversion import Array
from ..passes.core.integers import ceildiv
from ..passes.machine.formats import Format


def packed_length(count: int, format: Format) -> int:
    """Returns the number of bytes that `count` codes take."""
    return ceildiv(count, 8 // format.bits)


def pack(codes: Array, format: Format) -> Array:
    """Packs the low `format.bits` bits of each code into a new array. Codes of 8 bits keep their dtype."""
    if format.bits == 8:
        return np.array(codes, order="C")
    codes, in_a_byte, mask = codes.view(np.uint8), 8 // format.bits, (1 << format.bits) - 1
    packed = np.bitwise_and(codes[..., ::in_a_byte], mask, order="C")
    for place in range(1, in_a_byte):
        part = codes[..., place::in_a_byte] & mask
        part <<= place * format.bits
        packed[..., : part.shape[-1]] |= part
    return packed


def unpack(packed: Array, format: Format, count: int | None = None) -> Array:
    """Unpacks to a new array with one code to an element. `count` cuts off the padding in each row's last byte."""
    if format.bits == 8:
        return np.array(packed, order="C")
    in_a_byte = 8 // format.bits
    # Each byte grows to a word with a byte for each of its codes, and shifts spread them over it.
    words = packed.view(np.uint8).astype(f"<u{in_a_byte}", order="C")
    for level in range(in_a_byte.bit_length() - 1):
        words |= words << (8 - format.bits << level)
    return from_low_bits(words.view(np.uint8), format)[..., :count]


def from_low_bits(codes: Array, format: Format) -> Array:
    """Returns the codes in the low `format.bits` bits of these bytes, as int8 or uint8. It overwrites the array."""
    if format.bits == 8:
        return codes
    codes = codes.view(np.uint8)
    codes &= (1 << format.bits) - 1
    if format.is_unsigned:
        return codes
    codes ^= -format.low
    codes -= -format.low
    return codes.view(np.int8)
