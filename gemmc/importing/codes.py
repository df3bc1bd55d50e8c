"""Values that a model quantizes more than once. ONNX's quantizer does that again after each op that only moves them."""

from typing import NamedTuple

from .. import ops
from ..graph.values import Value
from .contents import number_in

_LEAST_SCALE, _MOST_SCALE = 2.0**-100, 2.0**100  # between which a code survives being dequantized
_MOVES = "reshape", "transpose", "channels_first", "slice"


class Grid(NamedTuple):
    """The numbers that the integer codes of a whole tensor stand for. One of them is 0."""

    scale: float
    zero_point: int
    dtype: str

    def rounded(self, x: Value) -> Value:
        return ops.dequantize(once(ops.quantize(x, *self)), self.scale, self.zero_point)


def once(codes: Value) -> Value:
    """Moves the codes that were there before, if `codes` are only those, dequantized, moved and quantized alike."""
    outer, moves = _behind_moves(codes)
    if outer._op != "quantize":
        return codes
    inner, earlier = _behind_moves(outer._operands[0])
    if inner._op != "dequantize" or not _shared_grid(inner, outer):
        return codes
    moved = inner._operands[0]
    for move in *earlier, *moves:
        moved = Value(move.shape, codes.dtype, move._op, (moved,), move._parameters)
    return moved


def _behind_moves(x: Value) -> tuple[Value, list[Value]]:
    """Returns what x was moved from, and the moves, first to last."""
    moves: list[Value] = []
    while x._op in _MOVES:
        moves.insert(0, x)
        [x] = x._operands
    return x, moves


def before_rounding(x: Value) -> tuple[Value, Grid] | None:
    """If x is a value that was quantized and dequantized alike, returns that value and its grid."""
    if x._op != "dequantize" or (codes := x._operands[0])._op != "quantize" or not (grid := _shared_grid(x, codes)):
        return None
    return codes._operands[0], grid


def _shared_grid(dequantize: Value, quantize: Value) -> Grid | None:
    numbers, others = ([*map(number_in, each._operands[1:]), 0][:2] for each in (dequantize, quantize))
    (scale, zero_point), dtype = numbers, quantize.dtype
    if numbers != others or None in numbers or not dequantize._operands[0].dtype == dtype in ("u8", "s8"):
        return None
    return Grid(scale, zero_point, dtype) if _LEAST_SCALE < scale < _MOST_SCALE else None
