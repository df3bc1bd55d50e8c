"""Lays the weights out as the micro-kernel reads them: N padded to whole panels, K in groups.

    %sums = linalg.generic ins(%x, %w : tensor<19x7xbf16>) -> tensor<?x19xf32>

    %packed = linalg.generic {gemmc.decode} ins(%w) outs(%zeros : tensor<1x4x32x2xbf16>)
    %padded = linalg.generic ins(%x, %packed) -> tensor<?x32xf32>
    %sums   = tensor.extract_slice %padded [0, 0] [%m, 19]

Both ops index `%packed` by `(n floordiv 32, k floordiv 2, n mod 32, k mod 2)`, so the loops stay
(m, n, k). Constant weights are packed once (`hoist-constants`); others a block at a time.
"""

from dataclasses import dataclass

from .support.base import Pass
from .support.gemm import DECODE, Gemm, K, M, N
from .support.index import Span
from .support.layout import PackedLayout
from .support.mlir import before, erase_dead_ops, ir, linalg, mark, refuse, replace
from .support.structured import axes_of, element_of, empty, extract, generic, indexing_maps, projection, zeros


@dataclass(frozen=True)
class PackWeights(Pass):
    """Pack each contraction's weights for its instruction and register tile."""

    def run(self, module: ir.Module) -> None:
        for gemm in Gemm.all_in(module):
            if gemm.layout is None:
                with before(gemm.contraction):
                    _pack(gemm)
        erase_dead_ops(module)


def _pack(gemm: Gemm) -> None:
    plan = gemm.require_plan()
    if not gemm.starts_at_zero:
        raise refuse(gemm.contraction, "does not start from zero; run normalize-contractions first")
    if not isinstance(gemm.contraction, linalg.GenericOp):
        raise refuse(gemm.contraction, "is a named op; run generalize first")
    layout = PackedLayout(columns=plan.tile[1], group=plan.instruction.group)
    m, n, k = gemm.extents()
    panels, groups = n.ceildiv(layout.columns), k.ceildiv(layout.group)

    lhs, weights, _ = gemm.contraction.operands
    buffer = empty([panels, groups, layout.columns, layout.group], element_of(weights))
    if not (n.is_multiple_of(layout.columns) and k.is_multiple_of(layout.group)):
        buffer = zeros(buffer)
    source_map = projection(2, [0, 1] if axes_of(indexing_maps(gemm.contraction)[1]) == [N, K] else [1, 0])
    packed = mark(generic([weights], [buffer], [source_map, layout.map(2, 0, 1)], lambda item, _: [item]), DECODE)

    sums = zeros(empty([m, panels * layout.columns], element_of(gemm.contraction.result)))
    padded = gemm.accumulate(lhs, packed.result, sums)
    maps = [projection(3, [M, K]), layout.map(3, N, K), projection(3, [M, N])]
    padded.owner.attributes["indexing_maps"] = ir.ArrayAttr.get([ir.AffineMapAttr.get(map) for map in maps])
    replace(gemm.contraction, [extract(padded, [Span.whole(m), Span.whole(n)])])
