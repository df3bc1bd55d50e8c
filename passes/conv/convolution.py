"""A convolution in linalg, in any layout, and the one layout that the passes turn it to.

    %padded = tensor.pad %image                       optional
    linalg.generic ins(%padded[b, o * stride + t * dilation, g, c], %weights[g, f, t, c]) outs(%sums[b, o, g, f])

A transposed one is the same with the image and the sums exchanged:

    linalg.generic ins(%image[b, o, g, c], %weights[g, f, t, c]) outs(%sums[b, o * stride + t * dilation, g, f])
    tensor.extract_slice %sums                        optional
"""

import itertools
import math
from collections.abc import Sequence

from ..core.geometry import Slide, windows_in
from ..core.sizes import Shape, Size, derived, difference, product
from ..ir import structured
from ..ir.attributes import integers, is_marked
from ..ir.index import Index, Span
from ..ir.mlir import ir, refuse, refusing, replace, tensor, terminator, users
from ..ir.ordering import operations_of
from ..ir.reshapes import cast_tensor, tensor_type
from ..ir.scalars import constant, element_of, literal_of, type_of
from ..ir.shapes import Shapes
from ..ir.structured import Axis, Sliding, axes_of, extract, indexing_maps, projection, results_of, sliding, zeros
from ..ir.sums import accumulator_of, add_and_round, contract, factor_formats, is_zero, why_no_product
from ..machine.formats import Format

Labels = list[int | None]  # the loop that walks each axis; for a sliding one, the loop that is not the tap


def is_convolution(op: ir.OpView) -> bool:
    maps = indexing_maps(op) if structured.is_structured(op) else []
    slides = any(sliding(each) for map in maps if not map.is_projected_permutation for each in results_of(map))
    return slides and not is_marked(op, structured.UNTUNED) and why_no_product(op) is None


class _OddForm(Exception):
    """Says why a product over sliding windows is none that `Convolution` can read."""


def why_no_convolution(op: ir.OpView, shapes: Shapes) -> str | None:
    """Reads an op that looks like one, and so tells `shapes` what its geometry implies."""
    try:
        Convolution(op, shapes)
    except _OddForm as reason:
        return str(reason)
    return None


def convolutions(root: ir.OpView) -> list[ir.OpView]:
    return list(filter(is_convolution, operations_of(root)))


def read_convolution(op: ir.OpView, shapes: Shapes) -> "Convolution":
    try:
        return Convolution(op, shapes)
    except _OddForm as reason:
        raise refuse(op, f"is no convolution, since {reason}; run mark-untuned first") from None


def convolve(
    shapes: Shapes,
    image: ir.Value,
    weights: ir.Value,
    slides: Sequence[Slide],
    formats: Sequence[Format],
    accumulator: str,
    is_transposed: bool = False,
) -> ir.Value:
    """Emits a convolution of `[batch, sizes..., channels]` by `[groups, filters, taps..., channels]`."""
    (batch, *sizes, _), (groups, filters, *_, channels) = shapes.of(image), shapes.of(weights)
    image, count = shapes.reshape(image, (batch, *sizes, groups, channels)), len(slides)
    windows, (g, f, *taps, c) = range(1, count + 1), range(count + 1, 2 * count + 4)
    moving = [Sliding((o, t), (each.stride, each.dilation)) for o, t, each in zip(windows, taps, slides, strict=True)]
    if is_transposed:
        result = tuple(slide.covered(size) for slide, size in zip(slides, sizes, strict=True))
        summed = tuple(derived(n, each.before + max(each.after, 0)) for each, n in zip(slides, result, strict=True))
    else:
        image, result = padded(shapes, image, slides, 1, 0), windows_in(sizes, slides)
        summed = result
    read, written = (windows, moving) if is_transposed else (moving, windows)
    axes: list[list[Axis]] = [[0, *read, g, c], [g, f, *taps, c], [0, *written, g, f]]
    start = zeros(shapes.empty((batch, *summed, groups, filters), type_of(accumulator)))
    sums = contract([image, weights, start], [projection(c + 1, each) for each in axes], formats).result
    shape = (batch, *result, groups, filters)
    if summed != result:
        offsets = 0, *(slide.before for slide in slides), 0, 0
        sums = extract(sums, [Span(Index(at), shapes.index(size)) for at, size in zip(offsets, shape, strict=True)])
    return shapes.reshape(shapes.record(sums, shape), (batch, *result, groups * filters))


