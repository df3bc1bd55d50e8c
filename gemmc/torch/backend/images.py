"""A convolution and its chain at run time. Their shapes have the channels first, and their memory has them last."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from ... import ops
from ...driver.layer import Layer
from ...graph.graph import Graph
from ...graph.values import Value
from ...ops.convolutions import convolution, in_groups, slides_of
from ...ops.operands import as_value
from ...passes.core.errors import Error
from ..layouts import with_channels_last
from ..operators import kernels_for, stamp_of_operand
from ..stamps import stamp_of
from ..tensor_layer import TensorLayer
from ..tensors import NAMES, to_array
from .accounts import Account
from .chains import FusedConvolution, Norm
from .constants import evaluate, require_same_weights, roots_of
from .labels import label_of, names_of
from .nodes import arguments_of, name_of, shape_of, static, tensor_of
from .packings import Packings
from .quantization import READERS
from .steps import MATRIX, ROW, SCALAR, Step, StepInput

Given = Mapping[Node, torch.Tensor]
_OrderedLayer = tuple[TensorLayer, list[int]]  # with the order in which it takes the inputs


class ChainCall:
    def __init__(self, chain: FusedConvolution, account: Account) -> None:
        fused = (node.args[0] if isinstance(link, Norm) else node for node, link in sorted(chain.links.items()))
        self._chain = chain
        self._layers: Packings[_OrderedLayer] = account.take(
            [label_of(chain.convolution)], names_of(fused), packs_weights=True
        )
        image, weights, bias, *self._settings = arguments_of(chain.convolution)
        self._image, self._weights, self._bias = StepInput(image, MATRIX), weights, bias and StepInput(bias, ROW)
        self._is_converted = name_of(chain.convolution) == "gemmc.conv.default"
        steps = (link for link in chain.links.values() if isinstance(link, Step))
        reads = self._image, self._bias, *(each for step in steps for each in step.operands)
        self._inputs = list(dict.fromkeys(each for each in reads if each and not self._computes(each)))
        norms = (each for link in chain.links.values() if isinstance(link, Norm) for each in link.constants if each)
        layer = self._settings[:1] if self._is_converted else []
        self._stamps: dict[Node, Callable[[torch.Tensor], object]] = {
            root: stamp_of_operand if self._is_converted and each in (weights, *layer) else stamp_of
            for each in (weights, *layer, *norms)
            for root in roots_of(each)
        }
        self.arguments = [*(each.node for each in self._inputs), *self._stamps]

    def _computes(self, operand: StepInput) -> bool:
        return operand.layout == MATRIX and operand.node in (self._chain.convolution, *self._chain.links)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        weights = tensors[len(self._inputs) :]
        stamps = [stamp(each) for stamp, each in zip(self._stamps.values(), weights, strict=True)]
        if compiled := self._layers.get(weights, stamps, lambda: self._compile(weights)):
            layer, order = compiled
            try:
                [result] = layer(*[_as_input(tensors[position], self._inputs[position]) for position in order])
                return result.movedim(-1, 1)
            except Error as error:
                self._layers.note_refused_call(weights, error)
        return evaluate(self._chain.last, dict(zip(self.arguments, tensors, strict=True)))

    def _compile(self, weights: Sequence[torch.Tensor]) -> tuple[_OrderedLayer, list[Layer]]:
        given = dict(zip(self._stamps, weights, strict=True))
        graph, chain, inputs = Graph(), self._chain, dict[StepInput, Value]()

        def value_of(operand: StepInput, image: tuple[Any, ...]) -> Value:
            """Returns the graph value for an operand that broadcasts to the shape `image`."""
            node, layout = operand
            if self._computes(operand):
                return computed(node, image)
            if operand not in inputs:
                shape = {MATRIX: image, ROW: image[-1:]}.get(layout, ())
                inputs[operand] = graph.input(f"input{len(inputs)}", shape, NAMES[operand.dtype])
            return inputs[operand]

        @cache
        def computed(node: Node, image: tuple[Any, ...]) -> Value:
            link = chain.links.get(node)
            if link is None:
                result = sums + value_of(self._bias, image) if self._bias else sums
            elif isinstance(link, Norm):
                scale, shift = _scale_and_shift(link, given)
                result = computed(link.image, image) * scale + shift
            else:
                result = link.build(*(value_of(each, image) for each in link.operands))
            dtype = NAMES[tensor_of(node).dtype]
            return result if result.dtype == dtype else ops.cast(result, dtype)

        batch, channels, *sizes = (static(size) or f"S{axis}" for axis, size in enumerate(shape_of(self._image.node)))
        sums = self._convolved(value_of(self._image, (batch, *sizes, channels)), given)
        graph.output(computed(chain.last, sums.shape))
        layer = TensorLayer(graph)
        return (layer, list(map(self._inputs.index, inputs))), [layer.layer]

    def _convolved(self, x: Value, given: Given) -> Value:
        if self._is_converted:
            kernels = kernels_for(evaluate(self._settings[0], given), evaluate(self._weights, given))
            return kernels.geometry.apply(x, kernels.matrix.read(), None, self._settings[-1])
        stride, padding, dilation, is_transposed, output_padding, groups = self._settings
        op, w = "conv_transpose" if is_transposed else "conv", _weights(self._weights, given)
        slides = slides_of(op, w.shape[2:], stride, padding, dilation, output_padding if is_transposed else 0)
        return convolution(op, x, in_groups(op, w, groups), None, slides)


def _as_input(tensor: torch.Tensor, operand: StepInput) -> torch.Tensor:
    if operand.layout == MATRIX:
        return with_channels_last(tensor)
    if operand.layout == ROW:
        return tensor if tensor.ndim == 1 else tensor.reshape(-1)
    return (tensor if operand.layout == SCALAR else READERS[operand.layout].read(tensor)).reshape(())


def _weights(node: Node, given: Given) -> Value:
    """Returns a convolution's weights as a graph value. If they were dequantized from codes, the codes are kept."""
    shape = [1] * tensor_of(node).ndim
    match name_of(node).removeprefix("quantized_decomposed."), arguments_of(node) if name_of(node) else []:
        case (("dequantize_per_tensor.default" | "dequantize_per_tensor.tensor"), [codes, *parameters]):
            pass
        case "dequantize_per_channel.default", [codes, *parameters]:
            shape[parameters[2]] = -1
        case _:
            codes = None
    floats = evaluate(node, given)
    if codes is None or tensor_of(codes).dtype not in (torch.int8, torch.uint8):
        return as_value(to_array(floats), "a convolution's weights")
    codes = evaluate(codes, given)
    scale, zero_point = (
        evaluate(each, given).float().reshape(shape) if isinstance(each, Node) else each or 0 for each in parameters[:2]
    )
    arrays = (to_array(each) if isinstance(each, torch.Tensor) else each for each in (codes, scale, zero_point))
    weights = ops.dequantize(*arrays)
    require_same_weights((codes.float() - zero_point) * scale, floats)
    return weights


def _scale_and_shift(norm: Norm, given: Given) -> list[Any]:
    weight, bias, mean, variance = (each and evaluate(each, given).double() for each in norm.constants)
    scale = (1 if weight is None else weight) / (variance + norm.epsilon).sqrt()
    both = [each.float() for each in (scale, (0 if bias is None else bias) - mean * scale)]
    if not all(each.isfinite().all() for each in both):
        raise Error("the scale or the shift of its batch norm is not finite")
    return list(map(to_array, both))
