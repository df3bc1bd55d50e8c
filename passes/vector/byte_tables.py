"""A lookup of bytes in a table of 256, by shuffles. No CPU gathers bytes, so LLVM would load them one at a time.

A shuffle looks the low four bits up in a row of 16 entries, and the high bits then select among the rows.
"""

from ..ir.buffers import halves, load_vector, reinterpret
from ..ir.lookups import BYTE_VALUES
from ..ir.mlir import arith, before, call_intrinsic, find_all, ir, replace, vector
from ..ir.scalars import constant, integer_type
from ..machine.instructions import INSTRUCTIONS
from ..machine.target import Target

_ROW = 16
_WIDEST = 32  # bytes


def shuffle_byte_tables(module: ir.Module, target: Target) -> None:
    """Replaces each gather from such a table, if the target has a shuffle."""
    usable = (each for each in INSTRUCTIONS.values() if each.byte_lookup and set(each.features) <= set(target.features))
    record = next((each for each in usable if 4 * each.lanes <= _WIDEST), None)
    for gather in find_all(module, vector.GatherOp) if record else ():
        cast, table = gather.indices.owner, gather.base
        is_by_bytes = isinstance(cast, arith.IndexCastUIOp) and cast.operands[0].type == gather.result.type
        if is_by_bytes and table.type.shape == [BYTE_VALUES] and table.type.element_type == integer_type(8):
            assert record and record.byte_lookup
            with before(gather):
                replace(gather, [_looked_up(table, cast.operands[0], record.byte_lookup, 4 * record.lanes)])


def _looked_up(table: ir.Value, codes: ir.Value, lookup: str, width: int) -> ir.Value:
    """Takes 16 codes at a time. A register of two rows has them in both its halves."""
    count, results = codes.type.shape[0], codes
    for start in range(0, count, _ROW):
        own = vector.shuffle(codes, codes, [min(start + at, count - 1) for at in range(_ROW)] * (width // _ROW))
        low = arith.andi(own, constant(own.type, _ROW - 1))
        parts = (load_vector(table, [at], width) for at in range(0, BYTE_VALUES, width))
        found = [call_intrinsic(lookup, own.type, each, low) for each in parts]
        for bit in range(width.bit_length() - 1, 8):
            is_set = _is_set(own, bit)
            found = [arith.select(is_set, odd, even) for even, odd in zip(found[::2], found[1::2], strict=True)]
        row = found[0] if width == _ROW else arith.select(_is_set(halves(own)[0], 4), *reversed(halves(found[0])))
        places = [count + at - start if start <= at < start + _ROW else at for at in range(count)]
        results = vector.shuffle(results, row, places)
    return results


def _is_set(codes: ir.Value, bit: int) -> ir.Value:
    """Moves the bit to each byte's sign, which is what a blend reads. x86 has no shift of single bytes."""
    pairs = reinterpret(codes, integer_type(16))
    moved = reinterpret(arith.shli(pairs, constant(pairs.type, 7 - bit)), integer_type(8))
    return arith.cmpi(arith.CmpIPredicate.slt, moved, constant(moved.type, 0))
