"""Sums of a few numbers with constant factors, along both axes of a square of them."""

from collections.abc import Sequence

from .index import Index
from .lookups import is_below
from .mlir import arith, ir
from .scalars import add, constant, multiply, subtract

Factors = Sequence[Sequence[float]]  # a row for each sum
Square = Sequence[Sequence[ir.Value]]


def combined(factors: Factors, square: Square) -> list[list[ir.Value]]:
    """Emits every sum along one axis, and every sum of those along the other."""
    across = [[_sum(row, line) for row in factors] for line in square]
    return [[_sum(row, line) for line in zip(*across, strict=True)] for row in factors]


def _sum(factors: Sequence[float], terms: Sequence[ir.Value]) -> ir.Value:
    """The factors that are not zero have one magnitude, and some are positive."""
    (size, total), *others = sorted(zip(factors, terms, strict=True), key=lambda pair: -pair[0])
    for factor, term in (pair for pair in others if pair[0]):
        total = (add if factor > 0 else subtract)(total, term)
    return total if size == 1 else multiply(total, constant(total.type, size))


def picked(square: Square, down: Index, across: Index) -> ir.Value:
    def one_of(line: Sequence[ir.Value], which: Index) -> ir.Value:
        chosen = line[-1]
        for number in reversed(range(len(line) - 1)):
            chosen = arith.select(is_below(which, number + 1), line[number], chosen)
        return chosen

    return one_of([one_of(line, across) for line in square], down)
