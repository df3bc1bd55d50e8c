"""Moves whatever depends only on constants into a function that runs once.

    func.func @layer(%x, %w {constant})            func.func @layer_prepare(%w) {
      %packed = linalg.generic ins(%w)               %packed = linalg.generic ins(%w)
      gemmc.gemm(%x, %packed)              ->        return %packed
                                                   func.func @layer(%x, %packed {constant})
                                                     gemmc.gemm(%x, %packed)

The results of `@layer_prepare` are, in order, the constants of `@layer`. They are all that a
compiled layer keeps. First, whatever is the same in every step of a loop over time moves ahead of it.
"""

from ..core.signature import LAYER, PREPARE
from ..ir.annotations import argument_notes, result_notes, retype
from ..ir.base import Pass, erase_dead_ops
from ..ir.mlir import arith, before, clone, func, functions, ir, linalg, refuse, replace, scf, tensor, users
from ..ir.ordering import blocks_of, constant_values, inputs_of
from ..ir.reshapes import behind_reshapes, reshaped_like


class HoistConstants(Pass):
    """Move weight packing, and all else that depends only on constants, to @layer_prepare."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            if function.sym_name.value not in (LAYER, PREPARE):
                raise refuse(function, "is not @layer; run infer-signature first")
        if [function.sym_name.value for function in functions(module)] == [LAYER]:
            _hoist(module, functions(module)[0])


def _hoist_from_loop(loop: scf.ForOp) -> None:
    varying, copies = set(loop.body.arguments), dict[ir.Value, ir.Value]()
    invariant = []
    for op in list(loop.body.operations)[:-1]:
        if not len(op.results) or varying.intersection(inputs_of(op)):
            varying.update(op.results)
            continue
        with before(loop):
            clone(op, copies)
        invariant.append(op)
    for op in (op for op in reversed(invariant) if not _is_free(op)):
        replace(op, [copies[result] for result in op.results])


def _hoist(module: ir.Module, layer: func.FuncOp) -> None:
    for loop in [block.owner for block in blocks_of(layer)[1:]]:
        _hoist_from_loop(loop)
        erase_dead_ops(module)
    notes = argument_notes(layer)
    given = [value for value, note in zip(layer.arguments, notes, strict=True) if note.get("role") == "constant"]
    known = constant_values(layer)
    hoisted = dict.fromkeys(
        op for op in list(layer.entry_block.operations)[:-1] if len(op.results) and known.issuperset(op.results)
    )
    candidates = [*given, *(result for op in hoisted if not _is_free(op) for result in op.results)]
    kept = [value for value in candidates if any(_stays(user, hoisted) for user in users(value))]
    if not given and not kept:
        return
    roots = {value: behind_reshapes(value) for value in kept}
    firsts = {root: value for value, root in reversed(roots.items())}  # one copy serves all its shapes
    kept = [value for value in kept if firsts[roots[value]] == value]

    with ir.InsertionPoint(layer):
        prepare = func.FuncOp(PREPARE, ([value.type for value in given], []))
    with ir.InsertionPoint(prepare.add_entry_block()):
        copies = dict(zip(given, prepare.arguments, strict=True))
        for op in hoisted:
            clone(op, copies)
        func.ReturnOp([copies[value] for value in kept])
    dtypes = [{key: note[key] for key in note.keys() & {"dtype"}} for note in (notes[v.arg_number] for v in given)]
    retype(prepare, [{"name": f"constant{position}", **dtype} for position, dtype in enumerate(dtypes)])

    arguments = {roots[value]: layer.entry_block.add_argument(value.type, value.location) for value in kept}
    for value, root in roots.items():
        with ir.InsertionPoint.at_block_begin(layer.entry_block), value.location:
            value.replace_all_uses_with(
                arguments[root] if firsts[root] == value else reshaped_like(arguments[root], value)
            )
    for op in reversed(hoisted):
        if not any(users(result) for result in op.results):
            op.erase()
    for value in reversed(given):
        del notes[value.arg_number]
        layer.entry_block.erase_argument(value.arg_number)
    retype(layer, notes + [{"role": "constant"}] * len(kept), result_notes(layer))
    erase_dead_ops(module)


def _is_free(op: ir.OpView) -> bool:
    """Scalars, buffers and zeroed sums are cheaper to make again than to keep."""
    if isinstance(op, arith.ConstantOp):
        return not isinstance(op.result.type, ir.ShapedType)
    return isinstance(op, tensor.EmptyOp | linalg.FillOp) or not isinstance(op.results[0].type, ir.ShapedType)


def _stays(op: ir.OpView, hoisted: dict[ir.OpView, None]) -> bool:
    while not isinstance(op.operation.parent.opview, func.FuncOp):
        op = op.operation.parent.opview
    return op not in hoisted or _is_free(op)
