"""Which operands of an ATen op are packed once, and how a graph then takes them."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ... import ops
from ...graph.values import Value
from ...importing.movement import swapped
from ...ops.held_weights import HeldWeights
from ...ops.operands import as_value
from ...passes.core.errors import Error
from ...weights.quantized import QuantizedWeight
from ..programs.converted_sources import CONVERTED, LAYER, WEIGHT, nothing, sources_of_layer
from ..programs.nodes import Source
from ..tensors import to_array
from .constants import WeightSource, by_channel, is_constant, of_matrix, require_same_weights
from .nodes import arguments_of, name_of, short_name, tensor_of

_UNREAD = Source((), nothing)


def sources_of(node: Node, parameters: Collection[Node], positions: Mapping[Node, int]) -> dict[int, Source]:
    """`positions` are those of the graph's inputs. Raises if the op needs constants and has none."""

    def source(weights: WeightSource, for_graphs: Callable[[Any], Callable[[], Value]]) -> Source:
        def make(*tensors: torch.Tensor) -> Callable[[], Value]:
            return for_graphs(weights.evaluate(dict(zip(weights.roots, tensors, strict=True))))

        return Source(tuple(map(positions.__getitem__, weights.roots)), make)

    def are_inputs(*operands: Node) -> bool:
        """Codes are weights even where a function takes them as arguments."""
        return all(is_constant(each, {*parameters, *positions}) for each in operands)

    match name := short_name(node), node.args:
        case _, args if name in CONVERTED:
            if args[WEIGHT] not in positions:
                raise Error("its weights are computed in each call")
            return sources_of_layer(positions[args[LAYER]], positions[args[WEIGHT]])
        case (("mm" | "_int_mm"), [_, b]) | ("addmm", [_, _, b]) if is_constant(b, parameters):
            return {len(node.args) - 1: source(of_matrix(b), _turned)}
        case "_weight_int8pack_mm", [_, codes, scales] if are_inputs(codes, scales):
            return {1: source(WeightSource((codes, scales), _int8_weights), _held), 2: _UNREAD}
        case "_weight_int4pack_mm_for_cpu", [_, packed, int(size), parts] if are_inputs(packed, parts):
            return {1: source(WeightSource((packed, parts), partial(_int4_weights, size)), _held), 3: _UNREAD}
        case "convolution", [_, w, *_]:
            if not is_constant(w, parameters):
                raise Error("its weights do not follow from parameters that stay as they are")
            return {1: source(_of_filters(w), lambda build: build)}
    return {}


def _held(weights: Any) -> Callable[[], Value]:
    return HeldWeights(weights).value


def _turned(weights: Any) -> Callable[[], Value]:
    value = _held(weights)
    return lambda: swapped(value())


def _int8_weights(codes: torch.Tensor, scales: torch.Tensor) -> QuantizedWeight:
    return QuantizedWeight(to_array(codes), by_channel(scales, len(codes)))


def _int4_weights(group_size: int, packed: torch.Tensor, scales_and_zeros: torch.Tensor) -> QuantizedWeight:
    return QuantizedWeight.from_tinygemm(to_array(packed), to_array(scales_and_zeros), group_size)


def _of_filters(node: Node) -> WeightSource:
    """Returns the source of a convolution's weights. If they were dequantized from codes, the codes are kept."""
    shape = [1] * tensor_of(node).ndim
    match name_of(node).removeprefix("quantized_decomposed."), arguments_of(node) if name_of(node) else []:
        case (("dequantize_per_tensor.default" | "dequantize_per_tensor.tensor"), [codes, *parameters]):
            pass
        case "dequantize_per_channel.default", [codes, *parameters]:
            shape[parameters[2]] = -1
        case _:
            codes = None
    if codes is None or tensor_of(codes).dtype not in (torch.int8, torch.uint8):
        return WeightSource((node,), lambda floats: partial(as_value, to_array(floats), "a convolution's weights"))

    def make(floats: torch.Tensor, codes: torch.Tensor, *tensors: torch.Tensor) -> Callable[[], Value]:
        given = iter(tensors)
        scale, zero_point = (
            next(given).float().reshape(shape) if isinstance(each, Node) else each or 0 for each in parameters[:2]
        )
        arrays = [to_array(each) if isinstance(each, torch.Tensor) else each for each in (codes, scale, zero_point)]
        ops.dequantize(*arrays)  # which checks them
        require_same_weights((codes.float() - zero_point) * scale, floats)
        return partial(ops.dequantize, *arrays)

    return WeightSource((node, codes, *(each for each in parameters[:2] if isinstance(each, Node))), make)
