"""A region at run time: compiled when it first sees its weights, and again when they have changed."""

from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from ... import ops
from ...driver.layer import Layer
from ...graph.graph import Graph
from ...graph.values import Value
from ...passes.core.errors import Error
from .. import changes
from ..embedding import addresses_of, compile_for_torch
from ..operators import announces_changes, stamp_of_operand
from ..tensors import NAMES
from .accounts import Account
from .constants import evaluate
from .labels import label_of, names_of
from .nodes import behind_views, inverse, order_in_memory, shape_of, static, tensor_of
from .packings import Packings
from .quantization import READERS
from .regions import Region
from .steps import COLUMN, MATRIX, ROW, Step, StepInput


class _Input(NamedTuple):
    node: Node
    shape: tuple[Any, ...]
    dtype: torch.dtype
    read: Callable[[torch.Tensor], torch.Tensor] | None  # gives it as the kernel takes it


class RegionCall:
    def __init__(self, region: Region, account: Account) -> None:
        self._steps, self._outputs = region.steps, region.outputs
        self._is_packed, self._inputs = region.has_constant_weights, dict[object, _Input]()
        self._rows: Any = "M"
        self._orders: dict[str, tuple[int, ...]] = {}  # of the axes in memory, for factors that are read as they lie
        self._depth = static(shape_of(region.steps[region.first].factors[0])[-1])
        if not self._is_packed:
            self._declare_factors(region.first)
        self._reads = {node: self._resolve(step) for node, step in region.steps.items()}
        self._results = [(self._width(node), tensor_of(node).dtype) for node in region.outputs]
        weights = [step.weights for step in region.steps.values() if step.weights]
        self._stamps = {root: each.stamp for each in weights for root in each.roots}
        self._takes_only_layers = all(each is stamp_of_operand for each in self._stamps.values())
        self.arguments = [*(each.node for each in self._inputs.values()), *self._stamps]
        products = [label_of(node) for node in region.members if region.steps[node].factors]
        fused = names_of(node for node in sorted(region.steps) if not region.steps[node].factors)
        self._layers: Packings[Layer] = account.take(products, fused, self._is_packed)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        weights = tensors[len(self._inputs) :]
        if layer := self._layers.unchanged(weights) or self._layer_for(weights):
            try:
                return self._by_gemmc(layer, tensors)
            except Error as error:
                self._layers.note_refused_call(weights, error)
        return self._by_pytorch(tensors)

    def _layer_for(self, weights: Sequence[torch.Tensor]) -> Layer | None:
        epoch = changes.epoch
        stamps = [stamp(each) for stamp, each in zip(self._stamps.values(), weights, strict=True)]
        is_lasting = self._takes_only_layers and all(map(announces_changes, weights))
        return self._layers.get(weights, stamps, lambda: self._compile(weights), epoch if is_lasting else None)

    def _by_gemmc(self, layer: Layer, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = []
        for tensor, (_, _, dtype, read) in zip(tensors, self._inputs.values(), strict=False):
            tensor = read(tensor) if read else tensor
            if tensor.dtype is not dtype:
                raise Error(f"a tensor that was traced as {dtype} is {tensor.dtype}")
            inputs.append(tensor.contiguous())
        if self._is_packed:
            position, width = self._counted
            sizes = leading = [inputs[position].numel() // width]
            results = [torch.empty(size=(*leading, n), dtype=dtype, device="cpu") for n, dtype in self._results]
        else:
            sizes = [inputs[position].shape[axis] for position, axis, _ in layer._program.layer.sizes.values()]
            shape = *tensors[0].shape[:-1], tensors[1].shape[-1]
            results = [torch.empty(size=shape, dtype=dtype, device="cpu") for _, dtype in self._results]
        layer._enter(*addresses_of(inputs + results), *sizes)
        return results

    def _by_pytorch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs the ops that were traced. The views between them are gone, so all operands get the product's rows."""
        values = dict(zip(self._inputs, tensors, strict=False))
        given = dict(zip(self._stamps, tensors[len(self._inputs) :], strict=True))
        rows = [tensors[self._counted[0]].numel() // self._counted[1]] if self._is_packed else tensors[0].shape[:-1]

        def shaped(operand: StepInput, key: Any) -> torch.Tensor:
            tensor, rank = value_of(key), tensor_of(operand.node).ndim
            if operand.layout in (MATRIX, COLUMN) and rank > 1:
                return tensor.reshape(*rows, tensor.shape[-1])
            return tensor.reshape([tensor.numel()] * bool(rank))  # one with no axes is promoted differently

        def value_of(node: Any) -> torch.Tensor:
            if node not in values:
                step = self._steps[node]
                reads = zip(_operands_of(step), self._reads[node], strict=True)
                known = {operand.node: shaped(operand, key) for operand, key in reads}
                if step.weights:
                    known |= {
                        each: evaluate(each, given) for each in node.all_input_nodes if each in step.weights.operands
                    }
                    known[step.factors[0]] = value_of(self._reads[node][0]).reshape(
                        *rows, shape_of(step.factors[0])[-1]
                    )
                elif step.factors:
                    known |= dict(zip(step.factors, tensors, strict=False))
                # Only an addend with a beta of 0 is not known, and nothing reads it.
                unread = torch.zeros((), dtype=tensor_of(node).dtype, device="cpu")
                args, kwargs = map_arg((node.args, node.kwargs), lambda each: known.get(each, unread))
                values[node] = node.target(*args, **kwargs)
            return values[node]

        results = [value_of(node) for node in self._outputs]
        values.clear()  # which the closures' cycle would hold until the next collection
        return [each.reshape(*rows, each.shape[-1]).contiguous().data for each in results]  # as no views

    def _compile(self, weights: Sequence[torch.Tensor]) -> tuple[Layer, list[Layer]]:
        layer = compile_for_torch(self._graph(dict(zip(self._stamps, weights, strict=True))))
        return layer, [layer]

    def _width(self, node: Node) -> Any:
        return static((1, *shape_of(node))[-1]) or "N"

    def _declare_factors(self, product: Node) -> None:
        a, b = self._steps[product].factors
        batch, k = ("B",) * (len(shape_of(a)) - 2), self._depth or "K"
        self._rows = "*".join((*batch, "M"))
        for name, node, shape in ("a", a, (*batch, "M", k)), ("b", b, (*batch, k, self._width(product))):
            order = self._orders[name] = order_in_memory(tensor_of(node))
            read = None if list(order) == sorted(order) else methodcaller("permute", order)
            self._inputs[name] = _Input(node, tuple(shape[axis] for axis in order), tensor_of(node).dtype, read)

    def _resolve(self, step: Step) -> list[Any]:
        """Returns the source of each of a step's operands: a node that the region computes, or the key of an input."""
        return list(map(self._source, _operands_of(step)))

    def _source(self, operand: StepInput) -> Any:
        node, layout = behind_views(operand.node), operand.layout
        if node in self._steps and layout in (MATRIX, COLUMN):
            return node
        width = self._width(node)
        shape = {MATRIX: (self._rows, width), ROW: (width,), COLUMN: (self._rows, 1)}.get(layout, ())
        if (node, layout) not in self._inputs and layout == MATRIX:
            self._counted = len(self._inputs), width
        read = READERS[layout].read if layout in READERS else None
        self._inputs.setdefault((node, layout), _Input(node, shape, operand.dtype, read))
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
            a, b = (ops.transpose(values[name], inverse(self._orders[name])) for name in "ab")
            reads.insert(0, ops.reshape(a @ b, (self._rows, self._width(node))))
        result = step.build(*reads)
        return result if result.dtype == dtype else ops.cast(result, dtype)


def _operands_of(step: Step) -> list[StepInput]:
    """Returns a step's operands, starting with the activations if it is a product whose weights are packed."""
    return [StepInput(step.factors[0], MATRIX), *step.operands] if step.weights else step.operands
