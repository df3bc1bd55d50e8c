"""Follows the Python code of a trace. It stops the code short of an effect that a trace would not repeat."""

import gc
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from ..calls import Untraceable
from .bytecode import key_of, reads_of
from .sizes import TracedSize
from .survey import Survey

_FOLLOWED, _LIBRARY, _TRUSTED, _MUTED = range(4)

_PURE_MODULES = {
    "builtins",
    "math",
    "cmath",
    "operator",
    "_operator",
    "_functools",
    "itertools",
    "_abc",
    "_collections",
    "sys",
}
_PURE_MODULES |= {"_warnings", "_weakref", "_contextvars", "_thread", "_sre", "_bisect", "_typing", "numpy"}
_EFFECTS = re.compile(
    r"print|open|input|exec|eval|breakpoint|exit|start_new.*|set(profile|trace)|.*seed.*|_?set_(num|default).*"
)
# What a method does to one of these is seen by the survey, or is nothing.
_PURE_OWNERS = (
    str,
    bytes,
    int,
    float,
    tuple,
    list,
    dict,
    set,
    frozenset,
    slice,
    range,
    type,
    ContextVar,
    re.Pattern,
    re.Match,
    torch.Tensor,
)
# PyTorch's own code names these, but no call's result depends on them. They are most of a model's dicts.
_BOOKKEEPING = {f"_{way}state_dict_{when}hooks" for way in ("", "load_") for when in ("", "pre_", "post_")}
_BOOKKEEPING |= {"_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called"}
_BOOKKEEPING |= {"_non_persistent_buffers_set", "_backward_hooks", "_backward_pre_hooks"}  # a trace has no gradients
_PURE_OWNER_NAMES = "mappingproxy", "lock", "RLock", "generator", "_lru_cache_wrapper", "function", "property"


class Observer:
    def __init__(self, survey: Survey, blocks: Collection[int], next_part: Callable[[], None]) -> None:
        """`next_part` is called as the code enters or leaves a module whose id is among `blocks`."""
        self._blocks, self._next_part, self._block = blocks, next_part, list[FrameType]()
        self.survey, self.followed = survey, set[CodeType]()
        self.failure: Untraceable | None = None
        self._muted: FrameType | None = None
        self._seen, self._is_collecting = set[CodeType](), False

    @contextmanager
    def following(self) -> Iterator[None]:
        theirs: Any = sys.getprofile()
        thread = threading.get_ident()

        # The collector runs other people's finalizers and callbacks, between these two.
        def first(phase: str, _: object) -> None:
            self._is_collecting |= phase == "start" and threading.get_ident() == thread

        def last(phase: str, _: object) -> None:
            self._is_collecting &= phase == "start"

        gc.callbacks.insert(0, first)
        gc.callbacks.append(last)
        sys.setprofile(self)
        try:
            yield
        finally:
            sys.setprofile(None)
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)
            theirs.enable() if hasattr(theirs, "enable") else sys.setprofile(theirs)  # cProfile's cannot be called

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._is_collecting:
            return
        if self._muted:
            self._muted = None if event == "return" and frame is self._muted else self._muted
        elif event == "call" and (role := _role_of(frame.f_code.co_filename)) != _TRUSTED:
            self._enter(frame, role)
        elif event == "return" and frame in self._block:
            self._block.clear()
            self._next_part()
        elif event == "c_call" and not _is_pure(argument) and not frame.f_code.co_filename.startswith(_OURS):
            self.failure = Untraceable(f"it calls {argument.__qualname__}")
            raise self.failure

    def _enter(self, frame: FrameType, role: int) -> None:
        code = frame.f_code
        if role == _MUTED or code.co_name == "<module>":
            self._muted = frame
            return
        given = list(map(frame.f_locals.get, code.co_varnames[: code.co_argcount]))
        if not self._block and given and id(given[0]) in self._blocks and code.co_name == "_wrapped_call_impl":
            self._block.append(frame)
            self._next_part()
        names = [each for each in given if type(each) is str]
        reads = reads_of(code)
        if reads.takes_any_attribute and role == _FOLLOWED and code is not _GETATTR:
            tables = (
                object.__getattribute__(each, "__dict__")
                for each in given
                if type(each).__dictoffset__ and not isinstance(each, type)
            )
            names += [name for table in tables for name in table if not name.startswith("_")]
        if code not in self._seen:
            self._seen.add(code)
            self.followed.update([code] * (role == _FOLLOWED and not code.co_filename.startswith(_TORCH)))
            named = reads.names - _BOOKKEEPING if code.co_filename.startswith(_TORCH) else reads.names
            self.survey.extend((*named, code.co_name, *names), key_of(code) if role == _FOLLOWED else None)
        elif names:
            self.survey.extend(names)


def _is_pure(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), function.__name__
    if owner is None or isinstance(owner, ModuleType):
        module = getattr(owner, "__name__", None) or getattr(function, "__module__", None) or "torch"
        return (
            module.partition(".")[0] in (*_PURE_MODULES, "torch")
            and "random" not in module
            and not _EFFECTS.fullmatch(name)
        )
    kind = type(owner)
    return (
        issubclass(kind, _PURE_OWNERS)
        or kind.__name__ in _PURE_OWNER_NAMES
        or kind.__module__.startswith("pybind11")
        or name.startswith("__")
    )


_OURS, _TORCH = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)
_GETATTR = torch.nn.Module.__getattr__.__code__  # which takes only the attribute that it is given
_STANDARD = sysconfig.get_path("stdlib") + os.sep


@cache
def _role_of(file: str) -> int:
    """Says whether code is the model's, or a library's that a model's state passes through, or neither."""
    if file.startswith(_TORCH):
        return _FOLLOWED if file.removeprefix(_TORCH).startswith(("nn/modules", "nn/utils")) else _TRUSTED
    if file.startswith(_OURS):
        return _MUTED if file == TracedSize.__index__.__code__.co_filename else _TRUSTED
    if not file.startswith("<frozen") and (not file.startswith(_STANDARD) or "site-packages" in file):
        return _FOLLOWED
    return _MUTED if re.search(r"logging/|warnings|importlib", file.removeprefix(_STANDARD)) else _LIBRARY
