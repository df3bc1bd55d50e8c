"""Values that a model quantizes more than once. ONNX's quantizer does that again after each op that only moves them."""

from typing import NamedTuple

from .. import ops
from ..graph.values import Value
from ..ops import views
from .contents import number_in

_LEAST_SCALE, _MOST_SCALE = 2.0**-100, 2.0**100  # between which a code survives being dequantized


class Grid(NamedTuple):
    """The numbers that the integer codes of a whole tensor stand for. One of them is 0."""

    scale: float
    zero_point: int
    dtype: str

    def rounded(self, x: Value) -> Value:
        return ops.dequantize(once(ops.quantize(x, *self)), self.scale, self.zero_point)


def once(codes: Value) -> Value:
    """Returns the codes that were there before, if `codes` are only those, dequantized and quantized alike."""
    is_turned = codes._op == "channels_first"
    outer = codes._operands[0] if is_turned else codes
    if outer._op != "quantize" or (inner := outer._operands[0])._op != "dequantize" or not _shared_grid(inner, outer):
        return codes
    return views.channels_first(inner._operands[0]) if is_turned else inner._operands[0]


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
