"""Divides each GEMM into the block tiles of its instance, over its batch and its slices of K too.

    gemmc.gemm(%a, %b) outs(%y)        ->       scf.forall (%block) in (%count) {
                                                  gemmc.gemm, on subviews of 256 rows and 256 columns
                                                }

If the instance splits K, each slice's blocks store their sums apart, and a second kernel adds those and applies the
epilogue. It adds them in f32 and in order, with no atomics, so a result is the same in every run. The slices are whole
tiles of K, and differ by at most one.

Blocks that run at the same time have neighbouring numbers. Those go down a few rows of blocks before they move to the
next column, so that together they cover a squarish patch, and find each other's operands in the cache.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ..dialect.base import K, M, N, Operand
from ..dialect.gemm import Gemm
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.buffers import allocate, subview
from ..ir.index import Index, Span, forall
from ..ir.lookups import unravel
from ..ir.mlir import arith, instead_of, ir, refuse
from .ir.attributes import classes_of, gpu_of, instance_of
from .machine.instances import Instance
from .machine.machines import Gpu

_PATCH_ROWS = 8  # of blocks


class TileBlocks(Pass):
    """Tile each GEMM into a parallel loop over blocks."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for gemm in Gemm.on_buffers(module):
            with instead_of(gemm.op):
                instance = instance_of(gemm.op)
                _tile(gemm, instance, gpu, []) if instance.split == 1 else _split_k(gemm, instance, gpu)
        erase_dead_ops(module)


def _split_k(gemm: Gemm, instance: Instance, gpu: Gpu) -> None:
    if gemm.shape[K] is None:
        raise refuse(gemm.op, "has a dynamic K, which cannot be split")
    sizes, [(most, _)] = list(gemm.sizes), classes_of(gemm.op)
    sizes[-3] = sizes[-3].min(most) if most else sizes[-3]  # so that the workspace does not grow with another class's M
    rows, columns = gemm.loops.matrix(sizes, Index.product)
    partial = allocate([instance.split, rows, columns], gemm.total)
    _tile(gemm, instance, gpu, [partial])

    def added(row: ir.Value, column: ir.Value, *scalars: ir.Value) -> Sequence[ir.Value]:
        assert gemm.epilogue is not None
        return gemm.epilogue(row, column, reduce(arith.addf, scalars[: instance.split]), *scalars[instance.split :])

    first, *others = (subview(partial, [Index(slice), None, None]) for slice in range(instance.split))
    inputs = *(Operand(each, ir.AffineMap.get_identity(2)) for each in others), *gemm.inputs
    replace(gemm, inputs=inputs, epilogue=added).finish(first)
    remark(None, "unfused", "add the slices of K")


def _tile(gemm: Gemm, instance: Instance, gpu: Gpu, partial: Sequence[ir.Value]) -> None:
    """Emits the loop over blocks. `partial` has the buffer for the slices' sums, if K is split."""
    down, across = (gemm.extents[loop].ceildiv(instance.block[loop]) for loop in (M, N))
    count = gemm.products * instance.split * down * across
    with forall(count) as block:
        slice, product, within = unravel(_by_die(block, count, gpu.dies), [0, gemm.products, down * across])
        for buffer in partial:
            gemm = gemm.only_sums(subview(buffer, [slice, None, None]))
            part = _slice_of_k(slice, gemm.extents[K], instance)
            gemm = replace(gemm, epilogue=lambda _, __, total, ___: [total], slice_of_k=part)
        spans = []
        for loop, position in zip((M, N), _in_patches(within, down, across), strict=True):
            start, size = position * instance.block[loop], Index(instance.block[loop])
            spans.append(Span(start, (gemm.extents[loop] - start).min(size) if "mn"[loop] in instance.padded else size))
        gemm = gemm.product(product) if gemm.is_batched else gemm
        gemm.part(spans[M], spans[N], Span.whole(gemm.extents[K])).emit()


def _by_die(number: Index, count: Index, dies: int) -> Index:
    """Renumbers blocks, which the hardware deals to its dies in turn, so that each die's cache gets a run."""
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
    if depth.is_multiple_of(step * instance.split):
        return Span(slice * (depth // instance.split), depth // instance.split)
    start, stop = ((each * depth.ceildiv(step)).ceildiv(instance.split) * step for each in (slice, slice + 1))
    return Span(start, stop.min(depth) - start)
