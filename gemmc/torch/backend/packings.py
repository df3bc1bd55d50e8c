"""What was compiled for some weights, for as long as they live and do not change."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

Compiled = TypeVar("Compiled")


class Packings(Generic[Compiled]):
    """One graph may run on the weights of many modules."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[list[object], Compiled]] = {}

    def get(self, weights: Sequence[torch.Tensor], stamps: list[object], compile: Callable[[], Compiled]) -> Compiled:
        known = self._known.get(key := tuple(map(id, weights)))
        if known is None or known[0] != stamps:
            for tensor in () if known else weights:
                weakref.finalize(tensor, _forget, weakref.ref(self), key)
            known = self._known[key] = stamps, compile()
        return known[1]


def _forget(packings: Callable[[], Packings[Compiled] | None], key: tuple[int, ...]) -> None:
    if alive := packings():
        alive._known.pop(key, None)
