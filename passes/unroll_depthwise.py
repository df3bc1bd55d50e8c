"""Writes a depthwise convolution out as an elementwise op, with a multiply-add for each tap.

    %y = conv(%x, %w)      one channel in each group

    %y = linalg.generic { %y[window, c] = %x[tap 0 of window, c] * %w[0, c] + %x[tap 1 of window, c] * %w[1, c] + ... }

As a batch of GEMMs it would fill one lane of each vector. This way the channels are the lanes, nothing is copied,
and `fuse`, `tile-rows` and `vectorize` treat it as they do any other elementwise op.
"""

import itertools
from dataclasses import dataclass

from .support.base import Pass, option
from .support.convolution import Convolution, convolutions
from .support.geometry import windows_in
from .support.index import Index, values
from .support.kernels import Read, elementwise
from .support.lookups import computed, flattened, is_below, ravel, read_if, tap_of, unravel
from .support.mlir import before, constant, erase_dead_ops, functions, ir, math, tensor
from .support.scalars import add, element_of, is_integer, multiply, type_of, widen
from .support.shapes import Shapes
from .support.sizes import product

_MOST_TAPS = 128


@dataclass(frozen=True)
class UnrollDepthwise(Pass):
    """Make each convolution with one channel in a group an elementwise op."""

    most: int | None = option(f"the most taps to write out (default {_MOST_TAPS}); a larger kernel becomes GEMMs")

    def run(self, module: ir.Module) -> None:
        for function in filter(convolutions, functions(module)):
            shapes = Shapes(function)
            for op in convolutions(function):
                convolution = Convolution(op, shapes)
                is_depthwise = convolution.groups > 1 and convolution.channels == 1 and not convolution.is_transposed
                if is_depthwise and convolution.taps <= (self.most or _MOST_TAPS):
                    with before(op):
                        convolution.replace_with(_unrolled(convolution, shapes))
            erase_dead_ops(module)


def _unrolled(convolution: Convolution, shapes: Shapes) -> ir.Value:
    slides, width, wide = convolution.slides, convolution.groups * convolution.filters, convolution.accumulator
    batch, *sizes, _ = shapes.of(image := convolution.image())
    flat, windows = _for_each_filter(image, convolution.filters, shapes), windows_in(sizes, slides)
    reads = {"weight": Read(convolution.weights(), [1, 0], convolution.formats[1], wide)}
    weights = elementwise(shapes, (convolution.taps, width), wide, reads, lambda weight: weight)
    extents, counts = ([0, *map(shapes.index, each)] for each in (sizes, windows))

    def body(row: Index, column: Index) -> ir.Value:
        number, *window = unravel(row, counts)
        axes = []
        for slide, index, size in zip(slides, window, extents[1:], strict=True):
            places = [tap_of(slide, index, tap) for tap in range(slide.taps)]
            axes.append([(at, [is_below(at, size)] if slide.may_leave(tap) else []) for tap, at in enumerate(places)])
        total, zero = None, constant(element_of(flat), 0)
        for tap, pixel in enumerate(itertools.product(*axes)):
            position, conditions = zip(*pixel, strict=True)
            item = read_if(
                [*itertools.chain(*conditions)], flat, ravel([number, *position], extents) * width, column, zero
            )
            item, weight = (
                widen(item, convolution.formats[0], type_of(wide)),
                tensor.extract(weights, values([tap, column])),
            )
            total = _multiply_add(item, weight, total)
        return total

    return computed(shapes, (batch * product(windows), width), type_of(wide), body)


def _multiply_add(a: ir.Value, b: ir.Value, total: ir.Value | None) -> ir.Value:
    if total is None:
        return multiply(a, b)
    return add(total, multiply(a, b)) if is_integer(total) else math.fma(a, b, total)


def _for_each_filter(image: ir.Value, filters: int, shapes: Shapes) -> ir.Value:
    """Flat, with each channel as many times as it has filters."""
    (*pixels, channels), flat = shapes.of(image), flattened(shapes, image)
    if filters == 1:
        return flat

    def body(row: Index, column: Index) -> ir.Value:
        return tensor.extract(flat, [(row * shapes.index(channels) + column // filters).value])

    return flattened(shapes, computed(shapes, (product(pixels), channels * filters), element_of(image), body))
