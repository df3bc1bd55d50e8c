"""Runs the body of a structured op in one thread, on a run of neighbouring elements."""

from collections.abc import Mapping, Sequence

from ...ir.index import Index
from ...ir.mlir import body_of, ir
from ...ir.structured import indexing_maps, indices_at, inline_body, runs_along_rows
from .accesses import joined, load, scalars_of, store


def used_operands(op: ir.OpView) -> list[int]:
    return [number for number, value in enumerate(body_of(op).arguments) if next(iter(value.uses), None) is not None]


def read_run(operand: ir.Value, map: ir.AffineMap, position: Sequence[Index], length: int) -> list[ir.Value]:
    if not isinstance(operand.type, ir.MemRefType):
        return [operand] * length
    if runs_along_rows(map):
        return scalars_of(load(operand, indices_at(map, position), length))
    # Those that are one element are merged later.
    return [load(operand, indices_at(map, each), 1) for each in _positions(position, length)]


def compute_run(op: ir.OpView, position: Sequence[Index], length: int, given: Mapping[int, Sequence[ir.Value]]) -> None:
    """Emits an elementwise op on a run: it reads the operands that are not `given`, and stores the results."""
    maps, operands = indexing_maps(op), list(op.operands)
    used = used_operands(op)
    runs = {at: given[at] if at in given else read_run(operands[at], maps[at], position, length) for at in used}
    scalars = ({body_of(op).arguments[at]: run[step] for at, run in runs.items()} for step in range(length))
    places = _positions(position, length)
    results = [inline_body(op, each, at.__getitem__) for each, at in zip(scalars, places, strict=True)]
    for number, run in enumerate(zip(*results, strict=True), len(op.inputs)):
        store(joined(run), operands[number], indices_at(maps[number], position))


def _positions(start: Sequence[Index], length: int) -> list[Sequence[Index]]:
    return [start, *([*start[:-1], start[-1] + step] for step in range(1, length))]
