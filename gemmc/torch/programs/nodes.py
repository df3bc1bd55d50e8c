"""PyTorch's ops as they were traced, and the graph values that the table makes of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...graph.values import Value
from ...importing.arithmetic import converted
from ...importing.facts import facts
from ...passes.core.errors import Error, InternalError
from ...passes.core.sizes import Dynamic, Shape
from ..table import OPS, VIEWS
from ..tensors import NAMES

INPUT, ITEM = "input", "item"  # the names of an input, and of one of an op's several results


class Kind(NamedTuple):
    """What is known of a tensor."""

    shape: Shape
    dtype: torch.dtype
    order: tuple[int, ...]  # of its axes in memory, the outermost first
    oddity: str = ""  # why no graph can take it


class Source(NamedTuple):
    """An operand that is packed once. `make` takes some inputs, and returns what gives the operand to each graph."""

    roots: tuple[int, ...]
    make: Callable[..., Callable[[], Any]]


@dataclass(eq=False, repr=False)
class Node:
    name: str
    function: Any = None
    args: tuple[Any, ...] = ()  # with nodes for tensors, and gemmc's sizes for dynamic ints
    kwargs: dict[str, Any] = field(default_factory=dict)
    kind: Kind | None = None  # of a result that is one tensor
    sources: dict[int, Source] = field(default_factory=dict)  # which replace those of its `args`, in a graph
    after: list["Node"] = field(default_factory=list)  # whose results' shapes give sizes that it uses
    is_view: bool = False
    is_early: bool = False  # whether PyTorch needs it before any native call, for a check or for work on indices
    why_not: str | None = "gemmc has no kernel for it"  # None if the table takes it, and "" if that is of no interest
    label: str = ""
    part: int = 0  # counts up as the code enters and leaves the blocks of a stack

    def operands(self, is_native: bool = False) -> list["Node"]:
        args = [each for at, each in enumerate(self.args) if not (is_native and at in self.sources)]
        read = [each for each in leaves_of((args, self.kwargs)) if isinstance(each, Node)]
        if is_native and self.name == "cat":
            read = [each for each in read if not (each.is_view and each.kind and 0 in each.kind.shape)]
        return read + self.after


Made = Callable[[Source], Any]  # gives a source's operand


def leaves_of(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict | slice):
        parts = (
            tree.values()
            if isinstance(tree, dict)
            else (tree.start, tree.stop, tree.step)
            if isinstance(tree, slice)
            else tree
        )
        for part in parts:
            yield from leaves_of(part)
    else:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)([mapped(function, part) for part in tree])
    if isinstance(tree, dict):
        return {key: mapped(function, part) for key, part in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def order_of(shape: Sequence[Any], strides: Sequence[int]) -> tuple[int, ...]:
    """Returns the axes from outermost to innermost. One of size 1 stays in its place."""
    walked = [axis for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)) if size != 1 and stride]
    order = iter(sorted(walked, key=lambda axis: -strides[axis]))
    return tuple(next(order) if axis in walked else axis for axis in range(len(shape)))


def oddity_of(tensor: torch.Tensor, shape: Shape) -> str:
    """Says why a graph cannot take a tensor, or returns ""."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is not dense"
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return "is negated, conjugated or zeroed lazily"
    return f"is {tensor.dtype}" if tensor.dtype not in NAMES else "is empty" if 0 in shape else ""


def stand_in(node: Node) -> Value:
    """Returns a value that has nothing but a node's shape and dtype."""
    if node.kind is None or node.kind.oddity:
        raise Error(
            f"one of its tensors {node.kind.oddity}"
            if node.kind
            else "it takes a number that is not known until it is called"
        )
    return Value(tuple(map(facts().simplest, node.kind.shape)), NAMES[node.kind.dtype], "input")


def translated(node: Node, value_of: Callable[[Node], Any], made: Made) -> Any:
    """Returns the value of a node, or a list of them, from those of its operands."""

    def operand(leaf: Any) -> Any:
        return (
            value_of(leaf) if isinstance(leaf, Node) else facts().simplest(leaf) if isinstance(leaf, Dynamic) else leaf
        )

    if node.name == ITEM:
        return value_of(node.args[0])[node.args[1]]
    if node.name not in OPS:
        raise Error("gemmc has no kernel for it")
    if node.name == "cat" and any(map(_is_empty, node.args[0])):
        node = replace(node, args=([each for each in node.args[0] if not _is_empty(each)], *node.args[1:]))
    try:
        args = [
            made(node.sources[at]) if at in node.sources else mapped(operand, each) for at, each in enumerate(node.args)
        ]
        return OPS[node.name](*args, **mapped(operand, node.kwargs))
    except InternalError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise Error(str(error) if isinstance(error, Error) else "gemmc does not take these arguments") from None


def _is_empty(node: Node) -> bool:
    return node.kind is not None and 0 in map(facts().simplest, node.kind.shape)


def as_traced(value: Value | None, dtype: torch.dtype) -> Value:
    """Gives a value the dtype that PyTorch's result has."""
    if value is None or dtype not in NAMES:
        raise Error("gemmc does not compute one of its results" if value is None else f"its result is {dtype}")
    return converted(value, NAMES[dtype])


def may_be_view(name: str, args: Sequence[Any]) -> bool:
    return name in VIEWS and not (name == "getitem" and any(isinstance(each, Node) for each in leaves_of(args[1:])))


def needed_for(roots: Sequence[Node], operands: Callable[[Node], Sequence[Node]]) -> set[Node]:
    needed, pending = set[Node](), list(roots)
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += operands(node)
    return needed
