"""Turns a GEMM on Winograd's windows into plain GEMMs, one for each of the 16 products of a patch.

    gemmc.gemm(%image, %w) outs(%y) {windows = {winograd}}

    scf.forall (a block of patches, a slice of the columns) {
      scf.for each patch { %terms[patch] = the 16 sums of its pixels }
      scf.for each panel {
        scf.for %product = 0 to 16 { gemmc.gemm(%terms[product], %w[panel, product]) outs(%sums[product]) }
        scf.for each patch { the epilogue, on four sums of %sums[patch] }
      }
    }

The four pixels of a patch have the same terms but for their signs, so they share the products. The terms and the sums
are one block's, and stay in cache. The weights are read in the order in which they lie.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..core import winograd
from ..dialect.base import N
from ..dialect.gemm import Gemm
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.buffers import subview
from ..ir.combinations import Factors, combined
from ..ir.index import Index, Span, dims, loop, select, values
from ..ir.lookups import all_of, is_below, ravel, unravel, windows_along
from ..ir.mlir import arith, instead_of, ir, memref, refuse
from ..ir.scalars import constant, convert, element_of
from ..ir.structured import generic, scratch
from ..ir.windows import Windows
from ..machine import blocking
from ..machine.blocking import Budgets
from ..machine.instruction import ROW_PADDING
from ..machine.target import Target
from .tasks import part_of, tasks


class TileWinograd(Pass, needs_target=True):
    """Divide a convolution in Winograd's form between threads, and into the products of blocks of patches."""

    def run(self, module: ir.Module) -> None:
        for gemm in Gemm.on_buffers(module):
            if gemm.windows and gemm.windows.is_winograd:
                if not gemm.encoding.layout or gemm.group is not None:
                    raise refuse(gemm.op, "is in Winograd's form, which needs packed weights and a kernel of its own")
                with instead_of(gemm.op):
                    _Nest(gemm, gemm.windows).emit(target_of(module))
        erase_dead_ops(module)


def _sums_of(factors: Factors, items: Sequence[ir.Value]) -> list[ir.Value]:
    """Does as `combined`, on a patch's 16 items in one list."""
    lines = [items[at : at + winograd.SIDE] for at in range(0, winograd.PRODUCTS, winograd.SIDE)]
    return [each for line in combined(factors, lines) for each in line]


class _Nest:
    def __init__(self, gemm: Gemm, windows: Windows) -> None:
        self.gemm, self.windows, self.channels, self.width = gemm, windows, windows.channels, gemm.granules[N]
        batch, *self.sizes, _ = dims(windows.image)
        self.pixels = [batch, *map(windows_along, windows.slides, self.sizes)]
        self.patches = [batch, *(each.ceildiv(2) for each in self.pixels[1:])]

    def emit(self, target: Target) -> None:
        gemm, total, n = self.gemm, Index.product(self.patches), self.gemm.shape[N] or 0
        most = blocking.patches_at_once(self.channels, gemm.granules[:2], Budgets(*target.budgets))
        remark(gemm.id, "threads", f"they share blocks of up to {most} patches or, if those are few, their columns")
        work = total.max(blocking.STREAMING_ROWS) * (n * self.windows.depth)
        threads = (work // blocking.THREAD_GRAIN).min(target.threads).max(1) if target.threads > 1 else Index(1)
        fewest, panels = total.ceildiv(most).max(1), n // self.width
        slices = (threads // fewest).min(panels).max(1)
        blocks = fewest.ceildiv(threads // slices) * (threads // slices)
        with tasks(blocks * slices, threads) as task:
            block, slice = unravel(task.number, [0, slices])
            own = part_of(block, blocks, total.ceildiv(blocks).min(most), total)
            self.terms = self._buffer(own.size, most, self.channels, self.windows.element)
            self.sums = self._buffer(own.size, most, self.width, gemm.total)
            with loop(0, own.size) as each:
                self._add_pixels(own.offset + each.index, each.index)
            with loop(slice * panels // slices, (slice + 1) * panels // slices) as panel:
                columns = Span(panel.index * self.width, Index(self.width))
                self._multiply(own.size, columns)
                with loop(0, own.size) as each:
                    self._finish(own.offset + each.index, each.index, columns)

    def _buffer(self, rows: Index, most: int, width: int, element: ir.Type) -> ir.Value:
        """Allocates a row for each patch, with its products side by side."""
        length = Index(winograd.PRODUCTS * width)
        return scratch([rows, length], element, [Index(most), length + ROW_PADDING * 32 // element.width])

    def _parts(self, buffer: ir.Value, row: Index) -> list[ir.Value]:
        width = Index(buffer.type.shape[1] // winograd.PRODUCTS)
        return [subview(buffer, [row, Span(width * each, width)]) for each in range(winograd.PRODUCTS)]

    def _add_pixels(self, patch: Index, row: Index) -> None:
        number, *position = unravel(patch, self.patches)
        places = [place for line in self.windows.patch(*position) for place in line]
        are_inside = [all_of(map(is_below, place, self.sizes)) for place in places]
        pixels = [
            subview(
                self.windows.image,
                [
                    number,
                    *(select(is_below(at, size), at, 0) for at, size in zip(place, self.sizes, strict=True)),
                    None,
                ],
            )
            for place in places
        ]

        image, given = self.windows.image, self.windows.padding
        padding = constant(element_of(image), 0) if given is None else memref.load(given, values([0, 0]))

        def body(*items: ir.Value) -> list[ir.Value]:
            padded = (arith.select(*pair, padding) for pair in zip(are_inside, items, strict=False))
            wide = [convert(each, self.windows.element, self.windows.is_unsigned) for each in padded]
            return _sums_of(winograd.OF_PIXELS, wide)

        generic(pixels, self._parts(self.terms, row), [ir.AffineMap.get_identity(1)] * 2 * winograd.PRODUCTS, body)

    def _multiply(self, rows: Index, columns: Span) -> None:
        with loop(0, winograd.PRODUCTS) as product:
            depth = Span(product.index * self.channels, Index(self.channels))
            sums = subview(self.sums, [None, Span(product.index * self.width, columns.size)])
            part = self.gemm.part(Span.whole(rows), columns, depth).only_sums(sums)
            replace(part, lhs=subview(self.terms, [None, depth]), windows=None, staged=None, choice=None).emit()

    def _finish(self, patch: Index, row: Index, columns: Span) -> None:
        def body(*items: ir.Value) -> list[ir.Value]:
            return _sums_of(winograd.OF_PRODUCTS, items)

        results = scratch([Index(4), columns.size], self.gemm.total)
        outputs = [subview(results, [Index(each), None]) for each in range(4)]
        generic(self._parts(self.sums, row), outputs, [ir.AffineMap.get_identity(1)] * (winograd.PRODUCTS + 4), body)
        number, *position = unravel(patch, self.patches)
        down, across = (Span(at * 2, Index(2)).within(size) for at, size in zip(position, self.pixels[1:], strict=True))
        with loop(0, down.size) as line:
            pixels = Span(ravel([number, down.offset + line.index, across.offset], self.pixels), across.size)
            part = self.gemm.part(pixels, columns, Span.whole(self.gemm.extents[-1]))
            part.finish(subview(results, [Span(line.index * 2, Index(2)), None]))
