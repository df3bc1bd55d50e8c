"""Divides each GEMM into the block tiles of its instance, over its batch and its slices of K too.

    linalg.generic ins(%a, %b) outs(%sums)            scf.forall (%block) in (%count) {
    linalg.generic {gemmc.epilogue}            ->       the same ops, on subviews of 256 rows and 256 columns
                                                      }

Blocks that run at the same time have neighbouring numbers. Those go down a few rows of blocks before they move to the
next column, so that together they cover a squarish patch, and find each other's operands in the cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..dialect.gemm import K, M, N
from ..ir.base import Pass
from ..ir.index import Index, Span, dims
from ..ir.lookups import ravel, unravel
from ..ir.mlir import before, clone, erase_dead_ops, ir, linalg, refuse, scf
from ..ir.scalars import element_of
from ..ir.structured import indexing_maps, iterators, maps_attribute, projection, results_of, tile
from .ir.accesses import allocate, subview
from .ir.attributes import gpu_of, instance_of
from .ir.buffered import BufferedGemm
from .machine.instances import Instance
from .machine.machines import Gpu

_PATCH_ROWS = 8  # of blocks


@dataclass(frozen=True)
class TileBlocks(Pass):
    """Tile each GEMM into a parallel loop over blocks."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for gemm in BufferedGemm.all_in(module):
            instance = instance_of(gemm.contraction)
            if instance.split > 1 and not gemm.is_split:
                raise refuse(gemm.contraction, "has an instance that splits K; run split-k first")
            with before(gemm.epilogue):
                _tile(gemm, instance, gpu)
            for op in gemm.ops:
                op.erase()
        erase_dead_ops(module)


def _tile(gemm: BufferedGemm, instance: Instance, gpu: Gpu) -> None:
    loops = range(3 - indexing_maps(gemm.contraction)[0].n_dims, 0)
    outer = [Index(instance.split), *map(gemm.extent, loops)]
    down, across = (gemm.extent(loop).ceildiv(instance.block[loop]) for loop in (M, N))
    count = math.prod(outer, start=down * across)
    blocks = scf.ForallOp([0], [count.value if count.static is None else count.static], [1], [])
    with ir.InsertionPoint(blocks.body):
        number = _by_die(Index(blocks.induction_variables[0]), count, gpu.dies)
        slice, *batch, within = unravel(number, [*outer, down * across])
        slice = slice if instance.split > 1 else Index(0)
        places: dict[int | None, Span | Index] = {None: slice, **dict(zip(loops, batch, strict=True))}
        for loop, position in zip((M, N), _in_patches(within, down, across), strict=True):
            start, size = position * instance.block[loop], Index(instance.block[loop])
            size = (gemm.extent(loop) - start).min(size) if "mn"[loop] in instance.padded else size
            places[loop] = Span(start, size)
        places[K] = _slice_of_k(slice, gemm.extent(K), instance)
        _one_block(gemm, places)
    blocks.terminator()


def _by_die(number: Index, count: Index, dies: int) -> Index:
    """The hardware deals blocks to its dies in turn. This gives each die, and so each cache, a run of them."""
    if dies == 1:
        return number
    die = number % dies
    return die * (count // dies) + die.min(count % dies) + number // dies


def _in_patches(number: Index, down: Index, across: Index) -> tuple[Index, Index]:
    if down.static == 1:
        return Index(0), number
    band, within = unravel(number, [0, across * _PATCH_ROWS])
    height = Index(_PATCH_ROWS) if down.is_multiple_of(_PATCH_ROWS) else (down - band * _PATCH_ROWS).min(_PATCH_ROWS)
    return band * _PATCH_ROWS + within % height, within // height


def _slice_of_k(slice: Index, depth: Index, instance: Instance) -> Span:
    step = instance.block[2]
    if instance.split == 1 or depth.is_multiple_of(step * instance.split):
        return Span(slice * (depth // instance.split), depth // instance.split)
    start, stop = ((each * depth.ceildiv(step)).ceildiv(instance.split) * step for each in (slice, slice + 1))
    return Span(start, stop.min(depth) - start)


def _one_block(gemm: BufferedGemm, places: dict[int | None, Span | Index]) -> None:
    rows, columns, depth = spans = [place for loop in (M, N, K) if isinstance(place := places[loop], Span)]
    lhs = subview(gemm.lhs, [places[loop] for loop in gemm.lhs_axes])
    if gemm.decode is None:
        rhs = subview(gemm.rhs, [places[loop] for loop in gemm.rhs_axes])
    else:  # over the whole of K, since a slice may start within a group
        decoded = allocate([columns.size, gemm.extent(K)], element_of(gemm.rhs))
        _on_part(gemm.decode, [columns, Span.whole(gemm.extent(K))], {len(gemm.decode.inputs): decoded})
        rhs = subview(decoded, [Span.whole(columns.size), depth])

    sums = allocate([rows.size, columns.size], element_of(gemm.sums))
    linalg.fill(gemm.fill.inputs[0], outs=[sums])
    contraction = clone(gemm.contraction, {})
    for position, operand in enumerate((lhs, rhs, sums)):
        contraction.operands[position] = operand
    matrices = ([loop for loop in axes if loop in (M, N, K)] for axes in (gemm.lhs_axes, gemm.rhs_axes, gemm.sums_axes))
    contraction.attributes["indexing_maps"] = maps_attribute([projection(3, axes) for axes in matrices])
    contraction.attributes["iterator_types"] = iterators(3, [K])

    # The epilogue sees the sums as one matrix, whose rows are their axes up to M.
    corner = [place.offset if isinstance(place := places[loop], Span) else place for loop in gemm.sums_axes]
    split, extents = gemm.sums_axes.index(M) + 1, dims(gemm.sums)
    starts = (ravel(corner[side], extents[side]) for side in (slice(split), slice(split, None)))
    _on_part(gemm.epilogue, [Span(start, span.size) for start, span in zip(starts, spans, strict=False)], {0: sums})


def _on_part(op: ir.OpView, spans: Sequence[Span], given: dict[int, ir.Value]) -> None:
    def part(operand: ir.Value, map: ir.AffineMap) -> ir.Value:
        axes = zip(results_of(map), dims(operand), strict=True)
        places = [spans[at.position] if isinstance(at, ir.AffineDimExpr) else Span.whole(size) for at, size in axes]
        return subview(operand, places) if places else operand

    operands = enumerate(zip(op.operands, indexing_maps(op), strict=True))
    tile(op, spans, {position: given[position] if position in given else part(*each) for position, each in operands})
