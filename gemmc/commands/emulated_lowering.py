"""Makes a module runnable once some of it is GPU kernels, which upstream cannot lower for a CPU."""

from gemmc.passes.ir.mlir import find_all

from ..gpu.lowering import finish
from ..gpu.program import GpuProgram
from ..passes.abi.c_signature import CSignature
from ..passes.abi.plan_workspace import PlanWorkspace
from ..passes.core.errors import Error
from ..passes.core.signature import WORKSPACE_SUFFIX
from ..passes.gpu.expand_kernel_math import ExpandKernelMath
from ..passes.gpu.ir.attributes import gpu_of, set_gpu
from ..passes.gpu.ir.launches import kernels_of
from ..passes.gpu.map_threads import MapThreads
from ..passes.gpu.outline_kernels import OutlineKernels
from ..passes.ir.annotations import argument_notes
from ..passes.ir.base import Pass
from ..passes.ir.mlir import functions, ir
from ..passes.pipeline import run_passes
from ..passes.vector.expand_fp8 import ExpandFp8


def has_kernels(module: ir.Module) -> bool:
    return kernels_of(module) is not None or bool(find_all(module, "gpu.launch"))


def lower_for_emulator(module: ir.Module) -> GpuProgram:
    set_gpu(module, gpu_of(module), emulated=True)
    if (kernels := kernels_of(module)) is not None:
        if len(functions(kernels)) < len(kernels.body.operations):
            raise Error("--run cannot emulate kernels that are in the LLVM dialect; give the target emulate=true")
        return finish(module)
    passes: list[Pass] = [MapThreads(), ExpandFp8(), ExpandKernelMath()]
    if not any("parameter" in notes for each in functions(module) for notes in argument_notes(each)):
        passes.append(CSignature())
    if not any(each.sym_name.value.endswith(WORKSPACE_SUFFIX) for each in functions(module)):
        passes.append(PlanWorkspace())
    run_passes(module, [*passes, OutlineKernels()])
    return finish(module)
