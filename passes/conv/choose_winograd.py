"""Gives a 3x3 convolution on many channels the form of `core/winograd.py`.

    %y = conv(%x, %w : tensor<64x3x3x32xf32>)

    %u    = linalg.generic { sums and differences of %w's taps } -> tensor<64x512xf32>
    %rows = linalg.generic {gemmc.windows = {winograd, ...}} ins(%x) -> tensor<?x512xf32>
    %y    = linalg.generic (m, n, k) ins(%rows, %u)

It is only for constant weights, and for f32, since narrower floats would round the sums of pixels. Integers wait for
`winograd-on-codes`.
"""

from ..core import winograd
from ..core.sizes import product
from ..ir.base import Pass, erase_dead_ops
from ..ir.combinations import combined, picked
from ..ir.index import Index
from ..ir.lookups import computed, flattened, ravel, unravel
from ..ir.mlir import before, functions, ir, tensor
from ..ir.ordering import constant_values
from ..ir.scalars import type_of, widen
from ..ir.shapes import Shapes
from ..ir.windows import Windows
from ..machine import blocking
from ..machine.formats import FORMATS, Format
from ..quantize.quantized import recognize
from ..quantize.quantized_windows import recognize_image
from .convolution import Convolution, convolutions, read_convolution
from .gather_windows import multiply_rows


class ChooseWinograd(Pass):
    """Rewrite each wide 3x3 convolution of f32 in Winograd's form."""

    def run(self, module: ir.Module) -> None:
        for function in filter(convolutions, functions(module)):
            shapes, constants = Shapes(function), constant_values(function)
            for op in convolutions(function):
                convolution = read_convolution(op, shapes)
                if convolution.kernel in constants and _gains(convolution):
                    with before(op), op.location:
                        _rewrite(convolution, shapes)
            erase_dead_ops(module)


def _gains(convolution: Convolution) -> bool:
    kinds = {each.name for each in convolution.formats} | {convolution.accumulator}
    is_plain = winograd.takes(convolution.slides)
    if not is_plain or convolution.is_transposed or convolution.groups > 1 or kinds != {"f32"}:
        return False
    pixels = product(convolution.shapes.of(convolution.op.result))
    most = pixels // convolution.filters if isinstance(pixels, int) else None
    return blocking.gains_by_winograd(most, convolution.channels, convolution.filters)


def _rewrite(convolution: Convolution, shapes: Shapes) -> None:
    image, weights = convolution.image(), convolution.weights()
    if recognize(weights, 1, shapes) or recognize_image(image, shapes):  # codes stay codes
        return
    rows = Windows(image, tuple(convolution.slides), 1, False, is_winograd=True).whole(shapes)
    sums = sums_of_taps(weights, FORMATS["f32"], convolution.channels, shapes)
    convolution.replace_with(multiply_rows(convolution, rows, sums))


def sums_of_taps(weights: ir.Value, format: Format, channels: int, shapes: Shapes) -> ir.Value:
    factors, wide = (winograd.OF_WHOLE_TAPS, "s16") if format.is_integer else (winograd.OF_TAPS, "f32")
    flat, filters = flattened(shapes, weights), weights.type.shape[0]

    def body(row: Index, channel: Index) -> ir.Value:
        filter, *which = unravel(row, [filters, winograd.SIDE, winograd.SIDE])
        places = ([ravel([filter, y, x, channel], [filters, 3, 3, channels]) for x in range(3)] for y in range(3))
        taps = [[widen(tensor.extract(flat, [at.value]), format, type_of(wide)) for at in line] for line in places]
        return picked(combined(factors, taps), *which)

    sums = computed(shapes, (filters * winograd.PRODUCTS, channels), type_of(wide), body)
    return shapes.reshape(sums, (filters, winograd.PRODUCTS * channels))
