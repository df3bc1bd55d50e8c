"""Sizes of tensors: whole numbers, or products such as `12*B*S` and `B*((H+1)//2)`.

Views multiply and divide sizes, and a convolution adds a number to one and divides it by another. That is all the
algebra that shapes need. Each size has one form, so two that are always equal are spelled alike.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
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
        return f"({self.base}{self.addend:+})//{self.divisor}" if self.addend else f"{self.base}//{self.divisor}"


Term: TypeAlias = str | Derived


@dataclass(frozen=True, eq=False)
class Dynamic:
    """`factor` times the `terms`. It equals its own spelling: `Dynamic(1, ("M",)) == "M"`."""

    factor: int
    terms: tuple[Term, ...]

    def __mul__(self, other: Size) -> Size:
        factor, terms = factors(other)
        return _size(self.factor * factor, self.terms + terms)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        result = quotient(self, other)
        if result is None:
            raise Error(f"the dynamic size {self} is not always a multiple of {other}")
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dynamic | str) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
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
        yield from () if isinstance(term, str) else terms_in(term.base)
        yield term


def names_in(size: Size) -> list[str]:
    return list(dict.fromkeys(term for term in terms_in(size) if isinstance(term, str)))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """Returns `dividend / divisor`, or None unless that is whole whatever the names stand for."""
    (top, top_terms), (bottom, bottom_terms) = factors(dividend), factors(divisor)
    if bottom == 0 or top % bottom or Counter(bottom_terms) - Counter(top_terms):
        return None
    return _size(top // bottom, (Counter(top_terms) - Counter(bottom_terms)).elements())


def derived(size: Size, addend: int, divisor: int = 1) -> Size:
    """Returns `(size + addend) // divisor`."""
    if not isinstance(size, Dynamic):
        return (size + addend) // divisor
    if not 0 < divisor <= MAX_ELEMENTS or abs(addend) > MAX_ELEMENTS:
        raise Error(f"the size ({size}{addend:+})//{divisor} needs a positive divisor, and numbers of up to 2^40")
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
    sample = dict.fromkeys(names_in(left * right), 1)
    found = evaluate(left, sample, int) - evaluate(right, sample, int)
    return found if derived(right, found) == left else None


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
        base: Any = evaluate(term.base, values, number)
        moved = base - number(-term.addend) if term.addend < 0 else base + number(term.addend)
        result = result * (moved // number(term.divisor))
    return result


def spell(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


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
