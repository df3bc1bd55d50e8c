"""Some nodes as one graph."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ... import ops
from ...graph.graph import Graph, reachable
from ...graph.values import Value, sizes_in
from ...importing.facts import facts
from ...importing.movement import narrowed, permuted, with_size
from ...passes.core.errors import Error
from ...passes.core.sizes import Dynamic, Size, factors, names_in
from ..hosting import compile_for_torch
from .nodes import Made, Node, as_traced, stand_in, translated
from .stages import Run


class Input(NamedTuple):
    node: Node
    room: str = ""  # if it may lie in a longer buffer, the name of that length
    growth: Size | None = None  # the rows that are written after its own


class Piece:
    def __init__(self, run: Run, caches: Collection[Node], inner: Collection[Node], made: Made) -> None:
        """Compiles the nodes.

        Attention reads `caches` as keys or values, and `inner` are those that pass between the pieces of a call.
        """
        self._graph, self._values, self._caches, self._inner = Graph(), dict[Node, Any](), caches, inner
        self.inputs: list[Input] = []
        self.in_place: dict[Node, Input] = {}  # outputs that are inputs
        for node in run.nodes:
            self._values[node] = self._appended(node) if self._is_append(node, run) else self._computed(node, made)
        self.outputs = [node for node in run.outputs if node not in self.in_place]
        results = [permuted(self._values[node], node.kind.order) for node in self.outputs if node.kind]
        self._graph.output(*results or [ops.arange(1)])  # which it needs even if it only writes to caches
        self.layer = compile_for_torch(_with_all_sizes(self._graph))
        del self._graph, self._values, self._caches, self._inner  # and with them any copies of the weights

    def _computed(self, node: Node, made: Made) -> Any:
        value = translated(node, self._value_of, made)
        if node.name == "write_cache":
            self.in_place[node] = Input(node.args[0])
        if node.kind is None:
            return value
        if (value := as_traced(value, node.kind.dtype)).shape != stand_in(node).shape:
            raise Error("a layer has changed its shape since it was traced")
        return value

    def _value_of(self, node: Node) -> Any:
        if node not in self._values:
            like = stand_in(node)
            assert node.kind is not None
            is_cache = node in self._caches and node not in self._inner and node.kind.order == (0, 1, 2, 3)
            if is_cache and isinstance(like.shape[2], Dynamic):
                self._values[node] = narrowed(self._in_room(node, like), 2, 0, like.shape[2])
            else:
                stored = self._input(Input(node), [like.shape[axis] for axis in node.kind.order], like.dtype)
                self._values[node] = permuted(stored, inverse(node.kind.order))
        return self._values[node]

    def _input(self, input: Input, shape: Sequence[Any], dtype: str) -> Value:
        self.inputs.append(input)
        return self._graph.input(f"input{len(self.inputs) - 1}", shape, dtype)

    def _in_room(self, node: Node, like: Value, growth: Size | None = None) -> Value:
        room = Dynamic(1, (f"room{len(self.inputs)}",))
        return self._input(Input(node, str(room), growth), with_size(like.shape, 2, room), like.dtype)

    def _is_append(self, node: Node, run: Run) -> bool:
        if (
            node.name != "cat"
            or node not in self._caches
            or node in self._inner
            or node not in run.outputs
            or len(node.args[0]) != 2
        ):
            return False
        (old, new), (axis, *_) = node.args[0], (*node.args[1:], *node.kwargs.values(), 0)
        is_alike = (
            old.kind.dtype == new.kind.dtype
            and len(old.kind.shape) == len(new.kind.shape) == 4
            and 0 not in new.kind.shape
        )
        is_given = old not in self._values and old not in self._inner and old is not new
        return bool(is_alike and is_given and axis in (2, -2) and isinstance(stand_in(node).shape[3], int))

    def _appended(self, node: Node) -> Value:
        old, new = node.args[0][0], self._value_of(node.args[0][1])
        buffer = self._in_room(old, new, new.shape[2])
        self.in_place[node] = self.inputs[-1]
        return ops.update_cache(buffer, new, facts().simplest(old.kind.shape[2]))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _with_all_sizes(graph: Graph) -> Graph:
    """Declares the sizes that no input's shape gives."""
    given = {factors(size)[1] for value in graph._inputs.values() for size in value.shape}
    sizes = {
        size
        for value in (*graph._inputs.values(), *reachable(graph._results()))
        for size in (*value.shape, *sizes_in(value))
    }
    for name in sorted({name for size in sizes for name in names_in(size) if (name,) not in given}):
        graph.size(name)
    return graph
