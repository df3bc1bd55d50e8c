"""The converted experts of a Transformers model: any class that takes part in its interface for experts."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..graph.graph import Graph
from ..graph.values import Value
from ..ops.mixtures import weighted_sum
from ..passes.core.errors import Error
from . import operators
from .calls import is_traced, needs_pytorch, outside_graphs
from .converted import Converted, autocast
from .matrix import WeightMatrix
from .store import Store
from .tensor_layer import TensorLayer
from .tensors import NAMES

_INTERFACE = "transformers.integrations.moe"
_EQUIVALENT = None, "eager", "auto", "batched_mm", "grouped_mm"  # of its implementations, which compute the same


def projected(
    x: Value, stack: Value, bias: Value | None, activations: str | None, choices: Value, shares: Value | None
) -> Value:
    """Multiplies each row by the experts that it chose and, given their shares, adds the results up."""
    y = ops.chosen_linear(x, stack, choices, bias, activations=activations)
    return y if shares is None else weighted_sum(y, shares)


class PackedExperts:
    """The kernels of one stack of weights, each compiled at its first call, since a fused module does not call them."""

    def __init__(self, matrix: WeightMatrix, activations: str | None) -> None:
        self.matrix, self.n = matrix, matrix.layout.matrix_shape[1]
        self.activations = matrix.scheme.with_activations(activations).activations
        self._layers: dict[object, TensorLayer] = {}

    def __call__(self, x: Tensor, bias: Tensor | None, choices: Tensor, shares: Tensor | None) -> Tensor:
        named = {"input": x, "bias": bias, "choices": choices, "shares": shares}
        given = {name: each for name, each in named.items() if each is not None}
        if x.dtype is not self.matrix.layout.dtype or any(each.dtype not in NAMES for each in given.values()):
            dtypes = ", ".join(f"{name} of {each.dtype}" for name, each in given.items())
            raise Error(f"converted experts of {self.matrix.layout.dtype} cannot take {dtypes}")
        kinds = {
            name: (tuple(each.shape) if name == "bias" else ("M", *each.shape[1:]), NAMES[each.dtype])
            for name, each in given.items()
        }
        if (key := tuple(kinds.items())) not in self._layers:
            graph = Graph()
            inputs = {name: graph.input(name, *kind) for name, kind in kinds.items()}
            operands = inputs.get("bias"), self.activations, inputs["choices"], inputs.get("shares")
            graph.output(projected(inputs["input"], self.matrix.held().value(), *operands))
            self._layers[key] = TensorLayer(graph)
        return self._layers[key](*given.values())[0]


class Experts(Converted[Any]):
    """What a block's experts also are once `gemmc.torch.optimize` has converted them."""

    __module__ = "gemmc.torch"
    _quantizes_activations = _holds_stacks = True
    _also_reads = "_apply_gate", "_apply_post_expert_norm", "_is_expert_parallel", "_experts_implementation_internal"

    @staticmethod
    def converts(base: type) -> bool:
        """Whether Transformers has wrapped its `forward` in the choice of an implementation."""
        return getattr(vars(base).get("forward"), "__globals__", {}).get("__name__") == _INTERFACE

    @staticmethod
    def weight_names(module: Any) -> Sequence[str]:
        return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"

    @staticmethod
    def transposed_groups(module: Any) -> int:
        return int(getattr(module, "is_transposed", False))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Runs the experts. It takes any arguments, since their names differ from class to class."""
        if kwargs or len(args) != 3:
            args = inspect.signature(self._original.forward).bind(self, *args, **kwargs).args[1:]
        names = first, second = self.weight_names(self)
        is_known = self.config._experts_implementation in _EQUIVALENT and not self._is_expert_parallel
        biases = [f"{name}_bias" for name in names] if self.has_bias else []
        if (
            len(args) != 3
            or needs_pytorch(args[0])
            or args[0].ndim != 2
            or not (is_known and self._is_usual(names, biases))
        ):
            return self._by_pytorch(*args)
        x, choices, shares = args
        if torch.is_autocast_enabled("cpu"):
            return autocast(self.forward, self._parameters[first].dtype, x, choices, shares).to(x.dtype)
        hidden = self._project(first, x, choices).flatten(0, 1)
        hidden = (self._apply_gate if self.has_gate else self.act_fn)(hidden)
        hidden = hidden.reshape(x.shape[0], choices.shape[1], hidden.shape[1])
        if not self.has_post_expert_norm:
            return self._project(second, hidden, choices, shares)
        y = self._project(second, hidden, choices)
        y = self._apply_post_expert_norm(y.flatten(0, 1), choices.flatten()).reshape(y.shape)
        return (y * shares.unsqueeze(-1)).sum(1).to(x.dtype)

    def _project(self, name: str, x: Tensor, choices: Tensor, shares: Tensor | None = None) -> Tensor:
        weight, bias = self._parameters[name], self._parameters[f"{name}_bias"] if self.has_bias else None
        if not is_traced():
            return self._current([getattr(weight, "store", weight)])(x, bias, choices, shares)
        operands = operators.operand(weight), bias, self._key, operators.trained(weight)
        return operators.experts(x, *operands, weight.shape[1 + self.transposed_groups(self)], choices, shares)

    @outside_graphs
    def _current(self, weights: Sequence[Tensor | Store] | None = None) -> Any:
        """Returns the kernels of both stacks or, since an operator is given only one, of that."""
        both = super()._current()
        if weights is None:
            return both
        for name, kernels in zip(self.weight_names(self), both, strict=True):
            own, given = self._parameters[name], weights[0]
            if given is getattr(own, "store", own) or (
                type(own) is nn.Parameter and isinstance(given, Tensor) and given.is_set_to(own)
            ):
                return kernels
        raise Error(operators.CHANGED)

    def _settings(self) -> None:
        return None

    def _compile(self, matrices: list[WeightMatrix]) -> list[PackedExperts]:
        return list(map(partial(PackedExperts, activations=self._scheme.activations), matrices))
