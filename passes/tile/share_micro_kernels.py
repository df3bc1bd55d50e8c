"""Has the equal micro-kernels of a function call one copy, as those of gate and up, or of Q, K and V, can.

    gemmc.micro_kernel(%x, %gate)              func.func private @gemm_5be1_micro0(%x, %panel) { gemmc.micro_kernel }
    gemmc.micro_kernel(%x, %up)        ->      func.call @gemm_5be1_micro0(%x, %gate)
                                               func.call @gemm_5be1_micro0(%x, %up)

A micro-kernel is nearly all of a kernel's code, and of the time that it takes to compile. One that stands alone stays
where it is, since with a short K the call would show. So does a turn of `stream-panels`, which is shorter still.
"""

from ..dialect.ops import MicroKernelOp
from ..ir.base import Pass
from ..ir.mlir import find_all, func, functions, instead_of, ir
from ..ir.outlining import Outlined, copy_to_function, define, text_of


class ShareMicroKernels(Pass):
    """Outline each micro-kernel that a function has more than once."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            equal: dict[str, list[tuple[ir.OpView, Outlined]]] = {}
            for op in (op for op in find_all(function, MicroKernelOp) if not op.read().get("in_turn")):
                outlined = copy_to_function([op])
                equal.setdefault(text_of(outlined.function), []).append((op, outlined))
            for number, copies in enumerate(each for each in equal.values() if len(each) > 1):
                name = f"{function.sym_name.value}_micro{number}"
                define(copies[0][1].function, name, function, is_internal=True)
                for op, outlined in copies:
                    with instead_of(op):
                        func.CallOp([], name, outlined.operands)
