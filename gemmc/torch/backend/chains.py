"""Finds each convolution, and the chain of ops after it that only the next one reads."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ...passes.core.errors import Error
from ..tensors import FLOAT_DTYPES, NAMES
from .constants import is_constant
from .nodes import arguments_of, name_of, require_floats, shape_of, short_name, static, tensor_of
from .steps import MATRIX, PROLOGUES, ROW, SCALAR, Step, StepInput, elementwise_step

CONVOLUTIONS = "convolution", "gemmc.conv"
_NORM = "aten._native_batch_norm_legit_no_training.default"
_MOST_LINKS = 30


class Norm(NamedTuple):
    """A batch norm with running statistics."""

    image: Node
    constants: list[Any]  # the weight, the bias, the mean and the variance; the first two may be None
    epsilon: float


class FusedConvolution(NamedTuple):
    convolution: Node
    links: dict[Node, Step | Norm]  # with the prologues that it computes again
    last: Node


def chains_of(graph: Graph, parameters: Collection[Node]) -> list[FusedConvolution]:
    chains, claimed = [], set[Node]()
    # Of two convolutions that are added, the later takes the sum.
    for convolution in (node for node in reversed(graph.nodes) if _is_taken(node, parameters)):
        links, last = dict[Node, Step | Norm](), convolution
        while len(links) < _MOST_LINKS and (link := _after(last, parameters)) and link[0] not in claimed:
            last, links[link[0]] = link[0], link[1]
        claimed.update(links)
        chains.append(FusedConvolution(convolution, links, last))
    for chain in chains:
        operands = (each for step in chain.links.values() if isinstance(step, Step) for each in step.operands)
        pending = [chain.convolution.args[0], *(each.node for each in operands if each.layout == MATRIX)]
        for node in pending:
            if node not in claimed and short_name(node) in PROLOGUES and (step := _step_of(node)):
                chain.links[node] = step
                pending += (each.node for each in step.operands if each.layout == MATRIX)
    return chains[::-1]


def _is_taken(node: Node, parameters: Collection[Node]) -> bool:
    if short_name(node) not in CONVOLUTIONS:
        return False
    try:
        require_convolution(node, parameters)
    except Error:  # `leftovers.py` asks again, to tell the user why
        return False
    return True


def require_convolution(node: Node, parameters: Collection[Node]) -> None:
    """Raises an error that says why, unless gemmc takes it."""
    image, weights, bias, *rest = arguments_of(node)
    require_floats(node, image)
    if name_of(node) == "gemmc.conv.default":
        return
    require_floats(weights, *filter(None, [bias]))
    if not all(isinstance(number, int) for each in rest for number in (each if isinstance(each, list) else [each])):
        raise Error("its stride, padding, dilation or groups are dynamic")
    if tensor_of(image).ndim not in (3, 4, 5) or static(shape_of(image)[1]) is None:
        raise Error("its channels are dynamic, or it has more than three spatial axes")
    if not is_constant(weights, parameters):
        raise Error("its weights do not follow from parameters that stay as they are")


def _after(node: Node, parameters: Collection[Node]) -> tuple[Node, Step | Norm] | None:
    """Returns the next node of a chain and what it computes, or None where the chain ends.

    Codes end a chain, so that whatever dequantizes them can multiply them as they are.
    """
    if len(node.users) != 1 or tensor_of(node).dtype not in FLOAT_DTYPES:
        return None
    [user] = node.users
    if name_of(user) == "aten.clone.default":
        return user, Step([StepInput(node, MATRIX)], lambda x: x)
    if name_of(user) != _NORM:
        step = _step_of(user)
        return (user, step) if step and StepInput(node, MATRIX) in step.operands else None
    image, *constants, _, epsilon = arguments_of(user)
    picked = [each for each in user.users if each.target is operator.getitem and each.args[1] == 0]
    is_fixed = isinstance(epsilon, float) and all(each is None or is_constant(each, parameters) for each in constants)
    return (picked[0], Norm(node, constants, epsilon)) if is_fixed and image is node and picked else None


def _step_of(node: Node) -> Step | None:
    """Returns an elementwise op on an image as a step, if it can be one. A value for each channel counts as a row."""
    result: torch.Tensor | None = tensor_of(node)
    if result is None or result.dtype not in NAMES or result.ndim < 3:
        return None
    ones = (1,) * result.ndim
    step = elementwise_step(node, {MATRIX: shape_of(node), SCALAR: ones, ROW: (1, result.shape[1], *ones[2:])})
    images = (each.node for each in (step.operands if step else ()) if each.layout == MATRIX)
    return step if all(tensor_of(each).ndim == result.ndim for each in images) else None
