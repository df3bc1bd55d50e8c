"""What was compiled for some weights, or why nothing was, for as long as they live and do not change."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from ...driver.layer import Layer
from ...passes.core.errors import Error, InternalError
from ..embedding import tuning_within
from .settings import Settings

Compiled = TypeVar("Compiled")
Compile = Callable[[], tuple[Compiled, Sequence[Layer]]]  # gives what to call, and the layers in it


@dataclass(slots=True)
class _Packing(Generic[Compiled]):
    stamps: list[object]
    compiled: Compiled | None
    outcome: str
    refused_call: str = ""  # the last one


class Packings(Generic[Compiled]):
    """Those of one kernel in a graph. One graph may run on the weights of many modules."""

    def __init__(
        self, products: Sequence[str], fused: Sequence[str], settings: Settings, say: Callable[[str], None]
    ) -> None:
        self._subject = ", ".join(products) + f", with {', '.join(fused)}" * bool(fused)
        self._products, self._settings, self._say = len(products), settings, say
        self._known: dict[tuple[int, ...], _Packing[Compiled]] = {}

    def get(self, weights: Sequence[torch.Tensor], stamps: list[object], compile: Compile[Compiled]) -> Compiled | None:
        """None if gemmc refuses these weights, so that PyTorch must do the work."""
        known = self._known.get(key := tuple(map(id, weights)))
        if known is None or known.stamps != stamps:
            fresh = _Packing(stamps, *self._attempt(compile))
            for tensor in () if known else weights:
                weakref.finalize(tensor, _forget, weakref.ref(self), key)
            if known is None or known.outcome != fresh.outcome:
                self._say(fresh.outcome)
            known = self._known[key] = fresh
        return known.compiled

    def note_refused_call(self, weights: Sequence[torch.Tensor], error: Error) -> None:
        """The kernel stays, for other calls."""
        known = self._known[tuple(map(id, weights))]
        line = f"left {self._subject} to PyTorch in some calls: {_reason(error)}"
        if not known.refused_call:
            self._say(line)
        known.refused_call = line

    def weights(self) -> Iterator[int]:
        """The ids of all that it has been called with."""
        return (weight for key in list(self._known) for weight in key)

    def lines_for(self, parts: Collection[int]) -> list[str]:
        """What became of it with the weights that have those ids or, if it takes none of them, with any."""
        known = self._known.copy()
        own = [packing for key, packing in known.items() if any(weight in parts for weight in key)] or known.values()
        lines = (line for packing in own for line in (packing.outcome, packing.refused_call) if line)
        return list(dict.fromkeys(lines)) or [f"has no kernel yet for {self._subject}"]

    def _attempt(self, compile: Compile[Compiled]) -> tuple[Compiled | None, str]:
        try:
            with tuning_within(self._settings.budget):
                compiled, layers = compile()
        except Error as error:
            return None, f"left {self._subject} to PyTorch: {_reason(error)}"
        if any(layer._tuning.was_interrupted for layer in layers):
            self._settings.budget = None  # one Ctrl-C is for all the graph's kernels
        return compiled, f"took {self._subject}: {_schemes_of(layers, self._products)}"


def _reason(error: Error) -> str:
    """A fault in gemmc is not a refusal, and is raised."""
    if isinstance(error, InternalError):
        raise error
    return str(error)


def _schemes_of(layers: Sequence[Layer], products: int) -> str:
    """Such as "weight-only int8, tuned"."""
    remarks = [remark for layer in layers for remark in layer._kernel.remarks]
    schemes = {(each.gemm, each.text.partition("\n")[0]): None for each in remarks if each.topic == "scheme"}
    has_floats = len({gemm for gemm, _ in schemes}) < products  # for which there is no remark
    names = dict.fromkeys([name for _, name in schemes] + ["floats"] * has_floats)
    return " and ".join(names) + ", tuned" * any(layer._tuning.records for layer in layers)


def _forget(packings: Callable[[], Packings[Compiled] | None], key: tuple[int, ...]) -> None:
    if alive := packings():
        alive._known.pop(key, None)
