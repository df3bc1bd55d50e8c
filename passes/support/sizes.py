"""Sizes of tensors: whole numbers, or products of names such as `12*B*S`.

Views only ever multiply and divide sizes, so products are all the algebra that shapes need.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from .errors import Error
from .limits import MAX_DIMENSION, MAX_ELEMENTS, MAX_RANK


@dataclass(frozen=True, eq=False)
class Dynamic:
    """`factor` times the sizes called `names`. It equals its own spelling: `Dynamic(1, ("M",)) == "M"`."""

    factor: int
    names: tuple[str, ...]

    def __mul__(self, other: Size) -> Size:
        factor, names = factors(other)
        return _size(self.factor * factor, self.names + names)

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
        return "*".join(self.names if self.factor == 1 else (str(self.factor), *self.names))


Size: TypeAlias = int | Dynamic
Shape: TypeAlias = tuple[Size, ...]


def _size(factor: int, names: Iterable[str]) -> Size:
    ordered = tuple(sorted(names))
    return Dynamic(factor, ordered) if ordered and factor else factor


def factors(size: Size) -> tuple[int, tuple[str, ...]]:
    return (size.factor, size.names) if isinstance(size, Dynamic) else (operator.index(size), ())


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor`, or None unless that is whole whatever the names stand for."""
    (top, top_names), (bottom, bottom_names) = factors(dividend), factors(divisor)
    if bottom == 0 or top % bottom or Counter(bottom_names) - Counter(top_names):
        return None
    return _size(top // bottom, (Counter(top_names) - Counter(bottom_names)).elements())


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    factor, names = factors(size)
    return factor * product(values.get(name, Dynamic(1, (name,))) for name in names)


def parse_size(text: str) -> Size:
    """Reads `M` or `12*B*S`."""
    terms = [term.strip() for term in text.split("*")]
    numbers = [term for term in terms if term.isdecimal() and len(term) < 20]
    names = [term for term in terms if term.isidentifier()]
    if len(numbers) + len(names) != len(terms) or len(terms) > MAX_RANK:
        raise Error(f"{text!r:.60} is not a size: use a name such as 'M', or a product such as '4*B*S'")
    return _size(math.prod(map(int, numbers)), names)


def spell(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def check_shape(shape: Shape) -> None:
    """Refuses a shape that is past the limits."""
    if len(shape) > MAX_RANK:
        raise Error(f"a tensor of rank {len(shape)} is past the limit of {MAX_RANK} dimensions")
    known = [factors(size)[0] for size in shape]
    if min(known, default=1) < 1:
        raise Error(f"the sizes in {spell(shape)} must be positive; make a size that may be 0 dynamic")
    if max(known, default=1) > MAX_DIMENSION or math.prod(known) > MAX_ELEMENTS:
        raise Error(f"the shape {spell(shape)} is past the limits: {MAX_DIMENSION} a dimension, 2^40 elements in all")


def sources(shapes: Iterable[Shape]) -> dict[str, tuple[int, int, int]]:
    """Where a call reads each name from: the position of a shape, an axis, and the factor to divide by."""
    shapes = list(shapes)
    found: dict[str, tuple[int, int, int]] = {}
    for position, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if isinstance(size, Dynamic) and len(size.names) == 1:
                found.setdefault(size.names[0], (position, axis, size.factor))
    for name in (name for shape in shapes for size in shape for name in factors(size)[1]):
        if name not in found:
            raise Error(
                f"the size {name} appears only in a product, so a call cannot tell it; give it an axis of its own"
            )
    return found
