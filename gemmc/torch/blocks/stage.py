"""Some of a block's modules as one graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ... import ops
from ...graph.graph import Graph
from ...graph.outline import Outline
from ...graph.values import Value
from ...passes.core.errors import Error
from ...passes.core.sizes import Shape, spell
from ..embedding import addresses_of, compile_for_torch
from ..linear import Linear, PackedLinear
from ..packed import PackedWeights
from ..precision import Weights
from ..tensors import NAMES

_gelu_tanh = partial(ops.gelu, approximate="tanh")
# By their names in a configuration.
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": ops.silu,
    "swish": ops.silu,
    "relu": ops.relu,
    "gelu": ops.gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
}


class Builder:
    """Builds a stage's graph from a block's modules.

    Biases and the weights of norms are inputs of the graph, so that they stay the modules' own parameters. A sketch
    reads no weights. It cannot be compiled, but it tells whether a graph would be one that has been.
    """

    def __init__(self, dtype: torch.dtype, is_sketch: bool) -> None:
        self.dtype, self.graph, self._is_sketch = dtype, Graph(), is_sketch
        self.parameters: list[torch.Tensor] = []
        self.linears: list[PackedLinear] = []
        self.matrices: dict[str, Weights] = {}  # by their number in `linears`

    def input(self, name: str, width: Any) -> Value:
        """Declares an `[M, width]` input. Declare all inputs before adding any module."""
        return self.graph.input(name, ("M", width), NAMES[self.dtype])

    def linear(self, module: Linear, x: Value) -> Value:
        packed = module._current()
        if packed.dtype is not self.dtype or any(packed.matrix is each.matrix for each in self.linears):
            raise Error("its linear layers differ in dtype, or one of them is used twice")
        name, bias = str(len(self.linears)), self._parameter(module, "bias", (packed.n,)) if packed.has_bias else None
        self.linears.append(packed)
        if self._is_sketch:
            operands = (x,) if bias is None else (x, bias)
            return Value((x.shape[0], packed.n), x.dtype, "layer", operands, (name, packed.activations))
        self.matrices[name] = packed.matrix.read()
        return ops.linear(x, self.matrices[name], bias, activations=packed.activations)

    def rms_norm(self, module: Any, x: Value) -> Value:
        return ops.rms_norm(x, self._parameter(module, "weight", x.shape[1:]), module.variance_epsilon)

    def layer_norm(self, module: nn.LayerNorm, x: Value) -> Value:
        weight, bias = (self._parameter(module, name, x.shape[1:]) for name in ("weight", "bias"))
        return ops.layer_norm(x, weight, bias, module.eps)

    def activation(self, name: Any, x: Value) -> Value:
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise Error(f"its activation is {name!r:.60}, and not one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name](x)

    def _parameter(self, module: nn.Module, name: str, shape: Shape) -> Value:
        tensor = module._parameters.get(name)
        is_plain = type(tensor) is nn.Parameter and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
        if not is_plain or (tensor.dtype, tensor.shape) != (self.dtype, shape):
            what = f"the {name} of its {type(module).__name__}"
            raise Error(f"{what} is not a contiguous parameter of {self.dtype} and shape {spell(shape)}")
        self.parameters.append(tensor.detach())
        return self.graph.input(f"parameter{len(self.parameters)}", shape, NAMES[self.dtype])


class _CompiledStage(PackedWeights):
    def __init__(self, builder: Builder, sketch: Outline) -> None:
        super().__init__(builder.matrices, [compile_for_torch(builder.graph)])
        self.sketch = sketch
        for name, packed in zip(builder.matrices, builder.linears, strict=True):
            packed.hold_in(self, name)

    def serves(self, sketch: Outline) -> bool:
        return self.sketch == sketch and self.threads >= torch.get_num_threads()


class Stage:
    """Some of a block's modules, compiled as one graph.

    It takes the weights over from its linear layers, so that there is still one copy, which twins share.
    """

    def __init__(self, dtype: torch.dtype, define: Callable[[Builder], Sequence[Value]]) -> None:
        def built(is_sketch: bool) -> Builder:
            builder = Builder(dtype, is_sketch)
            builder.graph.output(*define(builder))
            return builder

        sketch = built(is_sketch=True)
        outline, places = sketch.graph._outline(), [each.matrix.place or (None, "") for each in sketch.linears]
        held, _ = places[0]
        is_whole = all(holder is held and name == str(number) for number, (holder, name) in enumerate(places))
        if not (is_whole and isinstance(held, _CompiledStage) and held.serves(outline)):
            held = _CompiledStage(built(is_sketch=False), outline)
        self.shapes = [each.shape for each in sketch.graph._outputs]
        self._enter, self._kept = held.layers[0]._enter, sketch.parameters
        self._parameters = addresses_of(sketch.parameters)

    def __call__(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor], rows: int) -> None:
        """Runs the graph on the tensors' addresses, with no checks."""
        self._enter(*addresses_of(inputs), *self._parameters, *map(torch.Tensor.data_ptr, outputs), rows)
