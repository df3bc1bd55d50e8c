"""LLVM IR to machine code, and machine code into this process, by llvmlite."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from .passes.support.errors import InternalError

_library_numbers = itertools.count()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(features: Iterable[str] | None, effort: int) -> llvm.TargetMachine:
    """For x86-64 with `features`, or with None for the baseline of this process's own architecture."""
    _initialize()
    architecture, _, system = llvm.get_process_triple().partition("-")
    target = llvm.Target.from_triple(f"{architecture if features is None else 'x86_64'}-{system}")
    return target.create_target_machine(
        cpu="" if features is None else "x86-64",
        features=",".join(f"+{feature}" for feature in features or ()),
        opt=effort,
        reloc="pic",
        codemodel="small",
    )


def _optimized(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The passes have done the loop and vector work; LLVM only has to clean up after the lowering."""
    module = _parsed(source, machine)
    cleanup = llvm.create_new_module_pass_manager()
    cleanup.add_sroa_pass()
    cleanup.add_instruction_combine_pass()
    cleanup.add_simplify_cfg_pass()
    cleanup.add_loop_rotate_pass()
    cleanup.add_simplify_cfg_pass()
    cleanup.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return module


def _parsed(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(source, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise InternalError(f"LLVM rejects the generated code: {error!s:.1000}") from None
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def assembly(source: str, features: Iterable[str]) -> str:
    machine = _machine(features, effort=2)
    return str(machine.emit_assembly(_optimized(source, machine)))


def object_code(source: str, features: Iterable[str]) -> bytes:
    machine = _machine(features, effort=2)
    return bytes(machine.emit_object(_optimized(source, machine)))


def glue_code(source: str) -> bytes:
    """For the runtime's own straight-line code, which needs no vectors and little optimization."""
    machine = _machine(None, effort=1)
    return bytes(machine.emit_object(_parsed(source, machine)))


@functools.cache
def _linker() -> Any:
    # JITLink keeps an object in one piece. The older linker scatters its sections, and aborts if they land far apart.
    return llvm.create_lljit_compiler(_machine(None, effort=1), use_jit_link=True)


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> Any:
    """Maps each export to its address. The code is unloaded when the result is collected."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in (imports or {}).items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    try:
        return builder.link(_linker(), f"gemmc{next(_library_numbers)}")
    except RuntimeError as error:
        raise InternalError(f"cannot link the generated code: {error}") from None
