"""What is known of the tensors in an ATen graph."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...passes.core.errors import Error
from ..programs.nodes import order_of
from ..tensors import FLOAT_DTYPES


def tensor_of(node: Any) -> Any:
    """Returns a node's fake tensor, or None unless that is an ordinary tensor on the CPU."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) and not _oddity_of(value) else None


def _oddity_of(tensor: torch.Tensor) -> str | None:
    """Says why a tensor's memory does not simply hold its values, or returns None if it does."""
    if not tensor.is_cpu:
        return f"is on {tensor.device}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is not dense"
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return "is negated, conjugated or zeroed lazily"
    return None


def require_tensors(dtypes: Collection[torch.dtype], *nodes: Node) -> None:
    """Raises an error that says why, unless all are ordinary tensors of those dtypes, and none is always empty."""
    for tensor in (node.meta.get("val") for node in nodes):
        if not isinstance(tensor, torch.Tensor):
            raise Error("one of its tensors was not traced")
        if oddity := _oddity_of(tensor):
            raise Error(f"one of its tensors {oddity}")
        if tensor.dtype not in dtypes:
            raise Error(f"one of its tensors is {tensor.dtype}")
        if 0 in map(static, tensor.shape):
            raise Error("one of its tensors is empty")


def require_floats(*nodes: Node) -> None:
    require_tensors(FLOAT_DTYPES, *nodes)


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(tensor_of(node).shape)


def static(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.maybe_as_int()


def are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether two lists of sizes are known to be equal in every call. It adds no guard."""
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in zip(left, right, strict=True))


def name_of(node: Node) -> str:
    """Returns the op's full name, such as "aten.add.Tensor". Matching by name works before an op is registered."""
    return str(node.target) if isinstance(node.target, torch._ops.OpOverload) else ""


def short_name(node: Node) -> str:
    """Returns the op's name without its overload, such as "add" or "gemmc.linear"."""
    namespace, name, _ = (name_of(node) or "..").split(".")
    return name if namespace == "aten" else f"{namespace}.{name}"


def arguments_of(node: Node) -> list[Any]:
    """Returns all of a node's arguments, in the schema's order, with the defaults filled in."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def order_in_memory(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the axes from outermost to innermost, as traced.

    Where axes of size 1 leave a choice, their strides still say if the channels are last.
    """
    first, last = tuple(range(tensor.ndim)), (0, *range(2, tensor.ndim), 1)
    for order in (first, last) if tensor.ndim > 2 else ():
        sizes = [tensor.shape[axis] for axis in order]
        if are_equal([tensor.stride(axis) for axis in order], [math.prod(sizes[place + 1 :]) for place in first]):
            return order
    strides = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in tensor.stride()]
    return order_of(list(map(static, tensor.shape)), strides)
