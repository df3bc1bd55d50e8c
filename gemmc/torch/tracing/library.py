"""The traces that have been made for a kind of module and of call, in this process or an earlier one."""

import pickle
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ...storage.cache import look_up, store
from .arguments import Arguments
from .traces import Trace

_MOST_KEPT = 12  # for each kind


def stored_traces(module: nn.Module, arguments: Arguments) -> list[Trace]:
    traces = []
    for each in look_up(_key(module, arguments)) or ():
        with suppress(AttributeError, ImportError):  # it names a class or a function that is gone
            traces.append(pickle.loads(each))
    return traces


def keep(module: nn.Module, arguments: Arguments, trace: Trace) -> None:
    try:
        pickled = pickle.dumps(trace)
    except (pickle.PicklingError, AttributeError, TypeError):  # it names a class that only this process has
        return
    key = _key(module, arguments)
    store(key, [pickled, *(look_up(key) or ())][:_MOST_KEPT])


def _key(module: nn.Module, arguments: Arguments) -> tuple[Any, ...]:
    """Returns what narrows the search. A trace's fingerprint decides."""
    structure = [
        getattr(each, "__qualname__", type(each).__qualname__) if callable(each) else each
        for each in arguments.structure
    ]
    shapes = [tuple(each.shape) for each in module.parameters() if not nn.parameter.is_lazy(each)]
    places = [getattr(each, "layer_idx", None) for each in module.modules()]
    modes = torch.get_default_dtype(), torch.is_inference_mode_enabled()
    return (
        "traces",
        torch.__version__,
        type(module).__qualname__,
        structure,
        modes,
        shapes,
        [each for each in places if type(each) is int],
    )
