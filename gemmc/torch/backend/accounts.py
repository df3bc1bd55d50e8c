"""What the backend took from each graph and what it left, for the user to read. It keeps no model alive."""

import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .dynamo import untraced_recurrent_modules
from .packings import Packings
from .settings import BackendSettings

_numbers = itertools.count()
_accounts: WeakValueDictionary[int, "Account"] = WeakValueDictionary()  # each lives as long as its compiled graph


class Account:
    """What gemmc took of one traced graph, and what it left. The graph may run on the weights of many modules."""

    def __init__(self, function: str, settings: BackendSettings, traced_with: Iterable[Any]) -> None:
        self.settings, self._title = settings, f"The graph of {function}"
        self._kernels, self._left = list[Packings[Any]](), list[str]()
        self._users = WeakValueDictionary({id(each): each for each in traced_with})  # modules and tensors
        _accounts[next(_numbers)] = self
        self._say(f"tracing {function}")

    def take(self, subject: str) -> Packings[Any]:
        """Returns the `Packings` that will hold the kernels for some of the graph."""
        self._kernels.append(packings := Packings[Any](subject, self.settings, self._say))
        return packings

    def leave(self, what: str, reason: str) -> None:
        self._left.append(line := f"left {what} to PyTorch: {reason}")
        self._say(line)

    def runs_on(self, parameter: torch.Tensor) -> None:
        """Notes a parameter that the graph ran on.

        A graph that packs no weights has no other way to know its models.
        """
        if id(parameter) not in self._users:
            self._users[id(parameter)] = parameter

    def lines_for(self, parts: Collection[int]) -> list[str]:
        """Describes the graph if it has run on a model. `parts` are the ids of that model's modules and tensors."""
        weights = (weight for each in self._kernels for weight in each.weights())
        if not any(each in parts for each in (*self._users, *weights)):
            return []
        lines = [*(line for each in self._kernels for line in each.lines_for(parts)), *self._left]
        return [f"{self._title}:", *(f"  {line}" for line in lines or ["has no product, convolution or LSTM"])]

    def _say(self, line: str) -> None:
        if self.settings.is_verbose:
            print(f"gemmc: {line}", file=sys.stderr)


def lines_about(model: nn.Module) -> list[str]:
    """Describes each graph that has run on the model: what gemmc took and how, and what it left to PyTorch and why."""
    parts = {id(part) for module in model.modules() for part in _parts_of(module)}
    lines = [line for account in list(_accounts.values()) for line in account.lines_for(parts)]
    return lines + [
        f"{name or 'The model'} ({type(module).__name__}) is in no graph when gradients are on, and PyTorch runs it."
        for name, module in getattr(model, "_orig_mod", model).named_modules()
        if id(module) in untraced_recurrent_modules
    ]


def _parts_of(whole: Any) -> Iterator[Any]:
    """Yields a module or a tensor, and the tensors in it. A graph takes a tensor subclass as those that it holds."""
    yield whole
    is_module = isinstance(whole, nn.Module)
    held = [*vars(whole).values(), *((*whole._parameters.values(), *whole._buffers.values()) if is_module else ())]
    for tensor in (each for each in held if isinstance(each, torch.Tensor)):
        yield from _parts_of(tensor) if is_module or is_traceable_wrapper_subclass(whole) else [tensor]
