"""Sizes of tensors: whole numbers, or products such as `12*B*S`, `B*((H+1)//2)` and `2*(past+S)`.

Views multiply and divide sizes, and a convolution adds a number to one and divides it by another. A sum of different
names goes to sympy, by `size_algebra.py`, and comes back factored. So each size has one form, and two that are always
equal are spelled alike.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

from .errors import Error
from .limits import MAX_DIMENSION, MAX_ELEMENTS, MAX_RANK

Number = TypeVar("Number")


@dataclass(frozen=True)
class Derived:
    """`(base + addend) // divisor`. Make one with `derived`."""

    base: Dynamic
    addend: int
    divisor: int

    def __repr__(self) -> str:
        if self.divisor == 1:
            return f"{self.base}{self.addend:+}"
        is_bare = not self.addend and not _has_sum(self.base)
        return (
            f"{self.base}//{self.divisor}"
            if is_bare
            else f"({self.base}{f'{self.addend:+}' * bool(self.addend)})//{self.divisor}"
        )


@dataclass(frozen=True)
class Sum:
    """Some numbers and products, less some others. Make one with `total`."""

    added: tuple[Size, ...]
    taken: tuple[Size, ...]

    def __repr__(self) -> str:
        return "-".join(["+".join(map(str, self.added)) or "0", *map(str, self.taken)])


Term: TypeAlias = str | Derived | Sum


@dataclass(frozen=True, eq=False)
class Dynamic:
    """`factor` times the `terms`. It equals its own spelling: `Dynamic(1, ("M",)) == "M"`."""

    factor: int
    terms: tuple[Term, ...]
    _text: str = field(init=False)
    _names: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_text", self._spelled())
        object.__setattr__(
            self, "_names", tuple(dict.fromkeys(term for term in terms_in(self) if isinstance(term, str)))
        )

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Dynamic | Integral):
            return NotImplemented
        factor, terms = factors(other)
        return _size(self.factor * factor, self.terms + terms)

    __rmul__ = __mul__

    def __add__(self, other: Size) -> Size:
        return total(self, other) if isinstance(other, Dynamic | Integral) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Size) -> Size:
        return total(self, other, -1) if isinstance(other, Dynamic | Integral) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return total(other, self, -1) if isinstance(other, Integral) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        result = quotient(self, other)
        if result is None:
            raise Error(f"the dynamic size {self} is not always a multiple of {other}")
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dynamic | str) and self._text == str(other)

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    def _spelled(self) -> str:
        if self.factor == len(self.terms) == 1:
            return str(self.terms[0])
        terms = [term if isinstance(term, str) else f"({term})" for term in self.terms]
        return "*".join(terms if self.factor == 1 else (str(self.factor), *terms))


Size: TypeAlias = int | Dynamic
Shape: TypeAlias = tuple[Size, ...]


def _size(factor: int, terms: Iterable[Term]) -> Size:
    ordered = tuple(sorted(terms, key=str))
    return Dynamic(factor, ordered) if ordered and factor else factor


def factors(size: Size) -> tuple[int, tuple[Term, ...]]:
    return (size.factor, size.terms) if isinstance(size, Dynamic) else (operator.index(size), ())


def terms_in(size: Size) -> Iterator[Term]:
    """Yields the terms of a size at every depth, the inner ones first."""
    for term in factors(size)[1]:
        parts = () if isinstance(term, str) else (term.base,) if isinstance(term, Derived) else term.added + term.taken
        yield from (inner for part in parts for inner in terms_in(part))
        yield term


def names_in(size: Size) -> list[str]:
    return list(size._names) if isinstance(size, Dynamic) else []


def product(sizes: Iterable[Size]) -> Size:
    return _product(*sizes)


@functools.lru_cache(4096, typed=True)
def _product(*sizes: Size) -> Size:
    split = list(map(factors, sizes))
    return _size(math.prod(factor for factor, _ in split), (term for _, terms in split for term in terms))


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """Returns `dividend / divisor`, or None unless that is whole whatever the names stand for."""
    (top, top_terms), (bottom, bottom_terms) = factors(dividend), factors(divisor)
    if bottom == 0 or top % bottom or Counter(bottom_terms) - Counter(top_terms):
        return None
    return _size(top // bottom, (Counter(top_terms) - Counter(bottom_terms)).elements())


def _has_sum(size: Size) -> bool:
    return any(isinstance(term, Sum) for term in factors(size)[1])


def total(left: Size, right: Size, sign: int = 1) -> Size:
    """Returns `left + sign * right`."""
    (one, terms), (other, others) = factors(left), factors(right)
    if not other:
        return left
    if terms == others and (one + sign * other >= 0 or not terms):
        return _size(one + sign * other, terms)
    if not others and not _has_sum(left):
        return derived(left, sign * other)
    if not terms and sign > 0:
        return total(right, left)
    if sign < 0 and not (_has_sum(left) or _has_sum(right)) and (apart := difference(left, right)) is not None:
        return apart
    return _by_sympy(left, right, sign)


# Takes a key and what computes its answer. `gemmc.graph` puts its cache here, so that a warm start needs no sympy.
remember: Callable[[tuple[object, ...], Callable[[], Any]], Any] = lambda _, compute: compute()  # noqa: E731


@functools.lru_cache(4096)
def _by_sympy(left: Size, right: Size, sign: int) -> Size:
    atoms: dict[str, Term] = {}  # each name, and each quotient, which is left whole

    def part(size: Size, sign: int = 1) -> tuple[int, tuple[Any, ...]]:
        return sign * factors(size)[0], tuple(map(plain, factors(size)[1]))

    def plain(term: Term) -> Any:
        if isinstance(term, Sum):
            return *map(part, term.added), *(part(each, -1) for each in term.taken)
        if isinstance(term, Derived) and term.divisor == 1:
            return part(term.base), part(term.addend)
        return str(atoms.setdefault(str(term), term))

    def compute() -> Any:
        from .size_algebra import factored

        return factored(parts)

    def as_size(own: Sequence[tuple[int, tuple[str, ...]]]) -> Size:
        sides = ([_size(abs(n), map(atoms.__getitem__, names)) for n, names in own if n * side > 0] for side in (1, -1))
        added, taken = map(tuple, sides)
        varying = [each for each in added + taken if isinstance(each, Dynamic)]
        if len(varying) == 1 and varying[0] in added:
            return derived(varying[0], sum(number for number, names in own if not names))
        return Dynamic(1, (Sum(added, taken),))

    parts = part(left), part(right, sign)
    number, sums = remember(("size", parts), compute)
    return number * product(map(as_size, sums))


def derived(size: Size, addend: int, divisor: int = 1) -> Size:
    """Returns `(size + addend) // divisor`."""
    if not isinstance(size, Dynamic):
        return (size + addend) // divisor
    if not 0 < divisor <= MAX_ELEMENTS or abs(addend) > MAX_ELEMENTS:
        raise Error(f"the size ({size}{addend:+})//{divisor} needs a positive divisor, and numbers of up to 2^40")
    if addend and _has_sum(size):
        return derived(total(size, addend), 0, divisor)
    factor, (inner, *others) = size.factor, size.terms
    if (common := math.gcd(factor, divisor)) > 1:
        return derived(size // common, addend // common, divisor // common)
    if (addend, divisor) == (0, 1):
        return size
    if divisor == 1 and (common := math.gcd(factor, addend)) > 1:
        return common * derived(size // common, addend // common)
    if isinstance(inner, Derived) and not others and 1 in (factor, inner.divisor):
        return derived(factor * inner.base, factor * inner.addend + addend * inner.divisor, divisor * inner.divisor)
    if isinstance(inner, Derived) and not others and not 0 <= addend < factor:
        return derived(factor * derived(size // factor, addend // factor), addend % factor, divisor)
    return Dynamic(1, (Derived(size, addend, divisor),))


def difference(left: Size, right: Size) -> int | None:
    """Returns `left - right`, if that is the same whatever the names stand for."""
    sample = dict.fromkeys(names_in(left) + names_in(right), 1)
    found = evaluate(left, sample, int) - evaluate(right, sample, int)
    return found if derived(right, found) == left else None


def is_never_negative(size: Size) -> bool:
    """Whether it has nothing taken from it."""
    sums = (term for term in terms_in(size) if not isinstance(term, str))
    return factors(size)[0] >= 0 and not any(each.taken if isinstance(each, Sum) else each.addend < 0 for each in sums)


def at_least(size: Size, least: int) -> tuple[Size, int]:
    """Restates the condition `size >= least` for a name or a product."""
    match factors(size):
        case factor, (Derived() as term,):
            return at_least(term.base, -(-least // factor) * term.divisor - term.addend)
        case factor, terms if terms:
            return _size(1, terms), -(-least // factor)
    return size, least


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    def replaced(term: Term) -> Size:
        if isinstance(term, str):
            return values.get(term, Dynamic(1, (term,)))
        if isinstance(term, Sum):
            added, taken = (sum(substitute(part, values) for part in parts) for parts in (term.added, term.taken))
            return added - taken
        return derived(substitute(term.base, values), term.addend, term.divisor)

    factor, terms = factors(size)
    return factor * product(map(replaced, terms))


def evaluate(size: Size, values: Mapping[str, Number], number: Callable[[int], Number]) -> Number:
    """Computes a size in any kind of number that has `*`, `+`, `-` and `//`. No step goes below 0."""
    factor, terms = factors(size)
    result: Any = number(factor)
    for term in terms:
        if isinstance(term, str):
            result = result * values[term]
            continue
        if isinstance(term, Sum):
            zero: Any = number(0)
            added: Any = [evaluate(part, values, number) for part in term.added]
            taken: Any = [evaluate(part, values, number) for part in term.taken]
            result = result * (sum(added, zero) - sum(taken, zero))
            continue
        base: Any = evaluate(term.base, values, number)
        moved = base - number(-term.addend) if term.addend < 0 else base + number(term.addend)
        result = result * (moved // number(term.divisor))
    return result


def spell(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@functools.lru_cache(4096)
def check_shape(shape: Shape) -> None:
    """Refuses a shape that is past the limits."""
    if len(shape) > MAX_RANK:
        raise Error(f"a tensor of rank {len(shape)} is past the limit of {MAX_RANK} dimensions")
    known = [factors(size)[0] for size in shape]
    if min(known, default=1) < 1:
        raise Error(f"the sizes in {spell(shape)} must be positive; make a size that may be 0 dynamic")
    known = [max(evaluate(size, dict.fromkeys(names_in(size), 1), int), 1) for size in shape]
    if max(known, default=1) > MAX_DIMENSION or math.prod(known) > MAX_ELEMENTS:
        raise Error(f"the shape {spell(shape)} is past the limits: {MAX_DIMENSION} a dimension, 2^40 elements in all")


def sources(shapes: Iterable[Shape]) -> dict[str, tuple[int, int, int]]:
    """Finds where a call reads each name from: the position of a shape, an axis, and the factor to divide by."""
    shapes = list(shapes)
    found: dict[str, tuple[int, int, int]] = {}
    for position, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            match factors(size):
                case factor, (str(name),):
                    found.setdefault(name, (position, axis, factor))
    for name in (name for shape in shapes for size in shape for name in names_in(size)):
        if name not in found:
            fault = f"the size {name} appears only in a product or a sum, so a call cannot tell it"
            raise Error(f"{fault}; give it an axis of its own")
    return found
