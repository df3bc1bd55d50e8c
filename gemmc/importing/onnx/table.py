"""The table of ONNX's ops. A function takes a node's inputs by position, and its attributes by keyword.

An attribute or an input that a function does not declare refuses the node, so what a later opset adds is never ignored.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import onnx

from ...arrays.conversion import Array
from ...arrays.dtypes import dtype_name
from ...graph.values import Value

MICROSOFT = "com.microsoft"

# An array stands for what no graph value can be: a tensor that is empty, or a constant of float64 or 4 bits.
Tensor = Value | Array
Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}  # by name, after the domain and a dot if it has one
TAKE_ARRAYS: set[str] = set()


def op(*names: str, takes_arrays: bool = False) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        OPS.update(dict.fromkeys(names, function))
        TAKE_ARRAYS.update(names if takes_arrays else ())
        return function

    return enter


def contrib(*names: str) -> Callable[[Function], Function]:
    """Enters ops of ONNX Runtime's own domain."""
    return op(*(f"{MICROSOFT}.{name}" for name in names))


def name_of(node: Any) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def dtype_of(number: int) -> str:
    return dtype_name(onnx.helper.tensor_dtype_to_np_dtype(number))
