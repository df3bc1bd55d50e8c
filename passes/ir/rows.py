"""Elementwise ops and reductions on matrices, in which each row of a result needs only that row of an operand."""

from ..core.limits import MAX_DIMENSION
from ..machine import blocking
from .attributes import is_marked
from .index import Index, dim
from .mlir import ir, linalg
from .structured import axes_of, blocks_in, indexing_maps
from .windows import WINDOWS

Run = list[linalg.GenericOp]  # such ops, on the same rows


def works_by_rows(op: ir.OpView) -> bool:
    if not isinstance(op, linalg.GenericOp) or is_marked(op, WINDOWS):
        return False
    maps = indexing_maps(op)
    writes_rows = all(axes_of(map)[:1] == [0] and len(map.results) == 2 for map in maps[len(op.inputs) :])
    return maps[0].n_dims == 2 and writes_rows and all(block.loop != 0 for block in blocks_in(*maps))


def width_of(run: Run) -> Index:
    """Returns the length of the run's longest row."""
    walks = ((operand, axes_of(map)) for op in run for operand, map in zip(op.operands, indexing_maps(op), strict=True))
    widths = (dim(operand, axes.index(1)) for operand, axes in walks if 1 in axes)
    return max(widths, key=lambda width: width.static or MAX_DIMENSION)


def threads_for(run: Run, most: int) -> Index:
    """Returns how many threads are worth waking."""
    height = dim(run[0].outputs[0], 0)
    if most == 1 or height.static == 1:
        return Index(1)
    return (height * width_of(run) // blocking.ELEMENTWISE_GRAIN).min(height).min(most).max(1)
