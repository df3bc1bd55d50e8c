"""Lets Dynamo trace a model in which two modules share a packed weight, whatever the backend.

Dynamo takes a packed weight for a plain object, and would fail to mark it as an input of the second module.
"""

from ..process.imports import after_import
from .parameter import PackedWeight


def _skip_packed_weights() -> None:
    from torch._dynamo.variables.builder import VariableBuilder

    mark = VariableBuilder.mark_static_input
    VariableBuilder.mark_static_input = lambda self, value, guard: (
        isinstance(value, PackedWeight) or mark(self, value, guard)
    )


after_import("torch._dynamo.variables.builder", _skip_packed_weights)
