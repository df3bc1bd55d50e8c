"""Writes attention as a loop nest round two GEMMs and an online softmax.

    scf.forall a head and a block of its queries {
      scf.for a block of the keys in the band {
        pack them, and their values
        scf.for a run of the queries, with all the members of the group {
          %scores = gemmc.gemm(%queries, %keys)
          the softmax's step, which gives %weights
          %sums += gemmc.gemm(%weights, %values)
        }
      }
    }

A row is a query of one member, so the group reads its keys once. A run takes only the keys that the band leaves it,
and none if a mask leaves none. `tile-registers` takes the GEMMs on from here, as it does any other.

Up to one run of queries has a nest of its own. It reads the keys and values where they lie, and may slice them between
the threads, whose states are then merged in order.
"""

import math
from contextlib import AbstractContextManager
from functools import partial

from ..dialect.attention import Attention, Band
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.buffers import allocate, strided_view, subview
from ..ir.index import Index, Span, blocks, branch, loop, select, values, when
from ..ir.lookups import unravel
from ..ir.mlir import arith, instead_of, ir, refuse
from ..ir.scalars import constant, convert, integer_type, type_of
from ..ir.structured import copy, counters, generic
from ..machine import blocking
from ..machine.instruction import ROW_PADDING
from ..machine.target import Target
from ..tile.tasks import Task, part_of, tasks
from .masks import can_mask_blocks
from .online_softmax import Running, Score
from .products import InPlace, Packed

_TASKS_A_THREAD = 4  # with fewer, the last to finish shows
_EQUAL_TASKS_A_THREAD = 2  # where each thread has as many heads; every further task packs its keys again


class TileAttention(Pass, needs_target=True):
    """Divide attention between threads, and into blocks of queries and keys."""

    def run(self, module: ir.Module) -> None:
        for attention in Attention.all_in(module):
            if len(attention.op.results):
                raise refuse(attention.op, "is on tensors; run bufferize first")
            with instead_of(attention.op):
                _tile(attention, target_of(module))
            erase_dead_ops(module)


def _tile(op: Attention, target: Target) -> None:
    packed = Packed(op, target)
    plan = packed.first.plan
    run, most = blocking.attention_blocks(op.group, plan.tile[0], plan.instruction.has_short_vectors)
    tests_blocks = can_mask_blocks(op.op.score.blocks[0])
    skipped = " and those ".join(["outside the band"] * bool(op.band) + ["that a mask hides"] * tests_blocks)
    shape = f"heads of {op.depth.static or 'a dynamic size'}, in groups of {op.group}"
    remark(None, "attention", shape + f"; it skips the keys {skipped}" * bool(skipped))

    def few() -> None:
        nest = _Nest(op, InPlace(op, target), run, run, tests_blocks, target.threads)
        remark(None, "attention", f"up to {run} queries: {nest.products}")
        nest.slice_keys()

    def many() -> None:
        remark(None, "attention", f"blocks of up to {most} queries: {packed}")
        _Nest(op, packed, run, most, tests_blocks, target.threads).divide_queries()

    if op.queries.static is None:
        branch(op.queries.at_most(run), few, many)
    else:
        (few if op.queries.static <= run else many)()


