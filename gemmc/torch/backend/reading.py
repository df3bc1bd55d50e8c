"""Makes the nodes of a program from a graph of ATen ops, for one set of weights."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ...importing.facts import Facts
from ...passes.core.errors import Error, InternalError
from ...passes.core.size_text import parse_size
from ...passes.core.sizes import Dynamic, Size, names_in
from ..programs.nodes import (
    INPUT,
    ITEM,
    Kind,
    Made,
    Node,
    Source,
    as_traced,
    leaves_of,
    mapped,
    may_be_view,
    oddity_of,
    stand_in,
    translated,
)
from .labels import block_of, label_of
from .nodes import order_in_memory, short_name, static
from .scalars import with_checked_parameters

aten = torch.ops.aten

# A kernel's result may lie otherwise than it was traced. Methods also start sooner than `torch.ops` do.
_REPEATED_AS = {aten.view.default: torch.Tensor.reshape, aten._unsafe_view.default: torch.Tensor.reshape}
_REPEATED_AS |= {aten.transpose.int: torch.Tensor.transpose, aten.unsqueeze.default: torch.Tensor.unsqueeze}


class _DynamosFacts(Facts):
    """Dynamo has settled which sizes are equal, and every result's shape is checked against its own."""

    def equate(self, left: Size, right: Size) -> None:
        if left != right:
            self.cannot_equate(left, right)


