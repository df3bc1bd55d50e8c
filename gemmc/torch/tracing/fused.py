"""The call of a fused module. It runs a trace if one stands for the module's code, and otherwise that code.

The module's children are fused too, so that as much as can be is one call.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame

from ...passes.core.errors import Error, InternalError
from ...process.haste import in_haste
from ..calls import Untraceable, is_intercepted
from .arguments import Arguments
from .bindings import Binding, Fit
from .calling import Mismatch
from .library import keep, stored_traces
from .survey import Survey
from .traces import Trace, survey_of, traced
from .watch import Watch

_MOST_TRACES = 100  # and structures of arguments, for one module
_MOST_FAILURES = 3  # in a row, for one structure
_MARK = "_gemmc_fused"
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
# Transformers leaves these after `output_hidden_states`. They only fill a list that its own call returns.
_TRACED_HOOKS = "transformers.utils.output_capturing"
_NOT_RUN = object()


@dataclass
class _Variants:
    """What is known for one structure of the arguments."""

    traces: list[tuple[Trace, Fit]] | None = None
    bindings: list[tuple[Fit, Binding]] = field(default_factory=list)
    varying: set[int] = field(default_factory=set)
    failures: int = 0
    failure: str = ""
    watch: Any = None  # over the state in which it last failed
    shapes: list[torch.Size] = field(default_factory=list)  # of that call

    def note_failure(self, fault: BaseException, watch: Watch, arguments: Arguments) -> None:
        self.failures += 1
        self.failure, self.watch, self.shapes = str(fault), watch, [each.shape for each in arguments.tensors]

    def would_fail(self, arguments: Arguments) -> bool:
        is_same_call = self.watch and self.shapes == [each.shape for each in arguments.tensors]
        return self.failures >= _MOST_FAILURES or bool(is_same_call and not self.watch.has_changed())


class Fused:
    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module, functools.partial(_forget, weakref.ref(self)))
        self._variants: dict[object, _Variants] = {}
        self._traces, self._hooks = 0, dict[Any, Any]()
        self.outcome: Binding | str | None = None  # of the last call that could be traced: what ran, or why not

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if eval_frame.get_eval_frame_callback() or is_intercepted() or any(map(_global_hooks.get, _GLOBAL_HOOKS)):
            return module._call_impl(*args, **kwargs)
        if module._forward_hooks or module._forward_pre_hooks:
            return nn.Module._call_impl(_Hooked(module, self._forward), *args, **kwargs)
        return self._forward(*args, **kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        try:
            result = self._by_trace(module, list(args), kwargs)
        except (Untraceable, Error) as error:
            if isinstance(error, InternalError):
                warnings.warn(f"gemmc does not fuse {type(module).__name__}: {error}", stacklevel=1)
            result, self.outcome = _NOT_RUN, str(error)
        if result is not _NOT_RUN:
            return result
        try:
            return module.forward(*args, **kwargs)
        except Exception:  # the call was at fault, which says nothing of the next
            for variants in self._variants.values():
                variants.failures = max(variants.failures - 1, 0)
            raise

    def _by_trace(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._hooks and _has_users_hook(self._hooks):
            return _NOT_RUN
        arguments = Arguments(args, kwargs)
        key = arguments.structure, type(module), torch.get_default_dtype(), torch.is_inference_mode_enabled()
        if (variants := self._variants.get(key)) is None:
            self._require_patience()
            variants = self._variants[key] = _Variants()
        for entry in list(variants.bindings):
            if (sizes := entry[0].sizes_for(arguments)) is None:
                continue
            if entry[1].is_stale():
                variants.bindings = [each for each in variants.bindings if each is not entry]
                continue
            with suppress(Mismatch):
                return self._run(entry[1], arguments, sizes)
        if variants.would_fail(arguments):
            raise Untraceable(variants.failure)
        self._require_no_hooks(module)
        while True:
            arguments.open_seal()
            with in_haste():
                fit, binding, is_new = self._another(module, variants, arguments, args, kwargs)
            with suppress(Mismatch):
                if (sizes := fit.sizes_for(arguments)) is not None:
                    return self._run(binding, arguments, sizes)
            if is_new:
                raise Untraceable("its trace does not fit the call that it was made for")

    def _run(self, binding: Binding, arguments: Arguments, sizes: dict[str, int]) -> Any:
        result, self.outcome = binding(arguments, sizes), binding
        return result

    def _another(
        self, module: nn.Module, variants: _Variants, arguments: Arguments, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Fit, Binding, bool]:
        """Binds a known trace that fits the module's state and is not bound yet, or else a new one, and says which."""
        try:
            if variants.traces is None:
                variants.traces = [(each, Fit(each)) for each in stored_traces(module, arguments)]
            for trace, fit in variants.traces:
                if (
                    all(trace is not each.trace for _, each in variants.bindings)
                    and fit.sizes_for(arguments) is not None
                ):
                    survey = survey_of(module, arguments, trace.names, trace.ran)
                    if survey.fingerprint() == trace.fingerprint:
                        return *self._bound(variants, trace, fit, survey, arguments), False
            trace, survey = self._traced(module, variants, arguments, args, kwargs)
            variants.traces.insert(0, (trace, fit := Fit(trace)))
            return *self._bound(variants, trace, fit, survey, arguments), True
        except (Untraceable, Exception) as error:
            fault = error if isinstance(error, Untraceable | Error) else InternalError(f"internal failure: {error!r}")
            variants.note_failure(fault, getattr(error, "watch", None) or Watch(), arguments)
            raise fault from error.__cause__

    def _traced(
        self, module: nn.Module, variants: _Variants, arguments: Arguments, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Trace, Survey]:
        self._require_patience()
        ints = [holder[key] for holder, key in arguments.ints]
        for _, binding in variants.bindings:
            variants.varying.update(at for at, each in enumerate(binding.trace.ints) if each != ints[at])
        trace, survey = traced(module, args, kwargs, variants.varying)
        for pinned in (binding.trace.facts.pinned for _, binding in variants.bindings):
            if any(pinned.get(name, size) != size for name, size in trace.facts.pinned.items()):
                raise Untraceable("its Python code needs a size that varies as a plain int")
        keep(module, arguments, trace)
        return trace, survey

    def _bound(
        self, variants: _Variants, trace: Trace, fit: Fit, survey: Survey, arguments: Arguments
    ) -> tuple[Fit, Binding]:
        try:
            entry = fit, Binding(trace, survey, arguments, functools.partial(_forget_bindings, weakref.ref(self)))
        except (Untraceable, Error) as error:
            error.watch = survey.watch  # type: ignore[union-attr]
            raise
        variants.bindings, variants.failures, variants.watch = [*variants.bindings, entry], 0, None
        return entry

    def _require_patience(self) -> None:
        self._traces += 1
        if self._traces > _MOST_TRACES:
            raise Untraceable("its state or its arguments have changed too often")

    def _require_no_hooks(self, module: nn.Module) -> None:
        self._hooks = {}
        for name, inner in module.named_modules():
            for hooks in (getattr(inner, each) for each in _HOOKS if inner is not module):
                if _has_users_hook(hooks):
                    self._hooks = hooks
                    raise Untraceable(f"its {name} has a hook")


