"""Has each thread run its own tasks one after another.

    scf.forall (%thread, %turn) in (2, 6) { body }

    scf.forall (%thread) in (2) { scf.for %turn = 0 to 6 { body } }

On tensors the two loops had to be one, since an iteration of an `scf.forall` writes one slice, and a
thread's share of a batch is many.
"""

from dataclasses import dataclass

from .support.base import Pass
from .support.index import Index, loop
from .support.mlir import DYNAMIC, before, find_all, integers, ir, refuse, scf


@dataclass(frozen=True)
class TakeTurns(Pass):
    """Make the inner loop of each two-dimensional scf.forall serial."""

    def run(self, module: ir.Module) -> None:
        for op in [op for op in find_all(module, scf.ForallOp) if op.rank > 1]:
            if len(op.results) or (integers(op.staticLowerBound), integers(op.staticStep)) != ([0, 0], [1, 1]):
                raise refuse(op, "must be two bufferized loops from 0 in steps of 1")
            with before(op):
                _split(op)
            op.erase()


def _split(op: scf.ForallOp) -> None:
    dynamic = iter(op.dynamicUpperBound)
    threads, turns = (next(dynamic) if bound == DYNAMIC else bound for bound in integers(op.staticUpperBound))
    parallel = scf.ForallOp([0], [threads], [1], [])
    parallel.terminator()
    with ir.InsertionPoint.at_block_begin(parallel.body), loop(0, Index(turns)) as turn:
        for old, new in zip(op.induction_variables, (*parallel.induction_variables, turn.index.value), strict=True):
            old.replace_all_uses_with(new)
        for inner in list(op.body.operations)[:-1]:
            ir.InsertionPoint.current.insert(inner.operation.detach_from_parent())
