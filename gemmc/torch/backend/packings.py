"""What was compiled for some weights, or why nothing was, for as long as they live and do not change."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from ...driver.layer import Layer
from ...passes.core.errors import Error, InternalError
from ..hosting import tuning_within
from .settings import BackendSettings

KernelCall = TypeVar("KernelCall")

_MOST_NAMED = 6  # products of one call


class Compiled(NamedTuple, Generic[KernelCall]):
    call: KernelCall | None
    layers: Sequence[Layer]
    lines: list[str]  # for the user


@dataclass(slots=True)
class _Packing(Generic[KernelCall]):
    stamps: list[object]
    compiled: KernelCall | None
    lines: list[str]
    refused_call: str = ""  # the last one


class Packings(Generic[KernelCall]):
    """Some of a graph, compiled for each set of weights, since one graph may run on those of many modules."""

    def __init__(self, subject: str, settings: BackendSettings, say: Callable[[str], None]) -> None:
        self.subject, self._settings, self._say = subject, settings, say
        self._known: dict[tuple[int, ...], _Packing[KernelCall]] = {}

    def get(
        self, weights: Sequence[torch.Tensor], stamps: list[object], compile: Callable[[], Compiled[KernelCall]]
    ) -> KernelCall | None:
        """Returns the call for these weights, compiling it if they are new or have changed.

        Returns None if gemmc refuses them, so that PyTorch must do the work.
        """
        known = self._known.get(key := tuple(map(id, weights)))
        if known is None or known.stamps != stamps:
            fresh = _Packing(stamps, *self._attempt(compile))
            for tensor in () if known else weights:
                weakref.finalize(tensor, _forget, weakref.ref(self), key)
            for line in fresh.lines if known is None or known.lines != fresh.lines else ():
                self._say(line)
            known = self._known[key] = fresh
        return known.compiled

    def note_refused_call(self, weights: Sequence[torch.Tensor], error: Error) -> None:
        """Records that the kernel refused a call, and says so the first time. The kernel stays, for other calls."""
        known = self._known[tuple(map(id, weights))]
        line = f"left {self.subject} to PyTorch in some calls: {_reason(error)}"
        if not known.refused_call:
            self._say(line)
        known.refused_call = line

    def weights(self) -> Iterator[int]:
        """Yields the ids of all the weights that it has been called with."""
        return (weight for key in list(self._known) for weight in key)

    def lines_for(self, parts: Collection[int]) -> list[str]:
        """Describes what became of the kernel with the weights of those ids or, if it takes none of them, with any."""
        known = self._known.copy()
        own = [packing for key, packing in known.items() if any(weight in parts for weight in key)] or known.values()
        return list(dict.fromkeys(line for each in own for line in (*each.lines, each.refused_call) if line))

    def _attempt(self, compile: Callable[[], Compiled[KernelCall]]) -> tuple[KernelCall | None, list[str]]:
        try:
            with tuning_within(self._settings.budget):
                call, layers, lines = compile()
        except Error as error:
            return None, [f"left {self.subject} to PyTorch: {_reason(error)}"]
        if any(layer._tuning.was_interrupted for layer in layers):
            self._settings.budget = None  # one Ctrl-C is for all the graph's kernels
        return call, lines


def took(products: Sequence[str], fused: Sequence[str], layers: Sequence[Layer]) -> str:
    """Describes one native call."""
    more = f" and {len(products) - _MOST_NAMED} more" * (len(products) > _MOST_NAMED)
    if not products:
        return f"took {', '.join(fused)}"
    subject = ", ".join(products[:_MOST_NAMED]) + more + f", with {', '.join(fused)}" * bool(fused)
    return f"took {subject}: {_schemes_of(layers)}"


def _reason(error: Error) -> str:
    """Returns why gemmc refused. An internal error is not a refusal, and is raised again."""
    if isinstance(error, InternalError):
        raise error
    return str(error)


def _schemes_of(layers: Sequence[Layer]) -> str:
    """Describes how the layers are quantized, as in "weight-only int8, tuned"."""
    remarks = [remark for layer in layers for remark in layer._compiled.remarks]
    schemes = {(each.gemm, each.text.partition("\n")[0]): None for each in remarks if each.topic == "scheme"}
    quantized = {gemm for gemm, _ in schemes}
    has_floats = not schemes or any(each.topic == "shape" and each.gemm not in quantized for each in remarks)
    names = dict.fromkeys([name for _, name in schemes] + ["floats"] * has_floats)
    return " and ".join(names) + ", tuned" * any(layer._tuning.records for layer in layers)


def _forget(packings: Callable[[], Packings[KernelCall] | None], key: tuple[int, ...]) -> None:
    if alive := packings():
        alive._known.pop(key, None)
