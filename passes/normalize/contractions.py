"""Tells a contraction, which becomes a GEMM, from any other reduction."""

from collections import Counter

from ..ir.attributes import is_marked
from ..ir.mlir import ir, linalg
from ..ir.reductions import reduced_loops
from ..ir.structured import (
    UNTUNED,
    axes_of,
    blocks_in,
    has_computed_indices,
    indexing_maps,
    is_elementwise,
    is_structured,
)
from ..ir.sums import why_no_product


def is_reduction(op: ir.OpView) -> bool:
    if not is_structured(op) or is_marked(op, UNTUNED):
        return False
    return bool(reduced_loops(op)) or (isinstance(op, linalg.GenericOp) and not is_elementwise(op))


def why_no_contraction(op: ir.OpView) -> str | None:
    """Returns why a reduction cannot be a GEMM, or None if it can."""
    if reason := why_no_product(op):
        return reason
    maps = indexing_maps(op)
    if has_computed_indices(op) or blocks_in(*maps):
        return "an operand's index is computed from the loops"
    sized = [
        each
        for x, map in zip(op.operands, maps, strict=True)
        for each in zip(axes_of(map), getattr(x.type, "shape", ()), strict=True)
    ]
    if any(loop is None and size != 1 for loop, size in sized) or not all(
        isinstance(x.type, ir.ShapedType) for x in op.operands
    ):
        return "it does not walk the whole of each operand"
    single = {loop for loop, size in sized if size == 1}
    if 1 in Counter(loop for loop, _ in sized if loop not in single).values():
        return "only one operand uses one of its loops"
    if maps[0].n_dims == 2 and axes_of(maps[2])[:1] == [0] and all(0 in axes_of(map) for map in maps):
        return "it multiplies each row only by its own"
    return None
