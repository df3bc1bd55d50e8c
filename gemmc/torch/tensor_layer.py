"""A layer that is called with tensors, and returns new ones."""

import functools

import torch

from ..graph.graph import Graph
from ..passes.core.errors import Error
from ..passes.core.signature import Signature
from ..passes.core.sizes import spell
from ..runtime.arguments import bind_sizes, concrete_shape
from .hosting import address_of, compile_for_torch
from .tensors import DTYPES

_Kind = tuple[tuple[int, ...], torch.dtype]


class TensorLayer:
    def __init__(self, graph: Graph) -> None:
        self.layer = compile_for_torch(graph)
        self._plan = functools.lru_cache(functools.partial(_plan, self.layer._program.layer))

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        sizes, kinds = self._plan(*[(each.shape, each.dtype, each.is_cpu) for each in inputs])
        plain = [each.contiguous().resolve_neg() for each in inputs]
        results = [torch.empty(size=shape, dtype=dtype, device="cpu") for shape, dtype in kinds]
        self.layer._enter(*map(address_of, plain), *map(address_of, results), *sizes)
        return results


def _plan(signature: Signature, *given: tuple[torch.Size, torch.dtype, bool]) -> tuple[list[int], list[_Kind]]:
    """Checks the inputs, as the kernel does not. Returns the dynamic sizes, and each result's shape and dtype."""
    expected = signature.with_role("input")
    for argument, (shape, dtype, is_cpu) in zip(expected, given, strict=True):
        if dtype is not DTYPES[argument.dtype] or len(shape) != len(argument.shape) or not is_cpu:
            place = "the CPU" if is_cpu else "another device"
            raise Error(
                f"a converted layer's {argument.name} is {dtype} of shape {spell(shape)} on {place}; "
                f"expected {DTYPES[argument.dtype]} of shape {spell(argument.shape)} on the CPU"
            )
    sizes = bind_sizes(expected, [tuple(shape) for shape, *_ in given])
    results = [(concrete_shape(each.shape, sizes), DTYPES[each.dtype]) for each in signature.with_role("output")]
    return [sizes[name] for name in signature.sizes], results
