"""Sums of sizes, by sympy. Importing that takes as long as a small compile, so only such a sum imports this file."""

from typing import Any

import sympy

from .errors import Error

_MOST_PARTS = 32  # of a sum, once it is multiplied out

Part = tuple[int, tuple[Any, ...]]  # a number times some factors: each a name, or a tuple of parts to add


def factored(parts: tuple[Part, ...]) -> tuple[int, list[tuple[Part, ...]]]:
    """Writes a sum as a number times sums of names that have no factors. With any of those, the number is positive."""
    if (whole := _expanded(parts)).is_Integer:
        return int(whole), []
    number, powers = sympy.factor_list(whole)
    found = sorted((factor for factor, power in powers for _ in range(power)), key=lambda factor: factor.is_Add)
    if number < 0:
        found[-1] = -found[-1]
    return abs(int(number)), [tuple(map(_part, each.as_ordered_terms())) for each in found]


def _expanded(parts: tuple[Part, ...]) -> Any:
    total = sympy.Integer(0)
    for number, factors in parts:
        product = sympy.Integer(number)
        for factor in factors:
            product = sympy.expand(product * (sympy.Symbol(factor) if isinstance(factor, str) else _expanded(factor)))
            if len((total + product).as_ordered_terms()) > _MOST_PARTS:
                raise Error(f"a size is past the limit of {_MOST_PARTS} parts in a sum")
        total += product
    return total


def _part(monomial: Any) -> Part:
    number, rest = monomial.as_coeff_Mul()
    powers = (each for each in rest.as_powers_dict().items() if each[0] != 1)
    return int(number), tuple(symbol.name for symbol, power in powers for _ in range(power))
