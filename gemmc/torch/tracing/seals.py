"""Arguments that nothing can have changed since the last call, and that so need not be looked into again.

A cache has two tensors for each layer. To find them, check them and replace them by longer ones takes as long as a
tenth of a small model's token. Under a seal the rows are only written, and the tensors are made when it is next opened.
"""

from typing import Any

from torch import Tensor

from ..programs.rooms import Rooms


class Sealer:
    """The base of what holds a seal. A trace can take one as an argument, but not find it in a module's state."""


class Seal:
    """Holds the only reference to its contents. Whoever opens it keeps no part of them."""

    __slots__ = "__dict__", "backlog"  # a trace sees only the dict

    def __init__(self, contents: Any) -> None:
        self._contents = contents
        self.backlog: Backlog | None = None

    def open(self) -> Any:
        backlog, self.backlog = self.backlog, None
        if backlog:
            backlog.clear()
        return self._contents


class Backlog:
    """The rows that calls have written after all of a seal's tensors, and that those do not show yet."""

    def __init__(self, arguments: Any, places: list[tuple[Any, str]], count: int) -> None:
        """Takes the `Arguments` of the contents, each tensor's holder and attribute, and the rows to make room for."""
        self.arguments, self._places, self.rooms = arguments, places, Rooms(arguments.tensors, count)
        self._put(self.rooms.buffers)  # so that any that they were moved from are freed

    def add(self, count: int) -> None:
        self.rooms.add(count)
        self.arguments.extents = self.rooms.shape * len(self._places)

    def clear(self) -> None:
        self._put(self.rooms.close())

    def _put(self, tensors: list[Tensor]) -> None:
        self.arguments.tensors = tensors
        for (holder, name), tensor in zip(self._places, tensors, strict=True):
            vars(holder)[name] = tensor
