"""`Value`: a tensor in a graph, and the sizes in its shape. `ops` has the operations that make values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..passes.core import sizes
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_RANK, MAX_VALUES
from ..passes.core.size_text import parse_size
from ..passes.core.sizes import Dynamic, Shape, Size, check_shape, spell
from ..storage.cache import cached
from ..weights.held import HeldArray
from ..weights.placed import PlacedCodes

CONSTANTS = ("constant", "codes")  # the ops that hold an array
# What Python's operators do. `ops/operators.py` fills it in.
OPERATORS: dict[str, Callable[..., Value]] = {}

sizes.remember = cached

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

    _updates: list[Value] = field(default_factory=list)  # of an input that is a cache

    __hash__ = object.__hash__
    __array_ufunc__ = None  # makes `array + value` call `__radd__`

    def __post_init__(self) -> None:
        check_shape(self.shape)
        if self._op == "update_cache":
            self._operands[0]._updates.append(self)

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

    def __pow__(self, other: Any) -> Value:
        return OPERATORS["power"](self, other)

    def __rpow__(self, other: Any) -> Value:
        return OPERATORS["power"](other, self)

    def __and__(self, other: Any) -> Value:
        return OPERATORS["logical_and"](self, other)

    def __rand__(self, other: Any) -> Value:
        return OPERATORS["logical_and"](other, self)

    def __or__(self, other: Any) -> Value:
        return OPERATORS["logical_or"](self, other)

    def __ror__(self, other: Any) -> Value:
        return OPERATORS["logical_or"](other, self)

    def __lt__(self, other: Any) -> Value:
        return OPERATORS["less"](self, other)

    def __le__(self, other: Any) -> Value:
        return OPERATORS["less_equal"](self, other)

    def __gt__(self, other: Any) -> Value:
        return OPERATORS["greater"](self, other)

    def __ge__(self, other: Any) -> Value:
        return OPERATORS["greater_equal"](self, other)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return OPERATORS["equal"](self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return OPERATORS["not_equal"](self, other)

    def __invert__(self) -> Value:
        return OPERATORS["logical_not"](self)

    def __abs__(self) -> Value:
        return OPERATORS["abs"](self)

    def __getitem__(self, index: Any) -> Value:
        return OPERATORS["index"](self, index)

    def __iter__(self) -> Iterator[Value]:
        if not self.shape or not isinstance(count := self.shape[0], int) or count > MAX_VALUES:
            raise Error(
                f"cannot iterate over a value of shape {spell(self.shape)}, which needs a short, static first axis"
            )
        yield from map(self.__getitem__, range(count))

    def __bool__(self) -> bool:
        raise Error("a graph value is neither true nor false until its layer runs; use ops.where, & and |")

    def __matmul__(self, other: Any) -> Value:
        return OPERATORS["matmul"](self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return OPERATORS["matmul"](other, self)


def constant_array(value: Value) -> Array:
    """Returns a constant's array. A weight's codes are unpacked for the caller, and stay packed in the graph."""
    return held.read() if isinstance(held := value._parameters[0], HeldArray | PlacedCodes) else held


def encoding_name(codes: Value) -> str:
    return codes._parameters[0].encoding.name


def as_size(size: Any) -> Size:
    if isinstance(size, Dynamic):
        return size
    if isinstance(size, Integral) and not isinstance(size, bool):
        return max(min(int(size), 2**64), -(2**64))  # far past the limit, yet still printable
    # Recognized by its spelling, so that building a graph never imports sympy.
    if isinstance(size, str) or type(size).__module__.startswith("sympy."):
        return parse_size(str(size))
    raise Error(f"a size must be an int, a str or a sympy symbol, not {size!r:.60}")


def spelled(size: Size) -> int | str:
    """Returns a size as plain data, which `as_size` reads."""
    return size if isinstance(size, int) else str(size)


def as_shape(shape: Any) -> Shape:
    if isinstance(shape, str) or not np.iterable(shape):
        raise Error(f"a shape must be a tuple of sizes, such as ('M', 768), not {shape!r:.60}")
    return tuple(map(as_size, itertools.islice(shape, MAX_RANK + 1)))


def sizes_in(value: Value) -> Shape:
    """Returns the sizes among a value's parameters: where a slice, an update or a range starts, or a size itself."""
    return tuple(map(as_size, value._parameters[0])) if value._op in ("slice", "update_cache", "arange", "size") else ()
