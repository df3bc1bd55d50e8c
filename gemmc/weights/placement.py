"""Where the bits of a row of codes lie. A file's blocks and a kernel's panels are both described this way."""

import math
from typing import NamedTuple, Self

from ..passes.machine.encodings import WORD_BITS, Encoding

Addresses = tuple[tuple[int, ...], ...]  # for each code, of each of its bits from the lowest, counted in bits


class Placement(NamedTuple):
    """A row is a run of periods, which all have their codes in the same places."""

    addresses: Addresses
    stride: int  # bytes from one period to the next
    is_flipped: bool = False  # whether each code's top bit is stored inverted

    @classmethod
    def dense(cls, bits: int) -> Self:
        """One code after another, the first in the lowest bits."""
        count = 8 // math.gcd(bits, 8)
        return cls(tuple(tuple(range(k * bits, (k + 1) * bits)) for k in range(count)), count * bits // 8)

    @classmethod
    def in_bytes(cls, bits: int) -> Self:
        """Each code at the bottom of a byte of its own."""
        return cls((tuple(range(bits)),), 1)

    @classmethod
    def in_panels(cls, encoding: Encoding, is_flipped: bool) -> Self:
        """As the encoding's layout has them."""
        assert encoding.layout is not None
        (columns, group, fields), bits = encoding.layout, encoding.bits
        if not fields:
            return cls(tuple(tuple(range(8 * k, 8 * k + 8)) for k in range(group)), group * columns, is_flipped)
        addresses = (
            tuple(
                each.word * columns * WORD_BITS + each.shift + bit
                for each in encoding.pieces(k)
                for bit in range(each.width)
            )
            for k in range(group)
        )
        return cls(tuple(addresses), group * bits // 8 * columns, is_flipped)

    @property
    def period(self) -> int:
        return len(self.addresses)

    def repeated(self, count: int) -> Self:
        """Returns the same placement with a period of so many codes, a multiple of its own."""
        starts = range(0, 8 * self.stride * count // self.period, 8 * self.stride)
        addresses = tuple(tuple(start + bit for bit in code) for start in starts for code in self.addresses)
        return self._replace(addresses=addresses, stride=self.stride * len(starts))


def planes(start: int, bits: int, run: int, count: int) -> Addresses:
    """Places `count` fields from byte `start` on.

    Each `run` bytes hold that many fields in their lowest bits, as many again in the next bits, and so on.
    """
    in_a_byte = 8 // bits
    lowest = (8 * (start + k // (run * in_a_byte) * run + k % run) + k // run % in_a_byte * bits for k in range(count))
    return tuple(tuple(range(at, at + bits)) for at in lowest)


def side_by_side(low: Addresses, high: Addresses) -> Addresses:
    """Places codes whose low and high bits are stored apart."""
    return tuple(first + second for first, second in zip(low, high, strict=True))
