"""LLVM IR to machine code, and machine code into this process, by llvmlite."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from ..passes.core.errors import InternalError
from ..passes.machine.target import BASELINES, architecture_of
from .host import host
from .llvm_calls import emit, run_once

_LIBRARIES_PER_LINKER = 16

_library_numbers = itertools.count()


@functools.cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(features: Collection[str], effort: int) -> llvm.TargetMachine:
    """For this operating system, on the architecture that has `features`."""
    initialize()
    architecture, system = architecture_of(features), llvm.get_process_triple().partition("-")[2]
    # MMLA's loop is bound by dispatch, where LLVM's model of Neoverse V2 has a paired load as three single ones.
    tuning = ["disable-ldp"] if "i8mm" in features else []
    # Without it a prefetch for a store leaves the line shared with the core that read it last. Haswell ignores it.
    tuning += ["prfchw"] if "avx2" in features else []
    return llvm.Target.from_triple(f"{architecture}-{system}").create_target_machine(
        cpu="x86-64" if architecture == "x86_64" else "generic",
        features=",".join(f"+{feature}" for feature in (*features, *tuning)),
        opt=effort,
        reloc="pic",
        codemodel="small",
    )


def _with_attribute(source: str, key: str, value: str) -> str:
    """On every function. llvmlite has no call for attributes that are strings."""
    return re.sub(r"^(define .*) \{$", rf'\1 "{key}"="{value}" {{', source, flags=re.MULTILINE)


def _baseline() -> list[str]:
    return [BASELINES[architecture_of(host().features)]]


def _optimized(source: str, machine: llvm.TargetMachine, context: llvm.ContextRef | None = None) -> llvm.ModuleRef:
    """The passes have done the loop and vector work; LLVM only has to clean up after the lowering."""
    if machine.triple.startswith("aarch64"):
        # The default is an in-order core, for which LLVM starts loads so early that the sums spill.
        source = _with_attribute(source, "tune-cpu", "neoverse-v2")
    else:
        # Only then does LLVM align the vectors that it spills. Otherwise a loop's speed depends on the stack's address.
        source = _with_attribute(source, "frame-pointer", "all")
    module = parsed(source, machine, context)
    cleanup = llvm.create_new_module_pass_manager()
    cleanup.add_sroa_pass()
    cleanup.add_instruction_combine_pass()
    cleanup.add_simplify_cfg_pass()
    cleanup.add_loop_rotate_pass()
    cleanup.add_simplify_cfg_pass()
    run_once(cleanup, module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return module


def parsed(source: str, machine: llvm.TargetMachine, context: llvm.ContextRef | None = None) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(source, context or llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise InternalError(f"LLVM rejects the generated code: {error!s:.1000}") from None
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def assembly(source: str, features: Collection[str]) -> str:
    machine = _machine(features, effort=2)
    return emit(machine, _optimized(source, machine), as_object=False).decode()


def object_code(source: str, features: Collection[str]) -> bytes:
    machine = _machine(features, effort=2)
    return emit(machine, _optimized(source, machine))


def standalone_object(
    sources: Sequence[str], features: Collection[str], exports: Mapping[str, str], runtime: str
) -> bytes:
    """Links the modules into one object that exports only `exports`, renamed. `runtime` goes in as weak symbols."""
    machine, context = _machine(features, effort=2), llvm.create_context()
    module, *kernels = (_optimized(source, machine, context) for source in sources)
    for kernel in kernels:
        module.link_in(kernel)
    for function in (each for each in module.functions if not each.is_declaration):
        if function.name in exports:
            function.name = exports[function.name]
        else:
            function.linkage = llvm.Linkage.internal
    # The linker keeps one copy of the runtime for all of a program's layers, so it must run on any CPU.
    runtime = _with_attribute(runtime, "target-features", f"+{BASELINES[architecture_of(features)]}")
    shared = parsed(runtime, machine, context)
    for value in (*shared.functions, *shared.global_variables):
        if not value.is_declaration and value.linkage == llvm.Linkage.external:
            value.linkage = llvm.Linkage.weak_odr
    module.link_in(shared)
    return emit(machine, module)


def glue_code(source: str) -> bytes:
    """For the runtime's own straight-line code, which needs no vectors and little optimization."""
    machine = _machine(_baseline(), effort=1)
    return emit(machine, parsed(source, machine))


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker keeps memory for every library that it has had. So it takes a few, and dies with the last of them."""
    # JITLink keeps an object in one piece. The older linker scatters its sections, and aborts if they land far apart.
    return llvm.create_lljit_compiler(_machine(_baseline(), effort=1), use_jit_link=True)


def link(code: bytes | Sequence[bytes], exports: Iterable[str], imports: Mapping[str, int] | None = None) -> Any:
    """Maps each export to its address. The code is unloaded when the result is collected."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for each in [code] if isinstance(code, bytes) else code:
        builder.add_object_img(each)
    for name, address in (imports or {}).items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    number = next(_library_numbers)
    try:
        return builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"gemmc{number}")
    except RuntimeError as error:
        raise InternalError(f"cannot link the generated code: {error}") from None
