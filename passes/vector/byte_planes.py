"""Looks 4-bit codes up in a table of floats, a byte of the floats at a time.

Zen 3 is slow to permute floats across a register, and a table of 16 needs two such permutes for each vector. A shuffle
of bytes is four times as quick, and gives one byte of each of 32 floats. Four such planes are then interleaved.
"""

from collections.abc import Callable
from functools import cache

from ..ir.buffers import reinterpret
from ..ir.mlir import arith, ir, vector
from ..ir.scalars import constant, integer_type

_HALF = 128  # bits of a register, which no cheap shuffle leaves
# Transposes the bytes of the four words in each half.
_BY_BYTE = [half + 4 * word + byte for half in (0, 16) for byte in range(4) for word in range(4)]

Plane = Callable[[ir.Value, int], ir.Value]  # gives, for a vector of indices, the byte of each float from a bit on


def operands_by_planes(load: Callable[[], ir.Value], plane: Plane) -> Callable[[int], ir.Value]:
    """Returns what emits the floats for one k, from a vector of words that each have a column's eight codes."""

    @cache
    def nibbles() -> list[ir.Value]:
        data = reinterpret(load(), integer_type(8))
        words = reinterpret(vector.shuffle(data, data, _BY_BYTE), integer_type(32))
        both = words, arith.shrui(words, constant(words.type, 4))
        return [arith.andi(each, constant(words.type, 0x0F0F0F0F)) for each in both]

    @cache
    def planes(four: int) -> list[ir.Value]:
        indices = reinterpret(_interleaved(nibbles(), 32, four), integer_type(8))
        return [plane(indices, bit) for bit in range(0, 32, 8)]

    @cache
    def halves(pair: int) -> list[ir.Value]:
        return [_interleaved(planes(pair // 2)[at : at + 2], 8, pair % 2) for at in (0, 2)]

    return lambda k: reinterpret(_interleaved(halves(k // 2), 16, k % 2), ir.F32Type.get())


def _interleaved(vectors: list[ir.Value], bits: int, side: int) -> ir.Value:
    """Alternates the elements of two vectors, from the lower or the upper `side` of each half of a register."""
    first, second = (reinterpret(each, integer_type(bits)) for each in vectors)
    count, run = first.type.shape[0], _HALF // 2 // bits
    taken = (start + at for start in range(side * run, count, 2 * run) for at in range(run))
    return vector.shuffle(first, second, [each + offset for each in taken for offset in (0, count)])
