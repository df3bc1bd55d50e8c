"""Converts the kernels to the LLVM dialect, for the GPU's back end, and the host's functions for the CPU's.

    func.func @gemm0(%x: memref<?x64xf16>) {         llvm.func ptx_kernelcc @gemm0(%x: !llvm.ptr<1>, %offset, %rows) {
      %thread = gpu.thread_id x                ->      %thread = nvvm.read.ptx.sreg.tid.x
      nvgpu.mma.sync                                   nvvm.mma.sync

An address arrives as an allocation and an offset into it, since OpenCL's host cannot add the two. Upstream's
conversions do the rest. Kernels that are to be emulated stay as they are.
"""

from ..abi.lower_to_llvm import LowerToLLVM, bits_of, llvm_ops, spell_floats_as_bits
from ..core.errors import Error
from ..ir.annotations import retype
from ..ir.base import Pass, run_upstream
from ..ir.buffers import descriptor_fields, memref_from, offset_pointer, subview
from ..ir.index import Index, Span, dim
from ..ir.mlir import DYNAMIC, arith, before, cast, find_all, func, functions, ir, llvm, name_of, replace
from ..ir.outlining import drop_arguments
from ..ir.scalars import integer_type
from .ir.accesses import split_constant
from .ir.attributes import gpu_of, is_emulated
from .ir.dialects import DIALECTS, Dialect
from .ir.launches import frame_of, kernels_of
from .machine.frames import Frame

TRANSLATED = "llvm.", "nvvm.", "rocdl."  # the dialects that LLVM IR can be made from
_ACCESSES = "vector.load", "vector.store", "nvgpu.ldmatrix", "nvgpu.device_async_copy"
_GLOBAL, _SHARED = 1, 3  # address spaces, which all three back ends number alike


class LowerKernels(Pass):
    """Lower the kernels, and the host's functions, to the LLVM dialect."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        if (kernels := kernels_of(module)) is None:
            raise Error("the module has no @kernels; run outline-kernels first")
        kernels.operation.detach_from_parent()
        try:
            LowerToLLVM().run(module)
        finally:
            module.body.append(kernels)
        if is_emulated(module):
            return
        dialect = DIALECTS[gpu.family](gpu, kernels)
        frames = {kernel.sym_name.value: frame_of(kernel) for kernel in functions(kernels)}
        for kernel in functions(kernels):
            _split_addresses(kernel)
            _convert_types(kernel, dialect)
            _flatten_signature(kernel)
            _replace_frame(kernel, frames[kernel.sym_name.value], dialect)
            retype(kernel, [])
        tidying = "canonicalize", "expand-strided-metadata", "lower-affine", "canonicalize", "cse"
        lowering = "convert-vector-to-llvm", "convert-scf-to-cf", "convert-to-llvm", "reconcile-unrealized-casts"
        # The last leaves no descriptor: SPIR-V's would be invalid.
        run_upstream(kernels, *tidying, *dialect.conversions, *lowering, "canonicalize{region-simplify=disabled}")
        for op in [op for op in find_all(kernels, llvm.ConstantOp) if isinstance(op.result.type, llvm.ArrayType)]:
            with before(op):  # the sums that NVIDIA's instruction starts from, which have no one type to be cast to
                replace(op, [llvm.mlir_zero(op.result.type)])
        for op in (op for op in find_all(kernels, llvm.LLVMFuncOp) if op.sym_name.value in frames):
            op.attributes["CConv"] = ir.Attribute.parse(f"#llvm.cconv<{dialect.convention}>")
            dialect.finish(op, frames[op.sym_name.value])
        spell_floats_as_bits(llvm_ops(kernels, "has no lowering to LLVM", TRANSLATED))


def _split_addresses(kernel: func.FuncOp) -> None:
    """Makes each access a constant offset into a view, or LLVM would keep an address for each."""
    for op in find_all(kernel, *_ACCESSES):
        for position, view in [each for each in enumerate(op.operands) if isinstance(each[1].type, ir.MemRefType)]:
            numbers = range(position + 1, position + 1 + view.type.rank)
            with before(op):
                terms = [split_constant(Index(op.operands[number])) for number in numbers]
                if any(offset for _, offset in terms):
                    spans = (Span(start, dim(view, axis) - start) for axis, (start, _) in enumerate(terms))
                    op.operands[position] = subview(view, list(spans))
                    for number, (_, offset) in zip(numbers, terms, strict=True):
                        op.operands[number] = Index(offset).value


def _convert_types(kernel: func.FuncOp, dialect: Dialect) -> None:
    """Gives each memref its address space. Where narrow floats are no types, their bits stand for them."""

    def converted(type: ir.Type) -> ir.Type:
        if isinstance(type, ir.MemRefType):
            space = ir.IntegerAttr.get(integer_type(64), _GLOBAL if type.memory_space is None else _SHARED)
            return ir.MemRefType.get(type.shape, converted(type.element_type), type.layout, space)
        if isinstance(type, ir.VectorType):
            return ir.VectorType.get(type.shape, converted(type.element_type))
        is_narrow = isinstance(type, ir.FloatType) and type.width < 32
        return integer_type(type.width) if is_narrow and not dialect.has_narrow_floats else type

    ops = find_all(kernel)
    literals = [op for op in ops if isinstance(op, arith.ConstantOp) and converted(op.result.type) != op.result.type]
    for op, bits in zip(literals, bits_of([op.value for op in literals]), strict=True):
        op.attributes["value"] = bits
    for op in ops:
        arguments = (value for region in op.regions for block in region.blocks for value in block.arguments)
        for value in (*op.results, *arguments):
            value.set_type(converted(value.type))


def _replace_frame(kernel: func.FuncOp, frame: Frame, dialect: Dialect) -> None:
    for op in [op for op in find_all(kernel) if name_of(op).startswith("gpu.")]:
        with before(op):
            match name_of(op):
                case "gpu.thread_id":
                    replace(op, [dialect.thread(frame)])
                case "gpu.block_id":
                    replace(op, [dialect.block()])
                case "gpu.dynamic_shared_memory":
                    fields = list(map(Index, (0, frame.shared_bytes, 1)))
                    replace(op, [memref_from(dialect.shared_memory(kernel, frame), fields, op.result.type)])
                case "gpu.barrier":
                    dialect.barrier()
                    op.erase()


def _flatten_signature(kernel: func.FuncOp) -> None:
    block, olds, location = kernel.entry_block, list(kernel.arguments), kernel.location
    pointer_type, index = llvm.PointerType.get(_GLOBAL), ir.IndexType.get()
    with ir.InsertionPoint.at_block_begin(block), location:
        for old in olds:
            if not isinstance(old.type, ir.MemRefType):
                old.replace_all_uses_with(block.add_argument(index, location))
                continue
            allocation, offset = (block.add_argument(type, location) for type in (pointer_type, integer_type(64)))
            pointer = offset_pointer(allocation, cast(offset, index))
            known = descriptor_fields(old.type)
            fields = [block.add_argument(index, location) if each == DYNAMIC else each for each in known]
            old.replace_all_uses_with(memref_from(pointer, list(map(Index, fields)), old.type))
    drop_arguments(block, len(olds))
