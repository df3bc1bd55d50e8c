"""LLVM IR to what each driver loads: a code object, PTX or SPIR-V."""

import os
import subprocess
import sys

import llvmlite.binding as llvm

from ..machine import jit
from ..machine.llvm_calls import run_once
from ..passes.core.errors import InternalError
from ..passes.gpu.machine.machines import Gpu
from ..process.forks import no_fork
from . import spirv
from .code_objects import link


def assembly(source: str, gpu: Gpu) -> str:
    if gpu.family == "opencl":
        return _spirv(source, "--text").decode()
    machine = _machine(gpu, has_wgmma="wgmma." in source)
    return str(machine.emit_assembly(_optimized(source, machine)))


def code(source: str, gpu: Gpu) -> bytes:
    if gpu.family == "nvidia":
        return assembly(source, gpu).encode()
    return link(relocatable(source, gpu)) if gpu.family == "amd" else _spirv(source)


def relocatable(source: str, gpu: Gpu) -> bytes:
    machine = _machine(gpu)
    return bytes(machine.emit_object(_optimized(source, machine)))


def _machine(gpu: Gpu, has_wgmma: bool = False) -> llvm.TargetMachine:
    jit.initialize()
    # PTX 7.8, of CUDA 11.8, is the oldest with sm_90. `wgmma` needs 8.0, and a target that no later GPU takes.
    name, version = (f"{gpu.name}a", "+ptx80") if has_wgmma else (gpu.name, "+ptx78")
    triple, features = ("amdgcn-amd-amdhsa", "") if gpu.family == "amd" else ("nvptx64-nvidia-cuda", version)
    return llvm.Target.from_triple(triple).create_target_machine(name, features, 3, "pic", "default")


def _optimized(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = jit.parsed(source, machine)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    run_once(builder.getModulePassManager(), module, builder)
    return module


def _spirv(source: str, *flags: str) -> bytes:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", spirv.__file__, *flags]
    with no_fork:  # a child would hold the pipes open, and the program would wait for the rest of its input
        done = subprocess.run(command, input=source.encode(), capture_output=True, env=environment)
    if done.returncode:
        raise InternalError(
            f"LLVM cannot make SPIR-V of the generated code: {done.stderr.decode(errors='replace'):.1000}"
        )
    return done.stdout
