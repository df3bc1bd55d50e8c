"""`torch.compile(model, backend="gemmc")`.

AOTAutograd gives a graph of ATen ops with no mutation. `reading.py` makes nodes of it, by the table that traced modules
use too, and `calls.py` runs those as a program. PyTorch runs what the table lacks, whatever gemmc refuses when it sees
the weights, and any backward pass. `accounts.py` says which it was.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch.fx import GraphModule

from ...passes.core.errors import Error
from . import dynamo, recurrences
from .accounts import Account, lines_about
from .calls import GraphCall
from .decompositions import DECOMPOSITIONS
from .settings import BackendSettings

__all__ = ["backend", "lines_about"]

dynamo.trace_recurrent_modules()


def backend(
    module: GraphModule, example_inputs: Sequence[Any], mode: Any = None, options: Any = None
) -> Callable[..., Any]:
    try:
        settings = BackendSettings.checked(mode, options)
    except Error as error:
        return _raising(str(error))

    if dynamo.may_have_tangents():
        reason = "gemmc's kernels would drop the tangents of forward-mode differentiation"
        return _as_it_is(module, example_inputs, settings, reason)
    has_been_traced = False

    def forward(graph: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        nonlocal has_been_traced
        has_been_traced = True
        return make_boxed_func(GraphCall(graph, _new_account(example_inputs, settings)).run)

    recurrences.keep_whole(module)
    compiler = aot_autograd(
        fw_compiler=forward, bw_compiler=lambda graph, _: make_boxed_func(graph.forward), decompositions=DECOMPOSITIONS
    )
    try:
        return compiler(module, example_inputs)
    except Exception as error:  # AOTAutograd refuses some valid programs, mostly by failing an assertion
        if has_been_traced or isinstance(error, TorchDynamoException):  # gemmc's fault, or a signal to Dynamo
            raise
        reason = f"AOTAutograd cannot trace it: {(str(error) or repr(error)).splitlines()[0]:.200}"
    return _as_it_is(module, example_inputs, settings, reason)


def _new_account(example_inputs: Sequence[Any], settings: BackendSettings) -> Account:
    tensors = (each for each in example_inputs if isinstance(each, torch.Tensor))
    return Account(dynamo.traced_function(), settings, [*dynamo.traced_modules(), *tensors])


def _as_it_is(
    module: GraphModule, example_inputs: Sequence[Any], settings: BackendSettings, reason: str
) -> Callable[..., Any]:
    """Returns Dynamo's graph unchanged, to run as in eager mode, and notes the reason for the report."""
    (account := _new_account(example_inputs, settings)).leave("all of it", reason)
    first = next((at for at, each in enumerate(example_inputs) if isinstance(each, torch.nn.Parameter)), None)

    def run(*inputs: Any) -> Any:
        if first is not None:
            account.runs_on(inputs[first])
        return module.forward(*inputs)

    return run


def _raising(message: str) -> Callable[..., NoReturn]:
    """Returns a graph that raises when called, since Dynamo would wrap or hide an error raised by the backend."""

    def refuse(*_: Any) -> NoReturn:
        raise Error(message)

    return refuse
