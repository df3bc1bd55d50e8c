"""Drives the GPU passes. It needs MLIR, so it is imported on first use."""

from ..graph.source import Source
from ..lowering import stages as lowering
from ..lowering.llvm_ir import llvm_ir_of
from ..machine import jit
from ..passes.abi.lower_to_llvm import llvm_ops
from ..passes.core.errors import Error, InternalError
from ..passes.core.signature import LAYER, PREPARE
from ..passes.dialect.gemm import Gemm
from ..passes.fusion.fuse import Fuse
from ..passes.gpu.ir.attributes import gpu_of, is_emulated, set_gpu
from ..passes.gpu.ir.launches import frame_of, kernels_of
from ..passes.gpu.ir.workloads import workload_of
from ..passes.gpu.lower_kernels import TRANSLATED
from ..passes.gpu.machine.instances import Workload
from ..passes.gpu.pipeline import GPU_PIPELINE
from ..passes.gpu.select_instances import SelectInstances
from ..passes.ir.annotations import signature_of
from ..passes.ir.base import collect_remarks
from ..passes.ir.mlir import context, functions, ir
from ..passes.ir.shapes import Shapes
from ..passes.pipeline import internal_error, passes_until, run_passes
from ..runtime.program import Compiled
from . import backends
from .options import GpuOptions
from .program import GpuProgram


def source_of(graph: Source, options: GpuOptions, schedules: lowering.Schedules) -> str:
    with context():
        module = lowering.module_of(graph)
        settings = {SelectInstances.name: {"instance": options.instance}} if options.instance else {}
        lowering.write_choices(module, settings, schedules)
        set_gpu(module, options.gpu, options.emulate)
        return module.operation.get_asm(enable_debug_info=True)


def build(source: str) -> Compiled[GpuProgram]:
    with context(), collect_remarks() as remarks:
        module = ir.Module.parse(source)
        unpackings = lowering.run_tracing_constants(module, GPU_PIPELINE[:-1])
        program = finish(module)
    try:
        code = program.kernels.encode() if program.is_emulated else backends.code(program.kernels, program.gpu)
    except InternalError as fault:
        raise internal_error("LLVM", fault, source, ["--gemmc-pipeline", "--emit=asm"]) from fault
    return Compiled(source, program, code, remarks, unpackings)


def finish(module: ir.Module) -> GpuProgram:
    """Lowers a module, as `outline-kernels` leaves it, to the kernels' text and the host's code."""
    gpu, emulated, kernels = gpu_of(module), is_emulated(module), kernels_of(module)
    assert kernels is not None
    frames = tuple(map(frame_of, functions(kernels)))
    if functions(module):
        run_passes(module, GPU_PIPELINE[-1:])
    text = str(kernels) if emulated else translate(module)
    kernels.erase()
    defined = {op.sym_name.value: op for op in module.body.operations}
    prepare = signature_of(defined[PREPARE]) if PREPARE in defined else None
    host_code = jit.glue_code(llvm_ir_of(module))
    return GpuProgram(gpu, emulated, signature_of(defined[LAYER]), prepare, frames, text, host_code)


def translate(module: ir.Module) -> str:
    """Returns the module's kernels as LLVM IR."""
    if (kernels := kernels_of(module)) is None:
        raise Error("the module has no kernels yet; run the whole --gemmc-pipeline first")
    llvm_ops(kernels, "is not in the LLVM dialect; run lower-kernels, without emulation, first", TRANSLATED)
    return llvm_ir_of(kernels)


def workloads_of(graph: Source, options: GpuOptions) -> dict[int, Workload]:
    """Returns the workload of each GEMM in the graph, by the GEMM's number."""
    with context():
        module = ir.Module.parse(source_of(graph, options, {}))
        run_passes(module, passes_until(Fuse.name, GPU_PIPELINE))
        shapes = Shapes(functions(module)[0])
        return {gemm.id: workload_of(gemm, shapes) for gemm in Gemm.all_in(module)}


def real_kernels(source: str) -> str:
    """Returns the LLVM IR that an emulated layer would have had on a real device."""
    with context():
        module = ir.Module.parse(source)
        set_gpu(module, gpu_of(module), emulated=False)
        run_passes(module, GPU_PIPELINE)
        return translate(module)
