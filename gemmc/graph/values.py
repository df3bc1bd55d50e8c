"""The graph that users build: inputs, values and outputs. `ops` has the operations."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_RANK, MAX_VALUES
from ..passes.core.size_text import parse_size
from ..passes.core.sizes import Dynamic, Shape, Size, check_shape, sources, spell

CONSTANTS = ("constant", "codes")  # the ops that hold an array

_creation_order = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor in a graph. Its public attributes are `shape` and `dtype`."""

    shape: Shape
    dtype: str
    _op: str
    _operands: tuple[Value, ...] = ()
    _parameters: tuple[Any, ...] = ()
    _order: int = field(default_factory=_creation_order.__next__)

    __array_ufunc__ = None  # makes `array + value` call `__radd__`

    def __post_init__(self) -> None:
        check_shape(self.shape)

    def __repr__(self) -> str:
        return f"<gemmc.Value {self._op}: {self.dtype}{spell(self.shape)}>"

    def __reduce__(self) -> Any:
        raise Error("a graph value cannot be pickled or copied by itself; pickle its graph, after graph.output(...)")

    def __add__(self, other: Any) -> Value:
        return _apply("add", self, other)

    def __radd__(self, other: Any) -> Value:
        return _apply("add", other, self)

    def __sub__(self, other: Any) -> Value:
        return _apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Value:
        return _apply("subtract", other, self)

    def __mul__(self, other: Any) -> Value:
        return _apply("multiply", self, other)

    def __rmul__(self, other: Any) -> Value:
        return _apply("multiply", other, self)

    def __truediv__(self, other: Any) -> Value:
        return _apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return _apply("divide", other, self)

    def __neg__(self) -> Value:
        return self * -1

    def __matmul__(self, other: Any) -> Value:
        return _apply("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return _apply("matmul", other, self)


def constant_array(value: Value) -> Array:
    """A weight's codes stay packed in the graph, and are unpacked only for the moment."""
    return value._parameters[0]._centred_codes() if value._op == "codes" else value._parameters[0]


def _apply(op: str, left: Any, right: Any) -> Value:
    from ..ops import elementwise, products  # which import this module

    return products.matmul(left, right) if op == "matmul" else elementwise.binary(op, left, right)


class Graph:
    """Declare inputs, apply `gemmc.ops` to them, and name the outputs."""

    __module__ = "gemmc"  # which is all that a pickle names

    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._outputs: tuple[Value, ...] = ()

    def input(self, name: str, shape: Iterable[Any], dtype: Any = "f32") -> Value:
        """An input of the call. In `shape`, a str or a sympy symbol is a size that each call chooses."""
        if not isinstance(name, str) or not name or name == "out" or not name.isprintable():
            raise Error(f"an input's name must be printable text other than 'out', not {name!r:.60}")
        if name in self._inputs:
            raise Error(f"the graph already has an input called {name!r}")
        self._inputs[name] = Value(as_shape(shape), dtype_name(dtype), "input", _parameters=(name,))
        return self._inputs[name]

    def output(self, *values: Value) -> None:
        """Names the results. With more than one, the call returns a tuple."""
        if self._outputs:
            raise Error("the graph already has its outputs; name them all in one call: graph.output(y, z)")
        if not values or not all(isinstance(value, Value) for value in values):
            given = ", ".join(type(value).__name__ for value in values) or "nothing"
            raise Error(f"graph.output takes one or more graph values, not {given}")
        for value in reachable(values):
            if value._op == "input" and self._inputs.get(value._parameters[0]) is not value:
                raise Error(f"an output depends on the input {value._parameters[0]!r} of another graph")
        self._outputs = values

    def _schedule(self) -> list[Value]:
        """What the outputs depend on, operands first."""
        if not self._outputs:
            raise Error("the graph has no output; call graph.output(y)")
        sources(value.shape for value in self._inputs.values())
        return reachable(self._outputs)

    def _values(self) -> list[Value]:
        """Every input, used or not, and then the rest of the schedule."""
        return [*self._inputs.values(), *(value for value in reachable(self._outputs) if value._op != "input")]

    def _constants(self) -> list[Value]:
        return [value for value in reachable(self._outputs) if value._op in CONSTANTS]

    def __getstate__(self) -> dict[str, Any]:
        from .outline import outline_of, store_graph  # which imports this module

        return store_graph(outline_of(self), map(constant_array, self._constants()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        from .outline import load_graph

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


def as_size(size: Any) -> Size:
    if isinstance(size, Dynamic):
        return size
    if isinstance(size, Integral) and not isinstance(size, bool):
        return max(min(int(size), 2**64), -(2**64))  # far past the limit, yet still printable
    # Recognized by its spelling, so that building a graph never imports sympy.
    if isinstance(size, str) or type(size).__module__.startswith("sympy."):
        return parse_size(str(size))
    raise Error(f"a size must be an int, a str or a sympy symbol, not {size!r:.60}")


def as_shape(shape: Any) -> Shape:
    if isinstance(shape, str) or not np.iterable(shape):
        raise Error(f"a shape must be a tuple of sizes, such as ('M', 768), not {shape!r:.60}")
    return tuple(map(as_size, itertools.islice(shape, MAX_RANK + 1)))
