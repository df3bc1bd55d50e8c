"""`Value`: a tensor in a graph, and the sizes in its shape. `ops` has the operations that make values."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_RANK
from ..passes.core.size_text import parse_size
from ..passes.core.sizes import Dynamic, Shape, Size, check_shape, spell

CONSTANTS = ("constant", "codes")  # the ops that hold an array
# What `+`, `-`, `*`, `/` and `@` do. `ops/operators.py` fills it in.
OPERATORS: dict[str, Callable[[Any, Any], Value]] = {}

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
        return OPERATORS["add"](self, other)

    def __radd__(self, other: Any) -> Value:
        return OPERATORS["add"](other, self)

    def __sub__(self, other: Any) -> Value:
        return OPERATORS["subtract"](self, other)

    def __rsub__(self, other: Any) -> Value:
        return OPERATORS["subtract"](other, self)

    def __mul__(self, other: Any) -> Value:
        return OPERATORS["multiply"](self, other)

    def __rmul__(self, other: Any) -> Value:
        return OPERATORS["multiply"](other, self)

    def __truediv__(self, other: Any) -> Value:
        return OPERATORS["divide"](self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return OPERATORS["divide"](other, self)

    def __neg__(self) -> Value:
        return self * -1

    def __matmul__(self, other: Any) -> Value:
        return OPERATORS["matmul"](self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return OPERATORS["matmul"](other, self)


def constant_array(value: Value) -> Array:
    """Returns a constant's array. A weight's codes are unpacked for the caller, and stay packed in the graph."""
    return value._parameters[0]._centred_codes() if value._op == "codes" else value._parameters[0]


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
