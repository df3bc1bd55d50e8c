"""One multiply-accumulate instruction on vectors, and the activations in the form that it takes them."""

from functools import cache, reduce

from ..ir.buffers import halves, load_vector, reinterpret, zip_words
from ..ir.index import Index, values
from ..ir.mlir import arith, call_intrinsic, ir, memref, vector
from ..ir.scalars import add, constant, convert, element_of, integer_type, multiply
from ..machine.formats import Format
from ..machine.instruction import Instruction

Sums = list[ir.Value]  # one vector for each row and each group of lanes, row by row


class Activations:
    """`length` elements of each row from `start` on. A load serves as many steps as the instruction can reach."""

    def __init__(
        self, lhs: ir.Value, instruction: Instruction, height: int, start: Index, length: int, present: Index | None
    ) -> None:
        self.lhs, self.instruction, self.height, self.start, self.present = lhs, instruction, height, start, present
        self.window = min(instruction.reach * instruction.group, length & -length)
        self._words, self._pairs = cache(self._load_words), cache(self._pair_rows)

    def operand(self, row: int, k: int) -> ir.Value:
        """Emits the group at `k` in every lane or, for an instruction on two rows, beside the next row's."""
        instruction, element = self.instruction, element_of(self.lhs)
        if self.window == 1:
            item = memref.load(self.lhs, values([row, self.start + k]))
            return vector.broadcast(ir.VectorType.get([instruction.lanes], element), item)
        first, place = k - k % self.window, k % self.window // instruction.group
        if instruction.rows == 2:
            return reinterpret(self._pairs(row, first)[place], element)
        words = self._words(row, first)
        if words.type.shape[0] > 1:
            return reinterpret(vector.shuffle(words, words, [place] * instruction.lanes), element)
        return reinterpret(vector.broadcast(ir.VectorType.get([instruction.lanes], element_of(words)), words), element)

    def _load_words(self, row: int, k: int) -> ir.Value:
        """Loads a window, with each group as one element."""
        group, window = self.instruction.group, load_vector(self.lhs, [row, self.start + k], self.window, self.present)
        return window if group == 1 else reinterpret(window, integer_type(group * element_of(window).width))

    def _pair_rows(self, row: int, k: int) -> list[ir.Value]:
        """Pairs all the groups of a window with the next row's at once. An odd row pairs with itself."""
        above, below = self._words(row, k), self._words(min(row + 1, self.height - 1), k)
        count = above.type.shape[0]
        return [vector.shuffle(above, below, [place, count + place]) for place in range(count)]


def multiply_accumulate(
    instruction: Instruction, formats: tuple[Format, Format], a: ir.Value, b: ir.Value, total: ir.Value
) -> ir.Value:
    if instruction.intrinsic is None:
        return plain_dot(a, b, total, formats[0].is_unsigned, formats[1].name == "u8" and instruction.operand == "i8")
    if instruction.unsigned_first and formats[0].name == formats[1].name == "s8":
        # (a + 128) * b - 128 * b. LLVM computes the last term once for all the rows.
        top_bit = constant(a.type, -128)
        excess = call_intrinsic(instruction.intrinsic, total.type, constant(total.type, 0), top_bit, b)
        a, total = arith.xori(a, top_bit), arith.subi(total, excess)
    elif instruction.unsigned_first and formats[0].name == "s8":
        a, b = b, a
    elif instruction.reach > 1 and instruction.rows == 1:
        a, b = b, a  # only its last operand can be picked from a register
    if instruction.accumulates:
        return call_intrinsic(instruction.intrinsic, total.type, total, a, b)
    type = narrow_type(instruction) if instruction.widening else total.type
    products = call_intrinsic(instruction.intrinsic, type, a, b)
    return add(total, products if products.type == total.type else widened(instruction, products))


def narrow_type(instruction: Instruction) -> ir.VectorType:
    return ir.VectorType.get([2 * instruction.lanes], integer_type(16))


def widened(instruction: Instruction, narrow: ir.Value) -> ir.Value:
    assert instruction.widening
    wide = ir.VectorType.get([instruction.lanes], integer_type(32))
    return call_intrinsic(instruction.widening, wide, narrow, constant(narrow.type, 1))


def plain_dot(a: ir.Value, b: ir.Value, total: ir.Value, a_is_unsigned: bool, b_is_unsigned: bool) -> ir.Value:
    """Adds to each lane the products of its own group of `a` and `b`."""
    if a.type == total.type:
        return vector.fma(a, b, total)
    element, length = element_of(total), a.type.shape[0]
    group = length // total.type.shape[0]

    def members(operand: ir.Value, is_unsigned: bool) -> list[ir.Value]:
        """Splits an operand. A tile shares those, so this takes far fewer shuffles than to split the products."""
        picks = (vector.shuffle(operand, operand, list(range(first, length, group))) for first in range(group))
        return [convert(each, element, is_unsigned) for each in picks]

    return reduce(add, map(multiply, members(a, a_is_unsigned), members(b, b_is_unsigned)), total)


def split_weights(instruction: Instruction, weights: ir.Value) -> list[ir.Value]:
    """Returns the weights of a group of lanes, as the operands of each instruction that it takes to cover them."""
    return halves(weights) if instruction.rows == 2 else [weights]


def swap_quadrants(instruction: Instruction, sums: Sums, width: int) -> Sums:
    """Swaps two rows of sums with the two 2x2 matrices that an instruction on two rows keeps them in.

    An odd row at the end gains a copy of itself.
    """
    if instruction.rows == 1:
        return sums
    rows, swapped = [sums[start : start + width] for start in range(0, len(sums), width)], []
    for above, below in zip(rows[::2], [*rows[1::2], rows[-1]], strict=False):
        pairs = [halves(zip_words(one, other, 64)) for one, other in zip(above, below, strict=True)]
        swapped += [pair[side] for side in (0, 1) for pair in pairs]
    return swapped
