"""One linear layer's compiled kernel, and the only copy of its weights."""

import numpy as np
import torch

from .. import ops
from ..graph import Graph
from ..passes.support.errors import Error
from ..passes.support.sizes import spell
from ..weights import QuantizedWeight
from .embedding import address_of, compile_for_torch
from .scheme import Weights
from .tensors import NAMES


class Packed:
    """It never changes. The bias is an input, so that it can stay the module's own parameter."""

    def __init__(self, weights: Weights, activations: str | None, dtype: torch.dtype, has_bias: bool) -> None:
        self.n, self.k = map(int, weights.shape)
        self.activations, self.dtype, self.has_bias = activations, dtype, has_bias
        graph = Graph()
        x = graph.input("x", ("M", self.k), NAMES[dtype])
        bias = graph.input("bias", (self.n,), NAMES[dtype]) if has_bias else None
        graph.output(ops.linear(x, weights, bias, activations=activations))
        self.threads, self.layer = torch.get_num_threads(), compile_for_torch(graph)
        self._enter = self.layer._enter
        self._places = weights._places if isinstance(weights, QuantizedWeight) else None

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        shape = x.shape
        if x.dtype is not self.dtype or not x.is_cpu or not shape or shape[-1] != self.k:
            raise self._refusal("input", x, f"[..., {self.k}]")
        x, y = x.contiguous().resolve_neg(), x.new_empty(size=[*shape[:-1], self.n])  # the quickest way to ask
        if bias is None:
            self._enter(address_of(x), y.data_ptr(), x.numel() // self.k)
            return y
        if bias.dtype is not self.dtype or not bias.is_cpu or bias.shape != (self.n,):
            raise self._refusal("bias", bias, f"[{self.n}]")
        bias = bias.contiguous()
        self._enter(address_of(x), address_of(bias), y.data_ptr(), x.numel() // self.k)
        return y

    def _refusal(self, what: str, tensor: torch.Tensor, shape: str) -> Error:
        return Error(
            f"a converted layer's {what} is {tensor.dtype} of shape {spell(tuple(tensor.shape))} on {tensor.device}; "
            f"expected {self.dtype} of shape {shape} on the CPU"
        )

    @property
    def nbytes(self) -> int:
        return sum(constant.nbytes for constant in self.layer._executable.constants)

    def weights(self) -> Weights:
        """Read back, exactly."""
        outline = self.layer._outline
        assert not isinstance(outline, str)
        described = next((parameters for op, *_, parameters in outline.nodes if op == "weight"), None)
        if described is None:
            return self.layer._original(0)
        bits, group_size, *names = described
        parameters = {name: self.layer._original(position) for position, name in enumerate(names, 1)}
        codes, groups = self.layer._original(0), None
        if self._places is not None:
            codes, groups = codes[:, self._places], self._places // group_size
        scale = parameters.pop("scale")
        scale = np.broadcast_to(scale, (len(scale), -(-self.k // group_size)))
        return QuantizedWeight(codes, scale, **parameters, bits=bits, group_size=group_size, group_index=groups)

    def __deepcopy__(self, _: object) -> "Packed":
        return self
