"""A program loaded onto a GPU, with its constants prepared there."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error
from ..passes.core.signature import Signature
from ..passes.gpu.machine.machines import Gpu
from ..process.forks import no_fork
from ..runtime.arguments import Sizes, concrete_shape, size_of
from ..runtime.explain import rows, spell_bytes
from ..runtime.program import Kernel
from . import backends, calls
from .code_objects import resources
from .devices import Device, Queue
from .plans import Planner
from .program import GpuProgram

_DRIVERS = {"amd": "hip", "nvidia": "cuda", "opencl": "opencl"}


def open_device(gpu: Gpu, is_emulated: bool) -> Device:
    driver = import_module(f".{'emulator' if is_emulated else _DRIVERS[gpu.family]}", __package__)
    with no_fork:  # a driver that is starting holds locks of its own
        return driver.open_device(gpu)


def as_present(gpu: Gpu) -> Gpu:
    """The target, with no more shared memory than the device here has. With no device, it is as its name says."""
    try:
        present = open_device(gpu, False).shared_bytes
    except Error:  # which the layer reports, when it is called
        return gpu
    return gpu if present is None else replace(gpu, shared_bytes=min(gpu.shared_bytes, present))


class _Kernels(list[Any]):
    """A list that can be referred to weakly."""


_loaded: WeakValueDictionary[tuple[Device, bytes], _Kernels] = WeakValueDictionary()  # layers of one shape share them


class GpuExecutable:
    knows_workspace = True

    def __init__(self, kernel: Kernel[GpuProgram], constants: Sequence[Array]) -> None:
        self._kernel, self._program, self.code_bytes = kernel, (program := kernel.program), len(kernel.code)
        self._planner, self.refusal = Planner(program.planner, program.layer, program.frames), None
        try:
            self.device = device = open_device(program.gpu, program.is_emulated)
            if (kernels := _loaded.get((device, kernel.code))) is None:
                kernels = _loaded[device, kernel.code] = _Kernels(device.load(kernel.code, program.frames))
        except Error as error:
            if program.is_emulated:
                raise
            self.refusal = f"code for {program.gpu.name} cannot run here: {error}"
            return
        self._kernels = kernels
        self.held = self._prepare(program.prepare, constants) if program.prepare else []

    def _prepare(self, signature: Signature, constants: Sequence[Array]) -> list[Any]:
        plan = Planner(self._program.planner, signature, self._program.frames).plan()
        with self.device.queue() as queue:
            packed = [queue.allocate(size_of(each, {}), keep=True) for each in signature.with_role("output")]
            queue.run(plan, self._kernels, [*map(queue.upload, constants), *packed])
            queue.finish()
        return packed

    def enter(self, out: Any, *inputs: Any) -> Any:
        if self.refusal:
            raise Error(f"{self.refusal}. To check its numbers on the CPU, compile it with emulate=True")
        return calls.call(self.device, self._program.layer, self.run, inputs, out)

    def run(self, queue: Queue, inputs: list[Any], outputs: list[Any], sizes: Sizes, held: Sequence[Any] = ()) -> None:
        plan = self._planner.plan(*map(sizes.__getitem__, self._program.layer.sizes))
        queue.run(plan, self._kernels, [*inputs, *(held or self.held), *outputs])

    def constant(self, position: int) -> Array:
        argument = self._program.layer.with_role("constant")[position]
        array = np.empty(concrete_shape(argument.shape, {}), numpy_dtype(argument.dtype))
        with self.device.queue() as queue:
            return queue.download(array, self.held[position])

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._planner.plan(*sizes).workspace_bytes

    def assembly(self) -> str:
        if not self._program.is_emulated:
            return backends.assembly(self._program.kernels, self._program.gpu)
        from .lowering import real_kernels

        return backends.assembly(real_kernels(self._kernel.source), self._program.gpu)

    def describe_target(self) -> list[str]:
        program = self._program
        lines = [
            f"target {program.gpu.name}",
            *rows("device", [f"none: {self.refusal}" if self.refusal else self.device.name]),
        ]
        if program.gpu.family != "amd" or program.is_emulated:
            return lines
        described = [
            f"{name}: {registers} registers, {spell_bytes(shared)} shared, {spell_bytes(spilled)} spilled"
            for name, (registers, shared, spilled) in resources(self._kernel.code).items()
            if name.startswith("gemm")
        ]
        return lines + rows("code object", described)
