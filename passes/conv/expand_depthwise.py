"""Makes a depthwise convolution an elementwise op, with a loop over the taps in its body.

    %y = conv(%x, %w)      one channel in each group

    %y = linalg.generic { scf.for %tap, of those that lie in the image { sum += %x[%tap of window, c] * %w[%tap, c] } }

As a batch of GEMMs it would fill one lane of each vector. This way the channels are the lanes, nothing is copied,
and `fuse`, `tile-rows` and `vectorize` treat it as they do any other elementwise op.
A mark on the window's place tells `slide-windows` how neighbours overlap.

A group of 2, 4 or 8 channels goes the same way. Filter f meets the channels f ^ 0, f ^ 1... in turn, so that each step
only swaps lanes.

A quantized image is read as its codes, with its scale moved to the weights.
"""

from ..core.geometry import Slide, windows_in
from ..core.integers import ceildiv
from ..core.sizes import Shape, product
from ..ir.base import Pass, erase_dead_ops
from ..ir.buffers import LINE_BYTES
from ..ir.generics import Read, elementwise
from ..ir.index import Index, loop
from ..ir.lookups import computed, flattened, tap_of, unravel
from ..ir.mlir import arith, before, functions, ir, math, tensor
from ..ir.scalars import add, constant, element_of, is_integer, multiply, subtract, type_of, widen
from ..ir.shapes import Shapes
from ..ir.taps import note_slide
from ..machine.blocking import gains_by_sliding
from ..quantize.quantized import Parameter, Quantized
from ..quantize.quantized_windows import recognize_image
from .convolution import Convolution, convolutions, read_convolution

_WIDEST = 8  # channels in a narrow group
_LINE = LINE_BYTES // 4  # weights, which are as wide as the sums


class ExpandDepthwise(Pass):
    """Make each convolution with one channel in a group, or only a few, an elementwise op."""

    def run(self, module: ir.Module) -> None:
        for function in filter(convolutions, functions(module)):
            shapes = Shapes(function)
            for op in convolutions(function):
                convolution = read_convolution(op, shapes)
                if _is_narrow(convolution):
                    with before(op):
                        _expand(convolution, shapes)
            erase_dead_ops(module)


def _is_narrow(convolution: Convolution) -> bool:
    if convolution.groups == 1 or convolution.is_transposed:
        return False
    return convolution.channels == 1 or convolution.channels == convolution.filters in (2, 4, _WIDEST)


def _expand(convolution: Convolution, shapes: Shapes) -> None:
    found = recognize_image(image := convolution.image(), shapes)
    if convolution.channels == _WIDEST and (convolution.accumulator != "f32" or isinstance(found, Quantized)):
        return  # there a dot product of bytes is the quicker
    source = found if isinstance(found, Quantized) and not found.offset else Quantized(image, convolution.formats[0])
    convolution.replace_with(_expanded(convolution, source, shapes.of(image), shapes))


def _expanded(convolution: Convolution, source: Quantized, shape: Shape, shapes: Shapes) -> ir.Value:
    slides, width, wide = convolution.slides, convolution.groups * convolution.filters, convolution.accumulator
    batch, *sizes, _ = shape
    channels, windows = convolution.channels, windows_in(sizes, slides)
    pixels = _for_each_filter(source.codes, convolution.filters // channels, shapes)
    stride = (ceildiv(width, _LINE) | 1) * _LINE  # so that the weights of a strip fall into all the cache's sets
    weights = _scaled_weights(convolution, source.scale, stride, shapes)
    zero_point = source.zero_point and flattened(shapes, source.zero_point.values)
    extents, counts = (list(map(shapes.index, each)) for each in (sizes, windows))

    def body(row: Index, column: Index) -> ir.Value:
        number, *window = unravel(row, [0, *counts])
        if channels == 1 and gains_by_sliding(slides[-1].taps, slides[-1].stride * width * source.format.bits // 8):
            note_slide(window[-1], slides[-1], sizes[-1], width)
        axes = list(zip(slides, window, extents, map(_taps_inside, slides, window, extents), strict=True))
        centre = None
        if source.zero_point:
            centre = widen(tensor.extract(zero_point, [Index(0).value]), source.zero_point.format, type_of(wide))

        def with_tap(total: ir.Value, pixel: Index, tap: Index) -> ir.Value:
            is_apart = channels == _WIDEST  # so that the next tap need not wait for so long a chain
            sums = constant(total.type, -0.0) if is_apart else total
            for turn in range(channels):
                item = tensor.extract(pixels, [(pixel * width + _partner(column, Index(turn))).value])
                weight = tensor.extract(weights, [((tap * channels + turn) * stride + column).value])
                item = widen(item, source.format, total.type)
                item = item if centre is None else subtract(item, centre)
                sums = add(sums, multiply(item, weight)) if is_integer(sums) else math.fma(item, weight, sums)
            return add(total, sums) if is_apart else sums

        def summed(total: ir.Value, depth: int, pixel: Index, tap: Index) -> ir.Value:
            if depth == len(axes):
                return with_tap(total, pixel, tap)
            slide, position, size, bounds = axes[depth]
            with loop(*bounds, carried=[total]) as taps:
                pixel, tap = pixel * size + tap_of(slide, position, taps.index), tap * slide.taps + taps.index
                taps.carried = [summed(taps.carried[0], depth + 1, pixel, tap)]
            return taps.carried[0]

        return summed(constant(type_of(wide), 0), 0, number, Index(0))

    return computed(shapes, (batch * product(windows), width), type_of(wide), body)


def _scaled_weights(convolution: Convolution, scale: Parameter | None, stride: int, shapes: Shapes) -> ir.Value:
    """Emits the weights times the image's scale, flat: a row of filters, `stride` long, for each tap and turn."""
    channels, wide, flat = convolution.channels, convolution.accumulator, flattened(shapes, convolution.weights())
    shape, width = (depth := convolution.taps * channels, stride), convolution.groups * convolution.filters

    def picked(row: Index, column: Index) -> ir.Value:
        return tensor.extract(flat, [(column % width * depth + _partner(row, column % channels)).value])

    def body(weight: ir.Value, scale: ir.Value | None) -> ir.Value:
        return weight if scale is None else multiply(weight, scale)

    weight = Read(computed(shapes, shape, element_of(flat), picked), [0, 1], convolution.formats[1], wide)
    reads = {"weight": weight, "scale": scale and Read(scale.values, [None, None], scale.format, wide)}
    return flattened(shapes, elementwise(shapes, shape, wide, reads, body))


def _partner(column: Index, turn: Index) -> Index:
    return column if turn.static == 0 else Index(arith.xori(column.value, turn.value))


def _taps_inside(slide: Slide, window: Index, size: Index) -> tuple[Index, Index]:
    """Returns the first tap that lies in the image, and the first that lies past it."""

    def first_from(place: Index) -> Index:
        return (place - place.min(window * slide.stride)).ceildiv(slide.dilation).min(slide.taps)

    start = first_from(Index(slide.before)) if slide.before else Index(0)
    return start, first_from(size + slide.before) if slide.after > 0 else Index(slide.taps)


def _for_each_filter(image: ir.Value, filters: int, shapes: Shapes) -> ir.Value:
    """Flattens the image, and repeats each channel once for each of its filters."""
    (*pixels, channels), flat = shapes.of(image), flattened(shapes, image)
    if filters == 1:
        return flat

    def body(row: Index, column: Index) -> ir.Value:
        return tensor.extract(flat, [(row * shapes.index(channels) + column // filters).value])

    return flattened(shapes, computed(shapes, (product(pixels), channels * filters), element_of(image), body))
