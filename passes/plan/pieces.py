"""Has the kernel that makes a piece of a concatenation write it straight to its place."""

from functools import cmp_to_key
from typing import Any

from ..core.sizes import Size
from ..dialect.ops import GemmOp
from ..ir.attributes import integers
from ..ir.mlir import (
    DYNAMIC,
    before,
    func,
    ir,
    linalg,
    tensor,
    users,
)
from ..ir.ordering import move_up
from ..ir.reshapes import cast_tensor, is_reshape, tensor_type
from ..ir.scalars import element_of
from ..ir.shapes import Shapes


def has_empty_destination(result: ir.Value, body: ir.Block) -> bool:
    kernel = result.owner
    is_in_step = isinstance(kernel, linalg.GenericOp | GemmOp) and kernel.operation.block == body
    return is_in_step and isinstance(kernel.outputs[result.result_number].owner, tensor.EmptyOp)


def destination_of(result: ir.Value) -> int:
    """Returns the number of the operand that `result` is written into."""
    return len(result.owner.operands) - len(result.owner.results) + result.result_number


def place_of(op: tensor.InsertSliceOp) -> tuple[Any, ...]:
    return op.offsets, op.sizes, op.strides, op.static_offsets, op.static_sizes, op.static_strides


def write_pieces_in_place(function: func.FuncOp) -> None:
    inserts = [op for op in function.entry_block.operations if isinstance(op, tensor.InsertSliceOp)]
    firsts = [op for op in inserts if isinstance(op.dest.owner, tensor.EmptyOp) and len(users(op.dest)) == 1]
    shapes = Shapes(function) if firsts else None
    for first in firsts:
        assert shapes is not None
        chain = [first]
        while (
            len(readers := users(chain[-1].result)) == 1
            and isinstance(readers[0], tensor.InsertSliceOp)
            and readers[0].dest == chain[-1].result
            and readers[0].operation.block == function.entry_block
        ):
            chain.append(readers[0])
        if _lie_side_by_side(chain, shapes):
            _compute_in_place(chain, shapes)


def _lie_side_by_side(chain: list[tensor.InsertSliceOp], shapes: Shapes) -> bool:
    """Whether each takes the next columns of a matrix, so that their order does not matter."""
    start: Size = 0
    for op in chain:
        if op.source.type.rank != 2 or op.dest.type.rank != 2 or integers(op.static_strides) != [1, 1]:
            return False
        (top, left), (rows, width) = integers(op.static_offsets), shapes.of(op.source)
        if top or rows != shapes.of(op.dest)[0] or start != (shapes.known(op.offsets[0]) if left == DYNAMIC else left):
            return False
        start += width
    return True


def _compute_in_place(chain: list[tensor.InsertSliceOp], shapes: Shapes) -> None:
    def computed(insert: tensor.InsertSliceOp) -> ir.Value | None:
        value = insert.source
        while len(users(value)) == 1 and is_reshape(value.owner):
            value = value.owner.operands[0]
        if len(users(value)) != 1 or not has_empty_destination(value, insert.operation.block) or value.type.rank != 2:
            return None
        rows, width = shapes.of(insert.source)
        return value if (width != 1 if rows == 1 else shapes.of(value) == (rows, width)) else None

    # A kernel can write to only one slice of a tensor.
    by_kernel = {value.owner: (op, value) for op in chain if (value := computed(op)) is not None}
    whole, last = chain[0].dest, chain[-1]
    uses = [(use.owner, use.operand_number) for use in last.result.uses]
    for kernel in sorted(by_kernel, key=cmp_to_key(_by_place)):
        op, value = by_kernel[kernel]
        for each in (whole, *op.offsets, *op.sizes):
            move_up(each, kernel)
        rows, width = shapes.of(op.source)
        shape = (width,) if rows == 1 else (rows, width)  # upstream would lose the stride as it merged a single row
        with before(kernel):
            part = shapes.record(
                tensor.extract_slice(tensor_type(shape, element_of(value)), whole, *place_of(op)), shape
            )
            kernel.operands[destination_of(value)] = cast_tensor(shapes.reshape(part, shapes.of(value)), value.type)
        with ir.InsertionPoint.after(kernel):
            source = shapes.reshape(value, shape)
            whole = tensor.InsertSliceOp(source, whole, *place_of(op)).result
    with before(last):
        for op in (op for op in chain if all(op != each for each, _ in by_kernel.values())):
            whole = tensor.InsertSliceOp(op.source, whole, *place_of(op)).result
    shapes.record(whole, shapes.of(last.result))
    for user, position in uses:
        user.operands[position] = whole
    for op in reversed(chain):
        op.erase()


def _by_place(one: ir.OpView, other: ir.OpView) -> int:
    return -1 if one.is_before_in_block(other) else 1
