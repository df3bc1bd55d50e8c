"""Codes of under 8 bits, stored one after another along the last axis, the first in the lowest bits."""

import numpy as np

from ..arrays.conversion import Array
from ..passes.core.integers import ceildiv, round_up
from ..passes.machine.formats import Format


def packed_length(count: int, format: Format) -> int:
    """Returns the number of bytes that `count` codes take."""
    return ceildiv(count * format.bits, 8)


def pack(codes: Array, format: Format) -> Array:
    """Packs the low `format.bits` bits of each code into a new array. Codes of 8 bits keep their dtype."""
    if format.bits == 8:
        return np.array(codes, order="C")
    if 8 % format.bits:
        return _pack_across_bytes(codes.view(np.uint8), format.bits)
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
    if 8 % format.bits:
        return from_low_bits(_unpack_across_bytes(packed.view(np.uint8), format.bits), format)[..., :count]
    in_a_byte = 8 // format.bits
    # Each byte grows to a word with a byte for each of its codes, and shifts spread them over it.
    words = packed.view(np.uint8).astype(f"<u{in_a_byte}", order="C")
    for level in range(in_a_byte.bit_length() - 1):
        words |= words << (8 - format.bits << level)
    return from_low_bits(words.view(np.uint8), format)[..., :count]


def _pack_across_bytes(codes: Array, bits: int) -> Array:
    """Eight codes fill `bits` bytes of a 64-bit word."""
    eights, words = _in_runs(codes, 8), np.uint64(0)
    for place in range(8):
        words = words | (eights[..., place] & (1 << bits) - 1).astype("<u8") << place * bits
    octets = np.ascontiguousarray(words)[..., None].view(np.uint8)[..., :bits].reshape(*codes.shape[:-1], -1)
    return np.ascontiguousarray(octets[..., : ceildiv(codes.shape[-1] * bits, 8)])


def _unpack_across_bytes(packed: Array, bits: int) -> Array:
    words = _in_runs(_in_runs(packed, bits), 8).view("<u8")[..., 0, 0]
    return np.stack([(words >> place * bits).astype(np.uint8) for place in range(8)], -1).reshape(
        *packed.shape[:-1], -1
    )


def _in_runs(octets: Array, run: int) -> Array:
    """Splits the last axis into runs, and pads the last of them."""
    padded = np.zeros((*octets.shape[:-1], round_up(octets.shape[-1], run)), np.uint8)
    padded[..., : octets.shape[-1]] = octets
    return padded.reshape(*octets.shape[:-1], -1, run)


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
