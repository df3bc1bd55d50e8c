"""What a layer needs of a device, whichever driver is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..arrays.conversion import Array
from ..passes.gpu.machine.frames import COPY, Frame
from .launch_lists import Address, LaunchList


class Queue(ABC):
    """Runs a device's work in order, perhaps asynchronously. Only `download` and `finish` wait."""

    @abstractmethod
    def allocate(self, size: int, keep: bool = False) -> Any:
        """Returns a buffer that lasts for this queue's work or, with `keep`, for as long as it is referred to."""

    @abstractmethod
    def write(self, buffer: Any, source: Array) -> None:
        """Copies a flat array of bytes into a buffer."""

    @abstractmethod
    def read(self, destination: Array, buffer: Any) -> None: ...

    @abstractmethod
    def copy(self, destination: Address, source: Address, size: int) -> None: ...

    @abstractmethod
    def launch(self, kernel: Any, blocks: int, words: Sequence[Address | int]) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    def keep_for_replays(self, things: object) -> None:  # noqa: B027 - only some devices have graphs
        """Keeps `things` alive for as long as the work can be replayed, if it is being captured in a graph."""

    def upload_number(self, number: Array) -> Any:
        """Uploads a number, which unlike with `upload` may be freed at once, even if the work is being captured."""
        return self.upload(number)

    def upload(self, array: Array, keep: bool = False) -> Any:
        """Copies a contiguous array into a new buffer, and returns that."""
        buffer = self.allocate(array.nbytes, keep)
        if array.size:
            self.write(buffer, array.reshape(-1).view("u1"))
        return buffer

    def download(self, array: Array, buffer: Any) -> Array:
        if array.size:
            self.read(array.reshape(-1).view("u1"), buffer)
        return array

    def run(self, launch_list: LaunchList, kernels: Sequence[Any], tensors: Sequence[Any]) -> None:
        self.keep_for_replays((launch_list, kernels, tensors))
        workspace = self.allocate(launch_list.workspace_bytes) if launch_list.workspace_bytes else None
        buffers = [*tensors, workspace, *map(self.upload, launch_list.literals)]
        for kernel, blocks, words in launch_list.launches:
            placed: list[Any] = [Address(buffers[w.buffer], w.offset) if isinstance(w, Address) else w for w in words]
            if kernel == COPY:
                self.copy(placed[0], placed[1], blocks)
            else:
                self.launch(kernels[kernel], blocks, placed)


class Device(ABC):
    """A GPU, or what stands in for one. Opening one raises a `gemmc.Error` if there is no driver or no such device."""

    name: str
    dlpack: tuple[int, int] | None = None  # its type and number, if it can share tensors
    shared_bytes: int | None = None  # that a block may have, unless the target's name settles that
    has_warpgroups = False

    @abstractmethod
    def load(self, code: bytes, frames: Sequence[Frame]) -> list[Any]:
        """Loads code and returns its kernels, which stay loaded for as long as they are referred to."""

    @abstractmethod
    def queue(self, stream: int = 0) -> AbstractContextManager[Queue]: ...

    def replay_of(self, work: Callable[[Queue], None]) -> Callable[[], None]:
        """Returns a function that does the work and waits for it, with as little Python as the driver allows."""

        def replay() -> None:
            with self.queue() as queue:
                work(queue)
                queue.finish()

        return replay