class _Nest:
    def __init__(self, op: Attention, products: Packed, run: int, most: int, tests_blocks: bool, threads: int) -> None:
        """A run has that many queries, and a task at `most` so many."""
        self.op, self.products, self.run, self.most, self.tests_blocks = op, products, run, most, tests_blocks
        self.band, self.heads = op.band or Band(), Index.product(op.heads)
        self.padded_width = op.width.round_up(products.second.layout.columns)
        rows = (op.queries * op.group).max(blocking.ROWS_OF_A_CACHE_READ)
        keys = self._keys_for(Span.whole(op.queries)).size
        work = self.heads * (rows * keys * (op.depth + op.width) + blocking.HEAD_COST)
        self.threads = (work // blocking.THREAD_GRAIN).min(threads).max(1) if threads > 1 else Index(1)

    def _keys_for(self, queries: Span) -> Span:
        """Returns the keys that any of those queries sees."""
        extents = self.op.queries, self.op.keys
        first = self.band.first_key(queries.offset, *extents)
        return Span(first, self.band.stop_key((queries.offset + queries.size).less(1), *extents).less(first))

    def _tasks(self, count: Index) -> AbstractContextManager[Task]:
        return tasks(count, self.threads if self.threads.static == 1 else self.threads.min(count).max(1))

    def _enter(self, head: Index) -> None:
        self.head = unravel(head, self.op.heads)[: len(self.op.heads)]

    def divide_queries(self) -> None:
        op = self.op
        each = select((self.heads % self.threads).at_most(0), _EQUAL_TASKS_A_THREAD, _TASKS_A_THREAD)
        wanted = Index(1) if self.threads.static == 1 else (self.threads * each).ceildiv(self.heads.max(1))
        height = op.queries.ceildiv(wanted.max(op.queries.ceildiv(self.most))).round_up(self.run).min(self.most)
        count = op.queries.ceildiv(height)
        with self._tasks(self.heads * count) as task:
            head, turn = unravel(task.number, [0, count])
            # Under a causal mask the later blocks are the longer, so they alternate with the earlier ones.
            block = select((turn % 2).at_most(0), count - 1 - turn // 2, turn // 2)
            queries = Span(block * height, height).within(op.queries)
            self._enter(head)
            self._finish(self._attend(queries, self._keys_for(queries)), queries)

    def slice_keys(self) -> None:
        """Cuts each head's keys into as many slices as give the threads equal shares."""
        heads, threads, queries = self.heads, self.threads, Span.whole(self.op.queries.min(self.run))
        keys, rows = self._keys_for(queries), queries.size * self.op.group
        is_uneven = arith.andi(Index(1).at_most(heads % threads), heads.at_most(threads * 2 * _TASKS_A_THREAD))
        parts = select((threads % heads.max(1)).at_most(0), threads // heads.max(1), threads)
        slices = (
            Index(1)
            if threads.static == 1
            else select(is_uneven, parts.min(keys.size // blocking.KEYS_OF_A_SLICE), 1).max(1)
        )
        is_sliced = Index(2).at_most(slices)
        states = Running.allocated(select(is_sliced, heads * slices * rows, 0), self.padded_width)

        def keep(state: Running, number: Index) -> None:
            for own, kept in zip(state, states.part(Span(number * rows, rows)), strict=True):
                copy(own, kept)

        with self._tasks(heads * slices) as task:
            head, slice = unravel(task.number, [0, slices])
            own = part_of(slice, slices, keys.size.ceildiv(slices).round_up(self.products.granule), keys.size)
            self._enter(head)
            state = self._attend(queries, Span(keys.offset + own.offset, own.size))
            branch(is_sliced, partial(keep, state, task.number), partial(self._finish, state, queries))
        with loop(0, select(is_sliced, heads, 0)) as each:
            state = states.part(Span(each.index * slices * rows, rows))
            with loop(1, slices) as later:
                state.take_in(states.part(Span((each.index * slices + later.index) * rows, rows)))
            self._enter(each.index)
            self._finish(state, queries)

    def _stage(self, queries: Span) -> None:
        op, count, rows = self.op, len(self.op.op.pieces), Span.whole(queries.size * self.op.group)

        def body(*staged: ir.Value) -> list[ir.Value]:
            row, column = counters(2)
            elements = op.query(*values([*self.head, row % op.group, queries.offset + row // op.group, column]))
            return [convert(each, staged[0].type) for each in elements]

        pieces = [subview(self.queries, [rows, Span(op.depth // count * at, op.depth // count)]) for at in range(count)]
        generic([], pieces, [ir.AffineMap.get_identity(2)] * count, body)

    def _finish(self, state: Running, queries: Span) -> None:
        def body(sums: ir.Value, total: ir.Value, old: ir.Value) -> list[ir.Value]:
            return [convert(arith.mulf(sums, arith.divf(constant(total.type, 1), op.divisor(total))), old.type)]

        op, (query, member, column) = self.op, map(ir.AffineDimExpr.get, range(3))
        start, (*_, by_member, by_query) = op.result.start([*self.head, Index(0), queries.offset]), op.result.strides
        result = strided_view(
            op.result.flat, start, [queries.size, Index(op.group), op.width], [by_query, by_member, Index(1)]
        )
        row, sums = query * op.group + member, subview(state.sums, [None, Span.whole(op.width)])
        maps = [ir.AffineMap.get(3, 0, each) for each in ([row, column], [row], [query, member, column])]
        generic([sums, state.total], [result], maps, body)

    def _attend(self, queries: Span, keys: Span) -> Running:
        """Emits one task, and returns the state of its rows."""
        op, products, rows = self.op, self.products, self.run * self.op.group
        self.queries = products.first.activations(self.most * op.group, op.depth)
        self._stage(queries)
        products.allocate()
        self.scores = self.weights = allocate([rows, products.block + ROW_PADDING], type_of("f32"))
        if products.second.format.name != "f32":
            self.weights = products.second.activations(rows, Index(products.block))
        state = Running.allocated(Index(self.most * op.group), self.padded_width).part(
            Span.whole(queries.size * op.group)
        )
        state.clear()
        with (
            blocks(keys.size, products.block) as block,
            loop(0, queries.size, self.run, [constant(integer_type(1), 1)]) as runs,
        ):
            local = Span(runs.index, (queries.size - runs.index).min(self.run))
            runs.carried = self._run(
                queries.offset, local, Span(keys.offset + block.offset, block.size), state, *runs.carried
            )
        return state

    def _run(self, top: Index, local: Span, keys: Span, state: Running, is_unpacked: ir.Value) -> list[ir.Value]:
        """Emits a run of queries against a block of keys, if it sees any. Returns whether those are still unpacked."""
        queries, rows = (
            Span(top + local.offset, local.size),
            Span(local.offset * self.op.group, local.size * self.op.group),
        )
        seen, state = self._keys_for(queries), state.part(rows)
        start = seen.offset.less(keys.offset).min(keys.size).round_down(self.products.granule)
        columns = Span(start, (seen.offset + seen.size).less(keys.offset).min(keys.size).less(start))
        own, scores = (
            Span(keys.offset + start, columns.size),
            subview(self.scores, [Span.whole(rows.size), Span.whole(columns.size)]),
        )

        def step() -> list[ir.Value]:
            branch(is_unpacked, partial(self.products.pack, self.head, keys), lambda: None)
            self._step(rows, columns, state, scores, queries, own)
            return [constant(integer_type(1), 0)]

        is_seen = self._sees(queries, own, state) if self.tests_blocks else Index(1).at_most(columns.size)
        return when(is_seen, step, [is_unpacked])

    def _sees(self, queries: Span, keys: Span, state: Running) -> ir.Value:
        """Emits whether a mask leaves any of those keys. The last query usually shows that, and is asked first."""
        with loop(0, 2, carried=[constant(integer_type(1), 0)]) as turn:
            skipped = select(turn.index.at_most(0), queries.size.less(1), 0)
            count = select(turn.carried[0], 0, queries.size.less(skipped))
            rows = Span(skipped * self.op.group, count * self.op.group)
            scores = subview(self.scores, [Span.whole(rows.size), Span.whole(keys.size)])
            score = self._score(Span(queries.offset + skipped, count), keys, is_banded=False)
            turn.carried = [arith.ori(turn.carried[0], state.part(rows).is_changed_by(scores, score))]
        return turn.carried[0]

    def _step(self, rows: Span, columns: Span, state: Running, scores: ir.Value, queries: Span, keys: Span) -> None:
        op, products, height = self.op, self.products, Span.whole(rows.size)
        padded = subview(self.scores, [height, Span.whole(columns.size.round_up(products.granule))])
        products.score(subview(self.queries, [rows, Span.whole(op.depth)]), self.head, keys, columns, padded)
        old, raise_most = state.old_most(), partial(state.raise_most, scores)
        if op.band:
            last = queries.offset + queries.size - 1
            corners = ((last, keys.offset), (queries.offset, keys.offset + keys.size - 1))
            is_inside = arith.andi(*(op.band.holds(*each, op.queries, op.keys) for each in corners))
            branch(is_inside, *(partial(raise_most, self._score(queries, keys, each)) for each in (False, True)))
        else:
            raise_most(self._score(queries, keys, is_banded=False))
        state.shrink(old)
        weights = subview(self.weights, [height, Span.whole(columns.size)])
        state.weigh(scores, weights)
        products.add_values(weights, self.head, keys, columns, state.sums)

    def _score(self, queries: Span, keys: Span, is_banded: bool) -> Score:
        op = self.op

        def score(row: Index, column: Index, product: ir.Value) -> ir.Value:
            query = queries.offset + row // op.group
            [value] = op.score(*values([*self.head, row % op.group, query, keys.offset + column]), product)
            if not is_banded:
                return value
            own = self._keys_for(Span(query, Index(1)))
            ends = ((end.less(keys.offset).min(keys.size)) for end in (own.offset, own.offset + own.size))
            place, first, stop = (arith.index_cast(integer_type(32), each.value) for each in (column, *ends))
            is_seen = arith.cmpi(arith.CmpIPredicate.ult, arith.subi(place, first), arith.subi(stop, first))
            return arith.select(is_seen, value, constant(value.type, -math.inf))

        return score
