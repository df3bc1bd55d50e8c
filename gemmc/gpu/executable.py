"""A program loaded onto a GPU, with its constants prepared there."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error
from ..passes.core.signature import Signature
from ..runtime.arguments import SizeValues, concrete_shape, size_of
from ..runtime.explain import rows, spell_bytes
from ..runtime.program import Compiled
from . import backends, calls
from .code_objects import resources
from .devices import Device, Queue
from .launch_lists import LaunchLister
from .opening import open_device
from .program import GpuProgram


class _KernelList(list[Any]):
    """A list that can be referred to weakly."""


# Layers of one shape share their kernels.
_loaded: WeakValueDictionary[tuple[Device, bytes], _KernelList] = WeakValueDictionary()


class GpuExecutable:
    knows_workspace = True

    def __init__(self, compiled: Compiled[GpuProgram], constants: Sequence[Array]) -> None:
        self.compiled, self._program, self.code_bytes = compiled, (program := compiled.program), len(compiled.code)
        self._lister, self.refusal = LaunchLister(program.host_code, program.layer, program.frames), None
        try:
            self.device = device = open_device(program.gpu, program.is_emulated)
            if (kernels := _loaded.get((device, compiled.code))) is None:
                kernels = _loaded[device, compiled.code] = _KernelList(device.load(compiled.code, program.frames))
        except Error as error:
            if program.is_emulated:
                raise
            self.refusal = f"code for {program.gpu.name} cannot run here: {error}"
            return
        self._kernels = kernels
        self.held = self._prepare(program.prepare, constants) if program.prepare else []

    def _prepare(self, signature: Signature, constants: Sequence[Array]) -> list[Any]:
        launch_list = LaunchLister(self._program.host_code, signature, self._program.frames).launch_list()
        with self.device.queue() as queue:
            packed = [queue.allocate(size_of(each, {}), keep=True) for each in signature.with_role("output")]
            queue.run(launch_list, self._kernels, [*map(queue.upload, constants), *packed])
            queue.finish()
        return packed

    def enter(self, out: Any, *inputs: Any) -> Any:
        if self.refusal:
            raise Error(f"{self.refusal}. To check its numbers on the CPU, compile it with emulate=True")
        return calls.call(self.device, self._program.layer, self.run, inputs, out)

    def run(
        self, queue: Queue, inputs: list[Any], outputs: list[Any], sizes: SizeValues, held: Sequence[Any] = ()
    ) -> None:
        launch_list = self._lister.launch_list(*map(sizes.__getitem__, self._program.layer.sizes))
        queue.run(launch_list, self._kernels, [*inputs, *(held or self.held), *outputs])

    def constant(self, position: int) -> Array:
        argument = self._program.layer.with_role("constant")[position]
        array = np.empty(concrete_shape(argument.shape, {}), numpy_dtype(argument.dtype))
        with self.device.queue() as queue:
            return queue.download(array, self.held[position])

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._lister.launch_list(*sizes).workspace_bytes

    def assembly(self) -> str:
        if not self._program.is_emulated:
            return backends.assembly(self._program.kernels, self._program.gpu)
        from .lowering import real_kernels

        return backends.assembly(real_kernels(self.compiled.source), self._program.gpu)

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
            for name, (registers, shared, spilled) in resources(self.compiled.code).items()
            if name.startswith("gemm")
        ]
        return lines + rows("code object", described)
