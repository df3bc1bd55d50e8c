"""Finds the tensors and the matrix products in all of an ONNX model's graphs, and gives each tensor one name."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx

from ..passes.core.errors import Error

_PRODUCTS = "MatMul", "FusedMatMul", "Gemm", "MatMulNBits", "MatMulInteger"


class Product(NamedTuple):
    node: Any
    inputs: list[str]  # each one's name among the tensors; empty if it is computed


class _NodeList(NamedTuple):
    """A graph or a local function."""

    place: str  # the nodes and attributes that lead to it
    nodes: Any
    stored: dict[str, Any]
    visible: ChainMap[str, Any]  # a stored tensor, or None, for each name that its nodes can read


def tensors_and_products(model: Any) -> tuple[dict[str, Any], list[Product]]:
    """Returns a model's initializers and the `Constant`s that its products take, and then those products."""
    roots = {"": model.graph} | {f"{each.name}{each.overload}/": each for each in model.functions}
    bodies = [body for place, root in roots.items() for body in _bodies(root, place, ChainMap())]
    products = [
        (node, [body.visible.get(name) for name in node.input])
        for body in bodies
        for node in body.nodes
        if node.op_type in _PRODUCTS
    ]
    taken, namesakes = {id(tensor) for _, inputs in products for tensor in inputs[1:]}, defaultdict(list)
    for body in bodies:
        constants = {name for node in body.nodes if node.op_type == "Constant" for name in node.output}
        for name, tensor in body.stored.items():
            if name not in constants or id(tensor) in taken:
                namesakes[name].append((body.place, tensor))

    # Sibling graphs may give one name to different tensors. Each of those is then named by its place.
    tensors, names = dict[str, Any](), {}
    for name, found in namesakes.items():
        is_one = all(tensor == found[0][1] for _, tensor in found[1:])
        for place, tensor in found:
            names[id(tensor)] = ours = name if is_one else place + name
            _add(tensors, ours, tensor)
    return tensors, [Product(node, [names.get(id(each), "") for each in inputs]) for node, inputs in products]


def _bodies(body: Any, place: str, outer: ChainMap[str, Any]) -> Iterator[_NodeList]:
    stored = dict[str, Any]()
    for name, tensor in _stored_in(body):
        _add(stored, name, tensor)
    computed = [getattr(each, "name", each) for each in body.input]
    computed += [name for node in body.node for name in node.output]
    visible = outer.new_child(dict.fromkeys(computed) | stored)
    yield _NodeList(place, body.node, stored, visible)
    for position, node in enumerate(body.node):
        for attribute in node.attribute:
            inner = f"{place}{node.name or f'{node.op_type}_{position}'}/{attribute.name}/"
            if attribute.HasField("g"):
                yield from _bodies(attribute.g, inner, visible)
            for number, graph in enumerate(attribute.graphs):
                yield from _bodies(graph, f"{inner}{number}/", visible)


def _stored_in(body: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(body, onnx.GraphProto):
        yield from ((tensor.name, tensor) for tensor in body.initializer)
        yield from ((tensor.values.name, tensor) for tensor in body.sparse_initializer)
    for node in (each for each in body.node if each.op_type == "Constant"):
        for attribute in node.attribute:
            yield from (
                (node.output[0], getattr(attribute, field))
                for field in ("t", "sparse_tensor")
                if attribute.HasField(field)
            )


def _add(tensors: dict[str, Any], name: str, tensor: Any) -> None:
    if (first := tensors.setdefault(name, tensor)) is not tensor and first != tensor:
        raise Error(f"two different tensors are named {name!r:.200}")
