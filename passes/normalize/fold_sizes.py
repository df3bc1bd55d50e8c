"""Replaces an exporter's arithmetic on sizes by the sizes that it comes to.

    %n = arith.index_cast %dim : index to i64
    %negative = arith.cmpi slt, %n, %zero
    cf.assert (%n == %m), "sizes differ"             ->      %flat = tensor.collapse_shape %x
    %flat = tensor.reshape %x(select %negative, ...)

`infer-signature` has made each assertion that compares two sizes a condition of the call. Any other one stays.
A broadcast that an exporter wrote as a read at `select(size == 1, 0, i)` becomes an indexing map again.
"""

from ..core.sizes import Shape
from ..ir.base import Pass, erase_dead_ops
from ..ir.index import Index
from ..ir.mlir import arith, before, body_of, functions, ir, linalg, name_of, replace, tensor
from ..ir.ordering import operations_of
from ..ir.reshapes import cast_tensor, is_reshape
from ..ir.scalars import constant
from ..ir.shapes import Shapes
from ..ir.size_values import SIZE_OPS
from ..ir.structured import indexing_maps, projection, with_inputs

_PLAIN = {"arith.addi", "arith.subi", "arith.muli", "arith.divui"}  # as a graph's sizes are computed already


class FoldSizes(Pass):
    """Compute each size from the arguments' own, and drop the assertions that a call checks."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            operations = operations_of(function)
            if any(map(_needs_folding, operations)):
                shapes = Shapes(function)
                for op in operations:
                    if isinstance(op, linalg.GenericOp):
                        _read_by_maps(op, shapes)
                    elif name_of(op) == "cf.assert" and shapes.known(op.operands[0]) == 1:
                        op.erase()
                for op in operations_of(function):
                    with before(op):
                        _fold(op, shapes)
                erase_dead_ops(module)


def _needs_folding(op: ir.OpView) -> bool:
    if isinstance(op, tensor.DimOp):
        return not isinstance(op.source.owner, ir.Block)
    return (name := name_of(op)) == "cf.assert" or (name in SIZE_OPS and name not in _PLAIN)


def _fold(op: ir.OpView, shapes: Shapes) -> None:
    if is_reshape(op):
        shape = shapes.of(op.result)
        op.result.replace_all_uses_with(
            shapes.record(cast_tensor(shapes.reshape(op.operands[0], shape), op.result.type), shape)
        )
    elif (
        len(op.results) == 1 and not isinstance(op, arith.ConstantOp) and (size := shapes.known(op.result)) is not None
    ):
        type = op.result.type
        value = constant(type, size) if isinstance(size, int) else shapes.index(size).value
        op.result.replace_all_uses_with(value if value.type == type else arith.index_cast(type, value))


def _read_by_maps(op: linalg.GenericOp, shapes: Shapes) -> None:
    reads = [inner for inner in body_of(op).operations if isinstance(inner, tensor.ExtractOp)]
    found = {read: map for read in reads if (map := _map_of(read, shapes.loops(op), shapes)) is not None}
    if not found:
        return
    inputs = [*zip(op.inputs, indexing_maps(op), strict=False), *((read.tensor, map) for read, map in found.items())]
    new = with_inputs(op, inputs, lambda *elements: elements[: len(op.inputs)])
    copies = [inner for inner in body_of(new).operations if isinstance(inner, tensor.ExtractOp)]
    elements = iter(list(body_of(new).arguments)[len(op.inputs) :])
    for read, copy in zip(reads, copies, strict=True):
        if read in found:
            replace(copy, [next(elements)])
    shapes.replace(op, new.results)


def _map_of(read: tensor.ExtractOp, loops: Shape, shapes: Shapes) -> ir.AffineMap | None:
    axes: list[int | None] = []
    for index, size in zip(read.indices, shapes.of(read.tensor), strict=True):
        if isinstance(choice := index.owner, arith.SelectOp) and Index(choice.true_value).static == 0:
            test = choice.condition.owner
            is_equality = isinstance(test, arith.CmpIOp) and test.predicate.value == arith.CmpIPredicate.eq
            if is_equality and list(map(shapes.known, test.operands)) == [size, 1]:
                index = choice.false_value
        if isinstance(index.owner, linalg.IndexOp) and loops[index.owner.dim.value] == size:
            axes.append(index.owner.dim.value)
        elif size == 1 and Index(index).static == 0:
            axes.append(None)
        else:
            return None
    return projection(len(loops), axes)
