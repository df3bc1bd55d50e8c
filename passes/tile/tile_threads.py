"""Divides each group of GEMMs between threads.

    %y = gemm(%x, %w)

    %y = scf.forall (%thread) in (%count) shared_outs(%out) {
      %part = gemm(%x[rows], %w[columns])
      tensor.parallel_insert_slice %part into %out[rows, columns]
    }

A dynamic M falls into one of a few classes, each with a grid of its own. They share one loop nest,
whose bounds are selected at run time. When K is sliced, each slice sums into its own rows of a
buffer; a second `scf.forall` adds the slices in order and applies the epilogue once. A large block is
cut into a few pieces, which are its thread's turns, so that `take-turns` can give some to another.

A batch becomes a list of tasks, of which each thread takes a run. Its products are cut only where
they would not divide evenly. For a batch, or a dynamic N or K, the call itself weighs the grids.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..core.errors import Error
from ..core.limits import MAX_THREADS
from ..dialect.gemm import Gemm, N
from ..dialect.groups import Group, Homes
from ..ir.annotations import choice_of, target_of
from ..ir.base import Pass, option, remark
from ..ir.index import Index, Span, loop
from ..ir.mlir import before, erase_dead_ops, ir, is_marked, scf
from ..ir.scalars import add, element_of
from ..ir.structured import empty, extract, generic, zeros
from ..machine import blocking
from ..machine.blocking import Grid
from .batches import one_product, products_in
from .division import Blocks, Division
from .tasks import BY_ROWS, Task, part_of, tasks


@dataclass(frozen=True)
class TileThreads(Pass):
    """Divide a batch, M, N and, if threads would idle, K between the target's threads."""

    needs_target = True

    m: int | None = option("threads along M; giving any of m, n and k fixes the grid", MAX_THREADS)
    n: int | None = option("threads along N", MAX_THREADS)
    k: int | None = option("threads along K", MAX_THREADS)
    max_k_slices: int | None = option("the most slices of K that the pass may choose (default 16)", MAX_THREADS)

    def run(self, module: ir.Module) -> None:
        threads = target_of(module).threads
        for group in Group.all_in(module):
            with before(group.last):
                _split(group, self._division(group, threads))
        erase_dead_ops(module)

    def _division(self, group: Group, threads: int) -> Division:
        gemm, tuned = group.leader, choice_of(group.leader.contraction).threads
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
        (m, _, k), (mr, nr, _) = gemm.extents(), gemm.granules
        n, most = sum(member.shape[N] or 0 for member in group.members), m.upper_bound
        classes: dict[int, Grid] = {}
        row_cost = blocking.FRESH_ROW_COST if _has_fresh_rows(gemm) else blocking.EDGE_COST
        for rows in blocking.row_classes(mr) if m.static is None else [m.static]:
            grid = blocking.thread_grid(rows, n, k.static or 0, (mr, nr), threads, self.max_k_slices or 16, row_cost)
            pieces = blocking.in_pieces(grid, rows, n, k.static or 0, (mr, nr)) if grid.threads == threads > 1 else grid
            if not classes or (pieces != classes[max(classes)] and rows <= (most or rows)):
                classes[rows] = pieces
                scope = f"from M = {rows}, " if m.static is None else ""
                cut = f", in {pieces.m}x{pieces.n} pieces" if pieces != grid else ""
                remark(gemm.id, "threads", f"{scope}{grid} (M x N x K): {_why(grid, threads)}{cut}")
        return classes


def _has_fresh_rows(gemm: Gemm) -> bool:
    """As a quantizer leaves them: each in the cache of the thread that would get it if only M were divided."""
    return is_marked((gemm.lhs_decode or gemm.contraction).operands[0].owner, BY_ROWS)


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
    nest = _Nest(group, division)
    sliced = [grid.k > 1 for grid in division.grids]
    if all(sliced) or not any(sliced):
        group.replace_with(nest.with_k_sliced() if all(sliced) else nest.with_k_whole())
        return
    branch = scf.IfOp(nest.blocks.k_parts.at_most(1), [value.type for value in group.destinations], has_else=True)
    for block, emit in (branch.then_block, nest.with_k_whole), (branch.else_block, nest.with_k_sliced):
        with ir.InsertionPoint(block):
            scf.YieldOp(emit())
    group.replace_with(branch.results)


