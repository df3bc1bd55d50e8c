"""Divides each group of GEMMs between threads.

    gemmc.gemm(%x, %w) outs(%y)

    scf.forall (%thread) in (%count) {
      gemmc.gemm(%x[rows], %w[columns]) outs(%y[rows, columns])
    }

A dynamic M falls into one of a few classes, each with a grid of its own. They share one loop nest,
whose bounds are selected at run time. When K is sliced, each slice sums into its own rows of a
buffer; a second `scf.forall` adds the slices in order and applies the epilogue once. A large block is
cut into a few pieces, so that a thread that is done can take some from another (`tasks.py`).

A batch becomes a list of tasks, of which each thread takes a run. Its products are cut only where
they would not divide evenly. For a batch, or a dynamic N or K, the call itself weighs the grids.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ..core.errors import Error
from ..core.limits import MAX_THREADS
from ..dialect.base import N
from ..dialect.gemm import Gemm
from ..dialect.groups import Group
from ..dialect.lazy_rows import is_lazy
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, option, remark
from ..ir.buffers import allocate
from ..ir.index import Index, Span, branch, loop
from ..ir.mlir import before, ir, refuse
from ..ir.scalars import add
from ..ir.structured import extract, generic, scratch, zeros
from ..machine import blocking, costs
from ..machine.blocking import Grid
from .division import Division, Shares
from .tasks import part_of, tasks


class TileThreads(Pass, needs_target=True):
    """Divide a batch, M, N and, if threads would idle, K between the target's threads."""

    m: int | None = option("threads along M; giving any of m, n and k fixes the grid", MAX_THREADS, least=1)
    n: int | None = option("threads along N", MAX_THREADS, least=1)
    k: int | None = option("threads along K", MAX_THREADS, least=1)
    max_k_slices: int | None = option(
        "the most slices of K that the pass may choose (default 16)", MAX_THREADS, least=1
    )

    def run(self, module: ir.Module) -> None:
        threads = target_of(module).threads
        for group in (
            group for group in Group.all_in(module) if not (group.leader.chooses or group.leader.is_winograd)
        ):
            with before(group.last):
                _split(group, self._division(group, threads))
        erase_dead_ops(module)

    def _division(self, group: Group, threads: int) -> Division:
        gemm, tuned = group.leader, group.leader.choice and group.leader.choice.threads
        if self.m or self.n or self.k:
            grid = Grid(self.m or 1, self.n or 1, self.k or 1)
            if grid.threads > MAX_THREADS:
                raise Error(f"a grid of {grid} threads is past the limit of {MAX_THREADS}")
            remark(gemm.id, "threads", f"{grid} (M x N x K): as asked")
            return Division.by_rows(group, {1: grid}, grid.threads)
        if tuned:
            remark(gemm.id, "threads", f"{tuned} (M x N x K): as tuned")
            return Division(tuned, [], Index(threads) if gemm.is_batched else None)
        if gemm.is_one_fixed_matrix:
            return Division.by_rows(group, self._classes(group, threads), threads)
        division = Division.by_cost(group, threads)
        remark(gemm.id, "threads", _describe(division, gemm.is_batched))
        return division

    def _classes(self, group: Group, threads: int) -> dict[int, Grid]:
        gemm = group.leader
        (m, _, k), (mr, nr, _) = gemm.extents, gemm.granules
        n, most = sum(map(_multiplied_columns, group.members)), m.upper_bound
        classes: dict[int, Grid] = {}
        on_tiles = gemm.plan and gemm.plan.instruction.on_tiles
        row_cost = costs.FRESH_EDGE if gemm.fresh_rows else costs.STAGED_EDGE if on_tiles else costs.EDGE
        for rows in blocking.row_classes(mr) if m.static is None else [m.static]:
            grid = blocking.thread_grid(rows, n, k.static or 0, (mr, nr), threads, self.max_k_slices or 16, row_cost)
            pieces = grid
            if grid.threads == threads > 1:
                again = costs.LAZY_EDGE if is_lazy(gemm.lhs) else costs.EDGE
                pieces = blocking.in_pieces(grid, rows, n, k.static or 0, (mr, nr), again)
            if not classes or (pieces != classes[max(classes)] and rows <= (most or rows)):
                classes[rows] = pieces
                scope = f"from M = {rows}, " if m.static is None else ""
                cut = f", in {pieces.m}x{pieces.n} pieces" if pieces != grid else ""
                remark(gemm.id, "threads", f"{scope}{grid} (M x N x K): {_why(grid, threads)}{cut}")
        return classes


