"""Refuses, by name, the ops that compile only for a CPU."""

from ..core.signature import SIZE
from ..ir.annotations import argument_notes, result_notes
from ..ir.attributes import is_marked
from ..ir.base import Pass
from ..ir.mlir import functions, ir, math, name_of, refuse, walk
from ..ir.ordering import operations_of
from ..ir.scalars import element_of
from ..ir.structured import UNTUNED

_IN_F64 = {each.OPERATION_NAME for each in (math.SinOp, math.CosOp, math.PowFOp, math.FPowIOp)}


class CheckForGpu(Pass):
    """Refuse what has no GPU kernel."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            for notes in (notes for notes in result_notes(function) if "updates" in notes):
                raise refuse(function, f"has an 'update_cache' of {notes['updates']!r}, which runs only on a CPU")
            for notes in (notes for notes in argument_notes(function) if notes.get("dtype") == SIZE):
                raise refuse(function, f"takes the size {notes['name']!r} as an input, which only a CPU's layer can")
            for op in operations_of(function):
                if reason := _objection(op):
                    raise refuse(op, f"has no GPU kernel, since {reason}; compile it for a CPU")


def _objection(op: ir.OpView) -> str | None:
    if name_of(op) == "cf.assert":
        return "a kernel cannot report that its check has failed"
    if is_marked(op, UNTUNED):
        return "it needs upstream's generic lowering"
    for inner in walk(op) if len(op.regions) else ():
        is_wide = any(isinstance(element_of(each), ir.F64Type) for each in inner.results)
        if inner.name in _IN_F64 or (is_wide and inner.name != "arith.constant"):
            return "it computes in f64"
    return None
