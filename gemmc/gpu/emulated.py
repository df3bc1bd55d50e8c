"""The emulator, behind the same interface as a real device."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..passes.gpu.machine.frames import Frame
from ..passes.gpu.machine.machines import Gpu
from ..passes.ir.mlir import context, functions, ir
from .devices import Device, Queue
from .emulator.interpreter import InterpretedKernel
from .launch_lists import Address


@functools.cache
def open_device(gpu: Gpu) -> "Emulator":
    return Emulator(gpu)


class Emulator(Device, Queue):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.name = gpu, "the emulator, whose speed means nothing"

    def load(self, code: bytes, frames: Sequence[Frame]) -> list[Any]:
        with context():
            module = ir.Module.parse(code.decode())
            return [InterpretedKernel(function, self.gpu) for function in functions(module)]

    @contextmanager
    def queue(self, stream: int = 0) -> Iterator[Queue]:
        yield self

    def allocate(self, size: int, keep: bool = False) -> Array:
        return np.full(size, 0xFF, np.uint8)  # NaN, which shows up whatever is never written

    def write(self, buffer: Array, source: Array) -> None:
        buffer[...] = source

    def read(self, destination: Array, buffer: Array) -> None:
        destination[...] = buffer

    def copy(self, destination: Address, source: Address, size: int) -> None:
        destination.buffer[destination.offset :][:size] = source.buffer[source.offset :][:size]

    def launch(self, kernel: InterpretedKernel, blocks: int, words: Sequence[Address | int]) -> None:
        kernel.launch(blocks, [word.buffer[word.offset :] if isinstance(word, Address) else word for word in words])

    def finish(self) -> None:
        """Does nothing, since the emulator does all work at once."""
