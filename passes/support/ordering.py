"""What the ops at the top level of a function depend on, and an order that respects it."""

from collections.abc import Mapping, Sequence

from .annotations import argument_notes
from .mlir import DYNAMIC, captured_values, func, ir, terminator


def inputs_of(op: ir.OpView) -> list[ir.Value]:
    return [*op.operands, *captured_values(op)]


def constant_values(function: func.FuncOp) -> set[ir.Value]:
    """The constant arguments, and all that follows from them alone."""
    arguments = zip(function.arguments, argument_notes(function), strict=True)
    known = {value for value, notes in arguments if notes.get("role") == "constant"}
    for op in function.entry_block.operations:
        is_static = all(DYNAMIC not in getattr(result.type, "shape", ()) for result in op.results)
        if is_static and known.issuperset(inputs_of(op)):
            known.update(op.results)
    return known


def sink_early_readers(function: func.FuncOp, together: Mapping[ir.OpView, Sequence[ir.OpView]] = {}) -> None:
    """Moves each op after what it reads. An op in `together` takes its place with those others, in that order."""
    end = terminator(function)
    placed: set[ir.Value] = set(function.arguments)
    pending = list(reversed(list(function.entry_block.operations)[:-1]))
    while pending:
        ops = together.get(pending[-1], pending[-1:])
        needed = [value for op in ops for value in inputs_of(op) if value not in placed]
        if missing := [value.owner for value in needed if value.owner not in ops]:
            pending.extend(reversed(missing))
        elif not placed.issuperset(pending.pop().results):
            for op in ops:
                op.move_before(end)
                placed.update(op.results)
