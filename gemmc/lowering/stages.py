"""Drives the passes. This is the part of `compile` that needs MLIR, and it is imported on first use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..frontend.emitter import to_mlir
from ..graph.values import Graph
from ..machine.options import Settings
from ..passes.abi.lower_to_llvm import llvm_ops
from ..passes.core.errors import InternalError
from ..passes.core.remarks import Remark
from ..passes.core.signature import LAYER, PREPARE
from ..passes.ir.annotations import argument_notes, result_notes, retype, set_target, signature_of, target_of
from ..passes.ir.base import Pass, collect_remarks
from ..passes.ir.mlir import context, functions, ir, llvm, refuse, to_attribute
from ..passes.ir.parsing import parse
from ..passes.ir.translation import llvm_ir_of
from ..passes.machine.choices import TUNED, Schedule
from ..passes.machine.instructions import INSTRUCTIONS
from ..passes.machine.target import GPU_ATTRIBUTE, Target
from ..passes.pipeline import PIPELINE, internal_error, passes_until, run_passes
from ..passes.plan.hoist_constants import HoistConstants
from ..runtime import jit
from ..runtime.program import Kernel, Program
from ..runtime.unpacking import Unpacking
from .packing_trace import unpackings_of

Schedules = Mapping[int, Schedule]  # by the number of each GEMM

_TILE_INTRINSICS = {
    f"llvm.x86.{name}.internal"
    for name in ("tilezero", "tileloadd64", "tilestored64", "tdpbf16ps", "tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud")
}


def source_of(graph: Graph | str, target: Target, settings: Settings, schedules: Schedules | None = None) -> str:
    """The pipeline's input, which holds all that shapes the code."""
    with context():
        module = module_of(graph)
        configure(module, target, settings, schedules or {})
        return module.operation.get_asm(enable_debug_info=True)


def module_of(graph: Graph | str) -> ir.Module:
    return to_mlir(graph) if isinstance(graph, Graph) else _parse_users(graph)


def configure(module: ir.Module, target: Target, settings: Settings, schedules: Schedules) -> None:
    write_choices(module, settings, schedules)
    set_target(module, target)


def write_choices(module: ir.Module, settings: Mapping[str, object], schedules: Schedules) -> None:
    """In place of any attributes that it has."""
    for name in list(module.operation.attributes):
        del module.operation.attributes[name]
    for name, options in settings.items():
        module.operation.attributes[f"gemmc.{name}"] = to_attribute(options)
    if tuned := {str(gemm): fields for gemm, each in schedules.items() if (fields := each.to_fields())}:
        module.operation.attributes[TUNED] = to_attribute(tuned)


def _parse_users(text: str) -> ir.Module:
    """Every argument is an input of the call, even one that was a constant in the graph that printed this text."""
    module = parse(text)
    run_passes(module, PIPELINE[:1])
    [function] = functions(module)
    retype(
        function,
        [{k: v for k, v in notes.items() if k != "role"} for notes in argument_notes(function)],
        result_notes(function),
    )
    return module


def run_tracing_constants(module: ir.Module, passes: Sequence[Pass]) -> dict[int, Unpacking]:
    unpackings: dict[int, Unpacking] = {}

    @contextmanager
    def tracing(step: Pass) -> Iterator[None]:
        yield
        if isinstance(step, HoistConstants) and (first := functions(module)[0]).sym_name.value == PREPARE:
            unpackings.update(unpackings_of(first))

    run_passes(module, passes, tracing)
    return unpackings


def build(source: str) -> Kernel[Program]:
    with context(), collect_remarks() as remarks:
        module = ir.Module.parse(source)
        unpackings = run_tracing_constants(module, PIPELINE)
        program = program_of(module)
    try:
        return Kernel(source, program, jit.object_code(program.llvm_ir, program.target.features), remarks, unpackings)
    except InternalError as fault:
        raise internal_error("LLVM", fault, source, ["--gemmc-pipeline", "--run"]) from fault


def lower_apart(source: str, preparing: Target) -> tuple[Program, Program | None, list[Remark]]:
    """`@layer` for the module's own target, and `@layer_prepare`, if there is one, for `preparing`."""
    shared = passes_until(HoistConstants.name)
    with context():
        with collect_remarks() as remarks:
            module = ir.Module.parse(source)
            run_passes(module, shared)
            other = ir.Module.create()
            for function in functions(module):
                if function.sym_name.value == PREPARE:
                    other.body.append(function)
            run_passes(module, PIPELINE[len(shared) :])
        if not functions(other):
            return program_of(module), None, remarks
        set_target(other, preparing)
        run_passes(other, PIPELINE[len(shared) :])
        return program_of(module), program_of(other, PREPARE), remarks


def is_for_gpu(module: ir.Module) -> bool:
    return GPU_ATTRIBUTE in module.operation.attributes


def pipeline_for(gpu: bool) -> tuple[Pass, ...]:
    if not gpu:
        return PIPELINE
    from ..passes.gpu.pipeline import GPU_PIPELINE

    return GPU_PIPELINE


def print_after(source: str, name: str | None) -> str:
    with context():
        module = ir.Module.parse(source)
        run_passes(module, () if name is None else passes_until(name, pipeline_for(is_for_gpu(module))))
        return str(module)


def translate(module: ir.Module) -> str:
    """To LLVM IR. Upstream crashes on an op that it cannot translate, and LLVM on an instruction that is absent."""
    features = set(target_of(module).features)
    usable = {name for each in INSTRUCTIONS.values() if features.issuperset(each.features) for name in each.intrinsics}
    usable |= _TILE_INTRINSICS if "amx-tile" in features else set()
    for op in llvm_ops(module, "is not in the LLVM dialect; run lower-to-llvm, or the whole --gemmc-pipeline, first"):
        if isinstance(op, llvm.CallIntrinsicOp) and op.intrin.value not in usable:
            raise refuse(op, f"calls {op.intrin.value}, which the target does not have")
    return llvm_ir_of(module)


def program_of(module: ir.Module, entry: str = LAYER) -> Program:
    defined = {op.sym_name.value: op for op in module.body.operations if isinstance(op, llvm.LLVMFuncOp)}
    prepare = signature_of(defined[PREPARE]) if PREPARE in defined.keys() - {entry} else None
    return Program(translate(module), target_of(module), signature_of(defined[entry]), prepare)
