"""What is left of a module once it is lowered for a GPU."""

from dataclasses import dataclass

from ..passes.core.signature import Signature
from ..passes.gpu.machine.frames import Frame
from ..passes.gpu.machine.machines import Gpu


@dataclass(frozen=True)
class GpuProgram:
    gpu: Gpu
    is_emulated: bool
    layer: Signature
    prepare: Signature | None
    frames: tuple[Frame, ...]
    kernels: str  # LLVM IR or, if they are emulated, MLIR
    host_code: bytes  # an object file for this CPU, whose functions list their launches
