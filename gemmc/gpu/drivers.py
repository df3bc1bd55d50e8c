"""CUDA's driver and HIP, whose functions differ only in name. `cuda.py` and `hip.py` have the differences."""

import ctypes
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..arrays.conversion import Array
from ..passes.core.errors import Error
from ..passes.gpu.machine.frames import Frame
from . import captures
from .devices import Device, Queue
from .launch_lists import Address

_RELAXED = 2  # a mode of stream capture
CAPTURING = 1  # a stream's status
_NO_DESTRUCTOR_SYNC = _NON_BLOCKING = 1


@dataclass(eq=False)
class Handle:
    """An address on the device, or one of the driver's objects."""

    value: int


class _LoadedFunction(NamedTuple):
    function: int
    threads: int
    dynamic_shared_bytes: int
    module: Handle


class Driver(Device):
    @abstractmethod
    def call(self, function: str, *arguments: Any) -> Any:
        """Calls a driver function, given CUDA's name for it less `cu`. Returns its result, or raises if it fails."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes this thread's calls go to this device."""

    @abstractmethod
    def exchange_capture_mode(self, mode: int) -> int:
        """Sets this thread's mode of stream capture, and returns the former one."""

    def begin_capture(self, stream: int, mode: int) -> None:
        self.call("StreamBeginCapture", stream, mode)

    def end_capture(self, stream: int) -> int:
        """Returns the graph."""
        return int(self.call("StreamEndCapture", stream))

    def dynamic_shared_bytes(self, function: int, frame: Frame) -> int:
        """Returns how much dynamic shared memory each launch of the function must ask for."""
        return 0

    def capturing_graph(self, stream: int) -> int | None:
        """Returns the graph that the stream's work goes into, if it is being captured."""
        return None

    def tie_to_graph(self, graph: int, things: object) -> None:
        """Refers to `things` until the graph is destroyed, and every executable graph that was made from it."""
        function, argument = captures.keep(things)
        user_object = int(self.call("UserObjectCreate", argument, function, 1, _NO_DESTRUCTOR_SYNC))
        try:
            self.call("GraphRetainUserObject", graph, user_object, 1, 0)
        finally:
            self.call("UserObjectRelease", user_object, 1)

    def owned(self, value: Any, release: str) -> Handle:
        handle = Handle(int(value))
        weakref.finalize(handle, self._release, release, handle.value).atexit = False
        return handle

    def _release(self, function: str, value: int) -> None:
        """Frees a buffer or an object with the driver function of that name.

        Those functions wait for any work that uses it. Called as they are, they would end a graph's capture.
        """
        with suppress(Error), self.current():  # the driver may be gone, as it is after a fork
            former = self.exchange_capture_mode(_RELAXED)
            try:
                self.call(function, value)
            finally:
                self.exchange_capture_mode(former)

    def load(self, code: bytes, frames: Sequence[Frame]) -> list[Any]:
        with self.current():
            module, kernels = self.owned(self.call("ModuleLoadData", code + b"\0"), "ModuleUnload"), []
            for frame in frames:
                function = int(self.call("ModuleGetFunction", module.value, frame.name.encode()))
                kernels.append(
                    _LoadedFunction(function, frame.threads, self.dynamic_shared_bytes(function, frame), module)
                )
        return kernels

    @contextmanager
    def queue(self, stream: int = 0) -> Iterator[Queue]:
        with self.current():
            queue = _Stream(self, stream)
            try:
                yield queue
            finally:
                for buffer in queue.temporaries:
                    self.call("MemFreeAsync", buffer.value, stream)

    def replay_of(self, work: Callable[[Queue], None]) -> Callable[[], None]:
        with self.current():
            stream = self.owned(self.call("StreamCreate", _NON_BLOCKING), "StreamDestroy")
            self.begin_capture(stream.value, _RELAXED)
            try:
                with self.queue(stream.value) as queue:
                    work(queue)
            finally:
                graph = self.owned(self.end_capture(stream.value), "GraphDestroy")
            executable = self.owned(self.call("GraphInstantiate", graph.value, 0), "GraphExecDestroy")

        def replay() -> None:
            with self.current():
                self.call("GraphLaunch", executable.value, stream.value)
                self.call("StreamSynchronize", stream.value)

        return replay


class _Stream(Queue):
    def __init__(self, driver: Driver, stream: int) -> None:
        self.driver, self.call, self.stream, self.temporaries = driver, driver.call, stream, list[Handle]()

    def allocate(self, size: int, keep: bool = False) -> Handle:
        if keep:
            return self.driver.owned(self.call("MemAlloc", max(size, 1)), "MemFree")
        self.temporaries.append(Handle(int(self.call("MemAllocAsync", max(size, 1), self.stream))))
        return self.temporaries[-1]

    def keep_for_replays(self, things: object) -> None:
        # The default stream cannot be captured. Temporaries are nodes of the graph, which has their memory.
        if self.stream and (graph := self.driver.capturing_graph(self.stream)):
            self.driver.tie_to_graph(graph, things)

    def upload_number(self, number: Array) -> Handle:
        """Writes the number by a memset, since a captured graph holds a memset's value but only a copy's address."""
        buffer, bits = self.allocate(number.nbytes), number.view(f"u{number.itemsize}").item()
        self.call(f"MemsetD{8 * number.itemsize}Async", buffer.value, bits, 1, self.stream)
        return buffer

    def write(self, buffer: Handle, source: Array) -> None:
        self.call("MemcpyHtoDAsync", buffer.value, source.ctypes.data, source.nbytes, self.stream)

    def read(self, destination: Array, buffer: Handle) -> None:
        self.call("MemcpyDtoHAsync", destination.ctypes.data, buffer.value, destination.nbytes, self.stream)
        self.finish()

    def copy(self, destination: Address, source: Address, size: int) -> None:
        self.call("MemcpyDtoDAsync", *(at.buffer.value + at.offset for at in (destination, source)), size, self.stream)

    def launch(self, kernel: _LoadedFunction, blocks: int, words: Sequence[Address | int]) -> None:
        flat = [part for w in words for part in ((w.buffer.value, w.offset) if isinstance(w, Address) else (w,))]
        values = (ctypes.c_uint64 * len(flat))(*flat)
        start = ctypes.addressof(values)
        pointers = (ctypes.c_uint64 * len(flat))(*range(start, start + ctypes.sizeof(values), 8))
        shape = blocks, 1, 1, kernel.threads, 1, 1, kernel.dynamic_shared_bytes
        self.call("LaunchKernel", kernel.function, *shape, self.stream, ctypes.addressof(pointers), 0)

    def finish(self) -> None:
        self.call("StreamSynchronize", self.stream)
