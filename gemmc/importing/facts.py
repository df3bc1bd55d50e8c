"""What an importer knows about dynamic sizes.

A graph needs two sizes that meet to be spelled alike, and a model does not say which are. So an importer gives each
its own name, learns from the ops which are equal, and builds the graph again if it has learned anything.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.core.sizes import Dynamic, Size, factors, is_never_negative, names_in, quotient, substitute

Result = TypeVar("Result")

_LOOKED_THROUGH = "reshape", "transpose", "channels_first", "multiply"  # by the ops of an importer


class Learned(Exception):
    """A name has just been given a value, so the op in hand has to start again."""


class Facts:
    """It assumes what a model most likely means. A call that breaks an assumption is refused for its shapes."""

    are_guesses = False  # whether the shapes of the results of ops that the table lacks are

    def __init__(self) -> None:
        self.from_data: set[str] = set()  # names that only the result of such an op gives
        self.values: dict[str, Size] = {}  # of the names that have been solved for
        self.contents: dict[Value, Any] = {}  # for `contents.py`
        self.as_floats: dict[Value, Value] = {}  # a better way to some integers, for a cast to floats
        self.reshapes: dict[object, Value] = {}
        self.ages: dict[str, int] = {}

    def new_size(self, name: str) -> Size:
        self.ages.setdefault(name, len(self.ages))
        return self.simplest(Dynamic(1, (name,)))

    def simplest(self, size: Size) -> Size:
        is_stale = isinstance(size, Dynamic) and any(name in self.values for name in names_in(size))
        return substitute(size, self.values) if is_stale else size

    def refreshed(self, value: Value, depth: int = 3) -> Value:
        """Returns the value with its shape brought up to date. That is only for a walk that will be repeated."""
        if not self.values:
            return value
        shape, operands = tuple(map(self.simplest, value.shape)), value._operands
        if (
            value._op in _LOOKED_THROUGH
            and depth
            and (first := self.refreshed(operands[0], depth - 1)) is not operands[0]
        ):
            operands = first, *operands[1:]
        return (
            value
            if shape == value.shape and operands is value._operands
            else replace(value, shape=shape, _operands=operands)
        )

    def equate(self, left: Size, right: Size) -> None:
        """Makes two sizes equal, by solving for the latest name that allows it."""
        left, right = self.simplest(left), self.simplest(right)
        if left == right:
            return
        for term in set(factors(left)[1]) & set(factors(right)[1]):
            left, right = (quotient(each, Dynamic(1, (term,))) or 0 for each in (left, right))
        for name in sorted({*names_in(left), *names_in(right)}, key=self.ages.__getitem__, reverse=True):
            for own, other in (left, right), (right, left):
                if name not in names_in(other) and (solution := _solved(name, own, other)) is not None:
                    self.learn(name, solution)
        self.cannot_equate(left, right)

    def learn(self, name: str, size: Size) -> None:
        self.values = {each: substitute(value, {name: size}) for each, value in self.values.items()} | {name: size}
        self.contents.clear()
        raise Learned

    def forget_values(self) -> None:
        for each in self.contents, self.as_floats, self.reshapes:
            each.clear()

    def cannot_equate(self, left: Size, right: Size) -> None:
        raise Error(f"it needs the sizes {left} and {right} to be equal")

    def meet(self, left: Size, right: Size) -> None:
        """Makes two sizes broadcast."""
        if 1 not in (left, right):
            self.equate(left, right)

    def is_at_most(self, left: Size, right: Size, likely: bool) -> bool:
        """Compares two sizes. `likely` is the answer for those that may go either way."""
        if isinstance(left, int) and isinstance(right, int):
            return left <= right
        return is_never_negative(right - left) or (not is_never_negative(left - right - 1) and likely)

    def is_one(self, size: Size) -> bool:
        """Whether a size is known to be 1 already."""
        return size == 1

    def is_negative(self, size: Size) -> bool:
        return size < 0 if isinstance(size, int) else not is_never_negative(size) and is_never_negative(0 - size)

    def fixed(self, size: Size) -> int:
        """Returns a size that has to be the same in every call."""
        if not isinstance(size, int):
            raise Error(f"it needs the size {size} to be static")
        return size

    def cannot_divide(self, whole: Size, part: Size) -> None:
        raise Error(f"it needs {whole} to be a multiple of {part}")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Facts] = ContextVar("facts")
facts = _current.get


def until_settled(attempt: Callable[[], Result]) -> Result:
    while True:
        try:
            return attempt()
        except Learned:
            continue


def equate_shapes(left: Sequence[Size], right: Sequence[Size]) -> None:
    if len(left) != len(right):
        raise Error(f"its operands have {len(left)} and {len(right)} axes")
    for pair in zip(left, right, strict=True):
        facts().equate(*pair)


def _solved(name: str, own: Size, other: Size) -> Size | None:
    """Solves `own == other` for a name that `own` is a multiple of, plus something else."""
    if name not in names_in(own):
        return None
    rest = substitute(own, {name: 0})
    factor = quotient(own - rest, Dynamic(1, (name,)))
    solution = None if factor is None or name in names_in(factor) else quotient(other - rest, factor)
    return solution if solution is not None and solution != 0 and is_never_negative(solution) else None
