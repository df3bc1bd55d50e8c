"""Lowers the gathering of a block of windows to copies of vectors.

    linalg.generic {gemmc.windows} ins(%image) outs(%block)

    scf.for %row {
      scf.if the window lies in the image { scf.for %line, of the kernel { copy all its taps as one run } }
      else { scf.for %tap { copy its channels, or store padding } }
    }

With channels last, neighbouring taps are neighbours in memory. So even three channels make runs as long as a vector.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from ..ir.annotations import target_of
from ..ir.base import Pass
from ..ir.buffers import load_vector, require_buffers, strides_of
from ..ir.index import Index, IndexLike, branch, dims, loop, loops, values
from ..ir.lookups import all_of, is_below, ravel, tap_of
from ..ir.mlir import find_all, instead_of, ir, linalg, memref, refuse, vector
from ..ir.scalars import constant, convert, element_of
from ..ir.windows import Windows

_UNROLLED = 4  # vectors in a trip of a loop that copies
_UNROLLED_RUNS = 9  # of a window, if each is short

_Loader = Callable[[Index, int], ir.Value]  # so many elements, from that far into a run


class LowerWindows(Pass, needs_target=True):
    """Lower the gathering of a convolution's windows to runs of vector loads and stores."""

    def run(self, module: ir.Module) -> None:
        for op in find_all(module, linalg.GenericOp):
            if windows := Windows.of(op):
                require_buffers(op)
                if windows.is_winograd:
                    raise refuse(op, "is in Winograd's form; run tile-winograd before the other tiling passes")
                with instead_of(op):
                    _Gatherer(windows, op.outputs[0], target_of(module).lanes).emit()


class _Gatherer:
    def __init__(self, windows: Windows, block: ir.Value, lanes: int) -> None:
        self.windows, self.block, self.element = windows, block, element_of(block)
        self.chunk = _UNROLLED * lanes * 32 // self.element.width
        *self.heights, self.width = dims(block)
        self.is_whole = self.width.static == windows.depth  # and not one thread's slice of K
        self.sizes, self.taps = dims(windows.image)[1:-1], [slide.taps for slide in windows.slides]
        if windows.padding is None:
            self.padding = constant(element_of(windows.image), 0)
        else:
            self.padding = memref.load(windows.padding, values([0, 0]))

    def emit(self) -> None:
        windows, (first_group, top, _) = self.windows, self.windows.corner
        with loops(*self.heights) as self.row:
            self.channel = sum(self.row[:-1], first_group) * windows.channels
            self.number, *self.window = windows.window_at(top + self.row[-1])
            if not windows.is_padded:
                self._in_runs()
                return
            ends = (self._pixel([0] * len(self.taps)), self._pixel([count - 1 for count in self.taps]))
            branch(all_of(map(self._is_inside, ends)), self._in_runs, self._tap_by_tap)

    def _pixel(self, taps: Sequence[IndexLike]) -> list[Index]:
        return list(map(tap_of, self.windows.slides, self.window, taps))

    def _is_inside(self, pixel: list[Index]) -> ir.Value:
        return all_of(map(is_below, pixel, self.sizes))

    def _in_runs(self) -> None:
        windows, counts = self.windows, list(self.taps)
        has_dense_rows = strides_of(windows.image)[-2] == windows.channels
        if has_dense_rows and windows.slides[-1].dilation == 1:  # so taps lie side by side
            counts[-1] = 1
        length, first = windows.depth // math.prod(counts), self._pixel([0] * len(counts))

        def copy(taps: Sequence[IndexLike]) -> None:
            steps = [Index(tap) * slide.dilation for tap, slide in zip(taps, windows.slides, strict=True)]
            self._store(
                partial(self._load, list(map(operator.add, first, steps))), ravel(taps, counts) * length, length
            )

        if self.is_whole and length <= self.chunk and math.prod(counts) <= _UNROLLED_RUNS:
            for taps in itertools.product(*map(range, counts)):
                copy(taps)
            return
        with loops(*counts) as counters:
            copy(counters)

    def _tap_by_tap(self) -> None:
        with loops(*self.taps) as taps:
            pixel, channels = self._pixel(taps), self.windows.channels
            store = partial(self._store, column=ravel(taps, self.taps) * channels, length=channels)
            load = partial(self._load, pixel)
            branch(self._is_inside(pixel), lambda: store(load), lambda: store(self._pad))

    def _load(self, pixel: list[Index], offset: Index, count: int) -> ir.Value:
        """Loads part of a run, which may lie in a later pixel."""
        return load_vector(self.windows.image, [self.number, *pixel, self.channel + offset], count)

    def _pad(self, _: Index, count: int) -> ir.Value:
        return vector.broadcast(ir.VectorType.get([count], self.padding.type), self.padding)

    def _store(self, source: _Loader, column: Index, length: int) -> None:
        """Stores a run that starts at that column of the whole matrix."""
        left = self.windows.corner[2]

        def copy(offset: Index, count: int) -> None:
            items = convert(source(offset, count), self.element, self.windows.is_unsigned)
            vector.store(items, self.block, values([*self.row, column + offset - left]))

        chunk = min(self.chunk, 1 << length.bit_length() - 1)
        start, stop = Index(0), Index(length)
        if not self.is_whole:
            start, stop = ((end.max(column) - column).min(length) for end in (left, left + self.width))
        whole = start + (stop - start).round_down(chunk)
        with loop(start, whole, chunk) as chunks:
            copy(chunks.index, chunk)
        if not self.is_whole:
            with loop(whole, stop) as rest:
                copy(rest.index, 1)
        elif length % chunk:  # the last vector overlaps the one before
            count = 1 << (length % chunk - 1).bit_length()
            copy(Index(length - count), count)
