"""Finds the constants that `@layer_prepare` only rearranges, and how."""

import math

from ..passes.ir.mlir import func, ir, linalg, terminator
from ..passes.ir.packed import flipped_bits, packing_of
from ..passes.ir.reshapes import behind_reshapes
from ..passes.ir.structured import axes_of, indexing_maps, is_copy, results_of
from ..runtime.unpacking import Expression, Move, Unpacking
from ..weights.placed import Packing

_OPERATORS = {
    ir.AffineAddExpr: "add",
    ir.AffineMulExpr: "mul",
    ir.AffineModExpr: "mod",
    ir.AffineFloorDivExpr: "floordiv",
}


def unpackings_of(prepare: func.FuncOp) -> dict[int, Unpacking]:
    """Returns how to read back each constant that `prepare` only rearranges, by the constant's position."""
    traced = enumerate(map(trace, terminator(prepare).operands))
    return {source: Unpacking(at, packing, moves) for at, (source, packing, moves) in traced if source is not None}


def trace(result: ir.Value) -> tuple[int | None, Packing | None, tuple[Move, ...]]:
    """Returns the number of any argument of which `result` is a rearrangement, and the steps of that."""
    packing, value, moves = None, behind_reshapes(result), []
    if (found := packing_of(result)) and found.encoding.codes.is_code:
        packing, value = Packing(found.shape, found.encoding, found.is_flipped), found.source
        rows, k = math.prod(found.shape[:-1]), found.shape[-1]
        if (given := math.prod(value.type.shape) // rows) != k:
            moves.append(Move((rows, given), (rows, k), (("loop", 0), ("loop", 1))))
    while move := _move_of(value.owner):
        moves.append(move)
        value = behind_reshapes(value.owner.inputs[0])
    return value.arg_number if isinstance(value.owner, ir.Block) else None, packing, tuple(moves)


def _move_of(op: ir.OpView) -> Move | None:
    if not isinstance(op, linalg.GenericOp) or len(op.operands) != 2 or len(op.inputs) != 1:
        return None
    (source, result), (source_map, result_map), flipped = op.operands, indexing_maps(op), flipped_bits(op)
    if not source_map.is_permutation or not source_map.n_dims or not (is_copy(op) or flipped):
        return None
    place = tuple(_expression(each, axes_of(source_map)) for each in results_of(result_map))
    return Move(tuple(source.type.shape), tuple(result.type.shape), place, flipped)


def _expression(index: ir.AffineExpr, axes: list[int | None]) -> Expression:
    if isinstance(index, ir.AffineDimExpr):
        return "loop", axes.index(index.position)
    if isinstance(index, ir.AffineConstantExpr):
        return "constant", index.value
    left, right = (_expression(side.maybe_downcast(), axes) for side in (index.lhs, index.rhs))
    return _OPERATORS[type(index)], left, right
