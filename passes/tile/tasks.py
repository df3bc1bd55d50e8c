"""Building an `scf.forall` whose threads each write their own part of shared tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..ir.index import Index, Span, loop
from ..ir.mlir import ir, scf, tensor
from ..ir.structured import insert, slice_arguments

BY_ROWS = "gemmc.by_rows"  # on a loop that gives each thread an equal run of its results' rows

Parts = list[tuple[ir.Value, Sequence[Span]]]  # for each shared output, a task's part and where it goes


@dataclass
class Task:
    """Inside the loop, add to `parts`. After it, `outputs` are its results."""

    number: Index
    outputs: list[ir.Value]
    present: Index = field(default_factory=lambda: Index(1))  # 0 for a turn past the last task, which must do nothing
    parts: Parts = field(default_factory=list)


@contextmanager
def tasks(count: Index, shared: Sequence[ir.Value], threads: Index | None = None) -> Iterator[Task]:
    """One task for each thread or, given `threads`, a run of them: a second loop, which `take-turns` makes serial."""
    if threads is not None and threads.static == 1:
        with loop(0, count, carried=shared) as serial:
            yield (task := Task(serial.index, serial.carried))
            serial.carried = inserted(task.parts, task.outputs)
        task.outputs = serial.carried
        return
    turns = Index(1) if threads is None else count.ceildiv(threads)
    bounds = [count] if threads is None or turns.static == 1 else [threads, turns]
    stops = [bound.value if bound.static is None else bound.static for bound in bounds]
    op = scf.ForallOp([0] * len(bounds), stops, [1] * len(bounds), list(shared))
    with ir.InsertionPoint(op.body):
        thread, *turn = map(Index, op.induction_variables)
        task = Task(thread * turns + turn[0] if turn else thread, list(op.inner_iter_args))
        if turn and not count.is_multiple_of(bounds[0]):
            task.present = (count - task.number.min(count)).min(1)
            task.number = task.number * task.present
        yield task
        arguments = [slice_arguments(spans) for _, spans in task.parts]
    with ir.InsertionPoint(op.terminator().block):
        for (part, _), whole, where in zip(task.parts, task.outputs, arguments, strict=True):
            tensor.ParallelInsertSliceOp(part, whole, *where)
    task.outputs = list(op.results)


def inserted(parts: Parts, wholes: Sequence[ir.Value]) -> list[ir.Value]:
    return [insert(part, whole, spans) for (part, spans), whole in zip(parts, wholes, strict=True)]


def part_of(position: Index, parts: Index, share: Index, extent: Index) -> Span:
    if parts.static == 1:
        return Span.whole(extent)
    span = Span(position * share, share)
    return span if extent.static is not None and (parts * share).static == extent.static else span.within(extent)
