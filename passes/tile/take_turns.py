"""Has each thread run its own tasks one after another, and then any that its neighbours have not begun.

    scf.forall (%owner, %turn) in (2, 6) { body }

    scf.forall (%thread) in (2) {
      scf.for %owner, from %thread round the others {
        scf.while (%turn = memref.atomic_rmw addi 1, %next[%owner]) < 6 { body }
      }
    }

So a core that is slow, or wakes late, holds the call up by one task at most, while equal cores keep the
tasks that they had in the last call, and so their caches. A task's result does not depend on who runs it.

On tensors the two loops had to be one, since an iteration of an `scf.forall` writes one slice, and a
thread's share is many.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..ir.base import Pass
from ..ir.index import Index, loop, select, values
from ..ir.mlir import (
    DYNAMIC,
    arith,
    before,
    constant,
    find_all,
    integer_type,
    integers,
    ir,
    memref,
    move_here,
    refuse,
    scf,
)

_MOST_OWNERS = 4  # that one thread looks at, since each look moves a cache line
_APART = 16  # counters' widths, so that no two share a pair of lines


@dataclass(frozen=True)
class TakeTurns(Pass):
    """Make the inner loop of each two-dimensional scf.forall serial, and let idle threads take from it."""

    def run(self, module: ir.Module) -> None:
        for op in [op for op in find_all(module, scf.ForallOp) if op.rank > 1]:
            if len(op.results) or (integers(op.staticLowerBound), integers(op.staticStep)) != ([0, 0], [1, 1]):
                raise refuse(op, "must be two bufferized loops from 0 in steps of 1")
            with before(op):
                _split(op)
            op.erase()


def _split(op: scf.ForallOp) -> None:
    dynamic = iter(op.dynamicUpperBound)
    threads, turns = (Index(next(dynamic) if bound == DYNAMIC else bound) for bound in integers(op.staticUpperBound))
    # A thread's first turn is its own without asking, so with one each, nothing is shared.
    is_shared, one = Index(2).at_most(turns), constant(integer_type(64), 1)
    counters = memref.alloc(ir.MemRefType.get([DYNAMIC, _APART], one.type), [threads.value], [])
    with loop(0, select(is_shared, threads, 0)) as each:
        memref.store(one, counters, values([each.index, 0]))

    parallel = scf.ForallOp([0], [threads.static or threads.value], [1], [])
    parallel.terminator()
    with (
        ir.InsertionPoint.at_block_begin(parallel.body),
        loop(0, select(is_shared, threads.min(_MOST_OWNERS), 1)) as further,
    ):
        owner = (further.index + parallel.induction_variables[0]) % threads

        def claim() -> ir.Value:
            taken = memref.atomic_rmw(arith.AtomicRMWKind.addi, one, counters, values([owner, 0]))
            return arith.index_cast(ir.IndexType.get(), taken)

        first = _either(Index(1).at_most(further.index), claim, Index(0))
        working = scf.WhileOp([first.type], [first])
        test, body = (region.blocks.append(first.type) for region in working.regions)
        with ir.InsertionPoint(test):
            scf.ConditionOp((Index(test.arguments[0]) + 1).at_most(turns), list(test.arguments))
        with ir.InsertionPoint(body):
            for old, new in zip(op.induction_variables, (owner.value, body.arguments[0]), strict=True):
                old.replace_all_uses_with(new)
            move_here(list(op.body.operations)[:-1])
            scf.YieldOp([_either(is_shared, claim, turns)])


def _either(condition: ir.Value, emit: Callable[[], ir.Value], otherwise: Index) -> ir.Value:
    branch = scf.IfOp(condition, [ir.IndexType.get()], has_else=True)
    for block, result in (branch.then_block, emit), (branch.else_block, lambda: otherwise.value):
        with ir.InsertionPoint(block):
            scf.YieldOp([result()])
    return branch.result
