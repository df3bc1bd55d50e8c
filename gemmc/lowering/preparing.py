"""Splits `@layer_prepare` into parts that share nothing, so that weights are packed one at a time and only once.

    func.func @layer_prepare(%w, %v) {             func.func @layer_prepare_3fa2(%w) {
      return pack(%w), pack(%v)            ->        return pack(%w)

A part is named by a hash of its text. Equal parts are one function, and other graphs know its results by that name.
"""

import hashlib
from collections import defaultdict

from ..passes.core.signature import PREPARE, Signature
from ..passes.ir.annotations import argument_notes, retype, signature_of
from ..passes.ir.mlir import clone, func, functions, ir, terminator
from ..passes.ir.ordering import inputs_of
from ..passes.ir.outlining import define, text_of
from ..runtime.program import Part
from .packing_trace import trace


def split_preparation(module: ir.Module) -> tuple[Signature | None, list[Part]]:
    """Replaces any `@layer_prepare` by its parts, and returns its signature too."""
    whole = next((each for each in functions(module) if each.sym_name.value == PREPARE), None)
    return (signature_of(whole), _parts_of(whole)) if whole else (None, [])


def _parts_of(whole: func.FuncOp) -> list[Part]:
    """A part that only copies a constant gets no function. Nor does one that packs codes: see `weights/moving.py`."""
    results, notes = list(terminator(whole).operands), argument_notes(whole)
    order = {op: place for place, op in enumerate(whole.entry_block.operations)}
    parts, needs, defined = list[Part](), dict[int, set[ir.Value]](), set[str]()
    for position, result in enumerate(results):
        source, packing, moves = trace(result)
        if source is not None and not moves:
            parts.append(Part(None, (source,), (position,), packing))
        else:
            needs[position] = _needed_for(result)
    for outputs in _sharing_constants(needs):
        needed = set[ir.Value]().union(*map(needs.__getitem__, outputs))
        inputs = sorted(value.arg_number for value in needed if isinstance(value.owner, ir.Block))
        arguments = [whole.arguments[number] for number in inputs]
        part = func.FuncOp(PREPARE, ([each.type for each in arguments], []), ip=False, loc=whole.location)
        with ir.InsertionPoint(part.add_entry_block()):
            copies = dict(zip(arguments, part.arguments, strict=True))
            for op in sorted({value.owner for value in needed.difference(arguments)}, key=order.__getitem__):
                clone(op, copies)
            func.ReturnOp([copies[results[position]] for position in outputs])
        retype(part, [notes[number] | {"name": f"constant{place}"} for place, number in enumerate(inputs)])
        name = f"{PREPARE}_{hashlib.sha256(text_of(part).encode()).hexdigest()[:16]}"
        if name not in defined:
            define(part, name, whole)
            defined.add(name)
        parts.append(Part(name, tuple(inputs), tuple(outputs)))
    whole.erase()
    return parts


def _needed_for(result: ir.Value) -> set[ir.Value]:
    needed, pending = set[ir.Value](), [result]
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += [] if isinstance(value.owner, ir.Block) else inputs_of(value.owner)
    return needed


def _sharing_constants(needs: dict[int, set[ir.Value]]) -> list[list[int]]:
    """Groups the results that read the same constants, so that those are read once."""
    groups = defaultdict[frozenset[ir.Value], list[int]](list)
    for position, needed in needs.items():
        groups[frozenset(value for value in needed if isinstance(value.owner, ir.Block))].append(position)
    return list(groups.values())
