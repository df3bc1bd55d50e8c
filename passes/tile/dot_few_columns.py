"""Multiplies by a few columns of float weights with dot products, since a panel of them would be mostly padding.

    gemmc.gemm(%x, %w : memref<2x768xf32>)

    scf.for a block of rows {
      linalg.generic {gemmc.dots} ins(%w, %x[rows]) outs(%turned : memref<2x?xf32>)
      linalg.generic ins(%turned) outs(%sums : memref<?x2xf32>)
      linalg.generic ins(%sums) outs(%y[rows])         the epilogue
    }

The operands swap their parts: the weights are the few rows, and the activations are the matrix that is read once, where
it lies. Such are a classifier's head, a matrix times a vector, and the convolution that gives an image's colours.
`factor-scales` leaves so few codes dequantized, and `pack-weights` leaves the floats as they are.
"""

from dataclasses import replace

from ..dialect.base import K
from ..dialect.gemm import Gemm
from ..dialect.groups import Group
from ..dialect.lazy_rows import erase_unused
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.buffers import strides_of
from ..ir.dots import emit_dots
from ..ir.index import Span, blocks
from ..ir.mlir import before, ir
from ..ir.scalars import element_of
from ..ir.structured import copy, projection, scratch
from ..machine import blocking
from .staging import stage_activations

_ROWS = 64  # whose norm, if the GEMM computes one, stays in L2


class DotFewColumns(Pass, needs_target=True):
    """Multiply by float weights that would leave much of a panel empty, without packing those."""

    def run(self, module: ir.Module) -> None:
        for gemm, *others in (group.members for group in Group.all_in(module)):
            is_whole = gemm.epilogue and not (others or gemm.is_batched or gemm.slice_of_k)
            if (
                is_whole
                and gemm.has_few_columns
                and not gemm.choice
                and (gemm.windows or strides_of(gemm.lhs)[-1] == 1)
            ):
                with before(gemm.op):
                    _multiply(gemm, target_of(module).lanes)
                gemm.op.erase()
        erase_dead_ops(module)
        erase_unused(module)


def _multiply(gemm: Gemm, lanes: int) -> None:
    remark(gemm.id, "caches", "so few columns are dot products in f32, with no panel and no register tile")
    (m, n, k), columns = gemm.extents, gemm.place.columns
    weights = gemm.part(Span.whole(m), Span.whole(n), Span.whole(k)).rhs
    if gemm.loops.rhs[-1] != K or element_of(weights) != gemm.total:
        maps = [projection(2, [int(axis == K) for axis in gemm.loops.rhs]), projection(2, [0, 1])]
        copy(weights, weights := scratch([columns, k], gemm.total), maps)
    gemm = gemm if gemm.windows else replace(gemm, staged=None)
    with blocks(m, lanes if gemm.windows else _ROWS) as rows:
        part = stage_activations(gemm.part(rows, Span.whole(n), Span.whole(k)), {})
        turned = scratch([columns, rows.size], gemm.total, [columns, rows.size.at_its_bound().round_up(lanes)])
        emit_dots(weights, part.lhs, turned, blocking.columns_of_dots(columns.static or 1))
        copy(turned, sums := scratch([rows.size, columns], gemm.total), [projection(2, [1, 0]), projection(2, [0, 1])])
        part.finish(sums)
