"""The packed layout of weights. It is an indexing map, so upstream's passes understand it too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..machine.formats import Format
from ..machine.instruction import Instruction
from .index import Index
from .mlir import arith, integer_type, ir
from .structured import axes_of

WORD_BITS = 32
NIBBLES = 8  # 4-bit codes in a word
SHIFTS = "gemmc.shifts"  # on the op that gathers them: where it puts each


@dataclass(frozen=True)
class PackedLayout:
    """`[N / columns][K / group][columns][group]`: a panel of columns is one contiguous stream along K.

    A group of 4-bit codes is one word, so the last axis has one element. The axes of a batch come first.
    """

    columns: int
    group: int
    in_words: bool = False

    @classmethod
    def for_weights(cls, format: Format, instruction: Instruction, columns: int) -> Self:
        return cls(columns, NIBBLES, True) if format.bits == 4 else cls(columns, instruction.group)

    def map(self, rank: int, n_axis: int, k_axis: int, batch: Sequence[int] = ()) -> ir.AffineMap:
        *matrix, n, k = map(ir.AffineDimExpr.get, (*batch, n_axis, k_axis))
        outer = [ir.AffineExpr.get_floor_div(n, self.columns), ir.AffineExpr.get_floor_div(k, self.group)]
        return ir.AffineMap.get(rank, 0, [*matrix, *outer, n % self.columns, k % (1 if self.in_words else self.group)])

    @classmethod
    def of(cls, packed: ir.Value, map: ir.AffineMap) -> Self | None:
        """The layout through which `map` indexes `packed`, if it is one. N and K are the last two loops."""
        if len(map.results) < 4 or map.n_dims < 2 or min(packed.type.shape[-2:]) < 1:
            return None
        (columns, group), rank = packed.type.shape[-2:], map.n_dims
        batch = [axis for axis in axes_of(map)[:-4] if axis is not None]
        layouts = cls(columns, group), cls(columns, NIBBLES, True)
        return next((each for each in layouts if each.map(rank, rank - 2, rank - 1, batch) == map), None)


def nibble_position(k: Index, instruction: Instruction) -> Index:
    """Where code `k` lies in its word: such that one shift puts a step's codes at the bottom of the operands."""
    group = instruction.word_group
    step, place = k % NIBBLES // group, k % group
    return step * 4 + place * (WORD_BITS // group)


def nibble_shift(k: Index, instruction: Instruction) -> ir.Value:
    return arith.index_cast(integer_type(WORD_BITS), nibble_position(k, instruction).value)
