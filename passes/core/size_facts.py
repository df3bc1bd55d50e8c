"""What the ops of a function have shown about its dynamic sizes: which are equal, and how small each may be."""

from collections.abc import Iterable

from .errors import Error
from .signature import Floor
from .sizes import (
    Derived,
    Dynamic,
    Shape,
    Size,
    Sum,
    at_least,
    factors,
    is_never_negative,
    names_in,
    quotient,
    substitute,
    terms_in,
)


class SizeFacts:
    def __init__(self) -> None:
        self._known: dict[str, Size] = {}
        self._floors: dict[Size, Floor] = {}
        self.ages: dict[str, int] = {}

    def introduce(self, names: Iterable[str]) -> None:
        for name in names:
            self.ages.setdefault(name, len(self.ages))

    def simplest(self, size: Size) -> Size:
        return substitute(size, self._known) if self._known else size

    def simplest_shape(self, shape: Shape) -> Shape:
        return tuple(map(self.simplest, shape)) if self._known else tuple(shape)

    def equate(self, left: Size, right: Size) -> None:
        if not self.solve(left, right):
            raise Error(f"it needs the sizes {self.simplest(left)} and {self.simplest(right)} to be equal")

    def solve(self, left: Size, right: Size) -> bool:
        """Solves `left == right`, if it can, for the youngest name, so that the first names survive."""
        left, right = self.simplest(left), self.simplest(right)
        if left == right:
            return True
        solutions: dict[str, Size] = {}
        for one, other in (left, right), (right, left):
            match factors(one):
                case factor, (str(name),) if name not in names_in(other) and (value := quotient(other, factor)):
                    solutions[name] = value
        if not solutions:
            return False
        name = max(solutions, key=self.ages.__getitem__)
        learned = {name: solutions[name]}
        self._known = {key: substitute(size, learned) for key, size in self._known.items()} | learned
        return True

    def require(self, size: Size, least: int, purpose: str = "a convolution") -> None:
        """Requires `size >= least`: now if it is static, and of each call if not."""
        if isinstance(size, int) and size < least:
            raise Error(f"it needs a size of at least {least}, not {size}")
        if not isinstance(size, int) and (size not in self._floors or least > self._floors[size].least):
            self._floors[size] = Floor(size, least, purpose)
            self.require_defined(size, purpose)

    def require_defined(self, size: Size, purpose: str = "a shape") -> None:
        """Requires that no sum in `size` is negative, since sizes are computed unsigned."""
        for term in terms_in(size):
            if isinstance(term, Derived):
                self.require(term.base, -term.addend, purpose)
            elif isinstance(term, Sum) and term.taken:
                self.require(Dynamic(1, (term,)), 0, purpose)

    @property
    def floors(self) -> list[Floor]:
        """The least that each name, product or sum may be."""
        found: dict[Size, Floor] = {}
        for given, bound, purpose in self._floors.values():
            size, least = at_least(self.simplest(given), bound)
            if isinstance(size, int) and size < least:
                raise Error(f"it needs the size {given} to be at least {bound}, not {size}")
            known = found[size].least if size in found else 0 if is_never_negative(size) else least - 1
            if not isinstance(size, int) and least > known:
                found[size] = Floor(size, least, purpose)
        return list(found.values())
