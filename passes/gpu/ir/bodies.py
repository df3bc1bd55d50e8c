"""Runs the body of a structured op in one thread, on a run of neighbouring elements."""

from collections.abc import Mapping, Sequence

from ...ir.index import Index
from ...ir.mlir import body_of, clone, ir, linalg, terminator
from ...ir.structured import axes_of, indexing_maps, indices_at
from .accesses import joined, load, scalars_of, store


def inline_body(op: ir.OpView, scalars: Sequence[ir.Value | None], position: Sequence[Index]) -> list[ir.Value]:
    """`scalars` are the operands' elements; one that the body does not use may be None."""
    mapping = {old: new for old, new in zip(body_of(op).arguments, scalars, strict=False) if new is not None}
    for inner in list(body_of(op).operations)[:-1]:
        if isinstance(inner, linalg.IndexOp):
            mapping[inner.result] = position[inner.dim.value].value
        else:
            clone(inner, mapping)
    return [mapping.get(value, value) for value in terminator(op).operands]


def used_operands(op: ir.OpView) -> list[int]:
    return [number for number, value in enumerate(body_of(op).arguments) if next(iter(value.uses), None) is not None]


def runs_along_rows(map: ir.AffineMap) -> bool:
    """Whether neighbours in the last loop are neighbours in the operand."""
    return axes_of(map)[-1:] == [map.n_dims - 1]


def read_run(operand: ir.Value, map: ir.AffineMap, position: Sequence[Index], length: int) -> list[ir.Value]:
    if not isinstance(operand.type, ir.MemRefType):
        return [operand] * length
    if runs_along_rows(map):
        return scalars_of(load(operand, indices_at(map, position), length))
    # Those that are one element are merged later.
    return [load(operand, indices_at(map, each), 1) for each in _positions(position, length)]


def compute_run(op: ir.OpView, position: Sequence[Index], length: int, given: Mapping[int, Sequence[ir.Value]]) -> None:
    """Of an elementwise op: it reads the operands that are not `given`, and stores the results."""
    maps, operands = indexing_maps(op), list(op.operands)
    runs = {
        number: given[number] if number in given else read_run(operands[number], maps[number], position, length)
        for number in used_operands(op)
    }
    results = [
        inline_body(op, [runs[number][step] if number in runs else None for number in range(len(maps))], each)
        for step, each in enumerate(_positions(position, length))
    ]
    for number, scalars in enumerate(zip(*results, strict=True), len(op.inputs)):
        store(joined(scalars), operands[number], indices_at(maps[number], position))


def _positions(start: Sequence[Index], length: int) -> list[Sequence[Index]]:
    return [start, *([*start[:-1], start[-1] + step] for step in range(1, length))]
