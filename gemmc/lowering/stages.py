"""Drives the passes. This is the part of `compile` that needs MLIR, and it is imported on first use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..arrays.dtypes import dtype_name
from ..frontend.emitter import to_mlir
from ..graph.graph import Graph
from ..graph.source import Mlir, Source
from ..machine.options import Settings
from ..passes.core.errors import Error, InternalError
from ..passes.core.remarks import Remark
from ..passes.core.signature import PREPARE
from ..passes.ir.annotations import argument_notes, result_notes, retype, set_target
from ..passes.ir.attributes import to_attribute
from ..passes.ir.base import Pass, collect_remarks
from ..passes.ir.mlir import context, functions, ir
from ..passes.ir.parsing import parse
from ..passes.machine.choices import TUNED, Schedule
from ..passes.machine.target import GPU_ATTRIBUTE, Target
from ..passes.normalize.check_input import CheckInput
from ..passes.normalize.resolve_symbols import ResolveSymbols
from ..passes.pipeline import FOR_THE_GRAPH, PIPELINE, internal_error, passes_until, run_passes
from ..passes.plan.hoist_constants import HoistConstants
from ..process.haste import in_haste
from ..runtime.program import Compiled, Program
from ..runtime.unpacking import Unpacking
from .kernels import MachineCode, compile_kernels
from .lifting import dtype_of
from .packing_trace import unpackings_of
from .preparing import split_preparation

Schedules = Mapping[int, Schedule]  # by the number of each GEMM


def source_of(graph: Source, target: Target, settings: Settings, schedules: Schedules | None = None) -> str:
    """The pipeline's input, which holds all that shapes the code."""
    with context():
        module = module_of(graph)
        configure(module, target, settings, schedules or {})
        return module.operation.get_asm(enable_debug_info=True)


def module_of(graph: Source) -> ir.Module:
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


def _parse_users(source: Mlir) -> ir.Module:
    """Only its own weights are constants. An argument that was one in the graph that printed the text is an input."""
    module = parse(source.text)
    run_passes(module, [ResolveSymbols(), CheckInput()])
    [function] = functions(module)
    notes = [{k: v for k, v in each.items() if k != "role"} for each in argument_notes(function)]
    expected = [(dtype_of(type), getattr(type, "shape", None)) for type in function.type.inputs]
    first = max(len(notes) - len(source.weights), 0)
    if expected[first:] != [(dtype_name(each.dtype), list(each.shape)) for each in source.weights]:
        raise Error("the pickled layer is damaged: its weights do not fit its function")
    for each in notes[first:]:
        each["role"] = "constant"
    retype(function, notes, result_notes(function))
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


def unpackings_in(source: str) -> dict[int, Unpacking]:
    with context(), collect_remarks():
        return run_tracing_constants(ir.Module.parse(source), passes_until(HoistConstants.name))


def build(source: str) -> Compiled[Program]:
    with context(), collect_remarks() as remarks:
        module = ir.Module.parse(source)
        shared = passes_until(HoistConstants.name)
        unpackings = run_tracing_constants(module, shared)
        prepare, parts = split_preparation(module)
        run_passes(module, FOR_THE_GRAPH[len(shared) :])
        try:
            program, code, of_kernels = compile_kernels(module)
        except InternalError as fault:
            if fault.__cause__:  # it has a reproducer already
                raise
            raise internal_error("LLVM", fault, source, ["--gemmc-pipeline", "--run"]) from fault
    return Compiled(
        source, replace(program, prepare=prepare, parts=tuple(parts)), code, remarks + of_kernels, unpackings
    )


@in_haste()
def lower_apart(source: str, preparing: Target) -> tuple[Program, MachineCode | None, list[Remark]]:
    """`@layer` for the module's own target, and `@layer_prepare`, if there is one, for `preparing`."""
    shared = passes_until(HoistConstants.name)
    with context(), collect_remarks() as remarks:
        module = ir.Module.parse(source)
        run_passes(module, shared)
        other = ir.Module.create()
        for function in functions(module):
            if function.sym_name.value == PREPARE:
                other.body.append(function)
        run_passes(module, FOR_THE_GRAPH[len(shared) :])
        program, _, of_kernels = compile_kernels(module)
        if not functions(other):
            return program, None, remarks + of_kernels
        set_target(other, preparing)
        run_passes(other, FOR_THE_GRAPH[len(shared) :])
        preparation = compile_kernels(other, PREPARE)
        return program, preparation, remarks + of_kernels + preparation.remarks


def is_for_gpu(module: ir.Module) -> bool:
    return GPU_ATTRIBUTE in module.operation.attributes


def pipeline_for(gpu: bool) -> tuple[Pass, ...]:
    if not gpu:
        return PIPELINE
    from ..passes.gpu.pipeline import GPU_PIPELINE

    return GPU_PIPELINE


@in_haste()
def print_after(source: str, name: str | None) -> str:
    with context():
        module = ir.Module.parse(source)
        passes = () if name is None else passes_until(name, pipeline_for(is_for_gpu(module)))
        run_passes(module, passes, verify_each=True)
        return str(module)
