"""What the ops of a function depend on before it is tiled, and an order that respects it."""

from collections.abc import Iterable, Mapping, Sequence

from .annotations import argument_notes
from .mlir import DYNAMIC, captured_values, func, ir, scf


def blocks_of(function: func.FuncOp) -> list[ir.Block]:
    """Lists the function's block, and the body of each loop over time."""
    return [function.entry_block, *(op.body for op in function.entry_block.operations if isinstance(op, scf.ForOp))]


def operations_of(function: func.FuncOp) -> list[ir.OpView]:
    """Lists the ops of those blocks, with a loop's ahead of the loop itself."""
    operations = list(function.entry_block.operations)
    if scf.ForOp not in map(type, operations):
        return operations
    return [each for op in operations for each in (*(op.body.operations if isinstance(op, scf.ForOp) else ()), op)]


def inputs_of(op: ir.OpView) -> list[ir.Value]:
    return [*op.operands, *captured_values(op)]


def needed_for(values: Iterable[ir.Value], block: ir.Block) -> set[ir.Value]:
    """Collects those values, and all that `block` computes them from."""
    needed = set(values)
    for op in reversed(list(block.operations)):
        if not needed.isdisjoint(op.results):
            needed.update(inputs_of(op))
    return needed


def constant_values(function: func.FuncOp) -> set[ir.Value]:
    """Collects the constant arguments, and all that follows from them alone."""
    arguments = zip(function.arguments, argument_notes(function), strict=True)
    known = {value for value, notes in arguments if notes.get("role") == "constant"}
    for op in operations_of(function):
        is_static = all(DYNAMIC not in getattr(result.type, "shape", ()) for result in op.results)
        if is_static and known.issuperset(inputs_of(op)):
            known.update(op.results)
    return known


def sink_early_readers(block: ir.Block, together: Mapping[ir.OpView, Sequence[ir.OpView]] = {}) -> None:
    """Moves each op after what it reads. An op in `together` takes its place with those others, in that order."""
    end, *pending = reversed(list(block.operations))
    waiting = {result for op in pending for result in op.results}
    while pending:
        ops = together.get(pending[-1], pending[-1:])
        needed = [value for op in ops for value in inputs_of(op) if value in waiting]
        if missing := [value.owner for value in needed if value.owner not in ops]:
            pending.extend(reversed(missing))
        elif not len(results := pending.pop().results) or not waiting.isdisjoint(results):
            for op in ops:
                op.move_before(end)
                waiting.difference_update(op.results)


def move_up(value: ir.Value, anchor: ir.OpView) -> None:
    """Moves what computes `value` to before `anchor`, if it stands later in the same block."""
    op = value.owner
    if isinstance(op, ir.OpView) and op.operation.block == anchor.operation.block and anchor.is_before_in_block(op):
        for operand in op.operands:
            move_up(operand, anchor)
        op.move_before(anchor)
