"""A layer keeps only its packed weights. This reads the originals back out of them, for a pickle."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.machine.encodings import WORD_BITS

# An affine expression: ("loop", number), ("constant", value), or an operator's name and two expressions.
Expression: TypeAlias = "tuple[str, int] | tuple[str, Expression, Expression]"


class Move(NamedTuple):
    """One step of packing, which took each element of a source to its own place in a result."""

    extents: tuple[int, ...]  # of the source, which has one loop for each axis
    result_shape: tuple[int, ...]
    place: tuple[Expression, ...]
    flipped_bits: int = 0
    shifts: tuple[int, ...] = ()  # of codes within the word that they were moved to

    def undo(self, result: Array) -> Array:
        loops = np.ix_(*map(range, self.extents))
        source = result.reshape(self.result_shape)[tuple(_evaluate(index, loops) for index in self.place)]
        if self.shifts:
            source = (source >> np.resize(np.array(self.shifts, source.dtype), self.extents[-1])).astype(np.uint8)
        return source ^ source.dtype.type(self.flipped_bits) if self.flipped_bits else source


class Unpacking(NamedTuple):
    packed: int  # which of the layer's constants
    moves: tuple[Move, ...]  # the last first

    def apply(self, packed: Array, shape: Sequence[int], dtype: str) -> Array:
        bits = packed.view(f"u{packed.itemsize}")
        for move in self.moves:
            bits = move.undo(bits)
        if (spare := 8 - min((WORD_BITS // len(move.shifts) for move in self.moves if move.shifts), default=8)) > 0:
            bits = (bits << spare).view(numpy_dtype(dtype)) >> spare  # which extends the sign of a signed code
        return np.array(bits.view(numpy_dtype(dtype)).reshape(shape), order="C")


def _evaluate(expression: Expression, loops: Sequence[Array]) -> Array:
    match expression:
        case "loop", int(number):
            return loops[number]
        case "constant", int(value):
            return np.array(value)
    name, left, right = expression  # type: ignore[misc]
    return getattr(operator, name)(_evaluate(left, loops), _evaluate(right, loops))
