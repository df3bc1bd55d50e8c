"""Moves each thread's work on the matrix unit into a function of its own.

    scf.for %rows { scf.for %panel { x86.amx... } }

    func.func private @layer_tiles0(what the loops use) { scf.for %rows { scf.for %panel { x86.amx... } } }
    func.call @layer_tiles0(...)

LLVM configures the tiles once, where a function that uses them begins, and releases them where it
returns. So this is what keeps both out of the loops, and out of the path that few rows take. A register has one
shape for a whole function, so GEMMs whose tiles differ in shape leave any loops that they share outside.
"""

from ..ir.attributes import is_marked
from ..ir.base import Pass
from ..ir.mlir import ancestors, find_all, func, functions, instead_of, ir, refuse, scf, x86
from ..ir.outlining import copy_to_function, define
from .lower_amx import ON_TILES


class OutlineTiles(Pass):
    """Outline each loop nest round an AMX micro-kernel, so that its tiles are configured once."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            kernels = [op for op in find_all(function, scf.ExecuteRegionOp) if is_marked(op, ON_TILES)]
            for number, nest in enumerate(dict.fromkeys(map(_nest_around, kernels))):
                _outline(nest, function, f"{function.sym_name.value}_tiles{number}")


def _operand_types(root: ir.OpView) -> set[ir.Type]:
    return {op.lhs.type for op in find_all(root, x86.TileMulFOp, x86.TileMulIOp)}


def _nest_around(kernel: ir.OpView) -> ir.OpView:
    if any(isinstance(op, scf.ForallOp) for op in ancestors(kernel)):
        raise refuse(kernel, "is inside a parallel loop; run outline-threads first")
    own, loops = _operand_types(kernel), (op for op in ancestors(kernel) if isinstance(op, scf.ForOp))
    return [kernel, *(op for op in loops if _operand_types(op) == own)][-1]


def _outline(nest: ir.OpView, function: func.FuncOp, name: str) -> None:
    outlined, operands = copy_to_function([nest])
    define(outlined, name, function, is_internal=True)
    with instead_of(nest):
        func.CallOp([], name, operands)
