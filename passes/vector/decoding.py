"""Packed weights to the operands of an instruction, in registers. Every code is decoded exactly."""

import struct
from collections.abc import Iterator
from functools import partial

from ..ir.buffers import load_vector, reinterpret, zip_words
from ..ir.index import Index
from ..ir.layout import NIBBLES, WORD_BITS
from ..ir.mlir import arith, call_intrinsic, constant, integer_type, ir, vector
from ..ir.scalars import convert, element_of, like
from ..machine.formats import FORMATS, Format
from ..machine.instruction import Instruction


def decode_step(
    panel: ir.Value, place: tuple[Index, Index], format: Format, instruction: Instruction
) -> Iterator[Iterator[ir.Value]]:
    """For each of the instruction's steps in one stored step of a panel, a vector for each group of lanes.

    The code for a vector is emitted only when it is asked for.
    """
    width = instruction.lanes * (1 if format.bits == 4 else instruction.group)
    stored = (load_vector(panel, [*place, column], width) for column in range(0, panel.type.shape[2], width))
    if format.bits != 4:
        yield (_widen(each, format, instruction) for each in stored)
        return
    words = list(stored)
    for step in range(NIBBLES // instruction.group):
        yield map(partial(_group_of_nibbles, step=step, format=format, instruction=instruction), words)


def _group_of_nibbles(words: ir.Value, step: int, format: Format, instruction: Instruction) -> ir.Value:
    if instruction.group == instruction.word_group:
        return _nibbles(words, 4 * step, format, instruction)
    first, second = (_nibbles(words, 8 * step + shift, format, instruction) for shift in (0, 4))
    return zip_words(first, second, WORD_BITS)


def _widen(stored: ir.Value, format: Format, instruction: Instruction) -> ir.Value:
    operand = ir.Type.parse(instruction.operand)
    if not isinstance(operand, ir.BF16Type) or element_of(stored) == operand:
        return convert(stored, operand, format.is_unsigned)
    # Every code fits in a bf16, so there is nothing to round: the high halves of the f32 are the result.
    halves = reinterpret(convert(stored, ir.F32Type.get(), format.is_unsigned), integer_type(16))
    return reinterpret(vector.shuffle(halves, halves, list(range(1, halves.type.shape[0], 2))), operand)


def _nibbles(words: ir.Value, shift: int, format: Format, instruction: Instruction) -> ir.Value:
    operand, field = ir.Type.parse(instruction.operand), integer_type(WORD_BITS // instruction.word_group)
    if isinstance(operand, ir.FloatType) and not instruction.lookup:
        fields, top = reinterpret(words, field), field.width - 4
        at_top = arith.shli(fields, constant(fields.type, top - shift))
        codes = (arith.shrui if format.is_unsigned else arith.shrsi)(at_top, constant(fields.type, top))
        return _widen(codes, FORMATS["s32"], instruction)
    codes = reinterpret(arith.shrui(words, constant(words.type, shift)) if shift else words, field)
    if not instruction.lookup:
        codes = codes if field == operand else arith.trunci(like(codes, operand), codes)
        return arith.andi(codes, constant(codes.type, 15))
    if field.width == operand.width:
        table = _table(format, codes.type, 32 - field.width)
        table = reinterpret(table, operand) if operand.width == 32 else table
        return reinterpret(call_intrinsic(instruction.lookup, table.type, table, codes), operand)
    # A lookup of bytes reads all of its index, and takes a table for each half of a bf16.
    codes = arith.andi(codes, constant(codes.type, 15))
    low, high = (
        call_intrinsic(instruction.lookup, codes.type, _table(format, codes.type, at), codes) for at in (16, 24)
    )
    return reinterpret(zip_words(low, high, field.width), operand)


def _table(format: Format, type: ir.VectorType, lowest_bit: int) -> ir.Value:
    """A field of each code's bits as an f32. It repeats, since a lookup may read a fifth bit of the index."""
    codes = ((index - format.low) % 16 + format.low for index in range(type.shape[0]))
    fields = (struct.pack("<f", code)[lowest_bit // 8 :][: type.element_type.width // 8] for code in codes)
    entries = [ir.IntegerAttr.get(type.element_type, int.from_bytes(each, "little", signed=True)) for each in fields]
    return arith.constant(type, ir.DenseElementsAttr.get(entries, type))
