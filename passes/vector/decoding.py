"""Packed weights to the operands of an instruction, in registers. Every code is decoded exactly."""

import struct
from collections.abc import Iterator
from functools import partial

from ..ir.buffers import load_vector, reinterpret, zip_words
from ..ir.index import Index
from ..ir.mlir import arith, call_intrinsic, ir, vector
from ..ir.packing import choose
from ..ir.scalars import constant, convert, element_of, integer_type, like
from ..machine.encodings import WORD_BITS, Encoding
from ..machine.instruction import Instruction


def decode_step(
    panel: ir.Value, step: Index, encoding: Encoding, instruction: Instruction
) -> Iterator[Iterator[ir.Value]]:
    """Yields, for each of the instruction's steps in one stored step of a panel, a vector for each group of lanes.

    The code for a vector is emitted only when it is asked for.
    """
    assert encoding.layout is not None
    width = instruction.lanes * (1 if encoding.layout.fields else instruction.group)
    stored = (load_vector(panel, [0, step, column], width) for column in range(0, panel.type.shape[2], width))
    if not encoding.layout.fields:
        yield (_widen(each, encoding.codes.is_unsigned, instruction) for each in stored)
        return
    words = list(stored)
    for k in range(0, encoding.layout.group, instruction.group):
        yield map(partial(_group_from_words, k=k, encoding=encoding, instruction=instruction), words)


def _group_from_words(words: ir.Value, k: int, encoding: Encoding, instruction: Instruction) -> ir.Value:
    """Emits one group of K as an operand. One with more codes than a word has fields takes two shifts."""
    assert encoding.layout is not None
    field = integer_type(WORD_BITS // encoding.layout.fields)
    shifts = map(encoding.layout.shift, range(k, k + instruction.group, encoding.layout.fields))
    first, *second = (_fields(words, shift, field, encoding, instruction) for shift in shifts)
    return zip_words(first, second[0], WORD_BITS) if second else first


def _widen(stored: ir.Value, is_unsigned: bool, instruction: Instruction) -> ir.Value:
    operand = ir.Type.parse(instruction.operand)
    if not isinstance(operand, ir.BF16Type) or element_of(stored) == operand:
        return convert(stored, operand, is_unsigned)
    # Every code fits in a bf16, so there is nothing to round: the high halves of the f32 are the result.
    halves = reinterpret(convert(stored, ir.F32Type.get(), is_unsigned), integer_type(16))
    return reinterpret(vector.shuffle(halves, halves, list(range(1, halves.type.shape[0], 2))), operand)


def _fields(words: ir.Value, shift: int, field: ir.Type, encoding: Encoding, instruction: Instruction) -> ir.Value:
    """Emits the code at `shift` in each field, as an operand."""
    operand = ir.Type.parse(instruction.operand)
    if isinstance(operand, ir.FloatType) and not (instruction.lookup or encoding.table):
        fields, top = reinterpret(words, field), field.width - encoding.bits
        at_top = arith.shli(fields, constant(fields.type, top - shift))
        codes = (arith.shrui if encoding.codes.is_unsigned else arith.shrsi)(at_top, constant(fields.type, top))
        return _widen(codes, False, instruction)
    codes = reinterpret(arith.shrui(words, constant(words.type, shift)) if shift else words, field)
    if instruction.lookup:
        return _looked_up(codes, operand, encoding, instruction.lookup)
    if encoding.table and instruction.half_lookup:
        return _in_halves(codes, encoding, instruction.half_lookup)
    if encoding.table:
        return _widen(choose(encoding.table, codes), False, instruction)
    return _masked(codes if field == operand else arith.trunci(like(codes, operand), codes), encoding)


def _masked(codes: ir.Value, encoding: Encoding) -> ir.Value:
    return arith.andi(codes, constant(codes.type, (1 << encoding.bits) - 1))


def _looked_up(codes: ir.Value, operand: ir.Type, encoding: Encoding, lookup: str) -> ir.Value:
    if (bits := element_of(codes).width) == operand.width:
        table = _table(encoding.values, like(codes, operand) if bits == 32 else codes.type, 32 - bits)
        return reinterpret(call_intrinsic(lookup, table.type, table, codes), operand)
    # A lookup of bytes reads all of its index, and takes a table for each half of a bf16.
    codes = _masked(codes, encoding)
    low, high = (call_intrinsic(lookup, codes.type, _table(encoding.values, codes.type, at), codes) for at in (16, 24))
    return reinterpret(zip_words(low, high, bits), operand)


def _in_halves(codes: ir.Value, encoding: Encoding, lookup: str) -> ir.Value:
    """Looks the low three bits up in each half of the table. The fourth, moved to the sign, picks one."""
    type = like(codes, ir.F32Type.get())
    tables = (_table(encoding.table[at : at + 8], type, 0) for at in range(0, len(encoding.table), 8))
    low, *high = (call_intrinsic(lookup, table.type, table, codes) for table in tables)
    if not high:
        return low
    is_high = arith.cmpi(arith.CmpIPredicate.slt, arith.shli(codes, constant(codes.type, 28)), constant(codes.type, 0))
    return arith.select(is_high, high[0], low)


def _table(numbers: tuple[float, ...], type: ir.VectorType, lowest_bit: int) -> ir.Value:
    """Emits the numbers, or a field of each one's bits. They repeat, since a lookup may read more of the index."""
    repeated = (numbers[index % len(numbers)] for index in range(type.shape[0]))
    if isinstance(type.element_type, ir.F32Type):
        return arith.constant(type, ir.DenseElementsAttr.get([ir.FloatAttr.get_f32(each) for each in repeated], type))
    fields = (struct.pack("<f", each)[lowest_bit // 8 :][: type.element_type.width // 8] for each in repeated)
    entries = [ir.IntegerAttr.get(type.element_type, int.from_bytes(each, "little", signed=True)) for each in fields]
    return arith.constant(type, ir.DenseElementsAttr.get(entries, type))
