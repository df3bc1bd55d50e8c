"""Sums neighbouring windows of a depthwise convolution together, so that they share each pixel and weight.

                                                  scf.for a run of up to 7 windows in one line {
    linalg.generic outs(%y) {                       linalg.generic outs(%sums[0], ..., %sums[6]) {
      %sum = scf.for %line { scf.for %tap }  ->       scf.for %line { 9 pixels, 3 weights, 21 multiply-adds } }
      relu(%sum)                                    linalg.generic ins(%sums) outs(%y[the run]) { relu }
    }                                             }

A window by itself loads two operands for each multiply-add, and converts one of them if it is a code. The last run of
a line is moved back to end with it, so LLVM sees that only a run's outermost pixels can lie in the padding.
"""

import itertools
from collections import defaultdict
from functools import cache

from ..ir.base import Pass, erase_dead_ops
from ..ir.buffers import require_buffers, subview
from ..ir.index import Index, Span, branch, dim, loop, select, values
from ..ir.lookups import is_below, less
from ..ir.mlir import arith, body_of, clone, find_all, instead_of, ir, linalg, memref, repeat, scf
from ..ir.ordering import needed_for
from ..ir.scalars import constant
from ..ir.structured import counters, generic, indexing_maps, scratch, tile
from ..ir.taps import Taps
from ..machine.instruction import ROW_PADDING

_Scalars = dict[ir.Value, ir.Value]


class SlideWindows(Pass):
    """Sum a depthwise convolution a run of neighbouring windows at a time."""

    def run(self, module: ir.Module) -> None:
        for op in find_all(module, linalg.GenericOp):
            if taps := Taps.of(op):
                require_buffers(op)
                with instead_of(op):
                    branch(dim(op.outputs[0], 0).at_most(0), lambda: None, _Runs(op, taps).emit)
        erase_dead_ops(module)


