"""Turns a transposed convolution into plain ones, which do no work on the zeros between its inputs.

    %y = conv_transpose(%x, %w)      3 taps, stride 2

    %even = conv(%x, %w[2, 0])
    %odd  = conv(%x, %w[1])
    %y    = linalg.generic { %y[o] is %even[o / 2] or %odd[o / 2] }

Only every stride-th tap reaches any one output, so the taps fall into phases. Phases with as many taps read the
same windows, and are one convolution with more filters. So there are at most two along each axis, whatever the stride.
The op that interleaves them is elementwise, and `fuse` gives it the bias and the activation.
"""

import itertools
import math
from typing import NamedTuple

from ..core.geometry import Slide
from ..core.sizes import product
from ..ir.base import Pass, erase_dead_ops
from ..ir.generics import Read
from ..ir.index import Index
from ..ir.lookups import computed, flattened, is_below, less, ravel, read_if, unravel
from ..ir.mlir import before, functions, ir, tensor
from ..ir.scalars import constant, element_of, type_of
from ..ir.shapes import Shapes
from ..quantize.quantized import Parameter, Quantized, dequantized, recognize
from .convolution import Convolution, convolutions, convolve, read_convolution


class SplitTransposed(Pass):
    """Rewrite each transposed convolution as plain ones, and an op that interleaves their results."""

    def run(self, module: ir.Module) -> None:
        for function in filter(convolutions, functions(module)):
            shapes = Shapes(function)
            for op in convolutions(function):
                if (convolution := read_convolution(op, shapes)).is_transposed:
                    with before(convolution.last), op.location:
                        _split(convolution, shapes)
            erase_dead_ops(module)


class _Phases(NamedTuple):
    """`number` phases along one axis. Phase p has the taps `first + p + j * period`, for j below `taps`."""

    first: int
    number: int
    taps: int
    period: int
    dilation: int  # of the plain convolution

    @property
    def slide(self) -> Slide:
        reach = (self.taps - 1) * self.dilation
        return Slide(self.taps, 1, self.dilation, reach, reach)


def _phases_of(slide: Slide) -> list[_Phases]:
    common = math.gcd(slide.stride, slide.dilation)
    period = slide.stride // common
    taps, longer = divmod(slide.taps, period)
    kinds = (0, longer, taps + 1), (longer, period - longer, taps)
    return [_Phases(*kind, period, slide.dilation // common) for kind in kinds if all(kind[1:])]


def _split(convolution: Convolution, shapes: Shapes) -> None:
    image, weights, slides = convolution.image(), convolution.weights(), convolution.slides
    parts = {}
    for phases in itertools.product(*map(_phases_of, slides)):
        own, plain = _weights_of(phases, weights, convolution), [each.slide for each in phases]
        parts[phases] = convolve(shapes, image, own, plain, convolution.formats, convolution.accumulator)
    batch, *sizes, _ = shapes.of(image)
    covered = [slide.covered(size) for slide, size in zip(slides, sizes, strict=True)]
    extents = [0, *map(shapes.index, covered)]
    flat = {key: (flattened(shapes, sums), list(map(shapes.index, shapes.of(sums)))) for key, sums in parts.items()}
    element, filters = type_of(convolution.accumulator), convolution.filters

    def body(row: Index, column: Index) -> ir.Value:
        number, *position = unravel(row, extents)
        firsts, windows, reached = zip(*map(_source_of, slides, position), strict=True)
        item = constant(element, 0)
        for phases, (sums, sizes) in flat.items():
            which, counts = [less(tap, each.first) for tap, each in zip(firsts, phases, strict=True)], _counts(phases)
            conditions = [*itertools.chain(*reached), *map(is_below, (*which, *windows), (*counts, *sizes[1:-1]))]
            start = ravel([number, *windows, ravel(which, counts) * filters], sizes)
            group, own = unravel(column, [0, filters]) if convolution.groups > 1 else (Index(0), column)
            item = read_if(conditions, sums, start, group * (math.prod(counts) * filters) + own, item)
        return item

    convolution.replace_with(computed(shapes, (batch * product(covered), convolution.groups * filters), element, body))


def _counts(phases: tuple[_Phases, ...]) -> list[int]:
    return [each.number for each in phases]


def _source_of(slide: Slide, output: Index) -> tuple[Index, Index, list[ir.Value]]:
    """Returns the first tap that reaches an output, the window that sums it, and whether any tap can."""
    common, position = math.gcd(slide.stride, slide.dilation), output + slide.before
    period = slide.stride // common
    tap = position // common % period * pow(slide.dilation // common, -1, period) % period
    reached = [is_below(position % common, 1)] if common > 1 else []
    return tap, less(position, tap * slide.dilation) // slide.stride, reached


def _weights_of(phases: tuple[_Phases, ...], weights: ir.Value, convolution: Convolution) -> ir.Value:
    """Picks the phases' weights, as `[groups, phases * filters, taps..., channels]`. Codes may stay codes."""
    shapes, groups, filters = convolution.shapes, convolution.groups, convolution.filters
    counts, taps, channels = _counts(phases), [each.taps for each in phases], convolution.channels
    found = recognize(weights, 1, shapes)
    quantized = found if isinstance(found, Quantized) and found.scale and not found.groups else None
    source, extents = flattened(shapes, quantized.codes if quantized else weights), [groups, *counts, filters, *taps]

    def body(row: Index, channel: Index) -> ir.Value:
        group, *rest = unravel(row, extents)
        which, filter, steps = rest[: len(phases)], rest[len(phases)], rest[len(phases) + 1 :]
        by_axis = zip(phases, which, steps, strict=True)
        flipped = (less(each.taps - 1, j) * each.period + p + each.first for each, p, j in by_axis)
        whole = [groups, filters, *(slide.taps for slide in convolution.slides), channels]
        return tensor.extract(source, [ravel([group, filter, *flipped, channel], whole).value])

    picked = computed(shapes, (math.prod(extents), channels), element_of(source), body)
    if quantized:
        shape, exact = (groups, math.prod(counts), filters, math.prod(taps) * channels), quantized.exact_format

        def read(parameter: Parameter | None, to: str = "f32") -> Read | None:
            if parameter and parameter.for_each_row:
                return Read(shapes.reshape(parameter.values, (groups, filters)), [0, 2], parameter.format, to)
            return parameter and Read(parameter.values, [None, None], parameter.format, to)

        scale, zero_point = read(quantized.scale), read(quantized.zero_point, exact)
        reads = {"scale": scale, "zero_point": zero_point, "offset": read(quantized.offset)}
        picked = dequantized(shapes, shapes.reshape(picked, shape), quantized.encoding, reads)
    return shapes.reshape(picked, (groups, math.prod(counts) * filters, *taps, channels))
