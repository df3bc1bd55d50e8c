"""Sizes that traced code takes for ints. Each answer that it gets from one becomes a condition of the trace."""

import operator
from collections.abc import Callable
from numbers import Integral, Number
from typing import Any

import torch

from ...importing.facts import Facts, facts, until_settled
from ...passes.core.errors import Error
from ...passes.core.sizes import Dynamic, Size, derived, evaluate, is_never_negative, names_in, quotient
from ..calls import Untraceable


class TracedFacts(Facts):
    """It answers as the call that is being traced would, and keeps the conditions for another to give the same."""

    are_guesses = True

    def __init__(self) -> None:
        super().__init__()
        self.hints: dict[str, int] = {}
        self.conditions: dict[tuple[Size, str, Size], None] = {}
        self.pinned: dict[str, int] = {}  # sizes that the code needed as plain ints

    def with_hint(self, name: str, hint: int) -> Size:
        self.hints[name] = hint
        return self.new_size(name)

    def hint(self, size: Size) -> int:
        return evaluate(size, self.hints, int)

    def learn(self, name: str, size: Size) -> None:
        if self.hint(size) != self.hints[name]:
            raise Error("its sizes do not fit")
        self.conditions[Dynamic(1, (name,)), "==", size] = None
        super().learn(name, size)

    def cannot_equate(self, left: Size, right: Size) -> None:
        if self.hint(left) != self.hint(right):
            raise Error(f"it needs the sizes {self.hint(left)} and {self.hint(right)} to be equal")
        self._pin_one(left, right)

    def cannot_divide(self, whole: Size, part: Size) -> None:
        for name in (name for name in names_in(part) if name not in names_in(whole)):
            for other in (other for other in sorted(names_in(whole)) if self.hints[other] == self.hints[name]):
                self.equate(Dynamic(1, (name,)), Dynamic(1, (other,)))
        self._pin_one(part, whole)
        super().cannot_divide(whole, part)

    def _pin_one(self, *sizes: Size) -> None:
        for name in sorted((name for size in sizes for name in names_in(size)), key=lambda name: self.hints[name] > 0):
            if self.hints[name]:  # an empty cache stays so, and is no sign of code that needs fixed sizes
                self.pinned[name] = self.hints[name]
            self.learn(name, self.hints[name])

    def fixed(self, size: Size) -> int:
        self._pin_one(size := self.simplest(size))
        return super().fixed(size)

    def meet(self, left: Size, right: Size) -> None:
        left_hint, right_hint = self.hint(left), self.hint(right)
        self.equate(*(left, right) if left_hint == right_hint else (left, 1) if left_hint == 1 else (right, 1))

    def is_at_most(self, left: Size, right: Size, likely: bool = True) -> bool:
        left, right = self.simplest(left), self.simplest(right)
        answer = self.hint(left) <= self.hint(right)
        if left != right and (isinstance(left, Dynamic) or isinstance(right, Dynamic)):
            self.conditions[left, "<=" if answer else ">", right] = None
        return answer

    def is_equal(self, left: Size, right: Size) -> bool:
        left, right = self.simplest(left), self.simplest(right)
        answer = self.hint(left) == self.hint(right)
        if left != right and (isinstance(left, Dynamic) or isinstance(right, Dynamic)):
            self.conditions[left, "==" if answer else "!=", right] = None
        return answer

    def is_negative(self, size: Size) -> bool:
        return not (is_never_negative(size) or self.is_at_most(0, size))

    def is_one(self, size: Size) -> bool:
        return size == 1 or any((size, relation, 1) in self.conditions for relation in ("==", "<="))


def traced_facts() -> TracedFacts:
    found = facts(None)
    if not isinstance(found, TracedFacts):
        raise Error("a size that gemmc traced a module with has been kept; name that module in optimize's `skip`")
    return found


def _floor_divided(left: Size, right: Size) -> Size:
    known = traced_facts()
    if not known.is_equal(right, 0) and (whole := quotient(left, right)) is not None:
        return whole
    divisor = known.fixed(right)
    return derived(left, 0, divisor) if divisor > 0 and not known.is_negative(left) else known.fixed(left) // divisor


def _times(left: Size, right: Size) -> Size:
    for size, number in (left, right), (right, left):
        if isinstance(number, int) and number < 0:
            return 0 - size * -number
    return left * right


_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": _times,
    "floordiv": _floor_divided,
    "mod": lambda a, b: a - _times(_floor_divided(a, b), b),
    "eq": lambda a, b: traced_facts().is_equal(a, b),
    "ne": lambda a, b: not traced_facts().is_equal(a, b),
    "le": lambda a, b: traced_facts().is_at_most(a, b),
    "ge": lambda a, b: traced_facts().is_at_most(b, a),
    "lt": lambda a, b: not traced_facts().is_at_most(b, a),
    "gt": lambda a, b: not traced_facts().is_at_most(a, b),
}
_ON_PLAIN_INTS = "truediv", "pow", "lshift", "rshift", "and", "or", "xor"


class TracedSize(torch.SymInt):
    """It is a `SymInt` so that PyTorch's functions take it, and says that it is an int for all other code."""

    def __init__(self, size: Size) -> None:
        self._size = size

    __class__ = property(lambda _: int)

    @property
    def size(self) -> Size:
        return traced_facts().simplest(self._size)

    @property
    def node(self) -> Any:
        raise Untraceable("it gives a dynamic size to a function that gemmc cannot follow")

    def __index__(self) -> int:
        return until_settled(lambda: traced_facts().fixed(self._size))

    __int__ = __index__

    def __hash__(self) -> int:
        return hash(int(self))

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return not traced_facts().is_equal(self.size, 0)

    def __neg__(self) -> Any:
        return as_traced_int(0 - self.size)

    def __abs__(self) -> Any:
        return -self if traced_facts().is_negative(self.size) else self

    def __format__(self, style: str) -> str:
        return format(int(self), style)

    def __repr__(self) -> str:
        return format(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(int(self), name)

    __pos__ = __ceil__ = __floor__ = __trunc__ = __copy__ = __deepcopy__ = lambda self, *_: self


def as_traced_int(size: Size) -> Any:
    return TracedSize(size) if isinstance(size, Dynamic) else size


def _method(name: str, is_reflected: bool) -> Callable[[TracedSize, Any], Any]:
    def method(self: TracedSize, other: Any) -> Any:
        if isinstance(other, torch.Tensor) or not isinstance(other, Number):
            return NotImplemented
        order = -1 if is_reflected else 1
        if name in _ON_SIZES and isinstance(other, Integral):

            def computed() -> Any:
                sizes = self.size, other.size if type(other) is TracedSize else int(other)
                return _ON_SIZES[name](*sizes[::order])

            return as_traced_int(until_settled(computed))
        return getattr(operator, f"__{name}__")(
            *(int(self), int(other) if type(other) is TracedSize else other)[::order]
        )

    return method


for _name in (*_ON_SIZES, *_ON_PLAIN_INTS):
    setattr(TracedSize, f"__{_name}__", _method(_name, is_reflected=False))
    if hasattr(int, f"__r{_name}__"):
        setattr(TracedSize, f"__r{_name}__", _method(_name, is_reflected=True))
