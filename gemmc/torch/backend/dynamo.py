"""What the backend asks of Dynamo beyond a graph. None of it is public in PyTorch."""

import functools
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder

untraced_recurrent_modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id, met with gradients on


def trace_recurrent_modules() -> None:
    """Makes Dynamo trace recurrent modules for this backend, when gradients are off.

    Its one switch, `allow_rnn`, is for all backends, and is hashed and saved with its config. So it is turned on only
    round the one call that reads it, and only in the thread that traces for gemmc.
    """
    wrap_module, allow = VariableBuilder.wrap_module, torch._dynamo.config._make_closure_patcher(allow_rnn=True)

    @functools.wraps(wrap_module)
    def wrap(builder: Any, value: nn.Module) -> Any:
        if not isinstance(value, nn.RNNBase) or torch._dynamo.config.allow_rnn or not _is_for_gemmc(builder.tx):
            return wrap_module(builder, value)
        if torch.is_grad_enabled():
            untraced_recurrent_modules[id(value)] = value
            return wrap_module(builder, value)
        restore = allow()
        try:
            return wrap_module(builder, value)
        finally:
            restore()

    VariableBuilder.wrap_module = wrap


def _is_for_gemmc(tracer: Any) -> bool:
    backend = innermost_backend(tracer.output.compiler_fn)
    return getattr(getattr(backend, "compiler_fn", backend), "__module__", None) == __package__


def may_have_tangents() -> bool:
    """Whether the graph is called in forward-mode differentiation. Dynamo will trace again when that changes."""
    if (tracer := _tracer()) is None:
        return torch.autograd.forward_ad._current_level >= 0
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return tracer.output.dual_level >= 0


def traced_modules() -> list[nn.Module]:
    """Returns the modules that the frame being traced names, such as `self`."""
    variables = tracer.f_locals if (tracer := _tracer()) else {}
    first = arguments[:1] if type(arguments := variables.get("args")) is tuple else ()  # `self`, in a decorator
    return [each for each in (*variables.values(), *first) if isinstance(each, nn.Module)]


def traced_function() -> str:
    """Returns a name for the function being traced, such as "forward (model.py:12)"."""
    if (tracer := _tracer()) is None:
        return "a graph module"
    code = tracer.f_code
    if "<locals>" in code.co_qualname and "args" in tracer.f_locals and (modules := traced_modules()):
        return type(modules[0]).__name__  # which says more than the name of a wrapper
    return f"{code.co_qualname} ({Path(code.co_filename).name}:{code.co_firstlineno})"


def _tracer() -> Any:
    """Returns Dynamo's tracer, or None if something other than Dynamo has called the backend."""
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:
        return None
