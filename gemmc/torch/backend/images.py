"""A convolution and its chain at run time. Their shapes have the channels first, and their memory has them last."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from ... import ops
from ...graph import Graph, Value
from ...ops.convolutions import convolution, in_groups, slides_of
from ...ops.operands import as_value
from ..layouts import with_channels_last
from ..operators import packed_for
from ..stamps import stamp_of
from ..tensor_layer import TensorLayer
from ..tensors import NAMES, to_array
from .chains import Chain, Norm
from .constants import evaluate, roots_of
from .nodes import arguments_of, name_of, shape_of, static, tensor_of
from .packings import Packings
from .steps import MATRIX, NARROWED, ROW, SCALAR, Operand, Step

Given = Mapping[Node, torch.Tensor]


class ChainCall:
    def __init__(self, chain: Chain) -> None:
        self._chain, self._layers = chain, Packings[tuple[TensorLayer, list[int]]]()
        image, weights, bias, *self._settings = arguments_of(chain.convolution)
        self._image, self._weights, self._bias = Operand(image, MATRIX), weights, bias and Operand(bias, ROW)
        self._is_converted = name_of(chain.convolution) == "gemmc.conv.default"
        steps = (link for link in chain.links.values() if isinstance(link, Step))
        reads = self._image, self._bias, *(each for step in steps for each in step.operands)
        self._inputs = list(dict.fromkeys(each for each in reads if each and not self._computes(each)))
        norms = (each for link in chain.links.values() if isinstance(link, Norm) for each in link.constants if each)
        self._stamps: dict[Node, Callable[[torch.Tensor], object]] = {
            root: packed_for if self._is_converted and root is weights else stamp_of
            for each in (weights, *norms)
            for root in roots_of(each)
        }
        self.arguments = [*(each.node for each in self._inputs), *self._stamps]

    def _computes(self, operand: Operand) -> bool:
        return operand.layout == MATRIX and operand.node in (self._chain.convolution, *self._chain.links)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        weights = tensors[len(self._inputs) :]
        stamps = [stamp(each) for stamp, each in zip(self._stamps.values(), weights, strict=True)]
        layer, order = self._layers.get(weights, stamps, lambda: self._compile(weights))
        [result] = layer(*[_as_input(tensors[position], self._inputs[position]) for position in order])
        return result.movedim(-1, 1)

    def _compile(self, weights: Sequence[torch.Tensor]) -> tuple[TensorLayer, list[int]]:
        """With the order in which it takes the inputs."""
        given = dict(zip(self._stamps, weights, strict=True))
        graph, chain, inputs = Graph(), self._chain, dict[Operand, Value]()

        def value_of(operand: Operand, image: tuple[Any, ...]) -> Value:
            """`image` is the shape that it broadcasts to."""
            node, layout = operand
            if self._computes(operand):
                return computed(node, image)
            dtype = NAMES[NARROWED.get(tensor_of(node).dtype, tensor_of(node).dtype)]
            if operand not in inputs:
                shape = {MATRIX: image, ROW: image[-1:], SCALAR: ()}[layout]
                inputs[operand] = graph.input(f"input{len(inputs)}", shape, dtype)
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
        return TensorLayer(graph), list(map(self._inputs.index, inputs))

    def _convolved(self, x: Value, given: Given) -> Value:
        if self._is_converted:
            packed = packed_for(given[self._weights])
            return packed.geometry.apply(x, packed.weights()["weight"], None, self._settings[-1])
        stride, padding, dilation, is_transposed, output_padding, groups = self._settings
        op, w = "conv_transpose" if is_transposed else "conv", _weights(self._weights, given)
        slides = slides_of(op, w.shape[2:], stride, padding, dilation, output_padding if is_transposed else 0)
        return convolution(op, x, in_groups(op, w, groups), None, slides)


def _as_input(tensor: torch.Tensor, operand: Operand) -> torch.Tensor:
    if operand.layout == MATRIX:
        return with_channels_last(tensor)
    if operand.layout == ROW:
        return tensor if tensor.ndim == 1 else tensor.reshape(-1)
    return tensor.reshape(()).to(NARROWED.get(tensor.dtype, tensor.dtype))


def _weights(node: Node, given: Given) -> Value:
    """Codes that they were dequantized from are kept as codes."""
    shape = [1] * tensor_of(node).ndim
    match name_of(node).removeprefix("quantized_decomposed."), arguments_of(node) if name_of(node) else []:
        case (("dequantize_per_tensor.default" | "dequantize_per_tensor.tensor"), [codes, *parameters]):
            pass
        case "dequantize_per_channel.default", [codes, *parameters]:
            shape[parameters[2]] = -1
        case _:
            codes = None
    if codes is None or tensor_of(codes).dtype not in (torch.int8, torch.uint8):
        return as_value(to_array(evaluate(node, given)), "a convolution's weights")
    scale, zero_point = (
        to_array(evaluate(each, given).float().reshape(shape)) if isinstance(each, Node) else each
        for each in parameters[:2]
    )
    return ops.dequantize(to_array(evaluate(codes, given)), scale, zero_point)


def _scale_and_shift(norm: Norm, given: Given) -> Iterator[Any]:
    weight, bias, mean, variance = (each and evaluate(each, given).double() for each in norm.constants)
    scale = (1 if weight is None else weight) / (variance + norm.epsilon).sqrt()
    return (to_array(each.float()) for each in (scale, (0 if bias is None else bias) - mean * scale))
