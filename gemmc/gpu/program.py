"""What is left of a module once it is lowered for a GPU."""

from dataclasses import dataclass

from ..passes.gpu.support.frames import Frame
from ..passes.gpu.support.machines import Gpu
from ..passes.support.signature import Signature


@dataclass(frozen=True)
class GpuProgram:
    gpu: Gpu
    is_emulated: bool
    layer: Signature
    prepare: Signature | None
    frames: tuple[Frame, ...]
    kernels: str  # LLVM IR or, if they are emulated, MLIR
    planner: bytes  # an object file for this CPU, whose functions list their launches
