"""`Graph`: the named inputs of a layer, and its outputs."""

from collections.abc import Iterable
from typing import Any

from ..arrays.dtypes import dtype_name
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_VALUES
from ..passes.core.signature import SIZE
from ..passes.core.sizes import Shape, names_in, sources
from ..storage.stored import State
from .outline import Outline, load_values, outline_of, store_graph
from .values import CONSTANTS, Value, as_shape, constant_array, sizes_in


class Graph:
    """A computation to compile. Declare its inputs, apply `gemmc.ops` to them, and name the outputs."""

    __module__ = "gemmc"  # which is all that a pickle names

    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._outputs: tuple[Value, ...] = ()

    def input(self, name: str, shape: Iterable[Any], dtype: Any = "f32") -> Value:
        """Declares an input of the call. In `shape`, a str or a sympy symbol is a size that each call chooses."""
        return self._declare(name, as_shape(shape), dtype_name(dtype))

    def size(self, name: str) -> Any:
        """Declares an input that each call gives as an int, and returns it as a size, for shapes and slices."""
        if not isinstance(name, str) or not name.isidentifier():
            raise Error(f"a size's name must be an identifier, such as 'past', not {name!r:.60}")
        return self._declare(name, as_shape([name]), SIZE).shape[0]

    def _declare(self, name: str, shape: Shape, dtype: str) -> Value:
        if not isinstance(name, str) or not name or name == "out" or not name.isprintable():
            raise Error(f"an input's name must be printable text other than 'out', not {name!r:.60}")
        if name in self._inputs:
            raise Error(f"the graph already has an input called {name!r}")
        self._inputs[name] = Value(shape, dtype, "input", _parameters=(name,))
        return self._inputs[name]

    def output(self, *values: Value) -> None:
        """Names the results. With more than one, the call returns a tuple."""
        if self._outputs:
            raise Error("the graph already has its outputs; name them all in one call: graph.output(y, z)")
        if not values or not all(isinstance(value, Value) for value in values):
            given = ", ".join(type(value).__name__ for value in values) or "nothing"
            raise Error(f"graph.output takes one or more graph values, not {given}")
        self._require_own(reachable(values))
        self._outputs = values

    def _require_own(self, values: list[Value]) -> None:
        for value in values:
            if value._op == "input" and self._inputs.get(value._parameters[0]) is not value:
                raise Error(f"an output depends on the input {value._parameters[0]!r} of another graph")

    def _results(self) -> list[Value]:
        """Returns the outputs, and then the caches as they are updated, whether or not an output needs that."""
        return [*self._outputs, *(update for value in self._inputs.values() for update in value._updates)]

    def _schedule(self) -> list[Value]:
        """Checks that the graph is complete, and returns the values that the outputs depend on, operands first."""
        if not self._outputs:
            raise Error("the graph has no output; call graph.output(y)")
        known, schedule = sources(value.shape for value in self._inputs.values()), reachable(self._results())
        self._require_own(schedule)
        for size in {size for value in schedule for size in (*value.shape, *sizes_in(value))}:
            for name in (name for name in names_in(size) if name not in known):
                raise Error(f"no input gives the size {name}; declare it with graph.size({name!r})")
        return schedule

    def _values(self) -> list[Value]:
        """Returns every input, used or not, and then the rest of the schedule."""
        return [*self._inputs.values(), *(value for value in reachable(self._results()) if value._op != "input")]

    def _constants(self) -> list[Value]:
        return [value for value in reachable(self._results()) if value._op in CONSTANTS]

    def _outline(self) -> Outline:
        return outline_of(self._values(), self._outputs)

    def __getstate__(self) -> State:
        return store_graph(self._outline(), map(constant_array, self._constants()))

    def __setstate__(self, state: State) -> None:
        self.__dict__ = load_graph(state).__dict__


def reachable(outputs: Iterable[Value]) -> list[Value]:
    found: set[Value] = set()
    pending = list(outputs)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value._operands
        if len(found) > MAX_VALUES:
            raise Error(f"the graph is past the limit of {MAX_VALUES} values; split it into several layers")
    return sorted(found, key=lambda value: value._order)


def load_graph(state: State) -> Graph:
    """Rebuilds a graph from what `store_graph` returned."""
    graph = Graph()
    load_values(state, graph._declare, graph.output)
    return graph