@dataclass
class _Share:
    """What one task works on."""

    task: Task
    group: Group  # of plain GEMMs
    product: Index
    slice: Index
    rows: Span
    columns: list[Span]  # for each chain


class _Nest:
    def __init__(self, group: Group, division: Division) -> None:
        self.group, self.blocks, self.products = group, Blocks(group, division), products_in(group.leader)
        self.count = self.products * self.blocks.count
        self.threads = division.threads
        if self.threads and self.threads.static != 1:
            self.threads = self.threads.min(self.count).max(1)
        self.slices_stored = division.of_grid(lambda grid: grid.k if grid.k > 1 else 0)

    @contextmanager
    def _shares(self, outputs: Sequence[ir.Value], slices: Index) -> Iterator[_Share]:
        group, blocks = self.group, self.blocks
        with tasks(self.count, outputs, self.threads) as task:
            product, place = Index(0), task.number
            if group.leader.is_batched:
                product, place = place // blocks.count, place % blocks.count
                group = Group([one_product(group.leader, product)])
            rows = blocks.rows(block := place // slices)
            rows = Span(rows.offset, rows.size * task.present)
            yield _Share(task, group, product, place % slices, rows, blocks.columns(block))

    def with_k_whole(self) -> list[ir.Value]:
        with self._shares(self.group.destinations, Index(1)) as share:
            share.task.parts += share.group.compute(
                share.rows, share.columns, Span.whole(self.blocks.k), share.task.outputs
            )
        return share.task.outputs

    def with_k_sliced(self) -> list[ir.Value]:
        height = self.products * self.slices_stored * self.blocks.m
        buffers = [empty([height, gemm.extents()[N]], element_of(gemm.init)) for gemm in _in_order(self.group)]
        with self._shares(buffers, self.blocks.k_parts) as share:
            depth, homes = self.blocks.depth(share.slice), iter(share.task.outputs)
            lhs = share.group.activations(share.rows, depth)
            for chain, columns in zip(share.group.chains, share.columns, strict=True):
                stored = [self._in_buffer(share.product, share.slice, share.rows), columns]
                for gemm in chain.members:
                    operands = lhs[gemm], gemm.rhs(columns, depth), zeros(extract(next(homes), stored))
                    share.task.parts.append((gemm.accumulate([share.rows, columns, depth], *operands), stored))
        return self._reduce(share.task.outputs)

    def _reduce(self, buffers: list[ir.Value]) -> list[ir.Value]:
        """The threads that sliced a block share its reduction, by rows."""
        slices, identity = self.blocks.k_parts, ir.AffineMap.get_identity(2)
        with self._shares(self.group.destinations, slices) as share:
            mine = part_of(share.slice, slices, share.rows.size.ceildiv(slices), share.rows.size)
            rows = Span(share.rows.offset + mine.offset, mine.size)
            sliced = dict(zip(_in_order(share.group), buffers, strict=True))

            def summation(gemm: Gemm, columns: Span, homes: Homes) -> ir.Value:
                with loop(0, slices, carried=[gemm.start(rows, columns, homes)]) as slice:
                    addend = extract(sliced[gemm], [self._in_buffer(share.product, slice.index, rows), columns])
                    slice.carried = generic([addend], slice.carried, [identity] * 2, lambda a, b: [add(b, a)]).results
                return slice.carried[0]

            share.task.parts += share.group.finish(rows, share.columns, share.task.outputs, summation)
        return share.task.outputs

    def _in_buffer(self, product: Index, slice: Index, rows: Span) -> Span:
        return Span((product * self.blocks.k_parts + slice) * self.blocks.m + rows.offset, rows.size)


def _in_order(group: Group) -> list[Gemm]:
    return [gemm for chain in group.chains for gemm in chain.members]
