"""Gives graph values Python's arithmetic operators."""

from functools import partial

from ..graph.values import OPERATORS
from .elementwise import binary
from .products import matmul

OPERATORS.update({op: partial(binary, op) for op in ("add", "subtract", "multiply", "divide")}, matmul=matmul)
