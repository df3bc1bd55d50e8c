"""Finds the constants that `@layer_prepare` only rearranges, and how."""

from ..passes.ir.attributes import is_marked, read_attribute
from ..passes.ir.mlir import arith, body_of, func, ir, linalg, terminator
from ..passes.ir.packing import WORDS, codes_behind, layout_of
from ..passes.ir.reshapes import behind_reshapes
from ..passes.ir.scalars import element_of
from ..passes.ir.structured import axes_of, indexing_maps, is_copy, is_elementwise, results_of
from ..passes.machine.encodings import Encoding
from ..passes.machine.formats import format_of_type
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
    packing, value = _packing_of(behind_reshapes(result))
    moves = []
    while move := _move_of(value.owner):
        moves.append(move)
        value = behind_reshapes(value.owner.inputs[0])
    return value.arg_number if isinstance(value.owner, ir.Block) else None, packing, tuple(moves)


def _packing_of(packed: ir.Value) -> tuple[Packing | None, ir.Value]:
    """Recognizes codes that were put into panels or words, or both. Returns how, and the value that they came from."""
    op, layout, source = packed.owner, None, packed
    if is_copy(op) and indexing_maps(op)[0] == ir.AffineMap.get_identity(op.inputs[0].type.rank):
        layout = layout_of(packed, indexing_maps(op)[1])
        source = op.inputs[0] if layout else packed
    *rows, k = source.type.shape or [1]
    if is_marked(words := behind_reshapes(source).owner, WORDS):
        encoding, codes = Encoding.from_fields(read_attribute(words, WORDS)), codes_behind(words)
        rows, k, source = rows if layout else codes.type.shape[:-1], codes.type.shape[-1], codes
        if k % encoding.least_group:
            return None, packed
    elif layout and (format := format_of_type(element_of(packed))) and format.is_code and k % layout.group == 0:
        encoding = Encoding(format, layout=layout)
    else:
        return None, packed
    source = behind_reshapes(source)
    move, top_bit = _move_of(source.owner), 1 << encoding.bits - 1
    is_in_place = move is not None and len(set(indexing_maps(source.owner))) == 1
    is_flipped = bool(move and is_in_place and move.flipped_bits % (2 * top_bit) == top_bit)
    return Packing((*rows, k), Encoding(encoding.codes, layout=encoding.layout), is_flipped), behind_reshapes(
        source.owner.inputs[0]
    ) if is_flipped else source


def _move_of(op: ir.OpView) -> Move | None:
    if not isinstance(op, linalg.GenericOp) or len(op.operands) != 2 or len(op.inputs) != 1:
        return None
    (source, result), (source_map, result_map), flipped = op.operands, indexing_maps(op), _flipped_bits(op)
    if not source_map.is_permutation or not source_map.n_dims or not (is_copy(op) or flipped):
        return None
    place = tuple(_expression(each, axes_of(source_map)) for each in results_of(result_map))
    return Move(tuple(source.type.shape), tuple(result.type.shape), place, flipped)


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
