"""How weights are stored: one record for each kind of code.

Packing, decoding, unpacking and `explain()` all follow from the record, so a new kind is one more entry of `ENCODINGS`.
Weights are `[..., N, K]`. The axes that lead, such as a stack's, stay as they are in every layout.
"""

import struct
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from .formats import FORMATS, Format

WORD_BITS = 32


class Layout(NamedTuple):
    """Packed weights are `[..., N / columns, K / group, columns, group]`, so a panel of columns is one stream along K.

    With `fields`, a group is one word instead, and the last axis has one element. Its codes are so ordered that one
    shift of the word brings that many neighbours along K to the bottom of as many equal fields.
    """

    columns: int
    group: int
    fields: int = 0

    def shift(self, k: Any) -> Any:
        """Returns the lowest bit of code `k` in its word. `k` is an int or an `Index`."""
        step, place = k % self.group // self.fields, k % self.fields
        return step * (WORD_BITS // self.group) + place * (WORD_BITS // self.fields)


@dataclass(frozen=True)
class Encoding:
    """What a stored code stands for, before any scale, zero point or offset is applied to it."""

    codes: Format
    table: tuple[float, ...] = ()  # the number that each code stands for, if that is not the code itself
    layout: Layout | None = None  # None until the weights are packed; a code of under 8 bits then has a byte to itself

    def __post_init__(self) -> None:
        if self.table and not (self.codes.is_unsigned and self.is_sub_byte and len(self.table) == 1 << self.bits):
            raise ValueError("a table needs unsigned codes of under 8 bits, and one number for each code")
        object.__setattr__(self, "table", struct.unpack(f"{len(self.table)}f", _as_f32(self.table)))

    @property
    def name(self) -> str:
        """Its key in `ENCODINGS`. A table that came in MLIR text may have none."""
        if not self.table:
            return self.codes.name
        return next((name for name, each in ENCODINGS.items() if each.table == self.table), f"{self.codes} table")

    @property
    def bits(self) -> int:
        return self.codes.bits

    @property
    def is_sub_byte(self) -> bool:
        return self.bits < 8

    @property
    def is_integer(self) -> bool:
        """Whether the codes are themselves the integers to multiply."""
        return self.codes.is_integer and not self.table

    @property
    def values(self) -> tuple[float, ...]:
        """The number that each pattern of bits stands for, where the codes are integers or index a table."""
        count, low = 1 << self.bits, self.codes.low
        return self.table or tuple((pattern - low) % count + low for pattern in range(count))

    @property
    def holder(self) -> str:
        """A format that holds every value exactly. The table of instructions knows the weights by this name."""
        if self.table:
            low_halves = memoryview(_as_f32(self.table)).cast("H")[::2]
            return "f32" if any(low_halves) else "bf16"
        return f"{self.codes.name[0]}4" if self.is_sub_byte else self.codes.name

    @property
    def flipped(self) -> Self:
        """Integers of the other signedness, which inverting the top bit leads to."""
        return replace(self, codes=self.codes.flipped) if self.is_integer else self

    def packed(self, columns: int, group: int) -> Self:
        """Lays it out in panels, for an instruction that sums `group` of K at once. A field is at least a byte."""
        layout = Layout(columns, WORD_BITS // self.bits, min(group, 4)) if self.is_sub_byte else Layout(columns, group)
        return replace(self, layout=layout)

    def to_fields(self) -> dict[str, Any]:
        fields = {"codes": self.codes.name, "table": self.table, "layout": self.layout}
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        layout = Layout(*fields["layout"]) if "layout" in fields else None
        return cls(FORMATS[fields["codes"]], fields.get("table", ()), layout)

    def __str__(self) -> str:
        return self.name


def _as_f32(numbers: tuple[float, ...]) -> bytes:
    return struct.pack(f"{len(numbers)}f", *numbers)


# QLoRA's NormalFloat: quantiles of a normal distribution, scaled to reach -1 and 1.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

ENCODINGS: dict[str, Encoding] = {
    **{name: Encoding(format) for name, format in FORMATS.items()},
    "nf4": Encoding(FORMATS["u4"], table=_NF4),
}