def _has_users_hook(hooks: dict[Any, Any]) -> bool:
    return any(getattr(each, "__module__", "") != _TRACED_HOOKS for each in hooks.values())


def _forget(fused: Callable[[], Fused | None], _: object) -> None:
    """Ends the cycle between a module's attributes and the watches over them, so that its weights go with it."""
    if alive := fused():
        alive._variants, alive.outcome = {}, None


def _forget_bindings(fused: Callable[[], Fused | None], _: object) -> None:
    """Drops the bindings whose weights have been replaced, and with them the packed copies."""
    if alive := fused():
        if isinstance(alive.outcome, Binding) and alive.outcome.has_lost_a_weight():
            alive.outcome = None
        for variants in list(alive._variants.values()):
            variants.bindings = [each for each in variants.bindings if not each[1].has_lost_a_weight()]


class _Hooked:
    """Stands for a module in PyTorch's own code for calling hooks, with another `forward` between them."""

    def __init__(self, module: nn.Module, forward: Any) -> None:
        self._module, self.forward = module, forward

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if name not in _HOOKS:
            return found
        return {key: lambda _, *rest, hook=hook: hook(self._module, *rest) for key, hook in found.items()}


class _Mark:
    """Makes a module's copies and pickles fused, since PyTorch leaves the call itself out of those."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, (self._module(),)


def fuse(module: nn.Module | None) -> _Mark | None:
    if module is None or not isinstance(vars(module).get("_compiled_call_impl"), Fused | None):
        return None
    vars(module).update({"_compiled_call_impl": Fused(module), _MARK: (mark := _Mark(module))})
    return mark


def unfuse(module: nn.Module) -> None:
    if fused_call_of(module):
        del vars(module)["_compiled_call_impl"]
    vars(module).pop(_MARK, None)


def fused_call_of(module: nn.Module) -> Fused | None:
    return call if isinstance(call := vars(module).get("_compiled_call_impl"), Fused) else None


def new_block(original: Any) -> Any:
    """Creates an empty block for a pickle of format 1 to fill."""
    fuse(block := object.__new__(original))
    return block


fuse.__module__, fuse.__qualname__ = "gemmc.torch", "_fuse"
new_block.__module__, new_block.__qualname__ = "gemmc.torch", "_new_block"
_global_hooks, _GLOBAL_HOOKS = vars(nn.modules.module), [f"_global{name}" for name in _HOOKS]
# Dynamo is to trace the module's own code, and not this.
_ACTIONS = eval_frame._FrameAction
eval_frame.set_code_exec_strategy(
    Fused.__call__.__code__, eval_frame._FrameExecStrategy(_ACTIONS.SKIP, _ACTIONS.DEFAULT)
)
