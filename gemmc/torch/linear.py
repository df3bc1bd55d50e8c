"""The module that a converted `nn.Linear` or `Conv1D` becomes."""

from typing import Any, Self

import torch
from torch import nn

from .. import ops
from ..graph import Graph
from ..layer import Layer
from ..passes.support.errors import Error
from ..passes.support.sizes import spell
from . import operators
from .converted import Converted, is_traced
from .embedding import address_of, compile_for_torch
from .packed import PackedWeights
from .scheme import Scheme, Weights
from .tensors import NAMES


class PackedLinear:
    """Its weights never change. It is made without packing them, since a fused block may do that and hold them."""

    def __init__(self, weights: Weights, activations: str | None, dtype: torch.dtype, has_bias: bool) -> None:
        self.n, self.k = map(int, weights.shape)
        self.activations, self.dtype, self.has_bias = activations, dtype, has_bias
        self.threads, self.nbytes = torch.get_num_threads(), weights.nbytes
        self.place: tuple[PackedWeights | Weights, str] = weights, ""  # or what holds them packed, and by which name
        self._layer: Layer | None = None

    @property
    def is_packed(self) -> bool:
        return isinstance(self.place[0], PackedWeights)

    def weights(self) -> dict[str, Weights]:
        held, name = self.place
        return {"weight": held.matrix(name) if isinstance(held, PackedWeights) else held}

    def hold_in(self, held: PackedWeights, name: str) -> None:
        """It lets go of any other copy."""
        self.place, self.threads, self.nbytes, self._layer = (held, name), held.threads, held.share_of(name), None

    def layer(self) -> Layer:
        if (layer := self._layer) is None:
            graph, weights = Graph(), self.weights()["weight"]
            x = graph.input("x", ("M", self.k), NAMES[self.dtype])
            bias = graph.input("bias", (self.n,), NAMES[self.dtype]) if self.has_bias else None
            graph.output(ops.linear(x, weights, bias, activations=self.activations))
            self.hold_in(PackedWeights({"weight": weights}, [layer := compile_for_torch(graph)]), "weight")
            self._layer = layer
        return layer

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """A model calls hundreds of these for each token, so it checks its tensors in as few steps as it can."""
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
    """A linear layer with packed weights, for inference. `gemmc.torch.optimize` makes them."""

    __module__ = "gemmc.torch"  # which is all that a pickle names
    _quantizes_activations = True

    in_features: int
    out_features: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu"):
            input = input.to(self._dtype)
        if is_traced(input):
            rows = operators.linear(input.reshape(-1, input.shape[-1]), self._key, self.bias, self.out_features)
            return rows.view(input.shape[:-1] + (self.out_features,))  # noqa: RUF005  (a tracer cannot unpack a shape)
        return self._current()(input, self._parameters.get("bias"))

    @property
    def weight(self) -> torch.Tensor:
        return self._weight("weight")

    def _adopt(self, module: Any) -> bool:
        is_transposed = not isinstance(module, nn.Linear)
        self.out_features, self.in_features = module.weight.shape[:: -1 if is_transposed else 1]
        return is_transposed

    def _weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.out_features, self.in_features)[:: -1 if self._is_transposed else 1]}

    def _compile(self, matrices: dict[str, Weights], scheme: Scheme) -> PackedLinear:
        return PackedLinear(matrices["weight"], scheme.activations, self._dtype, self.bias is not None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":  # as when a vocabulary grows
            self.out_features, self.in_features = self._matrix_of(value).shape
            self._shapes = self._weight_shapes()

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, gemmc={self._description()!r}"
