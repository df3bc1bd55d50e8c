"""What a layer needs of a device, whichever driver is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..arrays.conversion import Array
from ..passes.gpu.machine.frames import COPY, Frame
from .plans import Address, Plan


class Queue(ABC):
    """It does what it is given in order, and perhaps later. Only `download` and `finish` wait."""

    @abstractmethod
    def allocate(self, size: int, keep: bool = False) -> Any:
        """A buffer for this queue's work or, with `keep`, for as long as it is referred to."""

    @abstractmethod
    def write(self, buffer: Any, source: Array) -> None:
        """From flat bytes."""

    @abstractmethod
    def read(self, destination: Array, buffer: Any) -> None: ...

    @abstractmethod
    def copy(self, destination: Address, source: Address, size: int) -> None: ...

    @abstractmethod
    def launch(self, kernel: Any, blocks: int, words: Sequence[Address | int]) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    def keep_for_replays(self, things: object) -> None:  # noqa: B027 - only some devices have graphs
        """If the work is being captured in a graph, refers to `things` for as long as that can be replayed."""

    def upload_number(self, number: Array) -> Any:
        """As `upload`, but `number` may be freed at once, even if the work is being captured."""
        return self.upload(number)

    def upload(self, array: Array, keep: bool = False) -> Any:
        """`array` is contiguous, as it is for `download`."""
        buffer = self.allocate(array.nbytes, keep)
        if array.size:
            self.write(buffer, array.reshape(-1).view("u1"))
        return buffer

    def download(self, array: Array, buffer: Any) -> Array:
        if array.size:
            self.read(array.reshape(-1).view("u1"), buffer)
        return array

    def run(self, plan: Plan, kernels: Sequence[Any], tensors: Sequence[Any]) -> None:
        self.keep_for_replays((plan, kernels, tensors))
        workspace = self.allocate(plan.workspace_bytes) if plan.workspace_bytes else None
        buffers = [*tensors, workspace, *map(self.upload, plan.literals)]
        for kernel, blocks, words in plan.launches:
            placed: list[Any] = [Address(buffers[w.buffer], w.offset) if isinstance(w, Address) else w for w in words]
            if kernel == COPY:
                self.copy(placed[0], placed[1], blocks)
            else:
                self.launch(kernels[kernel], blocks, placed)


class Device(ABC):
    """Opening one raises a `gemmc.Error` if there is no driver or no such device."""

    name: str
    dlpack: tuple[int, int] | None = None  # its type and number, if it can share tensors
    shared_bytes: int | None = None  # that a block may have, unless the target's name settles that

    @abstractmethod
    def load(self, code: bytes, frames: Sequence[Frame]) -> list[Any]:
        """The kernels, which stay loaded for as long as they are referred to."""

    @abstractmethod
    def queue(self, stream: int = 0) -> AbstractContextManager[Queue]: ...
