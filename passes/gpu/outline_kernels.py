"""Parts the kernels from the host's function, which is left to list a call's launches.

    gpu.launch blocks(%n) { uses %x, %M }      ->     module @kernels { func.func @gemm_5be1_0(%x: memref, %M: index) }
                                                      llvm.call %launch(0, {address of %x, %M}, %n)

The function that is called takes the place of the parallel-for in the C signature. It gets the kernel's number, its
arguments as 64-bit words, and the count of blocks. A memref's words are its address and then whichever of its offset,
sizes and strides are dynamic. The host never follows an address.
"""

import math
from collections.abc import Sequence

from ..dialect.ops import GemmOp
from ..ir.annotations import parameters
from ..ir.base import Pass, run_upstream
from ..ir.buffers import words_of
from ..ir.index import Index, dims
from ..ir.mlir import body_of, builtin, cast, find_all, func, functions, instead_of, ir, llvm, memref, refuse
from ..ir.outlining import copy_to_function, on_the_stack
from ..ir.scalars import bytes_of, constant, integer_type
from ..ir.structured import is_structured
from .ir.attributes import gpu_of
from .ir.launches import FRAME, KERNELS, frame_of, kernels_of
from .machine.frames import COPY, Frame
from .machine.machines import Gpu

_ADDRESS = memref.extract_aligned_pointer_as_index


class OutlineKernels(Pass):
    """Outline each gpu.launch into a function of the module @kernels, and call the launcher with its arguments."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        if kernels_of(module) is not None:
            return
        for op in (op for op in find_all(module) if is_structured(op) or isinstance(op, GemmOp)):
            raise refuse(op, "is in no kernel; run map-threads first")
        with ir.InsertionPoint(module.body):
            kernels = builtin.ModuleOp()
        kernels.attributes["sym_name"] = ir.StringAttr.get(KERNELS)
        for function in functions(module):
            for position, op in enumerate(find_all(function, "gpu.launch")):
                number = len(kernels.body.operations)
                kernel, arguments = _outline(op, kernels, f"{function.sym_name.value}_{position}")
                _check_parameters(op, frame_of(kernel), gpu)
                with instead_of(op):
                    _call(function, number, Index(op.operands[0]), arguments)
            for op in find_all(function, memref.CopyOp):
                with instead_of(op):
                    size = math.prod(dims(op.source), start=Index(bytes_of(op.source.type.element_type)))
                    _call(function, COPY, size, [_ADDRESS(op.target), _ADDRESS(op.source)])
        run_upstream(module, "canonicalize", "cse", "loop-invariant-code-motion", "cse")
        for op in (op for function in functions(module) for op in find_all(function, "memref.load", "memref.store")):
            raise refuse(op, "would have the host follow an address on the device")


def _outline(op: ir.OpView, kernels: builtin.ModuleOp, name: str) -> tuple[func.FuncOp, list[ir.Value]]:
    """Copies a launch's body to a function. That takes subviews again, so they share their buffer's words."""
    kernel, given = copy_to_function(list(body_of(op).operations)[:-1], (memref.SubViewOp,), keep_bounds=False)
    del kernel.attributes["sym_visibility"]
    kernel.attributes["sym_name"], kernel.attributes[FRAME] = ir.StringAttr.get(name), op.attributes[FRAME]
    kernels.body.append(kernel)
    return kernel, given


def _check_parameters(op: ir.OpView, frame: Frame, gpu: Gpu) -> None:
    if 8 * (len(frame.addresses) + sum(frame.addresses) + 1) > gpu.parameter_bytes:
        limit = f"the {gpu.parameter_bytes} bytes of parameters that {gpu.name} allows; split the graph"
        raise refuse(op, f"is fused into a kernel of {sum(frame.addresses)} tensors, which is past {limit}")


def _call(function: func.FuncOp, kernel: int, blocks: Index, arguments: Sequence[ir.Value]) -> None:
    [launcher], i64 = parameters(function, "parallel_for"), integer_type(64)
    words = [cast(word, i64) for value in arguments for word in words_of(value, _ADDRESS)]
    memory = on_the_stack(function, llvm.ArrayType.get(i64, len(words)), words)
    llvm.CallOp(None, [launcher, constant(i64, kernel), memory, cast(blocks.value, i64)], [], [])
