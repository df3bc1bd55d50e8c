"""Takes out of a rescale what depends on the column alone, and computes that once for a panel.

                                                  linalg.generic ins(%d, %sub) outs(%scales) { %d * %sub }
    scf.for %tile {                               scf.for %tile {
      gemmc.micro_kernel(%d, %sub) {      ->        gemmc.micro_kernel(%scales) {
        %total + %sum * (%d * %sub)                   %total + %sum * %scale
      }                                             }
    }                                             }

A K-quant's two levels otherwise cost every row tile eight instructions for each vector and block.
"""

from dataclasses import replace

from ..dialect.base import N, Operand
from ..dialect.gemm import Gemm
from ..dialect.micro_kernel import loops_of_values
from ..ir.buffers import subview
from ..ir.index import Index, Span, blocks
from ..ir.mlir import ir, repeat
from ..ir.packing import packed_map
from ..ir.structured import composed, generic, projection, scratch
from ..machine.encodings import Layout


def stage_column_terms(gemm: Gemm) -> Gemm:
    """Emits the terms of a GEMM that has a few panels, and returns it with those among its parameters."""
    [body], columns = gemm.op.rescale.blocks, gemm.require_plan().tile[1]
    *ops, end = body.operations
    partial, *scalars, total = body.arguments
    loops = loops_of_values(body, gemm.parameters)
    early, late = [op for op in ops if loops[op.result] <= {N}], [op for op in ops if loops[op.result] != {N}]
    needed = {operand for op in (*late, end) for operand in op.operands}
    terms = [op.result for op in ops if loops[op.result] == {N} and op.result in needed]
    if not terms:
        return gemm
    parameters = dict(zip(scalars, gemm.parameters, strict=True))
    (m, n, k), layout = gemm.extents, packed_map(Layout(columns, 1), 3)
    shape = [n // columns, k.ceildiv(gemm.block or 1), Index(columns), Index(1)]
    panels = {term: Operand(scratch(shape, term.type), layout) for term in terms}
    with blocks(n, columns) as panel:
        spans = [Span.whole(m), panel, Span.whole(shape[1])]
        sources = {scalar: _by_block(each) for scalar, each in parameters.items() if not loops[scalar]}
        by_column = (scalar for scalar in parameters if loops[scalar] == {N})
        sources |= {scalar: _by_block_and_column(parameters[scalar].part(spans)) for scalar in by_column}
        inputs, outputs = list(sources.values()), [_by_block_and_column(each.part(spans)) for each in panels.values()]
        generic(
            [each.value for each in inputs],
            [each.value for each in outputs],
            [each.map for each in (*inputs, *outputs)],
            lambda *items: repeat(early, dict(zip(sources, items, strict=False)), terms),
        )
    kept = {scalar: each for scalar, each in parameters.items() if scalar in needed} | panels

    def rescale(*items: ir.Value) -> list[ir.Value]:
        return repeat(late, dict(zip((partial, *kept, total), items, strict=True)), end.operands)

    return replace(gemm, parameters=tuple(kept.values()), rescale=rescale)


def _by_block(parameter: Operand) -> Operand:
    """Restates a parameter's map for loops over the blocks and the columns, in the first row and column."""
    return parameter._replace(map=composed(parameter.map, projection(2, [None, None, 0])))


def _by_block_and_column(panel: Operand) -> Operand:
    """Views a parameter's one panel as a matrix, for loops over the blocks and the columns."""
    map = ir.AffineMap.get(2, 0, [_by_block(panel).map.results[1], ir.AffineDimExpr.get(1)])
    return Operand(subview(panel.value, [Index(0), None, None, Index(0)]), map)
