"""Gives graph values Python's operators."""

from functools import partial

from ..graph.values import OPERATORS
from .elementwise import absolute, binary, compare, logical, power
from .indexing import index
from .products import matmul

COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"

OPERATORS.update({op: partial(binary, op) for op in ("add", "subtract", "multiply", "divide")})
OPERATORS.update({op: partial(compare, op) for op in COMPARISONS})
OPERATORS.update({op: partial(logical, op) for op in ("logical_and", "logical_or", "logical_not")})
OPERATORS.update(matmul=matmul, power=power, abs=absolute, index=index)
