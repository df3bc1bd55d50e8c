"""A product of a few rows with the rows of a matrix that is read only once, and so is not worth packing.

    linalg.generic {gemmc.dots = 4} ins(%queries, %keys) outs(%scores) { sum + query * key }

The number says that the rows come in runs of so many, or that their count is static and at least that. The result's
rows have room for a whole number of vectors.
"""

from .attributes import to_attribute
from .buffers import subview
from .index import Span, dim
from .mlir import ir
from .scalars import add, convert, multiply
from .structured import generic, projection, zeros

DOTS = "gemmc.dots"


def emit_dots(rows: ir.Value, matrix: ir.Value, sums: ir.Value, run: int) -> None:
    def body(a: ir.Value, b: ir.Value, total: ir.Value) -> list[ir.Value]:
        return [add(total, multiply(a, convert(b, total.type)))]

    start = zeros(subview(sums, [None, Span.whole(dim(matrix, 0))]))
    maps = [projection(3, axes) for axes in ([0, 2], [1, 2], [0, 1])]
    generic([rows, matrix], [start], maps, body, [2]).attributes[DOTS] = to_attribute(run)
