"""Lays the weights out as the micro-kernel reads them: N padded to whole panels, K in groups.

    gemmc.gemm(%x, %w : tensor<19x7xbf16>) {encoding = {codes = "bf16"}}

    %packed = linalg.generic ins(%w) outs(%zeros : tensor<1x4x32x2xbf16>)
    gemmc.gemm(%x, %packed) {encoding = {codes = "bf16", layout = [32, 2, 0]}}

Codes of under 8 bits are first gathered into words, and a rescale's scales are cut into the same panels.
`hoist-constants` has all that done once. Weights that a call brings are packed a panel at a time, by `tile-registers`.
Those that `dot-few-columns` will take are never packed.
"""

import math
from typing import Any

from ..dialect.base import N, Operand
from ..dialect.gemm import Gemm
from ..ir.base import Pass, erase_dead_ops
from ..ir.mlir import before, func, functions, ir, refuse
from ..ir.ordering import constant_values
from ..ir.packing import into_panels, packed_map, packed_words
from ..ir.reshapes import behind_reshapes
from ..ir.structured import inner_axes
from ..machine.encodings import Layout


class PackWeights(Pass):
    """Pack each GEMM's weights for its instruction and register tile."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            constants = constant_values(function)
            for gemm in (gemm for gemm in Gemm.all_in(function) if not gemm.encoding.layout):
                is_constant = gemm.op.results[0] in constants if len(gemm.op.results) else False
                is_reused = gemm.rhs in constants or _is_the_same_at_each_step(gemm)
                packed = _pack(gemm, is_reused and not (gemm.group is None and gemm.has_few_columns))
                constants.update(packed.op.results if is_constant else ())
        erase_dead_ops(module)


def _is_the_same_at_each_step(gemm: Gemm) -> bool:
    maker, here = behind_reshapes(gemm.rhs).owner, gemm.op.operation.block
    is_outside = (maker if isinstance(maker, ir.Block) else maker.operation.block) != here
    return is_outside and not isinstance(here.owner, func.FuncOp)


def _pack(gemm: Gemm, is_reused: bool) -> Gemm:
    encoding, (*outer, n, k), axes = gemm.packed, gemm.sizes, gemm.loops.rhs
    layout = encoding.layout
    assert layout is not None
    if not gemm.epilogue or not len(gemm.op.results):
        raise refuse(gemm.op, "is not on tensors with an epilogue; this pass runs between fuse and bufferize")
    block = gemm.block or layout.group
    has_whole_groups = k.is_multiple_of(layout.group) and math.lcm(block, layout.group) in (block, layout.group)
    is_aligned = axes == tuple(sorted(axes)) and has_whole_groups
    if (layout.fields or gemm.block) and not is_aligned:
        raise refuse(gemm.op, f"needs N x K weights in whole steps of {layout.group}; run factor-scales first")

    fields: dict[str, Any] = {}
    with before(gemm.op):
        if layout.fields:
            fields["rhs"] = packed_words(gemm.rhs, encoding)
        elif is_reused:
            fields["rhs"] = into_panels(gemm.rhs, list(map(sorted(axes).index, axes)), layout)
        if fields:
            fields |= {"encoding": encoding, "loops": gemm.loops._replace(rhs=tuple(sorted(axes)))}
        in_panels: dict[ir.Value, ir.Value] = {}
        parameters = tuple(_in_panels(each, layout.columns, in_panels) for each in gemm.parameters)
        sizes = *outer, n.round_up(layout.columns), k
    return gemm.rewrite(sizes=sizes, parameters=parameters, **fields)


def _in_panels(parameter: Operand, columns: int, done: dict[ir.Value, ir.Value]) -> Operand:
    """Packs a parameter into panels, if it has a value for each column. Two that share their bytes are packed once."""
    value, map = parameter
    *batch, rows, _ = inner_axes(map, 3)
    if rows != N:
        return parameter
    *outer, panel, _, column, only = packed_map(Layout(columns, 1), map.n_dims, range(len(batch))).results
    if (packed := done.get(source := behind_reshapes(value))) is None:
        packed = done[source] = into_panels(value, range(value.type.rank), Layout(columns, 1))
    return Operand(packed, ir.AffineMap.get(map.n_dims, 0, [*outer, panel, list(map.results)[-1], column, only]))