class Reading:
    def __init__(
        self,
        graph: fx.Graph,
        inputs: Mapping[fx.Node, int],
        sources: Mapping[fx.Node, dict[int, Source] | Error],
        calls: Mapping[fx.Node, Callable[..., Any]],
        made: Made,
    ) -> None:
        """`calls` stand in for some of the ops."""
        self.facts, self.nodes, self.effects = _DynamosFacts(), list[Node](), list[Node]()
        self.sizes: dict[str, tuple[int, int | None]] = {}  # the input, and its axis, that gives each
        self._known, self._values, self._names = dict[fx.Node, Any](), dict[Node, Any](), dict[str, str]()
        self._made, self._givers = made, dict[str, Node]()  # of the sizes that follow from data
        self._part, self._block = 0, ""
        with self.facts.in_use():
            for theirs, position in inputs.items():
                self._bind(theirs.meta.get("val"), position)
            for theirs, position in inputs.items():
                self._known[theirs] = self._input(theirs, position)
            for theirs in (each for each in graph.nodes if each.op == "call_function"):
                self._known[theirs] = self._op(theirs, sources.get(theirs, {}), calls.get(theirs))
        self.outputs = list(self._mapped(graph.output_node().args[0]))

    def _bind(self, value: Any, position: int) -> None:
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) and not value.is_nested else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and static(size) is None and size.node.expr.is_Symbol:
                self.sizes.setdefault(
                    self._names.setdefault(str(size.node.expr), f"d{len(self._names)}"), (position, axis)
                )

    def _input(self, theirs: fx.Node, position: int) -> Any:
        if isinstance(value := theirs.meta.get("val"), torch.SymInt) and (size := self._size(value)) is not None:
            return size
        self.nodes.append(node := Node(INPUT, args=(position,), kind=self._kind(value), why_not=""))
        for axis, size in enumerate(node.kind.shape if node.kind else ()):
            if size in self.facts.from_data:
                self.sizes.setdefault(str(size), (position, axis))
        return node

    def _size(self, size: Any) -> Size | None:
        """Returns a size in terms of those that are known so far, if it can be."""
        if (number := static(size)) is not None:
            return number
        text = str(expression := size.node.expr)
        if text in self._names:
            return parse_size(self._names[text])
        if any(str(symbol) not in self._names for symbol in expression.free_symbols):
            return None
        try:
            found = parse_size(re.sub(r"\b[a-z]+\d+\b", lambda symbol: self._names[symbol[0]], text))
        except Error:
            return None
        return found if set(self._names.values()).issuperset(names_in(found)) else None

    def _kind(self, value: Any) -> Kind | None:
        if not isinstance(value, torch.Tensor):
            return None
        if value.is_nested or value.layout is not torch.strided:
            return Kind((), value.dtype, (), "is not dense")
        for size in (size for size in value.shape if self._size(size) is None):
            self.facts.from_data.add(self._names.setdefault(str(size.node.expr), f"d{len(self._names)}"))
        shape: Any = tuple(map(self._size, value.shape))
        return Kind(
            shape,
            value.dtype,
            order_in_memory(value),
            oddity_of(value, shape) if value.is_cpu else f"is on {value.device}",
        )

    def _op(self, theirs: fx.Node, sources: dict[int, Source] | Error, call: Any) -> Any:
        if isinstance(value := theirs.meta.get("val"), torch.SymInt) and (size := self._size(value)) is not None:
            return size
        name, (args, kwargs) = short_name(theirs), self._mapped((theirs.args, theirs.kwargs))
        function = call or _REPEATED_AS.get(theirs.target, theirs.target)
        node = Node(
            name, function, args, kwargs, self._kind(value), is_view=may_be_view(name, args), label=label_of(theirs)
        )
        if theirs.target is operator.getitem and isinstance(args[0], Node):
            node.name, node.is_view, node.why_not = ITEM, args[0].is_view, args[0].why_not and ""
            if node.why_not is None:
                self._values[node] = self._as_traced(self._values[args[0]][args[1]], node.kind)
        elif call or not isinstance(value, torch.Tensor | list | tuple):
            node.why_not = ""
        elif isinstance(theirs.target, torch._ops.HigherOrderOperator):
            node.why_not = "gemmc does not look into it"
        else:
            node = self._judged(node, theirs, sources)
        self._part += (block := block_of(theirs)) != self._block
        node.part, self._block = self._part, block
        if self.facts.from_data:
            sizes = [
                *(each for each in leaves_of((args, kwargs)) if isinstance(each, Dynamic)),
                *(node.kind.shape if node.kind else ()),
            ]
            names = (
                name
                for size in sizes
                for name in names_in(size)
                if name in self.facts.from_data and name not in self.sizes
            )
            node.after = [each for name in names if (each := self._givers.setdefault(name, node)) is not node]
        self.nodes.append(node)
        self.effects += [node] * (node.why_not is not None and theirs.is_impure())
        return node

    def _judged(self, plain: Node, theirs: fx.Node, sources: dict[int, Source] | Error) -> Node:
        """Returns the node as the table takes it, or as it was, with the reason."""
        try:
            if isinstance(sources, Error):
                raise Error(str(sources))
            args, added = with_checked_parameters(plain.name, plain.args)
            node = replace(plain, args=args, sources=sources, why_not=None)
            value = translated(node, self._value_of, self._made)
            if isinstance(value, list):
                for user in theirs.users:
                    self._as_traced(value[user.args[1]], self._kind(user.meta.get("val")))
            self._values[node] = value if isinstance(value, list) else self._as_traced(value, node.kind)
        except InternalError:
            raise
        except Error as error:
            plain.why_not = "" if plain.kind and 0 in plain.kind.shape else str(error)
            return plain
        self.nodes += added
        return node

    def _as_traced(self, value: Any, kind: Kind | None) -> Any:
        if kind is None or kind.oddity:
            raise Error(f"one of its tensors {kind.oddity if kind else 'was not traced'}")
        if (value := as_traced(value, kind.dtype)).shape != kind.shape:
            raise Error("gemmc cannot tell that its shape is PyTorch's")
        return value

    def _value_of(self, node: Node) -> Any:
        return self._values[node] if node in self._values else stand_in(node)

    def _mapped(self, tree: Any) -> Any:
        return mapped(lambda leaf: self._known[leaf] if isinstance(leaf, fx.Node) else leaf, tree)
