"""The table itself."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...graph.values import Value
from ...passes.core.errors import Error
from ...passes.core.sizes import Dynamic, Size
from ..tensors import NAMES

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}
VIEWS: set[str] = set()  # whose results may share their first operand's memory
PRODUCTS: set[str] = set()  # which are what makes a graph worth compiling


def op(*names: str, among: set[str] | None = None) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        OPS.update(dict.fromkeys(names, function))
        if among is not None:
            among.update(names)
        return function

    return enter


def dtype_of(dtype: Any) -> str:
    if dtype not in NAMES:
        raise Error(f"gemmc has no {dtype}")
    return NAMES[dtype]


def sizes_of(*given: Any) -> list[Size]:
    """Returns sizes that came one by one, or in one sequence."""
    sizes = list(given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given)
    if not all(isinstance(each, int | Dynamic) for each in sizes):
        raise Error("it takes something other than sizes")
    return sizes


def axes_of(x: Value, dim: Any) -> tuple[int, ...]:
    """Returns the axes of a reduction. None and an empty list mean all."""
    return tuple(
        range(len(x.shape))
        if dim is None or not x.shape
        else [dim]
        if isinstance(dim, int)
        else dim or range(len(x.shape))
    )
