"""Parts the kernels from the host's function, which is left to list a call's launches.

    gpu.launch blocks(%n) { uses %x, %M }      ->     module @kernels { func.func @gemm0(%x: memref, %M: index) }
                                                      llvm.call %launch(0, {address of %x, %M}, %n)

The function that is called takes the place of the parallel-for in the C signature. It gets the kernel's number, its
arguments as 64-bit words, and the count of blocks. A memref's words are its address and then whichever of its offset,
sizes and strides are dynamic. The host never follows an address.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.annotations import parameters
from ..ir.base import Pass
from ..ir.buffers import pointer_type
from ..ir.index import Index, dims
from ..ir.mlir import (
    DYNAMIC,
    arith,
    before,
    body_of,
    builtin,
    bytes_of,
    captured_values,
    cast,
    clone,
    constant,
    find_all,
    func,
    functions,
    integer_type,
    ir,
    llvm,
    memref,
    move_here,
    read_attribute,
    redirect,
    refuse,
    run_upstream,
)
from ..ir.structured import is_structured
from .ir.attributes import gpu_of
from .ir.launches import GEMM, KERNEL, KERNELS, descriptor_fields, frame_of, kernels_of, named
from .machine.frames import COPY, Frame
from .machine.machines import Gpu


@dataclass(frozen=True)
class OutlineKernels(Pass):
    """Outline each gpu.launch into a function of the module @kernels, and call the launcher with its arguments."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        if kernels_of(module) is not None:
            return
        for op in (op for op in find_all(module) if is_structured(op)):
            raise refuse(op, "is in no kernel; run map-threads first")
        with ir.InsertionPoint(module.body):
            kernels = builtin.ModuleOp()
        kernels.attributes["sym_name"] = ir.StringAttr.get(KERNELS)
        seen: Counter[str] = Counter()
        for function in functions(module):
            for op in named(function, "gpu.launch"):
                stem = "elementwise" if (gemm := read_attribute(op, GEMM)) is None else f"gemm{gemm}"
                number, seen[stem] = seen.total(), seen[stem] + 1
                kernel, arguments = _outline(op, kernels, f"{stem}_{seen[stem] - 1}")
                _check_parameters(op, frame_of(kernel), gpu)
                with before(op):
                    _call(function, number, Index(op.operands[0]), arguments)
                op.erase()
            for op in find_all(function, memref.CopyOp):
                with before(op):
                    size = math.prod(dims(op.source), start=Index(bytes_of(op.source.type.element_type)))
                    _call(function, COPY, size, [_address(op.target), _address(op.source)])
                op.erase()
        run_upstream(module, "canonicalize", "cse", "loop-invariant-code-motion", "cse")
        for op in (op for function in functions(module) for op in named(function, "memref.load", "memref.store")):
            raise refuse(op, "would have the host follow an address on the device")


def _outline(op: ir.OpView, kernels: builtin.ModuleOp, name: str) -> tuple[func.FuncOp, list[ir.Value]]:
    given: list[ir.Value] = []
    repeated: list[ir.OpView] = []

    def need(value: ir.Value) -> None:
        """The host cannot read a number from the device, so the kernel does. Subviews share their buffer's words."""
        is_repeated = isinstance(value.owner, arith.ConstantOp | memref.SubViewOp)
        if isinstance(value.type, ir.MemRefType | ir.IndexType) and not is_repeated:
            given.extend([value] * (value not in given))
        elif value.owner not in repeated:
            for operand in value.owner.operands:
                need(operand)
            repeated.append(value.owner)

    for value in captured_values(op):
        need(value)
    with ir.InsertionPoint(kernels.body), op.location:
        kernel = func.FuncOp(name, ([value.type for value in given], []))
    kernel.attributes[KERNEL] = op.attributes[KERNEL]
    with ir.InsertionPoint(kernel.add_entry_block()), op.location:
        mapping = dict(zip(given, kernel.arguments, strict=True))
        for each in repeated:
            clone(each, mapping)
        move_here(list(body_of(op).operations)[:-1])
        func.ReturnOp([])
    redirect(kernel, mapping)
    return kernel, given


def _check_parameters(op: ir.OpView, frame: Frame, gpu: Gpu) -> None:
    if 8 * (len(frame.addresses) + sum(frame.addresses) + 1) > gpu.parameter_bytes:
        raise refuse(
            op,
            f"is fused into a kernel of {sum(frame.addresses)} tensors, which is past the {gpu.parameter_bytes} bytes "
            f"of parameters that {gpu.name} allows; split the graph",
        )


def _address(buffer: ir.Value) -> ir.Value:
    return memref.extract_aligned_pointer_as_index(buffer)


def _words(value: ir.Value) -> list[ir.Value]:
    if not isinstance(value.type, ir.MemRefType):
        return [value]
    _, *fields = memref.ExtractStridedMetadataOp(value).results
    return [
        _address(value),
        *(each for each, known in zip(fields, descriptor_fields(value.type), strict=True) if known == DYNAMIC),
    ]


def _call(function: func.FuncOp, kernel: int, blocks: Index, arguments: Sequence[ir.Value]) -> None:
    [launcher], i64 = parameters(function, "parallel_for"), integer_type(64)
    words = [word for value in arguments for word in _words(value)]
    type = llvm.ArrayType.get(i64, len(words))
    with ir.InsertionPoint.at_block_begin(function.entry_block):
        memory = llvm.alloca(pointer_type(), constant(i64, 1), ir.TypeAttr.get(type))
    array = llvm.mlir_poison(type)
    for position, word in enumerate(words):
        array = llvm.insertvalue(array, cast(word, i64), [position])
    llvm.store(array, memory)
    llvm.CallOp(None, [launcher, constant(i64, kernel), memory, cast(blocks.value, i64)], [], [])
