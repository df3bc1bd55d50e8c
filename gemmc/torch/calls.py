"""What is going on round a call, which decides how a converted layer runs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, _disable_dynamo, is_autocast_enabled, is_grad_enabled, nn, strided
from torch._C import (
    _are_functorch_transforms_active,
    _disabled_torch_function_impl,
    _get_function_stack_at,
    _get_tracing_state,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.utils._device import DeviceContext

from ..passes.core.errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])

PLAIN = Tensor, nn.Parameter


class Untraceable(BaseException):
    """The code does something that no trace can stand for. It is no `Exception`, which the code might catch."""

    watch: Any = None  # over the state in which that is so


class Traced(Tensor):
    """A tensor with no data, which gemmc's tracer answers for."""

    __torch_function__ = _disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:
        raise Untraceable(f"it reaches {op} by a way that gemmc cannot follow")


_ORDINARY = *PLAIN, Traced


def needs_pytorch(input: Any) -> bool:
    """Whether only PyTorch's own ops can serve the call: for an unusual tensor, `torch.func` or forward-mode AD."""
    if is_exporting():
        raise Error(
            "torch.export cannot hold a layer that gemmc has converted; export the original model, "
            "or store this one with torch.save or save_pretrained"
        )
    if type(input) not in _ORDINARY or input.is_nested or input.layout is not strided:
        return True
    return bool(forward_ad._current_level >= 0 or _are_functorch_transforms_active())


def is_traced() -> bool:
    """Whether `torch.compile`, autograd, `torch.jit.trace` or a mode, such as gemmc's own tracer, sees the call."""
    return bool(
        is_compiling()
        or is_grad_enabled()
        or _get_tracing_state()
        or _len_torch_dispatch_stack()
        or _has_function_mode()
    )


def is_intercepted() -> bool:
    """Whether anything but `torch.compile` traces, transforms or casts PyTorch's ops."""
    if is_grad_enabled() or _get_tracing_state() or _len_torch_dispatch_stack() or is_autocast_enabled("cpu"):
        return True
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active() or _has_function_mode()


def _has_function_mode() -> bool:
    """Whether a mode sees PyTorch's functions. One that only makes the CPU the default device does not count."""
    count = _len_torch_function_stack()
    return count > 1 or (
        count == 1 and not (type(mode := _get_function_stack_at(0)) is DeviceContext and mode.device.type == "cpu")
    )


def outside_graphs(function: Function) -> Function:
    """Keeps Dynamo from tracing a function or its callees. `torch.compiler.disable` would import Dynamo for that."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (disabled if is_compiling() or "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(Function, wrapper)
