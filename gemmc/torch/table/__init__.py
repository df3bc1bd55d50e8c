"""PyTorch's ops in terms of gemmc's, for traced modules and for `torch.compile` alike.

An entry has the name and the arguments that a function, its method and its ATen op share. It takes graph values for
tensors and gemmc's sizes for dynamic ints. Its result is then given the dtype that PyTorch's has. If it raises, or if
it lacks an argument that it is given, the op stays PyTorch's.
"""

from . import elementwise, layers, movement, quantized  # noqa: F401  (they fill the table)
from .entries import OPS, PRODUCTS, VIEWS

__all__ = ["OPS", "PRODUCTS", "VIEWS"]
