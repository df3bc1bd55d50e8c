"""Divides each GEMM between threads.

    %y = gemm(%x, %w)

    %y = scf.forall (%thread) in (%count) shared_outs(%out) {
      %part = gemm(%x[rows], %w[columns])
      tensor.parallel_insert_slice %part into %out[rows, columns]
    }

A dynamic M falls into one of a few classes, each with a grid of its own. They share one loop nest,
whose bounds are selected at run time. When K is sliced, each slice sums into its own rows of a
buffer; a second `scf.forall` adds the slices in order and applies the epilogue once.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .support import blocking
from .support.annotations import target_of
from .support.base import Pass, option, remark
from .support.blocking import Grid
from .support.errors import Error
from .support.gemm import Gemm
from .support.index import Index, Span, loop, select
from .support.limits import MAX_THREADS
from .support.mlir import (
    before,
    erase_dead_ops,
    ir,
    refuse,
    scf,
)
from .support.parallel import forall, part_of
from .support.scalars import add, element_of
from .support.structured import empty, extract, generic, zeros

Classes = dict[int, Grid]  # by the least M of each


@dataclass(frozen=True)
class TileThreads(Pass):
    """Divide M, N and, if threads would idle, K between the target's threads."""

    needs_target = True

    m: int | None = option("threads along M; giving any of m, n and k fixes the grid", MAX_THREADS)
    n: int | None = option("threads along N", MAX_THREADS)
    k: int | None = option("threads along K", MAX_THREADS)
    max_k_slices: int | None = option("the most slices of K that the pass may choose (default 16)", MAX_THREADS)

    def run(self, module: ir.Module) -> None:
        threads = target_of(module).threads
        for gemm in Gemm.all_in(module):
            with before(gemm.last):
                _split(gemm, self._classes(gemm, threads))
        erase_dead_ops(module)

    def _classes(self, gemm: Gemm, threads: int) -> Classes:
        m, n, k = gemm.extents()
        if n.static is None or k.static is None:
            raise refuse(gemm.contraction, "has a dynamic N or K; both must be static")
        if self.m or self.n or self.k:
            grid = Grid(self.m or 1, self.n or 1, self.k or 1)
            if grid.threads > MAX_THREADS:
                raise Error(f"a grid of {grid.m}x{grid.n}x{grid.k} threads is past the limit of {MAX_THREADS}")
            remark(gemm.id, "threads", f"{grid.m}x{grid.n}x{grid.k} (M x N x K): as asked")
            return {1: grid}
        mr, nr, _ = gemm.granules
        classes: Classes = {}
        for rows in blocking.row_classes(mr) if m.static is None else [m.static]:
            grid = blocking.thread_grid(rows, n.static, k.static, (mr, nr), threads, self.max_k_slices or 16)
            if not classes or grid != classes[max(classes)]:
                classes[rows] = grid
                scope = f"from M = {rows}, " if m.static is None else ""
                remark(gemm.id, "threads", f"{scope}{grid.m}x{grid.n}x{grid.k} (M x N x K): {_why(grid, threads)}")
        return classes


def _why(grid: Grid, threads: int) -> str:
    if grid.k > 1:
        return "too few tiles to occupy the threads with K whole"
    if grid.threads < threads:
        return f"too little work for all {threads} threads"
    return "the squarest blocks that keep K whole" if threads > 1 else "one thread"


def _split(gemm: Gemm, classes: Classes) -> None:
    if all(grid.threads == 1 for grid in classes.values()):
        return
    nest = _Nest(gemm, classes)
    sliced = [grid.k > 1 for grid in classes.values()]
    if all(sliced) or not any(sliced):
        gemm.replace_with(nest.with_k_sliced() if all(sliced) else nest.with_k_whole())
        return
    branch = scf.IfOp(nest.k_parts.at_most(1), [value.type for value in gemm.destinations], has_else=True)
    for block, emit in (branch.then_block, nest.with_k_whole), (branch.else_block, nest.with_k_sliced):
        with ir.InsertionPoint(block):
            scf.YieldOp(emit())
    gemm.replace_with(branch.results)


