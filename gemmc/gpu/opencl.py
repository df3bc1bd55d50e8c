"""Any device whose OpenCL driver reads SPIR-V: Intel's GPUs, or a CPU through PoCL."""

import functools
import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ..arrays.conversion import Array
from ..passes.core.errors import Error
from ..passes.gpu.machine.frames import Frame
from ..passes.gpu.machine.machines import Gpu
from . import pocl
from .devices import Device, Queue
from .launch_lists import Address


def open_device(gpu: Gpu) -> "OpenClDevice":
    """Opens the device that `PYOPENCL_CTX` names, or else the first GPU, or else the first of any kind."""
    return _device()


@functools.cache
@pocl.signal_handlers_kept()
def _device() -> "OpenClDevice":
    try:
        import pyopencl as cl
    except ImportError:
        raise Error("pyopencl is not installed; it comes with gemmc's extra [opencl]") from None
    try:
        if "PYOPENCL_CTX" in os.environ:
            devices = list(cl.choose_devices(interactive=False))
        else:
            devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        usable = [device for device in devices if "cl_khr_il_program" in device.extensions]
        if not usable:
            names = ", ".join(device.name for device in devices) or "none"
            raise Error(f"no OpenCL device reads SPIR-V (there is {names}); install Intel's compute runtime, or PoCL")
        return OpenClDevice(cl, max(usable, key=lambda device: bool(device.type & cl.device_type.GPU)))
    except cl.Error as error:
        raise Error(f"there is no OpenCL device ({error}); install Intel's compute runtime, or PoCL") from None


class OpenClDevice(Device, Queue):
    """An OpenCL device, with one queue that all callers share."""

    def __init__(self, cl: Any, device: Any) -> None:
        self.cl, self.name, self._process = cl, device.name.strip(), os.getpid()
        self.shared_bytes, self._is_pocl = device.local_mem_size, device.platform.name == pocl.PLATFORM
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)
        can_round = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if can_round else []  # or `quantize` misses ties
        self._arguments = threading.Lock()  # a kernel holds them until it is enqueued

    @contextmanager
    def queue(self, stream: int = 0) -> Iterator[Queue]:
        if os.getpid() != self._process:
            raise Error("OpenCL cannot be used after a fork, since its threads are gone; start workers by spawn")
        try:
            yield self
        except self.cl.Error as error:
            raise Error(f"OpenCL fails on {self.name}: {error!s:.1000}") from None

    def load(self, code: bytes, frames: Sequence[Frame]) -> list[Any]:
        with self.queue(), pocl.compiling_correctly() if self._is_pocl else nullcontext():
            program = self.cl.Program(self._context, code).build(self._options)
            kernels = [(self.cl.Kernel(program, frame.name), frame) for frame in frames]
            for function, frame in (each for each in kernels if each[1].shared_bytes):
                function.set_arg(function.num_args - 1, self.cl.LocalMemory(frame.shared_bytes))
        return [(function, frame.threads, set()) for function, frame in kernels]

    def allocate(self, size: int, keep: bool = False) -> Any:
        return self.cl.Buffer(self._context, self.cl.mem_flags.READ_WRITE, max(size, 1))

    def write(self, buffer: Any, source: Array) -> None:
        self.cl.enqueue_copy(self._queue, buffer, source)

    def read(self, destination: Array, buffer: Any) -> None:
        self.cl.enqueue_copy(self._queue, destination, buffer)

    def copy(self, destination: Address, source: Address, size: int) -> None:
        offsets = {"dst_offset": destination.offset, "src_offset": source.offset}
        self.cl.enqueue_copy(self._queue, destination.buffer, source.buffer, byte_count=size, **offsets)

    def launch(self, kernel: Any, blocks: int, words: Sequence[Address | int]) -> None:
        function, threads, known_sizes = kernel
        # PoCL compiles a kernel as it first runs, and again for a grid of 2^16 threads or more.
        if self._is_pocl and (is_large := blocks * threads >= 1 << 16) not in known_sizes:
            with pocl.compiling_correctly():
                self._enqueue(function, blocks, threads, words)
                self.finish()
            known_sizes.add(is_large)
        else:
            self._enqueue(function, blocks, threads, words)

    def _enqueue(self, function: Any, blocks: int, threads: int, words: Sequence[Address | int]) -> None:
        with self._arguments:
            for position, part in enumerate(part for w in words for part in (w if isinstance(w, Address) else (w,))):
                function.set_arg(position, struct.pack("=q", part) if isinstance(part, int) else part)
            self.cl.enqueue_nd_range_kernel(self._queue, function, (blocks * threads,), (threads,))

    def finish(self) -> None:
        self._queue.finish()
