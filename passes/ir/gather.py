"""The one op whose reads depend on data: it puts the columns of a matrix in another order.

    linalg.generic ins(%x, %order) { tensor.extract %x[linalg.index 0, minui(order, K - 1)] }

`%x` is an operand as well as captured, which ties its shape to the loops. With the clamp, no order can lead outside it.
"""

from .mlir import arith, body_of, constant, ir, linalg, tensor, terminator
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
