"""Layers that take tensors by their addresses, run on PyTorch's threads, and share equal constants."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from importlib import resources
from weakref import WeakValueDictionary

import numpy as np
import torch

from ..arrays.conversion import Array
from ..driver.building import build_for_cpu
from ..driver.layer import Layer
from ..graph.graph import Graph
from ..machine import jit
from ..machine.options import Options
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_THREADS
from ..runtime.executable import Embedding
from ..storage.cache import cached
from ..tuning.lookup import Budget

_SAMPLES = 256  # bytes, spread over a constant

_constants: WeakValueDictionary[object, Array] = WeakValueDictionary()
_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


def compile_for_torch(graph: Graph) -> Layer:
    """Compiles a graph to run on PyTorch's threads.

    Call the layer's `_enter` with the addresses of contiguous inputs and outputs, and then the dynamic sizes.
    """
    return Layer(
        build_for_cpu(graph, torch_options(), _budget.get(), embedding=Embedding(torch_parallel_for(), _shared))
    )


def torch_options() -> Options:
    return Options.checked("host", min(torch.get_num_threads(), MAX_THREADS), None)


@contextlib.contextmanager
def tuning_within(budget: Budget | None) -> Iterator[None]:
    """Tunes, within that budget, each layer that this thread compiles inside the `with` block."""
    token = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(token)


def address_of(tensor: torch.Tensor) -> int:
    """Returns a tensor's address, for reading. `stamps.py` would count `data_ptr` as a write."""
    if not (address := tensor.const_data_ptr()) and tensor.numel():
        raise Error("a tensor that has no memory behind it cannot be computed with")
    return address


def addresses_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns `address_of` each tensor, in fewer steps."""
    addresses = list(map(torch.Tensor.const_data_ptr, tensors))
    return list(map(address_of, tensors)) if 0 in addresses else addresses


@functools.cache
def torch_parallel_for() -> int:
    source = (resources.files(__package__) / "threads.ll").read_text("utf-8")
    theirs = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value or 0
    code = cached(("runtime", source), lambda: jit.glue_code(source))
    library = jit.link(code, ["gemmc_torch_parallel_for"], {"torch_parallel_for": theirs})
    library.detach()
    return library["gemmc_torch_parallel_for"]


def _shared(constant: Array) -> Array:
    """Returns an equal constant that is already in use, or else this one.

    One weight is packed for a module, and again for each graph of `torch.compile` that it is in.
    """
    bits = constant.reshape(-1).view(np.uint8)
    key = constant.shape, constant.dtype, bits[:: len(bits) // _SAMPLES | 1].tobytes()
    known = _constants.setdefault(key, constant)
    return known if known is not constant and np.array_equal(known.reshape(-1).view(np.uint8), bits) else constant
