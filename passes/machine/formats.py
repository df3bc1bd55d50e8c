"""The formats in which numbers are stored. MLIR's integers have no sign; a format says how to read them."""

import math
from typing import NamedTuple


class Format(NamedTuple):
    name: str
    type: str  # as MLIR spells it
    bits: int

    @property
    def is_integer(self) -> bool:
        return self.type.startswith("i")

    @property
    def is_unsigned(self) -> bool:
        return self.name.startswith("u")

    @property
    def is_code(self) -> bool:
        """Whether it is one of the formats that quantized tensors have."""
        return self.bits <= 8

    @property
    def low(self) -> int:
        return 0 if self.is_unsigned else -(1 << self.bits - 1)

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1

    @property
    def magnitude(self) -> int:
        """The farthest that an integer of it is from 0."""
        return max(-self.low, self.high)

    @property
    def flipped(self) -> "Format":
        """The integer of the other signedness, which inverting the top bit leads to."""
        return FORMATS[f"{'s' if self.is_unsigned else 'u'}{self.bits}"] if self.is_integer else self

    def __str__(self) -> str:
        return self.name


FORMATS = {
    format.name: format
    for format in (
        Format("f32", "f32", 32),
        Format("bf16", "bf16", 16),
        Format("f16", "f16", 16),
        Format("fp8", "f8E4M3FN", 8),
        Format("f64", "f64", 64),
        Format("s64", "i64", 64),
        Format("s32", "i32", 32),
        Format("s16", "i16", 16),
        *(Format(f"{sign}{bits}", f"i{bits}", bits) for bits in (8, 6, 5, 4, 3, 2) for sign in "su"),
    )
}

_BY_TYPE = {(format.type, format.is_unsigned): format for format in FORMATS.values()}

FP8_MAX = 448.0
# By the seven bits under the sign. The first eight are denormal.
FP8_MAGNITUDES = *((code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)), math.nan
F32_MAX = (2 - 2.0**-23) * 2.0**127


def format_of_type(type: object, is_unsigned: bool = False) -> Format | None:
    return _BY_TYPE.get((str(type), is_unsigned))
