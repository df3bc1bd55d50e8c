"""Elementwise ops and reductions on matrices, in which each row of a result needs only that row of an operand."""

import math

from ..core.limits import MAX_DIMENSION
from ..machine import blocking
from .attributes import is_marked
from .index import Index, dim
from .mlir import find_all, ir, linalg, scf
from .reductions import has_combiners
from .structured import UNTUNED, axes_of, blocks_in, has_computed_indices, indexing_maps, is_blockwise
from .windows import WINDOWS

_TYPICAL_TRIPS = 32  # of a loop in a body, where they are dynamic

Run = list[linalg.GenericOp]  # such ops, on the same rows


def works_by_rows(op: ir.OpView) -> bool:
    if not isinstance(op, linalg.GenericOp) or is_marked(op, WINDOWS) or is_marked(op, UNTUNED):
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
    height, axis = dim(run[0].outputs[0], 0), divided_axis(run, most)
    if most == 1 or (axis == 0 and height.static == 1):
        return Index(1)
    trips = [Index(each.upperBound).upper_bound or _TYPICAL_TRIPS for op in run for each in find_all(op, scf.ForOp)]
    visits = len(run) * min(math.prod(trips), MAX_DIMENSION)  # to each element
    count = (height * width_of(run) * visits // blocking.ELEMENTWISE_GRAIN).min(most)
    return (count if axis else count.min(height)).max(1)


def divided_axis(run: Run, threads: int) -> int:
    """Returns 0 if threads share the rows, and 1 if those are too few and they can share the columns."""
    is_low = (dim(run[0].outputs[0], 0).static or threads) < threads
    return int(is_low and len(run) == 1 and not is_blockwise(run[0]))


def reduces_blocks(op: ir.OpView) -> bool:
    """Whether it takes each block of each row of a matrix to one element, as a quantizer does."""
    maps = indexing_maps(op)
    written = maps[len(op.inputs) :]
    is_by_blocks = all(axes_of(map) == [0, None] and [each.loop for each in blocks_in(map)] == [1] for map in written)
    return maps[0].n_dims == 2 and is_by_blocks and has_combiners(op) and not has_computed_indices(op)