class _Nest:
    def __init__(self, gemm: Gemm, classes: Classes) -> None:
        self.gemm = gemm
        self.m, self.n, self.k = gemm.extents()
        _, nr, group = gemm.granules
        n, k = self.n.static, self.k.static
        assert n is not None and k is not None
        first, *later = classes.items()
        conditions = [(Index(least).at_most(self.m), grid) for least, grid in later]

        def by_class(property: Callable[[Grid], int]) -> Index:
            chosen = Index(property(first[1]))
            for condition, grid in conditions:
                chosen = select(condition, property(grid), chosen)
            return chosen

        self.count = by_class(lambda grid: grid.threads)
        self.m_parts = by_class(lambda grid: grid.m)
        self.n_parts = by_class(lambda grid: grid.n)
        self.k_parts = by_class(lambda grid: grid.k)
        self.n_share = by_class(lambda grid: blocking.share(n, grid.n, nr))
        self.k_share = by_class(lambda grid: blocking.share(k, grid.k, group))
        self.slices_stored = by_class(lambda grid: grid.k if grid.k > 1 else 0)

    def with_k_whole(self) -> list[ir.Value]:
        gemm = self.gemm
        with forall(self.count, gemm.destinations) as (op, parts):
            thread, outputs = Index(op.induction_variables[0]), list(op.inner_iter_args)
            rows, columns = self._block(thread)
            sums = gemm.decode_and_accumulate(rows, columns, Span.whole(self.k), gemm.start(rows, columns, outputs))
            stored = gemm.stored(rows, columns)
            parts += [(part, stored) for part in gemm.finish(sums, stored, outputs)]
        return list(op.results)

    def with_k_sliced(self) -> list[ir.Value]:
        gemm = self.gemm
        buffer = empty([self.slices_stored * self.m, self.n], element_of(gemm.init))
        with forall(self.count, [buffer]) as (op, parts):
            thread = Index(op.induction_variables[0])
            slice = thread % self.k_parts
            rows, columns = self._block(thread // self.k_parts)
            depth = part_of(slice, self.k_parts, self.k_share, self.k)
            stored = [Span(slice * self.m + rows.offset, rows.size), columns]
            start = zeros(extract(op.inner_iter_args[0], stored))
            parts.append((gemm.decode_and_accumulate(rows, columns, depth, start), stored))
        return self._reduce(op.results[0])

    def _reduce(self, slices: ir.Value) -> list[ir.Value]:
        """The threads that sliced a block share its reduction, by rows."""
        gemm = self.gemm
        identity = ir.AffineMap.get_identity(2)
        with forall(self.count, gemm.destinations) as (op, parts):
            thread = Index(op.induction_variables[0])
            block_rows, columns = self._block(thread // self.k_parts)
            mine = part_of(thread % self.k_parts, self.k_parts, block_rows.size.ceildiv(self.k_parts), block_rows.size)
            rows = Span(block_rows.offset + mine.offset, mine.size)
            outputs = list(op.inner_iter_args)
            with loop(0, self.k_parts, carried=[gemm.start(rows, columns, outputs)]) as slice:
                addend = extract(slices, [Span(slice.index * self.m + rows.offset, rows.size), columns])
                slice.carried = generic([addend], slice.carried, [identity] * 2, lambda a, b: [add(b, a)]).results
            stored = gemm.stored(rows, columns)
            parts += [(part, stored) for part in gemm.finish(slice.carried[0], stored, outputs)]
        return list(op.results)

    def _block(self, number: Index) -> tuple[Span, Span]:
        rows = part_of(number // self.n_parts, self.m_parts, self.m.ceildiv(self.m_parts), self.m)
        return rows, part_of(number % self.n_parts, self.n_parts, self.n_share, self.n)
