"""A converted `nn.Embedding`, whose rows are gathered from its codes."""

import torch
from torch import Tensor, nn

from .. import ops
from ..graph.graph import Graph
from ..graph.values import Value
from . import operators
from .calls import is_traced, needs_pytorch
from .converted import Converted
from .matrix import WeightMatrix
from .tensor_layer import TensorLayer
from .tensors import NAMES

_FORWARD = nn.Embedding.forward


def rows_at(table: Value, indices: Value, dtype: torch.dtype) -> Value:
    """Gathers rows. A negative index is refused, and does not count from the end."""
    return ops.cast(ops.take(table, ops.where(indices < 0, table.shape[0], indices)), NAMES[dtype])


class PackedTable:
    """A table's kernel, compiled at its first call, since a fused module does not call it."""

    def __init__(self, matrix: WeightMatrix) -> None:
        self.matrix, self.n = matrix, matrix.layout.shape[1]
        self._layer: TensorLayer | None = None

    def __call__(self, indices: Tensor) -> Tensor:
        if self._layer is None:
            graph = Graph()
            graph.output(
                rows_at(self.matrix.held().value(), graph.input("input", ("M",), "s64"), self.matrix.layout.dtype)
            )
            self._layer = TensorLayer(graph)
        return self._layer(indices.reshape(-1).long())[0].view(*indices.shape, self.n)


class Embedding(Converted[PackedTable], nn.Embedding):
    """What a table also is once `gemmc.torch.optimize` has quantized it."""

    __module__ = "gemmc.torch"

    @staticmethod
    def converts(base: type) -> bool:
        return base is nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        is_plain = nn.Embedding.forward is _FORWARD and self.max_norm is None and self._is_usual(biases=())
        if needs_pytorch(input) or not is_plain or input.dtype not in (torch.int64, torch.int32):
            return self._by_pytorch(input, forward=nn.Embedding.forward)
        if not is_traced():
            return self._current()(input)
        weight = self._parameters["weight"]
        operands = operators.operand(weight), None, self._key, operators.trained(weight)
        return operators.embedding(input, *operands, weight.shape[1], weight.dtype)

    def _settings(self) -> None:
        return None

    def _compile(self, matrices: list[WeightMatrix]) -> PackedTable:
        return PackedTable(matrices[0])
