"""ggml's quantized blocks. Each is a record, and a function from `[blocks]` of them to codes and their parameters.

A product of an f16 and a K-quant's integer scale is exact in f32, so the two levels of scales become one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays.conversion import Array
from ..weights.quantized import QuantizedWeight


class _Unpacked(NamedTuple):
    codes: Array
    scale: Array
    offset: Array | None = None
    zero_point: int | None = None


class Block(NamedTuple):
    bits: int  # that hold a code here
    decode: Callable[[Array], _Unpacked]
    fields: list[Any]

    def weights(self, rows: Array) -> QuantizedWeight:
        """Decodes `[N, blocks]` records of this type into a `QuantizedWeight`."""
        with np.errstate(invalid="ignore"):  # QuantizedWeight refuses a scale that is not finite
            codes, scale, offset, zero_point = self.decode(rows.reshape(-1))
        n = len(rows)
        offset = None if offset is None else offset.reshape(n, -1)
        return QuantizedWeight(codes.reshape(n, -1), scale.reshape(n, -1), zero_point, offset, self.bits)


def _planes(octets: Array, bits: int, run: int) -> Array:
    """Unpacks codes that are stored as bit planes.

    Each `run` bytes hold that many codes in their lowest bits, as many again in the next bits, and so on.
    """
    runs = octets.reshape(len(octets), -1, run)
    return np.stack([(runs >> shift) & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).reshape(len(octets), -1)


def _five_bits(blocks: Array) -> Array:
    return (_planes(blocks["low"], 4, 16) | np.unpackbits(blocks["high"], 1, bitorder="little") << 4).view(np.int8)


def _with_minima(codes: Array, blocks: Array) -> _Unpacked:
    """Unpacks the eight 6-bit scales and eight minima that each block holds in twelve bytes.

    The first four of each have a byte. The others have a nibble of the last four bytes, and those bytes' top two bits.
    """
    first, last = blocks["scales"][:, :8].reshape(-1, 2, 4), _planes(blocks["scales"][:, 8:], 4, 4).reshape(-1, 2, 4)
    scales, minima = np.concatenate([first & 63, last | first >> 6 << 4], 2).astype(np.float32).swapaxes(0, 1)
    return _Unpacked(codes, blocks["scale"][:, None] * scales, -blocks["minimum"][:, None] * minima)


def _q4_0(blocks: Array) -> _Unpacked:
    return _Unpacked(_planes(blocks["low"], 4, 16), blocks["scale"], zero_point=8)


def _q4_1(blocks: Array) -> _Unpacked:
    return _Unpacked(_planes(blocks["low"], 4, 16), blocks["scale"], blocks["minimum"])


def _q5_0(blocks: Array) -> _Unpacked:
    return _Unpacked(_five_bits(blocks) - 16, blocks["scale"])


def _q5_1(blocks: Array) -> _Unpacked:
    return _Unpacked(_five_bits(blocks), blocks["scale"], blocks["minimum"])


def _q8_0(blocks: Array) -> _Unpacked:
    return _Unpacked(blocks["codes"], blocks["scale"])


def _q4_k(blocks: Array) -> _Unpacked:
    return _with_minima(_planes(blocks["low"], 4, 32), blocks)


def _q5_k(blocks: Array) -> _Unpacked:
    return _with_minima((_planes(blocks["low"], 4, 32) | _planes(blocks["high"], 1, 32) << 4).view(np.int8), blocks)


def _q6_k(blocks: Array) -> _Unpacked:
    codes = _planes(blocks["low"], 4, 64) | _planes(blocks["high"], 2, 32) << 4
    return _Unpacked(codes.view(np.int8) - 32, blocks["scale"][:, None] * blocks["scales"].astype(np.float32))


_SCALE, _MINIMUM = ("scale", "<f2"), ("minimum", "<f2")

BLOCKS = {
    "Q4_0": Block(4, _q4_0, [_SCALE, ("low", "u1", 16)]),
    "Q4_1": Block(4, _q4_1, [_SCALE, _MINIMUM, ("low", "u1", 16)]),
    "Q5_0": Block(8, _q5_0, [_SCALE, ("high", "u1", 4), ("low", "u1", 16)]),
    "Q5_1": Block(8, _q5_1, [_SCALE, _MINIMUM, ("high", "u1", 4), ("low", "u1", 16)]),
    "Q8_0": Block(8, _q8_0, [_SCALE, ("codes", "i1", 32)]),
    "Q4_K": Block(4, _q4_k, [_SCALE, _MINIMUM, ("scales", "u1", 12), ("low", "u1", 128)]),
    "Q5_K": Block(8, _q5_k, [_SCALE, _MINIMUM, ("scales", "u1", 12), ("high", "u1", 32), ("low", "u1", 128)]),
    "Q6_K": Block(8, _q6_k, [("low", "u1", 128), ("high", "u1", 64), ("scales", "i1", 16), _SCALE]),
}
