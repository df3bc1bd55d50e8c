"""How each family of GPUs spells a kernel's frame in LLVM."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...ir.attributes import to_attribute
from ...ir.mlir import arith, before, builtin, find_all, func, ir, llvm, replace
from ...ir.scalars import constant, integer_type
from ..machine.frames import Frame
from ..machine.machines import Family, Gpu
from .booleans import legalize_booleans
from .launches import create

_MASK_AND_FLIP = 0xF0 & 0xCC ^ 0xAA  # the truth table of `a & b ^ c`


class Dialect(ABC):
    convention: str
    conversions: Sequence[str] = ()  # upstream's, for the matrix instruction
    has_narrow_floats = True

    def __init__(self, gpu: Gpu, kernels: builtin.ModuleOp) -> None:
        self.gpu, self.kernels = gpu, kernels

    @abstractmethod
    def thread(self, frame: Frame) -> ir.Value: ...

    @abstractmethod
    def block(self) -> ir.Value: ...

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def finish(self, kernel: llvm.LLVMFuncOp, frame: Frame) -> None:
        """Adds to a kernel in the LLVM dialect what the back end must know of its launch."""

    @abstractmethod
    def shared_memory(self, kernel: func.FuncOp, frame: Frame) -> ir.Value: ...

    def _array(self, name: str, size: int, linkage: str, alignment: int = 16) -> ir.Value:
        attributes = f"{{addr_space = 3 : i32, alignment = {alignment}}}"
        self._declare(name, f"llvm.mlir.global {linkage} @{name}() {attributes} : !llvm.array<{size} x i8>")
        return llvm.mlir_addressof(llvm.PointerType.get(3), name)

    def _declare(self, name: str, text: str) -> None:
        if name not in ir.SymbolTable(self.kernels.operation):
            ir.InsertionPoint.at_block_begin(self.kernels.body).insert(ir.Operation.parse(text))


def _register(name: str, stop: int = 2**31 - 1) -> ir.Value:
    number = create(name, [integer_type(32)], range=f"#llvm.constant_range<i32, 0, {stop}>").result
    return arith.index_castui(ir.IndexType.get(), number)


class Amd(Dialect):
    convention = "amdgpu_kernelcc"

    def __init__(self, gpu: Gpu, kernels: builtin.ModuleOp) -> None:
        super().__init__(gpu, kernels)
        self.conversions = [f"convert-amdgpu-to-rocdl{{chipset={gpu.name}}}"]
        # LLVM's default is the next version, which only the latest releases of ROCm load.
        flag = '#llvm.mlir.module_flag<error, "amdhsa_code_object_version", 500 : i32>'
        kernels.body.append(ir.Operation.parse(f"llvm.module_flags [{flag}]"))

    def thread(self, frame: Frame) -> ir.Value:
        return _register("rocdl.workitem.id.x", frame.threads)

    def block(self) -> ir.Value:
        return _register("rocdl.workgroup.id.x")

    def barrier(self) -> None:
        create("amdgpu.lds_barrier")  # which does not wait for loads from global memory

    def shared_memory(self, kernel: func.FuncOp, frame: Frame) -> ir.Value:
        return self._array(f"{frame.name}_shared", frame.shared_bytes, "internal")

    def finish(self, kernel: llvm.LLVMFuncOp, frame: Frame) -> None:
        sizes = ["amdgpu-flat-work-group-size", f"{frame.threads},{frame.threads}"]
        kernel.attributes["passthrough"] = to_attribute([sizes, ["uniform-work-group-size", "true"]])


class Nvidia(Dialect):
    convention = "ptx_kernelcc"
    conversions = "convert-nvgpu-to-nvvm", "convert-nvvm-to-llvm"

    def thread(self, frame: Frame) -> ir.Value:
        return _register("nvvm.read.ptx.sreg.tid.x", frame.threads)

    def block(self) -> ir.Value:
        return _register("nvvm.read.ptx.sreg.ctaid.x")

    def barrier(self) -> None:
        create("nvvm.barrier", operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]))

    def shared_memory(self, kernel: func.FuncOp, frame: Frame) -> ir.Value:
        """Declares it with no size, which the launch gives. That is the only way to have more than 48 KiB."""
        return self._array(
            "shared_memory", 0, "external", alignment=1024
        )  # the period of the swizzle that `wgmma` knows

    def finish(self, kernel: llvm.LLVMFuncOp, frame: Frame) -> None:
        kernel.attributes["passthrough"] = to_attribute([["nvvm.reqntid", str(frame.threads)], ["nvvm.minctasm", "1"]])
        _join_mask_and_flip(kernel)


def _join_mask_and_flip(kernel: llvm.LLVMFuncOp) -> None:
    """Makes one instruction of `(x & constant) ^ constant`, as a decode has it. `ptxas` would make two."""
    for flip in find_all(kernel, llvm.XOrOp):
        mask = flip.lhs.owner
        is_masked = isinstance(mask, llvm.AndOp) and flip.result.type == integer_type(32)
        if is_masked and all(isinstance(each.rhs.owner, llvm.ConstantOp) for each in (mask, flip)):
            with before(flip):
                text = f"lop3.b32 $0, $1, $2, $3, {_MASK_AND_FLIP};"
                replace(flip, [llvm.inline_asm(flip.result.type, [*mask.operands, flip.rhs], text, "=r,r,n,n")])


class OpenCl(Dialect):
    """Calls OpenCL's built-in functions, which LLVM's SPIR-V back end knows by their mangled names."""

    convention = "spir_kernelcc"
    conversions = ("arith-expand{include-min-max-f}",)  # SPIR-V's `fmax` would drop a NaN
    has_narrow_floats = False

    def thread(self, frame: Frame) -> ir.Value:
        return arith.index_castui(ir.IndexType.get(), *self._call("get_local_id", 0, integer_type(64)))

    def block(self) -> ir.Value:
        return arith.index_castui(ir.IndexType.get(), *self._call("get_group_id", 0, integer_type(64)))

    def barrier(self) -> None:
        self._call("barrier", 1)  # CLK_LOCAL_MEM_FENCE

    def shared_memory(self, kernel: func.FuncOp, frame: Frame) -> ir.Value:
        """Takes it as a last argument. Of a variable, PoCL would make one copy for all the blocks."""
        return kernel.entry_block.add_argument(llvm.PointerType.get(3), kernel.location)

    def finish(self, kernel: llvm.LLVMFuncOp, frame: Frame) -> None:
        kernel.attributes["reqd_work_group_size"] = ir.DenseI32ArrayAttr.get([frame.threads, 1, 1])
        legalize_booleans(kernel)

    def _call(self, function: str, argument: int, result: ir.Type | None = None) -> list[ir.Value]:
        name, returned = f"_Z{len(function)}{function}j", "" if result is None else f"-> {result}"
        self._declare(name, f"llvm.func spir_funccc @{name}(i32) {returned} attributes {{convergent}}")
        convention = ir.Attribute.parse("#llvm.cconv<spir_funccc>")
        operands = [constant(integer_type(32), argument)]
        return list(llvm.CallOp(result, operands, [], [], callee=name, CConv=convention).results)


DIALECTS: dict[Family, type[Dialect]] = {"amd": Amd, "nvidia": Nvidia, "opencl": OpenCl}
