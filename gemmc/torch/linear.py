"""A converted `nn.Linear` or `Conv1D`."""

import inspect
from typing import Any

import torch
from torch import get_num_threads, is_autocast_enabled, nn

from .. import ops
from ..driver.layer import Layer
from ..graph.graph import Graph
from ..passes.core.errors import Error
from ..passes.core.sizes import spell
from . import operators
from .calls import is_traced, needs_pytorch
from .converted import Converted, autocast
from .hosting import address_of, compile_for_torch
from .matrix import WeightMatrix
from .parameter import PackedWeight
from .tensors import NAMES


class PackedLinear:
    """A linear layer's kernel, compiled at its first call, since a fused module does not call it."""

    def __init__(self, matrix: WeightMatrix, activations: str | None, has_bias: bool) -> None:
        if len(matrix.layout.shape) != 2:
            raise Error(f"a converted layer's weight has shape {spell(matrix.layout.shape)}; expected a matrix")
        self.matrix, (self.n, self.k), self.dtype = matrix, matrix.layout.matrix_shape, matrix.layout.dtype
        self.activations, self.has_bias = matrix.scheme.with_activations(activations).activations, has_bias
        self._layer: Layer | None = None

    def layer(self) -> Layer:
        if (layer := self._layer) is None:
            graph, weights = Graph(), self.matrix.held().value()
            x = graph.input("x", ("M", self.k), NAMES[self.dtype])
            bias = graph.input("bias", (self.n,), NAMES[self.dtype]) if self.has_bias else None
            graph.output(ops.linear(x, weights, bias, activations=self.activations))
            self._layer = layer = compile_for_torch(graph)
        return layer

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Runs the kernel.

        A model calls hundreds of these for each token, so the checks take as few steps as they can.
        """
        shape, enter = x.shape, (self._layer or self.layer())._enter
        if x.dtype is not self.dtype or not x.is_cpu or not shape or shape[-1] != self.k:
            raise self._refusal("input", x, f"[..., {self.k}]")
        if not x.is_contiguous() or x.is_neg():
            x = x.contiguous().resolve_neg()
        y = x.new_empty(size=[*shape[:-1], self.n])  # the quickest way to ask
        if bias is None:
            enter(address_of(x), y.data_ptr(), x.numel() // self.k)
            return y
        if bias.dtype is not self.dtype or not bias.is_cpu or bias.shape != (self.n,):
            raise self._refusal("bias", bias, f"[{self.n}]")
        bias = bias.contiguous()
        enter(address_of(x), address_of(bias), y.data_ptr(), x.numel() // self.k)
        return y

    def _refusal(self, what: str, tensor: torch.Tensor, shape: str) -> Error:
        return Error(
            f"a converted layer's {what} is {tensor.dtype} of shape {spell(tuple(tensor.shape))} on {tensor.device}; "
            f"expected {self.dtype} of shape {shape} on the CPU"
        )


class Linear(Converted[PackedLinear]):
    """What a linear layer also is once `gemmc.torch.optimize` has converted it."""

    __module__ = "gemmc.torch"  # as pickles of format 1 name it
    _quantizes_activations = True

    @staticmethod
    def converts(base: type) -> bool:
        """Whether `base` is `nn.Linear` or GPT-2's `Conv1D`, which is recognized without importing Transformers."""
        return base is torch.nn.Linear or (base.__name__ == "Conv1D" and base.__module__.startswith("transformers."))

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Runs the layer. It takes any arguments, since the input's name differs from class to class."""
        if kwargs or len(args) != 1:
            args = inspect.signature(self._original.forward).bind(self, *args, **kwargs).args[1:]
        if needs_pytorch(x := args[0]) or not self._is_usual():
            return self._by_pytorch(x)
        weight, bias = self._parameters["weight"], self._parameters["bias"]
        if is_autocast_enabled("cpu"):
            return autocast(self.forward, weight.dtype, x)
        if is_traced():
            n, key = weight.shape[self.transposed_groups(self)], operators.operand(weight)
            rows = operators.linear(x.reshape(-1, x.shape[-1]), key, bias, self._key, operators.trained(weight), n)
            return rows.view(x.shape[:-1] + (n,))  # noqa: RUF005  (a tracer cannot unpack a shape)
        # What `_current` would find, in a third of the time.
        if type(weight) is PackedWeight and weight.store.is_settled and (compiled := self._compiled):
            kernels = compiled.kernels
            is_same = kernels.matrix is weight.store.matrix and kernels.has_bias == (bias is not None)
            if is_same and compiled.threads >= get_num_threads():
                return kernels(x, bias)
        return self._current()(x, bias)

    @staticmethod
    def transposed_groups(module: Any) -> int:
        return 0 if isinstance(module, nn.Linear) else 1

    def _settings(self) -> bool:
        return self._parameters.get("bias") is not None

    def _compile(self, matrices: list[WeightMatrix]) -> PackedLinear:
        return PackedLinear(matrices[0], self._scheme.activations, self._settings())
