"""Leaves one function, which refers to nothing outside itself. Other tools write whole programs.

    ml_program.global private @w(dense_resource<w> : tensor<8x4xf32>) : tensor<8x4xf32>
    func.func private @dense(%x, %w) { linalg.matmul ... }          func.func @main(%x) {
    func.func @main(%x) {                                     ->      %w = arith.constant dense<"0x...">
      %w = ml_program.global_load_const @w                            linalg.matmul ...
      call @dense(%x, %w)

`compile` has taken large constants out by now: see `gemmc/lowering/lifting.py`.
"""

from ..core.limits import MAX_CALL_DEPTH, MAX_OPS, MAX_SCALAR_OPS
from ..ir.attributes import is_marked, read_attribute
from ..ir.base import Pass, run_upstream
from ..ir.mlir import arith, before, find_all, func, functions, ir, refuse, replace, tensor, walk
from ..ir.parsing import as_refusal
from ..ir.resources import embed_resources

_ENTRY_NAMES = "main", "forward"
_LOADS = "ml_program.global_load", "ml_program.global_load_const"
_STORE = "ml_program.global_store"


class ResolveSymbols(Pass):
    """Choose the function to compile, inline its calls, make constants of its globals, and drop the rest."""

    def run(self, module: ir.Module) -> None:
        keep_one_function(module)
        embed_resources(module)


def keep_one_function(module: ir.Module) -> None:
    """Does all of the pass but read the resources. What is no symbol stays, for `check-input` to refuse."""
    if len(module.body.operations) < 2 or not functions(module):
        return
    entry = _entry_of(module)
    _check_calls(entry, _symbols(module))
    for op in _symbols(module).values():
        op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    del entry.attributes["sym_visibility"]
    try:
        # The inliner would canonicalize, which merges the `tensor.empty` ops that stand for separate buffers.
        run_upstream(module, "symbol-dce", "inline{default-pipeline=}")
        for call in find_all(module, func.CallOp):
            raise refuse(call, f"calls {call.callee}, which MLIR cannot inline")
        _read_globals(module)
        run_upstream(module, "symbol-dce")
    except ir.MLIRError as error:
        raise as_refusal(error) from None


def _symbols(module: ir.Module) -> dict[str, ir.OpView]:
    return {name: op for op in module.body.operations if isinstance(name := read_attribute(op, "sym_name"), str)}


def _entry_of(module: ir.Module) -> func.FuncOp:
    defined = functions(module)
    candidates = [op for op in defined if read_attribute(op, "sym_visibility", "public") == "public"] or defined
    chosen = [op for op in candidates if op.sym_name.value in _ENTRY_NAMES] or candidates
    if len(chosen) > 1:
        names = ", ".join(f"@{op.sym_name.value}" for op in chosen)
        advice = "leave only one public, or name only one @main or @forward"
        raise refuse(chosen[1], f"is one of several that could be compiled: {names:.300}; {advice}")
    return chosen[0]


def _check_calls(entry: func.FuncOp, symbols: dict[str, ir.OpView]) -> None:
    """Refuses calls that cannot be inlined, or whose inlining would pass the limits."""
    measured: dict[str, tuple[int, int]] = {}  # each function's ops and depth of calls, once inlined

    def measure(function: func.FuncOp, callers: tuple[str, ...]) -> tuple[int, int]:
        ops, depth = len(walk(function)), 0
        for call in find_all(function, func.CallOp):
            name = call.callee.value
            if name in callers:
                raise refuse(call, f"calls @{name} recursively, which is not supported")
            if symbols[name].is_external:
                raise refuse(call, f"calls @{name}, which has no body")
            if name not in measured and len(callers) <= MAX_CALL_DEPTH:
                measured[name] = measure(symbols[name], (*callers, name))
            if name not in measured or measured[name][1] >= MAX_CALL_DEPTH:
                raise refuse(call, f"nests calls deeper than the limit of {MAX_CALL_DEPTH}")
            ops, depth = ops + measured[name][0], max(depth, measured[name][1] + 1)
        if depth and ops > MAX_OPS + MAX_SCALAR_OPS:
            raise refuse(function, f"is past the limit of {MAX_OPS + MAX_SCALAR_OPS} ops once its calls are inlined")
        return ops, depth

    measure(entry, (entry.sym_name.value,))


def _read_globals(module: ir.Module) -> None:
    """Replaces each load of a global with its value. Upstream has no pass for it."""
    symbols = _symbols(module)
    for op in find_all(module, *_LOADS, _STORE):
        reference = op.attributes["global"]
        source = symbols.get(reference.value) if isinstance(reference, ir.FlatSymbolRefAttr) else None
        if source is None:
            raise refuse(op, f"uses {reference}, which is not a global of this module")
        if is_marked(source, "is_mutable"):
            raise refuse(op, f"uses {reference}, which is mutable; a layer has no state, so make it an argument")
        value = source.attributes.get("value")
        if value is None or _is_extern(value):
            raise refuse(op, f"reads {reference}, which has no value; give it one, or make it an argument")
        with before(op):
            constant = arith.ConstantOp(value.type, value).result
            replace(op, [constant if constant.type == op.result.type else tensor.cast(op.result.type, constant)])


def _is_extern(value: ir.Attribute) -> bool:
    is_literal = isinstance(value, ir.DenseElementsAttr | ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr)
    return not is_literal and not str(value).startswith("dense_resource<")