class _Runs:
    def __init__(self, op: linalg.GenericOp, taps: Taps) -> None:
        self.op, self.taps, self.slide = op, taps, taps.slide
        reach = self.slide.span - self.slide.stride + taps.spare
        self.size = less(taps.windows * self.slide.stride + reach, self.slide.before + self.slide.after)

    def emit(self) -> None:
        """Counts windows from the start of the line in which the op's first row lies."""
        taps, run, windows = self.taps, self.taps.run, self.taps.windows
        first = Index(self._computed(taps.window, Index(0), Index(0))[taps.window])
        stop, in_a_line = first + dim(self.op.outputs[0], 0), windows.ceildiv(run)
        runs = stop // windows * in_a_line + (stop % windows).ceildiv(run)
        with loop(first // run, runs) as each:
            line, place = each.index // in_a_line * windows, each.index % in_a_line * run
            start = place.min(windows.less(run))
            sums = self._sums(less(line + start, first), start)
            top, bottom = (line + place).max(first), (line + (place + run).min(windows)).min(stop)
            count = bottom.less(top).min(run)
            self._finish(Span(top - first, count), subview(sums, [Span(top - line - start, count), None]))

    def _computed(self, value: ir.Value, row: Index, column: Index) -> _Scalars:
        """Emits what a value of the body follows from, which for the nest does not include its loops."""
        scalars, needed = _Scalars(), needed_for([value], body_of(self.op))
        for op in (op for op in body_of(self.op).operations if not needed.isdisjoint(op.results)):
            if isinstance(op, linalg.IndexOp):
                scalars[op.result] = (row, column)[op.dim.value].value
            elif op != self.taps.nest:
                clone(op, scalars)
        return scalars

    def _sums(self, row: Index, start: Index) -> ir.Value:
        """Emits the sums of the run that begins at that row of the op, and at that place in its line."""
        nest, run = self.taps.nest, self.taps.run
        height, width = Index(run), Index(self.taps.channels)
        sums = scratch([height, width], nest.results[0].type, [height, width + ROW_PADDING])

        def body(*_: ir.Value) -> list[ir.Value]:
            scalars = self._computed(nest.results[0], row, *counters(1))
            return self._summed(nest, scalars, [scalars.get(each, each) for each in nest.initArgs] * run, start)

        outputs = [subview(sums, [Index(each), None]) for each in range(run)]
        generic([], outputs, [ir.AffineMap.get_identity(1)] * run, body)
        return sums

    def _summed(self, nest: scf.ForOp, scalars: _Scalars, totals: list[ir.Value], start: Index) -> list[ir.Value]:
        if len(find_all(nest, scf.ForOp)) == 1:
            return self._along_a_line(nest, scalars, totals, start)
        top, bottom = (scalars.get(each, each) for each in (nest.lowerBound, nest.upperBound))
        with loop(top, bottom, carried=totals) as lines:
            scalars[nest.induction_variable] = lines.index.value
            for op in list(nest.body.operations)[:-1]:
                if isinstance(op, scf.ForOp):
                    lines.carried = self._summed(op, scalars, lines.carried, start)
                else:
                    clone(op, scalars)
        return lines.carried

    def _along_a_line(self, taps: scf.ForOp, scalars: _Scalars, totals: list[ir.Value], start: Index) -> list[ir.Value]:
        """Writes the innermost loop out for the whole run, pixel by pixel."""
        slide, totals, (*ops, end), [total] = self.slide, list(totals), taps.body.operations, taps.inner_iter_args
        pixel, weight = find_all(taps, memref.LoadOp)
        adding = _following(weight.result, ops)
        converting = [op for op in _following(pixel.result, ops) if op not in adding]
        item = [pixel, *converting][-1].result

        @cache
        def at_tap(value: ir.Value, tap: int) -> ir.Value:
            needed, counter = needed_for([value], taps.body), {taps.induction_variable: Index(tap).value}
            return repeat([op for op in ops if op.result in needed], scalars | counter, [value])[0]

        def item_at(offset: int) -> ir.Value:
            """Emits the pixel that lies so far from the run's first tap, or 0 for the padding."""
            place = less(start * slide.stride + offset, slide.before)
            step = select(is_inside := is_below(place, self.size), offset, less(offset, place))
            loaded = memref.load(pixel.memref, values([step * self.taps.channels + at_tap(pixel.indices[0], 0)]))
            [found] = repeat(converting, scalars | {pixel.result: loaded}, [item])
            return arith.select(is_inside, found, constant(found.type, 0))

        meetings = defaultdict(list)
        for window, tap in itertools.product(range(len(totals)), range(slide.taps)):
            meetings[window * slide.stride + tap * slide.dilation].append((window, tap))
        for offset, pairs in sorted(meetings.items()):
            found = item_at(offset)
            for window, tap in pairs:
                operands = {item: found, weight.result: at_tap(weight.result, tap), total: totals[window]}
                [totals[window]] = repeat(adding, operands, end.operands)
        return totals

    def _finish(self, rows: Span, sums: ir.Value) -> None:
        """Emits the rest of the op's body on those rows."""
        part = tile(self.op, [rows, Span.whole(self.taps.channels)], {})
        [nest] = (op for op in body_of(part).operations if isinstance(op, scf.ForOp))

        def body(total: ir.Value, *elements: ir.Value) -> list[ir.Value]:
            scalars = dict(zip(body_of(part).arguments, elements, strict=True)) | {nest.results[0]: total}
            *ops, end = (op for op in body_of(part).operations if op != nest)
            return repeat(ops, scalars, end.operands)

        generic([sums, *part.inputs], part.outputs, [ir.AffineMap.get_identity(2), *indexing_maps(part)], body)
        part.erase()


def _following(value: ir.Value, ops: list[ir.OpView]) -> list[ir.OpView]:
    """Returns those ops that depend on the value."""
    reached = {value}
    for op in ops:
        reached |= set() if reached.isdisjoint(op.operands) else {op.result}
    return [op for op in ops if op.result in reached - {value}]
