"""Turns tensors into memrefs, by upstream's one-shot bufferization.

    func.func @layer(%x: tensor, %out: tensor {output}) -> tensor

    func.func @layer(%x: memref, %out: memref {output})

Only outputs may be written. Temporaries become `memref.alloc`, which `plan-workspace` removes.
"""

from dataclasses import dataclass

from ..ir.annotations import argument_notes, retype
from ..ir.base import Pass
from ..ir.buffers import root_of
from ..ir.mlir import before, find_all, func, functions, ir, memref, replace, run_upstream, terminator, to_attribute
from ..ir.structured import generic
from .pass_destinations import PassDestinations


@dataclass(frozen=True)
class Bufferize(Pass):
    """Bufferize in place, with results written into output arguments."""

    def run(self, module: ir.Module) -> None:
        PassDestinations().run(module)
        notes = [argument_notes(function) for function in functions(module)]
        for function, arguments in zip(functions(module), notes, strict=True):
            writable = [ir.BoolAttr.get(argument.get("role") == "output") for argument in arguments]
            function.arg_attrs = to_attribute([{"bufferization.writable": flag} for flag in writable])
        run_upstream(
            module,
            "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map}",
            # Together these fold the copies of each slice onto itself.
            *("cse", "canonicalize") * 2,
        )
        for function, arguments in zip(functions(module), notes, strict=True):
            end = terminator(function)
            outputs = [
                value for value, note in zip(function.arguments, arguments, strict=True) if note.get("role") == "output"
            ]
            with before(end):
                for result, output in zip(end.operands, outputs, strict=False):
                    if root_of(result) != output:
                        memref.copy(result, output)
                func.ReturnOp([])
            replace(end, [])
            retype(function, arguments)
        run_upstream(module, "canonicalize")
        for copy in find_all(module, memref.CopyOp):
            # Upstream lowers a contiguous copy to memcpy, but any other to a runtime library that is not here.
            if any(isinstance(buffer.type.layout, ir.StridedLayoutAttr) for buffer in copy.operands):
                with before(copy):
                    maps = [ir.AffineMap.get_identity(copy.source.type.rank)] * 2
                    generic([copy.source], [copy.target], maps, lambda item, _: [item])
                copy.erase()