def _multiplied_columns(gemm: Gemm) -> int:
    return (gemm.shape[N] or 0) - (gemm.granules[N] - gemm.last_columns if gemm.last_columns else 0)


def _why(grid: Grid, threads: int) -> str:
    if grid.k > 1:
        return "too few tiles to occupy the threads with K whole"
    if grid.threads < threads:
        return f"too little work for all {threads} threads"
    return "the cheapest blocks that keep K whole" if threads > 1 else "one thread"


def _describe(division: Division, is_batched: bool) -> str:
    threads = division.threads and division.threads.static
    if threads == 1:
        return "one thread"
    grid = "the grid that each call finds best" if division.later else f"{division.first} (M x N x K)"
    return f"{threads or 'they'} share the batch first, with each product cut by {grid}" if is_batched else grid


def _split(group: Group, division: Division) -> None:
    if not group.leader.is_batched and all(grid.threads == 1 for grid in division.grids):
        return
    nest, sliced = _Nest(group, division), [grid.k > 1 for grid in division.grids]
    if all(sliced):
        nest.with_k_sliced()
    elif not any(sliced):
        nest.with_k_whole()
    else:
        branch(nest.shares.k_parts.at_most(1), nest.with_k_whole, nest.with_k_sliced)
    group.erase()


class _Share(NamedTuple):
    """What one task works on."""

    group: Group  # of GEMMs with no batch
    product: Index
    slice: Index
    rows: Span
    columns: list[Span]  # for each chain


class _Nest:
    def __init__(self, group: Group, division: Division) -> None:
        self.group, self.shares, self.products = group, Shares(group, division), group.leader.products
        self.count = self.products * self.shares.count
        self.threads = division.threads
        if self.threads and self.threads.static != 1:
            self.threads = self.threads.min(self.count).max(1)
        self.slices_stored = division.of_grid(lambda grid: grid.k if grid.k > 1 else 0)

    @contextmanager
    def _tasks(self, slices: Index) -> Iterator[_Share]:
        members, shares = self.group.members, self.shares
        with tasks(self.count, self.threads) as task:
            product, place = Index(0), task.number
            if self.group.leader.is_batched:
                product, place = place // shares.count, place % shares.count
                members = [self.group.leader.product(product)]
            group = Group([replace(gemm, place=gemm.place._replace(thread=task.owner)) for gemm in members])
            yield _Share(group, product, place % slices, shares.rows(place // slices), shares.columns(place // slices))

    def with_k_whole(self) -> None:
        with self._tasks(Index(1)) as share:
            for gemm in share.group.parts(share.rows, share.columns, Span.whole(self.shares.k)):
                gemm.emit()

    def with_k_sliced(self) -> None:
        """Emits two parallel loops. In the second, the threads that sliced a block add its slices, by rows."""
        members, slices = [gemm for chain in self.group.chains for gemm in chain], self.shares.k_parts
        for gemm in (gemm for gemm in members if not gemm.epilogue):
            raise refuse(gemm.op, "has no epilogue, so it is a part of another GEMM, and its K cannot be sliced again")
        height = self.products * self.slices_stored * self.shares.m
        buffers = [allocate([height, gemm.extents[N]], gemm.total) for gemm in members]

        def slice_of(buffer: ir.Value, share: _Share, slice: Index, rows: Span, columns: Span) -> ir.Value:
            top = (share.product * slices + slice) * self.shares.m + rows.offset
            return extract(buffer, [Span(top, rows.size), columns])

        def parts(share: _Share, rows: Span, depth: Span) -> Iterator[tuple[Gemm, ir.Value, Span]]:
            columns = [own for chain, own in zip(share.group.chains, share.columns, strict=True) for _ in chain]
            return zip(share.group.parts(rows, share.columns, depth), buffers, columns, strict=True)

        with self._tasks(slices) as share:
            for gemm, buffer, columns in parts(share, share.rows, self.shares.depth(share.slice)):
                gemm.only_sums(slice_of(buffer, share, share.slice, share.rows, columns)).emit()
        with self._tasks(slices) as share:
            mine = part_of(share.slice, slices, share.rows.size.ceildiv(slices), share.rows.size)
            rows, maps = Span(share.rows.offset + mine.offset, mine.size), [ir.AffineMap.get_identity(2)] * 2
            for gemm, buffer, columns in parts(share, rows, Span.whole(self.shares.k)):
                sums = zeros(scratch([rows.size, columns.size], gemm.total))
                with loop(0, slices) as slice:
                    addend = slice_of(buffer, share, slice.index, rows, columns)
                    generic([addend], [sums], maps, lambda a, b: [add(b, a)])
                gemm.finish(sums)
