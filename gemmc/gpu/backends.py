"""LLVM IR to what each driver loads: a code object, PTX or SPIR-V."""

import re

import llvmlite.binding as llvm

from .. import jit
from ..passes.gpu.support.machines import Gpu
from .code_objects import link

# SPIR-V 1.2 is the newest that every driver with SPIR-V reads. PTX 7.8, of CUDA 11.8, is the oldest with sm_90.
_TRIPLES = {"amd": "amdgcn-amd-amdhsa", "nvidia": "nvptx64-nvidia-cuda", "opencl": "spirv64v1.2-unknown-unknown"}


def _machine(gpu: Gpu) -> llvm.TargetMachine:
    jit.initialize()
    return llvm.Target.from_triple(_TRIPLES[gpu.family]).create_target_machine(
        cpu="" if gpu.family == "opencl" else gpu.name,
        features="+ptx78" if gpu.family == "nvidia" else "",
        opt=0 if gpu.family == "opencl" else 3,
        reloc="pic",
        codemodel="default",
    )


def _optimized(source: str, gpu: Gpu, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    # This LLVM takes `mma` for plain arithmetic, and might move it into a branch that only some of a warp takes.
    source = re.sub(r"(= call .* @llvm\.nvvm\.mma\..*\))", r"\1 convergent", source)
    module = jit.parsed(source, machine)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    if gpu.family == "opencl":  # its driver optimizes, and LLVM would make types that SPIR-V has not
        passes = llvm.create_new_module_pass_manager()
        passes.add_sccp_pass()
        passes.add_aggressive_dce_pass()
    else:
        passes = builder.getModulePassManager()
    passes.run(module, builder)
    return module


def assembly(source: str, gpu: Gpu) -> str:
    machine = _machine(gpu)
    return str(machine.emit_assembly(_optimized(source, gpu, machine)))


def relocatable(source: str, gpu: Gpu) -> bytes:
    machine = _machine(gpu)
    return bytes(machine.emit_object(_optimized(source, gpu, machine)))


def code(source: str, gpu: Gpu) -> bytes:
    if gpu.family == "nvidia":
        return assembly(source, gpu).encode()
    return link(relocatable(source, gpu)) if gpu.family == "amd" else relocatable(source, gpu)