def padded(shapes: Shapes, image: ir.Value, slides: Sequence[Slide], first: int, filler: float) -> ir.Value:
    """Pads an image whose spatial axes start at `first`."""
    low, high = [0] * image.type.rank, [0] * image.type.rank
    for axis, slide in enumerate(slides, first):
        low[axis], high[axis] = slide.before, slide.after
    if not any(low + high):
        return image
    shape = tuple(derived(size, a + b) for size, a, b in zip(shapes.of(image), low, high, strict=True))
    op = tensor.PadOp(tensor_type(shape, element_of(image)), image, [], [], low, high)
    with ir.InsertionPoint(op.region.blocks.append(*[ir.IndexType.get()] * len(shape))):
        tensor.YieldOp(constant(element_of(image), filler))
    return shapes.record(op.result, shape)


def _adds_zeros(pad: tensor.PadOp) -> bool:
    """Whether it adds a static number of them to each end."""
    is_zero = literal_of(terminator(pad).operands[0]) == 0
    return is_zero and min((*integers(pad.static_low), *integers(pad.static_high)), default=0) >= 0


class Convolution:
    """A convolution op, read. Reading tells `shapes` what the geometry implies."""

    def __init__(self, op: ir.OpView, shapes: Shapes) -> None:
        self.op, self.last, self.shapes = op, op, shapes
        formats = factor_formats(op)
        assert formats is not None
        moving = [[sliding(result) for result in results_of(map)] for map in indexing_maps(op)]
        self.is_transposed, order = any(moving[2]), (1, 0) if any(moving[1]) else (0, 1)
        self.formats, self.accumulator = [formats[each] for each in order], accumulator_of(op)
        self._image, self._weights, self._start = (op.operands[each] for each in (*order, 2))
        self._labels = [axes_of(indexing_maps(op)[each]) for each in (*order, 2)]
        self._loops = shapes.loops(op)
        with refusing(op):
            self._classify(moving[2 if self.is_transposed else order[0]])
            self.slides = self._cut() if self.is_transposed else self._with_padding()

    def _classify(self, moving: list[Sliding | None]) -> None:
        image, weights, sums = self._labels
        self._axes, self._windows, self._taps, self.slides = [], [], [], list[Slide]()
        for axis, each in enumerate(moving):
            if each:
                (window, stride), (tap, dilation) = sorted(zip(*each, strict=True), key=lambda term: term[0] in weights)
                (sums if self.is_transposed else image)[axis] = window
                self._axes.append(axis)
                self._windows.append(window)
                self._taps.append(tap)
                self.slides.append(Slide(self._count([tap]), stride, dilation))

        def used_by(*wanted: bool) -> list[int]:
            loops = (loop for loop in range(len(self._loops)) if loop not in self._windows)
            return [loop for loop in loops if tuple(loop in labels for labels in self._labels) == wanted]

        self._batch, self._groups = used_by(True, False, True), used_by(True, True, True)
        self._channels, self._filters = used_by(True, True, False), used_by(False, True, True)
        kinds = *self._batch, *self._groups, *self._channels, *self._filters, *self._windows, *self._taps
        shapes = map(self.shapes.of, (self._image, self._weights, self._start))
        axes = zip(itertools.chain(*shapes), itertools.chain(*self._labels), strict=True)
        is_whole = all(size == 1 for size, label in axes if label is None)
        has_windows = all(loop in image and loop in sums and loop not in weights for loop in self._windows)
        has_taps = sorted(self._taps) == used_by(False, True, False)
        if not (is_whole and has_windows and has_taps and sorted(kinds) == list(range(len(self._loops)))):
            raise _OddForm("one of its loops is no batch, window, tap, group, channel or filter of a convolution")
        self.groups, self.filters, self.channels = map(self._count, (self._groups, self._filters, self._channels))

    def _count(self, loops: list[int]) -> int:
        if not isinstance(count := product(self._loops[loop] for loop in loops), int):
            raise _OddForm("its weights have a dynamic shape")
        return count

    def _with_padding(self) -> list[Slide]:
        slides, pad = [], self._image.owner
        low = high = [0] * self._image.type.rank
        if isinstance(pad, tensor.PadOp) and _adds_zeros(pad):
            margins = integers(pad.static_low), integers(pad.static_high)
            if all(axis in self._axes or not any(each) for axis, each in enumerate(zip(*margins, strict=True))):
                self._image, (low, high) = pad.source, margins
        for slide, axis, loop in zip(self.slides, self._axes, self._windows, strict=True):
            slide, size = slide._replace(before=low[axis], after=high[axis]), self.shapes.of(self._image)[axis]
            self.shapes.facts.require(size, max(slide.span - slide.before - slide.after, 1))
            count, fitting = self._loops[loop], slide.windows(size)
            if isinstance(size, int) and isinstance(count, int) and isinstance(fitting, int) and count < fitting:
                slide = slide._replace(after=(count - 1) * slide.stride + slide.span - slide.before - size)
            self.shapes.facts.equate(self._loops[loop], slide.windows(size))
            slides.append(slide)
        return slides

    def _cut(self) -> list[Slide]:
        if not is_zero(self._start):
            raise _OddForm("it is a transposed convolution whose sums do not start from zero")
        whole, offsets = self.shapes.of(self.op.result), [0] * self._start.type.rank
        match [user for user in users(self.op.result) if not isinstance(user, tensor.DimOp)]:
            case [tensor.ExtractSliceOp() as cut] if not len(cut.offsets) and cut.result.type.rank == len(whole):
                sizes = enumerate(zip(whole, self.shapes.of(cut.result), strict=True))
                if all(axis in self._axes or before == after for axis, (before, after) in sizes):
                    self.last, offsets = cut, integers(cut.static_offsets)
        slides = []
        for slide, axis, loop in zip(self.slides, self._axes, self._windows, strict=True):
            covered, size = slide.covered(self._loops[loop]), self.shapes.of(self.last.result)[axis]
            spare, cut_off = difference(whole[axis], covered), difference(whole[axis], size)
            if spare is None or cut_off is None or spare < 0:
                raise _OddForm(f"it writes {covered} elements along an axis of {whole[axis]}")
            for each in self._loops[loop], size:
                self.shapes.facts.require(each, 1)
            slides.append(slide._replace(before=offsets[axis], after=cut_off - spare - offsets[axis]))
        return slides

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.slides)

    @property
    def kernel(self) -> ir.Value:
        """The weights, as the op has them."""
        return self._weights

    def image(self) -> ir.Value:
        """Emits the image as `[batch, sizes..., groups * channels]`, with no padding."""
        parts = self._batch, *([loop] for loop in self._windows), self._groups + self._channels
        return self._arranged(self._image, self._labels[0], parts)

    def weights(self) -> ir.Value:
        """Emits the weights as `[groups * filters, taps * channels]`."""
        rows, columns = self._groups + self._filters, self._taps + self._channels
        return self._arranged(self._weights, self._labels[1], (rows, columns))

    def _arranged(self, source: ir.Value, labels: Labels, parts: Sequence[list[int]]) -> ir.Value:
        sizes: dict[int | None, Size] = dict(zip(labels, self.shapes.of(source), strict=True))
        order = [loop for part in parts for loop in part if sizes[loop] != 1]
        if order != [label for label in labels if label in order]:
            axes = [order.index(label) if label in order else None for label in labels]
            source = self.shapes.copy(source, axes, tuple(sizes[loop] for loop in order))
        return self.shapes.reshape(source, tuple(product(sizes[loop] for loop in part) for part in parts))

    def replace_with(self, sums: ir.Value) -> None:
        """Replaces the op by sums that have a row for each window, and a column for each filter."""
        old, labels, shapes = self.last.result, self._labels[2], self.shapes
        shape: Shape = shapes.of(old)
        axes = [labels.index(loop) for loop in (*self._batch, *self._windows, *self._groups, *self._filters)]
        addend = None if is_zero(self._start) else self._start
        if addend is None and axes == sorted(axes) and element_of(sums) == element_of(old):
            value = shapes.reshape(sums, shape)
        else:
            value = add_and_round(shapes.reshape(sums, tuple(shape[axis] for axis in axes)), axes, addend, old, shapes)
        replace(self.last, [shapes.record(cast_tensor(value, old.type), shape)])
