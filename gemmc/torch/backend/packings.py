"""What was compiled for some weights, or why nothing was, for as long as they live and do not change."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from ...driver.layer import Layer
from ...passes.core.errors import Error, InternalError
from .. import changes
from ..embedding import tuning_within
from .settings import BackendSettings

KernelCall = TypeVar("KernelCall")
Compile = Callable[[], tuple[KernelCall, Sequence[Layer]]]  # gives what to call, and the layers in it


@dataclass(slots=True)
class _Packing(Generic[KernelCall]):
    stamps: list[object]
    compiled: KernelCall | None
    outcome: str
    refused_call: str = ""  # the last one
    epoch: object = None  # throughout which the stamps hold


class Packings(Generic[KernelCall]):
    """One kernel of a graph, compiled for each set of weights, since one graph may run on those of many modules."""

    def __init__(
        self, products: Sequence[str], fused: Sequence[str], settings: BackendSettings, say: Callable[[str], None]
    ) -> None:
        self._subject = ", ".join(products) + f", with {', '.join(fused)}" * bool(fused)
        self._products, self._settings, self._say = len(products), settings, say
        self._known: dict[tuple[int, ...], _Packing[KernelCall]] = {}

    def unchanged(self, weights: Sequence[torch.Tensor]) -> KernelCall | None:
        """Returns what `get` gave for these weights, if the epoch that it was told of still lasts."""
        known = self._known.get(tuple(map(id, weights)))
        return known.compiled if known and known.epoch is changes.epoch else None

    def get(
        self, weights: Sequence[torch.Tensor], stamps: list[object], compile: Compile[KernelCall], epoch: object = None
    ) -> KernelCall | None:
        """Returns the kernel for these weights, compiling it if they are new or have changed.

        Returns None if gemmc refuses them, so that PyTorch must do the work.
        """
        known = self._known.get(key := tuple(map(id, weights)))
        if known is None or known.stamps != stamps:
            fresh = _Packing(stamps, *self._attempt(compile))
            for tensor in () if known else weights:
                weakref.finalize(tensor, _forget, weakref.ref(self), key)
            if known is None or known.outcome != fresh.outcome:
                self._say(fresh.outcome)
            known = self._known[key] = fresh
        known.epoch = epoch
        return known.compiled

    def note_refused_call(self, weights: Sequence[torch.Tensor], error: Error) -> None:
        """Records that the kernel refused a call, and says so the first time. The kernel stays, for other calls."""
        known = self._known[tuple(map(id, weights))]
        line = f"left {self._subject} to PyTorch in some calls: {_reason(error)}"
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
        lines = (line for packing in own for line in (packing.outcome, packing.refused_call) if line)
        return list(dict.fromkeys(lines)) or [f"has no kernel yet for {self._subject}"]

    def _attempt(self, compile: Compile[KernelCall]) -> tuple[KernelCall | None, str]:
        try:
            with tuning_within(self._settings.budget):
                compiled, layers = compile()
        except Error as error:
            return None, f"left {self._subject} to PyTorch: {_reason(error)}"
        if any(layer._tuning.was_interrupted for layer in layers):
            self._settings.budget = None  # one Ctrl-C is for all the graph's kernels
        return compiled, f"took {self._subject}: {_schemes_of(layers, self._products)}"


def _reason(error: Error) -> str:
    """Returns why gemmc refused. An internal error is not a refusal, and is raised again."""
    if isinstance(error, InternalError):
        raise error
    return str(error)


def _schemes_of(layers: Sequence[Layer], products: int) -> str:
    """Describes how the layers are quantized, as in "weight-only int8, tuned"."""
    remarks = [remark for layer in layers for remark in layer._compiled.remarks]
    schemes = {(each.gemm, each.text.partition("\n")[0]): None for each in remarks if each.topic == "scheme"}
    has_floats = len({gemm for gemm, _ in schemes}) < products  # for which there is no remark
    names = dict.fromkeys([name for _, name in schemes] + ["floats"] * has_floats)
    return " and ".join(names) + ", tuned" * any(layer._tuning.records for layer in layers)


def _forget(packings: Callable[[], Packings[KernelCall] | None], key: tuple[int, ...]) -> None:
    if alive := packings():
        alive._known.pop(key, None)
