"""What the ops of a function have shown about its dynamic sizes: which are equal, and how small each may be."""

from collections.abc import Iterable

from .errors import Error
from .sizes import Derived, Size, at_least, factors, names_in, quotient, substitute, terms_in


class SizeFacts:
    def __init__(self) -> None:
        self._known: dict[str, Size] = {}
        self._floors: dict[Size, int] = {}
        self.ages: dict[str, int] = {}

    def introduce(self, names: Iterable[str]) -> None:
        for name in names:
            self.ages.setdefault(name, len(self.ages))

    def simplest(self, size: Size) -> Size:
        return substitute(size, self._known) if self._known else size

    def equate(self, left: Size, right: Size) -> None:
        """Solves `left == right` for the youngest name that it can, so that the first names survive."""
        left, right = self.simplest(left), self.simplest(right)
        if left == right:
            return
        solutions: dict[str, Size] = {}
        for one, other in (left, right), (right, left):
            match factors(one):
                case factor, (str(name),) if name not in names_in(other) and (value := quotient(other, factor)):
                    solutions[name] = value
        if not solutions:
            raise Error(f"it needs the sizes {left} and {right} to be equal")
        name = max(solutions, key=self.ages.__getitem__)
        learned = {name: solutions[name]}
        self._known = {key: substitute(size, learned) for key, size in self._known.items()} | learned

    def require(self, size: Size, least: int) -> None:
        """Requires `size >= least`: now if it is static, and of each call if not."""
        if isinstance(size, int) and size < least:
            raise Error(f"it needs a size of at least {least}, not {size}")
        self._floors[size] = max(least, self._floors.get(size, least))

    def require_defined(self, size: Size) -> None:
        """Requires that no sum in `size` is negative, since sizes are computed unsigned."""
        for term in terms_in(size):
            if isinstance(term, Derived):
                self.require(term.base, -term.addend)

    @property
    def floors(self) -> dict[Size, int]:
        """The least that each name, or product of them, may be."""
        found: dict[Size, int] = {}
        for given, bound in self._floors.items():
            size, least = at_least(self.simplest(given), bound)
            if isinstance(size, int) and size < least:
                raise Error(f"it needs the size {given} to be at least {bound}, not {size}")
            if not isinstance(size, int) and least > found.get(size, 0):
                found[size] = least
        return found
