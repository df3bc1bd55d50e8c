"""ggml's quantized blocks, each as a record of where its codes and parameters lie. The codes stay in the file."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.machine.encodings import ENCODINGS
from ..weights.placed import PlacedCodes
from ..weights.placement import Addresses, Placement, planes, side_by_side
from ..weights.quantized import QuantizedWeight
from .contents import Mapped

Field = Callable[[Array], Array]  # reads `[..., N, values]` from the bytes of `[..., N, blocks]`


class Block(NamedTuple):
    encoding: str  # a signed code of under 8 bits is stored as an unsigned one, half of its range higher
    codes: Addresses
    group_size: int
    parameters: dict[str, Field]

    def weights(self, blocks: Mapped) -> QuantizedWeight:
        """Takes bytes of `[..., N, blocks, size of a block]`."""
        parameters = {name: read(blocks.octets) for name, read in self.parameters.items()}
        blocks.give_back()
        codes = _placed(self.encoding, self.codes, blocks.octets, give_back=blocks.give_back)
        return QuantizedWeight._of_parts(codes, parameters, self.group_size)


def _placed(name: str, addresses: Addresses, blocks: Array, give_back: Callable[[], None] | None = None) -> PlacedCodes:
    encoding, (*rows, count, size) = ENCODINGS[name], blocks.shape
    placement = Placement(addresses, size, is_flipped=encoding.is_sub_byte and not encoding.codes.is_unsigned)
    return PlacedCodes.in_rows(
        blocks.reshape(*rows, -1), count * len(addresses), encoding, placement, give_back=give_back
    )


def _half(start: int, is_negated: bool = False) -> Field:
    return lambda blocks: (blocks[..., start : start + 2].view("<u2")[..., 0] ^ 0x8000 * is_negated).view(np.float16)


def _integers(encoding: str, addresses: Addresses) -> Field:
    return lambda blocks: _placed(encoding, addresses, blocks).read()


def _eight(blocks: Array) -> Array:
    return np.full((1,) * (blocks.ndim - 1), 8, np.int8)


def halved_powers(exponents: Array) -> Array:
    """Returns the scales for the doubled values of "fp4", from MXFP4's exponents. All are exact in bf16."""
    return np.ldexp(1.0, np.arange(256) - 128).astype(numpy_dtype("bf16"))[exponents]


def _six_bits(first: int, nibble: int) -> Addresses:
    """Places Q4_K's and Q5_K's eight scales, or their minima.

    The first four have a byte. The others have a nibble of the last four bytes, and the top two bits of those first.
    """
    own = planes(first, 8, 4, 4)
    return *(bits[:6] for bits in own), *side_by_side(
        planes(12, 4, 4, 8)[4 * nibble :][:4], tuple(bits[6:] for bits in own)
    )


_WITH_MINIMA = {
    "scale": _half(0),
    "offset": _half(2, is_negated=True),
    "subscale": _integers("u6", _six_bits(4, 0)),
    "suboffset": _integers("u6", _six_bits(8, 1)),
}

BLOCKS = {
    "Q4_0": Block("u4", planes(2, 4, 16, 32), 32, {"scale": _half(0), "zero_point": _eight}),
    "Q4_1": Block("u4", planes(4, 4, 16, 32), 32, {"scale": _half(0), "offset": _half(2)}),
    "Q5_0": Block("s5", side_by_side(planes(6, 4, 16, 32), planes(2, 1, 1, 32)), 32, {"scale": _half(0)}),
    "Q5_1": Block(
        "u5", side_by_side(planes(8, 4, 16, 32), planes(4, 1, 1, 32)), 32, {"scale": _half(0), "offset": _half(2)}
    ),
    "Q8_0": Block("s8", planes(2, 8, 32, 32), 32, {"scale": _half(0)}),
    "Q2_K": Block(
        "u2",
        planes(16, 2, 32, 256),
        16,
        {"scale": _half(80), "offset": _half(82, is_negated=True), "subpair": _integers("u8", planes(0, 8, 16, 16))},
    ),
    "Q3_K": Block(
        "s3",
        side_by_side(planes(32, 2, 32, 256), planes(0, 1, 32, 256)),
        16,
        {"scale": _half(108), "subscale": _integers("s6", side_by_side(planes(96, 4, 8, 16), planes(104, 2, 4, 16)))},
    ),
    "Q4_K": Block("u4", planes(16, 4, 32, 256), 32, _WITH_MINIMA),
    "Q5_K": Block("u5", side_by_side(planes(48, 4, 32, 256), planes(16, 1, 32, 256)), 32, _WITH_MINIMA),
    "Q6_K": Block(
        "s6",
        side_by_side(planes(0, 4, 64, 256), planes(128, 2, 32, 256)),
        16,
        {"scale": _half(208), "subscale": _integers("s8", planes(192, 8, 16, 16))},
    ),
    "IQ4_NL": Block("iq4", planes(2, 4, 16, 32), 32, {"scale": _half(0)}),
    "IQ4_XS": Block(
        "iq4",
        planes(8, 4, 16, 256),
        32,
        {"scale": _half(0), "subscale": _integers("s6", side_by_side(planes(4, 4, 1, 8), planes(2, 2, 1, 8)))},
    ),
    "MXFP4": Block("fp4", planes(1, 4, 16, 32), 32, {"scale": lambda blocks: halved_powers(blocks[..., 0])}),
}
