"""The weights of a product, where they follow from the model's parameters alone and so can be packed."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_map_only

from ...passes.core.errors import Error
from ...weights.quantized import QuantizedWeight
from ..tensors import FLOAT_DTYPES, NAMES, to_array, to_tensor
from .nodes import arguments_of, name_of, shape_of, static, tensor_of

_CODES = torch.int8, torch.uint8
_HOLDING_CODES = *FLOAT_DTYPES, torch.float64, torch.int16, torch.int32, torch.int64  # every one of either kind
# The user's own operators may read state that a graph does not show.
_PURE_LIBRARIES = "aten.", "prims.", "quantized_decomposed.", "torchao."
_DEEPEST = 8  # ops between a parameter and its product


class WeightSource(NamedTuple):
    """How to get a product's weights from a model's tensors. `make` takes the values of `operands`."""

    operands: tuple[Node, ...]
    make: Callable[..., Any]

    @property
    def roots(self) -> list[Node]:
        return list(dict.fromkeys(root for operand in self.operands for root in roots_of(operand)))

    def evaluate(self, given: Mapping[Node, torch.Tensor]) -> Any:
        return self.make(*(evaluate(operand, given) for operand in self.operands))


def roots_of(node: Node) -> Iterator[Node]:
    if node.op != "call_function":
        yield node
    for operand in node.all_input_nodes:
        yield from roots_of(operand)


def evaluate(node: Node, given: Mapping[Node, torch.Tensor]) -> torch.Tensor:
    """Computes a node from the given tensors, with PyTorch's own ops."""
    return _evaluate(node, {each: tensor.detach() for each, tensor in given.items()})


def _evaluate(node: Node, known: dict[Node, Any]) -> Any:
    if node not in known:
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: _evaluate(operand, known))
        if name_of(node) and not node.target.is_view:  # some kernels take an operand as if to write, which stamps see
            args = tree_map_only(torch.Tensor, torch.clone, args)
        known[node] = node.target(*args, **kwargs)
    return known[node]


def require_same_weights(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """Raises unless the codes give PyTorch's weights, but for its rounding. PyTorch's integers may wrap round."""
    limits = torch.finfo(theirs.dtype)
    if not torch.allclose(ours, theirs.float(), rtol=2 * limits.eps, atol=limits.tiny * limits.eps):
        raise Error("PyTorch overflows or rounds as it dequantizes the weights, so the codes do not stand for them")


def is_constant(node: Node, parameters: Collection[Node], depth: int = _DEEPEST) -> bool:
    if tensor_of(node) is None or not all(map(static, shape_of(node))):
        return False
    if node.op != "call_function":
        return node in parameters
    if node.target is operator.getitem:  # one of several results, as of a weight's norm
        node = node.args[0]
    if not name_of(node).startswith(_PURE_LIBRARIES):
        return False
    is_pure = not node.is_impure() and torch.Tag.nondeterministic_seeded not in node.target.tags
    operands = node.all_input_nodes
    return bool(is_pure and depth and operands) and all(is_constant(each, parameters, depth - 1) for each in operands)


def of_matrix(node: Node) -> WeightSource:
    """Returns the source of the `[N, K]` weights in a `[K, N]` node. Codes that it was dequantized from are kept."""
    source, is_by_rows = node, False
    while name_of(source) == "aten.t.default" or _swaps_axes(source):
        source, is_by_rows = source.args[0], not is_by_rows
    if (of_codes := _of_codes(source, is_by_rows)) is None:
        return WeightSource((node,), lambda floats: to_array(floats.T))

    def make(floats: torch.Tensor, *tensors: torch.Tensor) -> QuantizedWeight:
        quantized = of_codes.make(*tensors)
        require_same_weights(to_tensor(quantized.dequantize()), floats.T)
        return quantized

    return WeightSource((node, *of_codes.operands), make)


def _swaps_axes(node: Node) -> bool:
    if name_of(node) == "aten.permute.default":
        return [axis % 2 for axis in node.args[1]] == [1, 0]
    return name_of(node) == "aten.transpose.int" and (node.args[1] - node.args[2]) % 2 == 1


def _of_codes(node: Node, is_by_rows: bool) -> WeightSource | None:
    """Returns the source of the codes if `node` dequantizes some. `is_by_rows` says that it is `[N, K]`."""
    group_size, zero_point, low, high = None, None, -128, 255
    match name_of(node).removeprefix("quantized_decomposed."), arguments_of(node) if name_of(node) else []:
        case (
            ("dequantize_per_tensor.default" | "dequantize_per_tensor.tensor"),
            [codes, scale, zero_point, low, high, *_],
        ):
            pass
        case "dequantize_per_channel.default", [codes, scale, zero_point, axis, low, high, *_] if (
            axis % 2 != is_by_rows
        ):
            pass
        case "dequantize_per_channel_group.default", [codes, scale, zero_point, low, high, _, group_size, _] if (
            is_by_rows
        ):
            pass
        case "aten._to_copy.default", [codes, *_] if tensor_of(node).is_floating_point():
            scale = 1
        case "aten.mul.Tensor", [Node() as codes, Node() as scale] if _is_for_each_channel(scale, is_by_rows):
            if name_of(codes) == "aten._to_copy.default" and tensor_of(codes).dtype in _HOLDING_CODES:
                codes = codes.args[0]
        case _:
            return None
    if (
        tensor_of(codes).dtype not in _CODES
        or shape_of(codes) != shape_of(node)
        or not tensor_of(node).is_floating_point()
    ):
        return None
    given: tuple[Any, ...] = codes, scale, zero_point

    def make(*tensors: torch.Tensor) -> QuantizedWeight:
        values = iter(tensors)
        codes, *parameters = (next(values) if isinstance(each, Node) else each for each in given)
        codes = to_array(codes if is_by_rows else codes.T)
        scale, zero_point = (by_channel(each, len(codes)) for each in parameters)
        least = 0 if codes.dtype.kind == "u" else -8
        is_narrow = all(least <= each < least + 16 for each in (low, high, codes.min(), codes.max()))
        return QuantizedWeight(codes, scale, zero_point, bits=4 if is_narrow else 8, group_size=group_size)

    return WeightSource(tuple(each for each in given if isinstance(each, Node)), make)


def _is_for_each_channel(scale: Node, is_by_rows: bool) -> bool:
    shape = (1, 1, *shape_of(scale))[-2:]
    return tensor_of(scale).dtype in NAMES and shape[is_by_rows] == 1


def by_channel(parameter: Any, n: int) -> Any:
    """Converts a scale or a zero point to the form that `QuantizedWeight` takes."""
    if not isinstance(parameter, torch.Tensor):
        return parameter
    return to_array(parameter.float().reshape(n, -1) if parameter.numel() > 1 else parameter.float().reshape(()))
