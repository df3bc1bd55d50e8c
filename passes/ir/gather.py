"""A code that is looked up in a literal table, which has a number for every code:

tensor.extract %table[arith.index_castui(arith.trunci %code : i8 to i4)]
"""

from ..machine.encodings import Encoding
from ..machine.formats import format_of_type
from .attributes import to_attribute
from .mlir import arith, ir, tensor
from .scalars import type_of


def table_of(encoding: Encoding) -> ir.Value:
    type = ir.RankedTensorType.get([len(encoding.table)], type_of("f32"))
    return arith.constant(type, ir.DenseElementsAttr.get(list(map(to_attribute, encoding.table)), type))


def look_up(table: ir.Value, stored: ir.Value, encoding: Encoding) -> ir.Value:
    code = arith.trunci(type_of(encoding.codes), stored)
    return tensor.extract(table, [arith.index_castui(ir.IndexType.get(), code)])


def looked_up(value: ir.Value) -> tuple[ir.Value, Encoding] | None:
    """Returns the stored code and its encoding, if `value` is as `look_up` writes it."""
    read = value.owner
    if not isinstance(read, tensor.ExtractOp) or len(read.indices) != 1 or not isinstance(value.type, ir.F32Type):
        return None
    table, index = read.tensor.owner, read.indices[0].owner
    if not isinstance(index, arith.IndexCastUIOp) or not isinstance((code := index.operands[0]).owner, arith.TruncIOp):
        return None
    codes = format_of_type(code.type, is_unsigned=True)
    is_literal = isinstance(table, arith.ConstantOp) and isinstance(table.value, ir.DenseFPElementsAttr)
    if not (codes and codes.bits in (2, 4) and is_literal and len(table.value) == 1 << codes.bits):
        return None
    return code.owner.operands[0], Encoding(codes, tuple(table.value))
