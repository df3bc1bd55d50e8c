"""A layer keeps only its packed weights. This reads the originals back out of them, for a pickle."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..weights.placed import Packing, PlacedCodes
from ..weights.subbytes import from_low_bits

# An affine expression: ("loop", number), ("constant", value), or an operator's name and two expressions.
Expression: TypeAlias = "tuple[str, int] | tuple[str, Expression, Expression]"


class Move(NamedTuple):
    """One step of packing, which took each element of a source to its own place in a result."""

    extents: tuple[int, ...]  # of the source, which has one loop for each axis
    result_shape: tuple[int, ...]
    place: tuple[Expression, ...]
    flipped_bits: int = 0

    def undo(self, result: Array) -> Array:
        loops = np.ix_(*map(range, self.extents))
        source = result.reshape(self.result_shape)[tuple(_evaluate(index, loops) for index in self.place)]
        return source ^ source.dtype.type(self.flipped_bits) if self.flipped_bits else source


class Unpacking(NamedTuple):
    packed: int  # which of the layer's constants
    packing: Packing | None  # the last step, for codes
    moves: tuple[Move, ...]  # those before it, the last first

    @property
    def drops_bits(self) -> bool:
        return bool(self.packing and self.packing.encoding.is_sub_byte)

    def apply(self, packed: Array, shape: Sequence[int], dtype: str) -> Array:
        if self.packing:
            packed = PlacedCodes.in_panels(packed, self.packing, self.packing.encoding).read()
        bits = packed.view(f"u{packed.itemsize}")
        for move in self.moves:
            bits = move.undo(bits)
        if self.packing and self.drops_bits:
            format = self.packing.encoding.codes
            bits = from_low_bits(bits, format if format.is_unsigned == (dtype == "u8") else format.flipped)
        return np.array(bits.view(numpy_dtype(dtype)).reshape(shape), order="C")


def _evaluate(expression: Expression, loops: Sequence[Array]) -> Array:
    match expression:
        case "loop", int(number):
            return loops[number]
        case "constant", int(value):
            return np.array(value)
    name, left, right = expression  # type: ignore[misc]
    return getattr(operator, name)(_evaluate(left, loops), _evaluate(right, loops))
