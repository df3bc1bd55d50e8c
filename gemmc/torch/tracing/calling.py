"""Brings PyTorch's many spellings of an op to the table's, and gives what a program calls to repeat it."""

import operator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..calls import Untraceable

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16, "double": torch.float64}
_CASTS |= {
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "char": torch.int8,
    "byte": torch.uint8,
    "bool": torch.bool,
}
_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Mismatch(Exception):
    """The data of this call takes another branch than the trace did."""


@dataclass(frozen=True)
class Operator:
    """One of `torch.ops`, by a name that a pickle can hold."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _operator(self.name)(*args, **kwargs)


@cache
def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


@dataclass(frozen=True)
class OnCopy:
    """An op that works in place, applied to a copy."""

    function: Any

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.function(x := x.clone(), *args, **kwargs)
        return x


def expect(wanted: bool, function: Any, *operands: Tensor) -> None:
    if function(*operands) != wanted:
        raise Mismatch


def name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return ".".join(str(function).split(".")[:2]).removeprefix("aten.")
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name == "__get__" else name


def is_in_place(name: str) -> bool:
    return name == "__setitem__" or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


def name_in_table(name: str) -> str:
    name = name.replace("__i", "", 1) if name in _AUGMENTED else name
    return name.strip("_") if name.startswith("__") or name in _AUGMENTED else name.rstrip("_")


def repeatable(function: Any, name: str) -> Any:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        is_packet = isinstance(function, torch._ops.OpOverloadPacket)
        overloads = [getattr(function, each) for each in function.overloads()] if is_packet else [function]
        if all(each._schema.is_mutable for each in overloads) and not (
            str(function).startswith("aten.") and is_in_place(name)
        ):
            raise Untraceable(f"{name} writes to its arguments")
        return Operator(str(function))
    if getattr(function, "__name__", "") == "__get__":
        return operator.attrgetter(name)
    return function


def keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs.get("out") is not None:
        raise Untraceable("it gives an op its `out`")
    if (device := kwargs.get("device")) is not None and torch.device(device).type != "cpu":
        raise Untraceable(f"it makes a tensor on {device}")
    return {_KEYWORDS.get(key, key): each for key, each in kwargs.items() if key != "out"}


def cast_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.dtype, dict[str, Any]] | None:
    """If a method is a form of `to`, returns the dtype and any other options."""
    given = [*args[1:], *kwargs.values()]
    if name not in ("to", "cpu", "type_as", "type", *_CASTS) or (
        name == "type" and not any(isinstance(each, torch.dtype) for each in given)
    ):
        return None
    for each in given:
        place = each.device if isinstance(each, Tensor) else each
        if (isinstance(place, str | torch.device) and torch.device(place).type != "cpu") or type(each) is int:
            raise Untraceable(f"it moves a tensor to {place}")
    dtypes = [
        each.dtype if isinstance(each, Tensor) else each for each in given if isinstance(each, Tensor | torch.dtype)
    ]
    options = {key: kwargs[key] for key in ("copy", "memory_format") if kwargs.get(key)}
    return _CASTS.get(name) or next(iter(dtypes), args[0].dtype), options
