"""The two reads that depend on data. One puts the columns of a matrix in another order:

    linalg.generic ins(%x, %order) { tensor.extract %x[linalg.index 0, minui(order, K - 1)] }

`%x` is an operand as well as captured, which ties its shape to the loops. With the clamp, no order can lead outside it.
The other looks a code up in a literal table that has a number for every code:

    tensor.extract %table[arith.index_castui(arith.trunci %code : i8 to i4)]
"""

from ..machine.encodings import Encoding
from ..machine.formats import format_of_type
from .attributes import to_attribute
from .mlir import arith, body_of, ir, linalg, tensor, terminator
from .scalars import constant, is_sub_byte, type_of
from .structured import generic, indexing_maps, projection


def _maps() -> list[ir.AffineMap]:
    return [projection(2, axes) for axes in ([0, 1], [1], [0, 1])]


def gather_columns(matrix: ir.Value, order: ir.Value, destination: ir.Value) -> ir.Value:
    def body(_: ir.Value, column: ir.Value, __: ir.Value) -> list[ir.Value]:
        within = arith.minui(column, constant(column.type, matrix.type.shape[1] - 1))
        return [tensor.extract(matrix, [linalg.IndexOp(0).result, arith.index_cast(ir.IndexType.get(), within)])]

    return generic([matrix, order], [destination], _maps(), body).result


def is_gather(op: object) -> bool:
    if not isinstance(op, linalg.GenericOp) or len(op.results) != 1:
        return False
    read = terminator(op).operands[0].owner
    return isinstance(read, tensor.ExtractOp) and len(read.indices) == 2


def stays_in_bounds(gather: linalg.GenericOp) -> bool:
    """Whether it is exactly as `gather_columns` writes it."""
    match [op for op in body_of(gather).operations if not isinstance(op, arith.ConstantOp | linalg.YieldOp)]:
        case [arith.MinUIOp() as clamp, linalg.IndexOp() as row, arith.IndexCastOp() as column, read]:
            last, shape = clamp.rhs.owner, read.tensor.type.shape
            return (
                indexing_maps(gather) == _maps()
                and list(read.operands) == [gather.operands[0], row.result, column.result]
                and (row.dim.value, column.operands[0], str(clamp.result.type)) == (0, clamp.result, "i32")
                and clamp.lhs == body_of(gather).arguments[1]
                and isinstance(last, arith.ConstantOp)
                and 0 <= last.value.value < shape[1]
            )
    return False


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
    if not (codes and is_sub_byte(code) and is_literal and len(table.value) == 1 << codes.bits):
        return None
    return code.owner.operands[0], Encoding(codes, tuple(table.value))
