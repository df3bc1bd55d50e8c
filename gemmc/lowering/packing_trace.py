"""Finds the constants that `@layer_prepare` only rearranges, and how."""

from ..passes.ir.attributes import read_attribute
from ..passes.ir.mlir import arith, body_of, func, ir, linalg, terminator
from ..passes.ir.packing import SHIFTS
from ..passes.ir.reshapes import behind_reshapes
from ..passes.ir.structured import axes_of, indexing_maps, is_copy, is_elementwise, results_of
from ..runtime.unpacking import Expression, Move, Unpacking

_OPERATORS = {
    ir.AffineAddExpr: "add",
    ir.AffineMulExpr: "mul",
    ir.AffineModExpr: "mod",
    ir.AffineFloorDivExpr: "floordiv",
}


def unpackings_of(prepare: func.FuncOp) -> dict[int, Unpacking]:
    """Returns how to read back each constant that `prepare` only rearranges, by the constant's position."""
    found = {}
    for position, result in enumerate(terminator(prepare).operands):
        value, moves = behind_reshapes(result), []
        while move := _move_of(value.owner):
            moves.append(move)
            value = behind_reshapes(value.owner.inputs[0])
        if isinstance(value.owner, ir.Block):
            found[value.arg_number] = Unpacking(position, tuple(moves))
    return found


def _move_of(op: ir.OpView) -> Move | None:
    if not isinstance(op, linalg.GenericOp) or len(op.operands) != 2 or len(op.inputs) != 1:
        return None
    (source, result), (source_map, result_map) = op.operands, indexing_maps(op)
    shifts, flipped = read_attribute(op, SHIFTS, ()), _flipped_bits(op)
    if not source_map.is_permutation or not source_map.n_dims or not (is_copy(op) or flipped or shifts):
        return None
    place = tuple(_expression(each, axes_of(source_map)) for each in results_of(result_map))
    return Move(tuple(source.type.shape), tuple(result.type.shape), place, flipped, shifts)


def _flipped_bits(op: linalg.GenericOp) -> int:
    flip = terminator(op).operands[0].owner
    if not is_elementwise(op) or not isinstance(flip, arith.XOrIOp) or flip.lhs != body_of(op).arguments[0]:
        return 0
    return (
        flip.rhs.owner.value.value % (1 << flip.rhs.type.width) if isinstance(flip.rhs.owner, arith.ConstantOp) else 0
    )


def _expression(index: ir.AffineExpr, axes: list[int | None]) -> Expression:
    if isinstance(index, ir.AffineDimExpr):
        return "loop", axes.index(index.position)
    if isinstance(index, ir.AffineConstantExpr):
        return "constant", index.value
    left, right = (_expression(side.maybe_downcast(), axes) for side in (index.lhs, index.rhs))
    return _OPERATORS[type(index)], left, right
