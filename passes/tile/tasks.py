"""Parallel loops over tasks. Each thread runs its own, and then any that its neighbours have not begun:

    scf.forall (%thread) in (2) {
      scf.for %owner, from %thread round the others {
        scf.while (%turn = memref.atomic_rmw addi 1, %next[%owner]) < the owner's share { the task }
      }
    }

So a core that is slow, or wakes late, holds the call up by one task at most, while equal cores keep the
tasks that they had in the last call, and so their caches. A task's result does not depend on who runs it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..ir.index import Index, Span, forall, loop, select, values, when
from ..ir.mlir import DYNAMIC, arith, ir, memref, scf
from ..ir.scalars import constant, integer_type

_MOST_OWNERS = 4  # that one thread looks at, since each look moves a cache line
_APART = 16  # counters' widths, so that no two share a pair of lines


class Task(NamedTuple):
    number: Index
    owner: Index  # the thread that runs it, unless another is quicker


@contextmanager
def tasks(count: Index, threads: Index | None = None) -> Iterator[Task]:
    """Emits a parallel loop with one task for each thread or, given `threads`, a run of them."""
    if (count if threads is None else threads).static == 1:
        with loop(0, count) as serial:
            yield Task(serial.index, Index(0))
    elif threads is None or count.ceildiv(threads).static == 1:
        with forall(count) as thread:
            yield Task(thread, thread)
    else:
        with _in_turns(count, threads) as task:
            yield task


def part_of(position: Index, parts: Index, share: Index, extent: Index) -> Span:
    if parts.static == 1:
        return Span.whole(extent)
    span = Span(position * share, share)
    return span if extent.static is not None and (parts * share).static == extent.static else span.within(extent)


@contextmanager
def _in_turns(count: Index, threads: Index) -> Iterator[Task]:
    # A thread's first turn is its own without asking, so with one each, nothing is shared.
    turns, one = count.ceildiv(threads), constant(integer_type(64), 1)
    is_shared = Index(2).at_most(turns)
    counters = memref.alloc(ir.MemRefType.get([DYNAMIC, _APART], one.type), [threads.value], [])
    with loop(0, select(is_shared, threads, 0)) as each:
        memref.store(one, counters, values([each.index, 0]))

    with forall(threads) as thread, loop(0, select(is_shared, threads.min(_MOST_OWNERS), 1)) as further:
        owner = (further.index + thread) % threads
        share = part_of(owner, threads, turns, count)

        def claim() -> list[ir.Value]:
            taken = memref.atomic_rmw(arith.AtomicRMWKind.addi, one, counters, values([owner, 0]))
            return [arith.index_cast(ir.IndexType.get(), taken)]

        [first] = when(Index(1).at_most(further.index), claim, values([0]))
        working = scf.WhileOp([first.type], [first])
        test, body = (region.blocks.append(first.type) for region in working.regions)
        with ir.InsertionPoint(test):
            scf.ConditionOp((Index(test.arguments[0]) + 1).at_most(share.size), list(test.arguments))
        with ir.InsertionPoint(body):
            yield Task(share.offset + body.arguments[0], owner)
            scf.YieldOp(when(is_shared, claim, [turns.value]))
