"""For a few rows, multiplies weights that a call brings where they lie. To pack them takes longer than the product.

    gemmc.gemm(%x, %w : memref<768x3072xf32>)

    scf.if (rows <= 3) {
      scf.for a block of columns {
        linalg.generic ins(%x, %w[columns]) outs(%sums)
        linalg.generic ins(%sums) outs(%y[columns])         the epilogue
      }
    } else {
      gemmc.gemm(%x, %w)
    }

Either way the weights are read along their rows: N x K ones by dot products, and K x N ones by adding each row, times
an activation, to sums that stay in L1.
"""

from dataclasses import replace

from ..dialect.base import K, M
from ..dialect.gemm import Gemm
from ..dialect.groups import Group
from ..dialect.lazy_rows import erase_unused
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.buffers import strides_of
from ..ir.dots import emit_dots
from ..ir.index import Index, Span, blocks, dims, loop
from ..ir.mlir import before, ir, math
from ..ir.scalars import convert
from ..ir.structured import extract, generic, projection, scratch, zeros
from ..machine import blocking
from ..machine.formats import FORMATS
from .staging import stage_activations

_TOGETHER = 4


class ReadInPlace(Pass, needs_target=True):
    """Multiply a few rows by float weights that are inputs, without packing those."""

    def run(self, module: ir.Module) -> None:
        for group in Group.all_in(module):
            if len(group.members) == 1 and _could(group.leader):
                with before(group.last):
                    few, _ = group.split_rows(blocking.STREAMING_ROWS)
                if few:
                    with before(few.last):
                        _multiply(few.leader, target_of(module).lanes)
                    few.erase()
        erase_dead_ops(module)
        erase_unused(module)


def _could(gemm: Gemm) -> bool:
    are_floats = not (gemm.activations.is_code or gemm.encoding.codes.is_code)
    is_plain = gemm.epilogue and not (gemm.encoding.layout or gemm.windows or gemm.choice or gemm.slice_of_k)
    return bool(are_floats and is_plain and not gemm.is_batched and strides_of(gemm.rhs)[-1] == 1)


def _multiply(gemm: Gemm, lanes: int) -> None:
    remark(gemm.id, "caches", f"up to {blocking.STREAMING_ROWS} rows a thread read the weights where they lie")
    m, n, k = gemm.extents
    gemm = stage_activations(replace(gemm, staged=FORMATS["f32"]), {})
    with blocks(n, blocking.COLUMNS_IN_PLACE) as columns:
        part = gemm.part(Span.whole(m), columns, Span.whole(k))
        sums = scratch([m, columns.size.round_up(lanes)], part.total)
        if gemm.loops.rhs[-1] == K:
            emit_dots(part.lhs, part.rhs, sums, m.static or 1)
        else:
            _add_rows(part, zeros(extract(sums, [Span.whole(part.extents[M]), Span.whole(part.place.columns)])))
        part.finish(sums)


def _add_rows(gemm: Gemm, sums: ir.Value) -> None:
    """Takes several rows of the weights at a time, which share one load and one store of the sums."""
    (rows, columns), k = map(Span.whole, dims(sums)), gemm.extents[K]

    def body(*scalars: ir.Value) -> list[ir.Value]:
        *factors, total = scalars
        for x, w in zip(factors[::2], factors[1::2], strict=True):
            total = math.fma(x, convert(w, total.type), total)
        return [total]

    whole = k.round_down(_TOGETHER)
    for start, stop, count in (Index(0), whole, _TOGETHER), (whole, k, 1):
        with loop(start, stop, count) as step:
            places = [Span(step.index + each, Index(1)) for each in range(count)]
            views = [
                view for at in places for view in (extract(gemm.lhs, [rows, at]), extract(gemm.rhs, [at, columns]))
            ]
            maps = [projection(2, [0, None]), projection(2, [None, 1])] * count + [projection(2, [0, 1])]
            generic(views, [sums], maps, body)
