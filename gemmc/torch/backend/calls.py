"""A region at run time: compiled when it first sees its weights, and again when they have changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ... import ops
from ...graph import Graph, Value
from ...layer import Layer
from ...passes.support.errors import Error
from ..embedding import address_of, compile_for_torch
from ..tensors import NAMES
from .nodes import behind_views, inverse, order_in_memory, shape_of, static, tensor_of
from .packings import Packings
from .regions import Region
from .steps import COLUMN, MATRIX, NARROWED, ROW, SCALAR, Operand, Step


class _Input(NamedTuple):
    node: Node
    shape: tuple[Any, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None  # of its axes in memory, for a factor that is read as it lies


class RegionCall:
    def __init__(self, region: Region) -> None:
        self._steps, self._outputs = region.steps, region.outputs
        self._is_packed, self._inputs = region.has_constant_weights, dict[object, _Input]()
        self._rows: Any = "M"
        self._depth = static(shape_of(region.steps[region.first].factors[0])[-1])
        if not self._is_packed:
            self._declare_factors(region.first)
        self._reads = {node: self._resolve(step) for node, step in region.steps.items()}
        self._results = [(self._width(node), tensor_of(node).dtype) for node in region.outputs]
        weights = [step.weights for step in region.steps.values() if step.weights]
        self._stamps = {root: each.stamp for each in weights for root in each.roots}
        self.arguments = [*(each.node for each in self._inputs.values()), *self._stamps]
        self._layers = Packings[Layer]()

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        layer = self._layer_for(tensors[len(self._inputs) :])
        inputs = [
            (tensor.permute(order) if order else tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()
            for tensor, (_, _, dtype, order) in zip(tensors, self._inputs.values(), strict=False)
        ]
        if self._is_packed:
            position, width = self._counted
            sizes = leading = [inputs[position].numel() // width]
            results = [torch.empty(size=(*leading, n), dtype=dtype, device="cpu") for n, dtype in self._results]
        else:
            sizes = [inputs[position].shape[axis] for position, axis, _ in layer._program.layer.sizes.values()]
            shape = *tensors[0].shape[:-1], tensors[1].shape[-1]
            results = [torch.empty(size=shape, dtype=dtype, device="cpu") for _, dtype in self._results]
        layer._enter(*map(address_of, inputs), *map(address_of, results), *sizes)
        return results

    def _layer_for(self, weights: Sequence[torch.Tensor]) -> Layer:
        stamps = [stamp(each) for stamp, each in zip(self._stamps.values(), weights, strict=True)]
        return self._layers.get(
            weights, stamps, lambda: compile_for_torch(self._graph(dict(zip(self._stamps, weights, strict=True))))
        )

    def _width(self, node: Node) -> Any:
        return static(shape_of(node)[-1]) or "N"

    def _declare_factors(self, product: Node) -> None:
        a, b = self._steps[product].factors
        batch, k = ("B",) * (len(shape_of(a)) - 2), self._depth or "K"
        self._rows = "*".join((*batch, "M"))
        for name, node, shape in ("a", a, (*batch, "M", k)), ("b", b, (*batch, k, self._width(product))):
            order = order_in_memory(tensor_of(node))
            self._inputs[name] = _Input(node, tuple(shape[axis] for axis in order), tensor_of(node).dtype, order)

    def _resolve(self, step: Step) -> list[Any]:
        """What a step reads: for each, a node that the region computes, or the key of an input."""
        activations = [Operand(step.factors[0], MATRIX)] if step.weights else []
        return [self._source(operand) for operand in (*activations, *step.operands)]

    def _source(self, operand: Operand) -> Any:
        node, layout = behind_views(operand.node), operand.layout
        if node in self._steps and layout in (MATRIX, COLUMN):
            return node
        width = None if layout == SCALAR else self._width(node)
        shape = {MATRIX: (self._rows, width), ROW: (width,), COLUMN: (self._rows, 1), SCALAR: ()}[layout]
        if (node, layout) not in self._inputs and layout == MATRIX:
            self._counted = len(self._inputs), width
        dtype = tensor_of(node).dtype
        self._inputs.setdefault((node, layout), _Input(node, shape, NARROWED.get(dtype, dtype)))
        return node, layout

    def _graph(self, given: Mapping[Node, torch.Tensor]) -> Graph:
        graph = Graph()
        values: dict[object, Value] = {
            key: graph.input(f"input{number}", each.shape, NAMES[each.dtype])
            for number, (key, each) in enumerate(self._inputs.items())
        }

        def value_of(key: Any) -> Value:
            if key not in values:
                values[key] = self._compute(key, [value_of(each) for each in self._reads[key]], values, given)
            return values[key]

        graph.output(*map(value_of, self._outputs))
        return graph

    def _compute(
        self, node: Node, reads: list[Value], values: dict[object, Value], given: Mapping[Node, torch.Tensor]
    ) -> Value:
        step, dtype = self._steps[node], NAMES[tensor_of(node).dtype]
        if step.weights:
            weights, activations = step.weights.evaluate(given)
            reads[0] = ops.linear(reads[0], weights, activations=activations)
            if reads[0].shape[1] != self._width(node):
                raise Error("a layer has changed its shape since this graph was traced; call torch.compiler.reset()")
        elif step.factors:
            a, b = (ops.transpose(values[name], inverse(self._inputs[name].order or ())) for name in "ab")
            reads.insert(0, ops.reshape(a @ b, (self._rows, self._width(node))))
        result = step.build(*reads)
        return result if result.dtype == dtype else ops.cast(result, dtype)
