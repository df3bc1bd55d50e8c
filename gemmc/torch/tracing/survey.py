"""Finds all the Python state that some code can have read: attributes, containers, classes, globals and closures.

It starts from a module, and follows those attributes that the code names and the globals of those functions that ran.
What it finds gives a fingerprint, by which another process or another module knows that a trace fits it, and a `Watch`.
"""

import dataclasses
import enum
import functools
import gc
import hashlib
import logging
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from importlib.util import resolve_name
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..calls import Untraceable
from ..converted import Converted
from ..keys import is_key
from ..parameter import PackedWeight
from .bytecode import codes_in, key_of, reads_of
from .seals import Sealer
from .watch import Watch

PLAIN_DATA = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)

_MOST_OBJECTS = 2_000_000
_ALWAYS_READ = "forward", "_parameters", "_buffers", "_modules", "_key", "_scheme", "_conv_forward", "__wrapped__"
_CHANGE_UNSEEN = np.ndarray, deque, bytearray, memoryview, Iterator, threading.local, Sealer
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
}
_HEAP_TYPE = 1 << 9
_CACHED_FUNCTION = type(functools.lru_cache(len))


class Survey:
    def __init__(self, roots: Iterable[Any], names: Iterable[str] = (), ran: Iterable[tuple[str, int]] = ()) -> None:
        """Surveys for the attributes of those names, and for code that ran. Given none, it waits for `extend`."""
        self.names, self.ran = {*_ALWAYS_READ, *names}, set(ran)
        self._is_open = not self.ran  # to more names
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # of the objects, by their ids
        self.watch, self.codes = Watch(), set[Any]()  # the code of the functions that it has found
        self.containers: list[tuple[Any, Any]] = []  # each with a copy of what it held when it was found
        self.cached_functions: list[tuple[Any, int]] = []  # each with its misses so far
        self._notes: list[Any] = []
        self._pending: deque[Callable[[], None]] = deque()
        self._by_name = defaultdict[str, list[Callable[[], None]]](list)
        self._by_code = defaultdict[tuple[str, int], list[Callable[[], None]]](list)
        self._modules, self._read = set[int](), set[tuple[int, str]]()  # the globals that it has copied, and read
        self._root = id((roots := list(roots))[0])
        for root in (*roots, Tensor):
            self._reach(root)
        self._work()

    def extend(self, names: Iterable[str], code: tuple[str, int] | None = None) -> None:
        self._add_names(names)
        if code and code not in self.ran:
            self.ran.add(code)
            self._pending += self._by_code.pop(code, ())
        self._work()

    def close(self) -> None:
        """Drops the work that waits for more names, since its cycles would keep the module's weights alive."""
        self._by_name.clear()
        self._by_code.clear()

    def fingerprint(self) -> bytes:
        return hashlib.sha256(repr(self._notes).encode(errors="surrogatepass")).digest()

    def _work(self) -> None:
        while self._pending:
            self._pending.popleft()()

    def _reach(self, thing: Any, key: Any = None) -> None:
        """Notes what lies under a key, and has it looked into unless that has been done."""
        if type(thing) in PLAIN_DATA:
            self._notes += key, thing
            return
        if type(thing) in (dict, OrderedDict) and not thing:  # as most of a module's are
            self.watch.size(thing)
            self.containers.append((thing, {}))
            self._notes += key, ()
            return
        if (number := self.numbers.get(id(thing))) is None:
            if (number := len(self.objects)) > _MOST_OBJECTS:
                raise Untraceable(f"it can reach more than {_MOST_OBJECTS} objects")
            self.numbers[id(thing)] = number
            self.objects.append(thing)
            self._pending.append(functools.partial(self._look_into, thing))
        self._notes += key, [number]

    def _look_into(self, thing: Any) -> None:
        kind = type(thing)
        self._notes.append(kind.__qualname__)
        if kind is FunctionType:
            self._function(thing)
        elif issubclass(kind, type):
            self._class(thing)
        elif issubclass(kind, ModuleType):  # one that is not read at once
            self._notes.append(thing.__name__)
            self._attributes(vars(thing), is_sized=False)
        elif kind in _WRAPPERS:
            for name in _WRAPPERS[kind]:
                self._reach(getattr(thing, name), name)
        elif kind is dataclasses.Field:  # which never changes
            self._notes.append(thing.name)
        elif issubclass(kind, Tensor):
            self._tensor(thing)
        elif kind is ContextVar:
            self._reach(self.watch.variable(thing))
        elif issubclass(kind, _CHANGE_UNSEEN):
            raise Untraceable(f"it may read a {kind.__name__}, whose changes gemmc cannot see")
        elif issubclass(kind, enum.Enum | np.generic):
            self._notes.append(repr(thing))
        elif not issubclass(kind, logging.Logger) and not kind.__module__.startswith(
            ("gemmc.torch.tracing", "torch._ops")
        ):
            self._contents(thing)
            self._instance(thing)
        else:
            self._notes.append(
                str(thing) if kind.__module__ == "torch._ops" and not isinstance(thing, ModuleType) else ""
            )

    def _contents(self, thing: Any) -> None:
        if isinstance(thing, dict):
            self.watch.size(thing)
            self.containers.append((thing, dict(dict.items(thing))))
            for key in list(thing if type(thing).__iter__ is OrderedDict.__iter__ else dict.keys(thing)):
                self._reach(key)
                self._reach(self.watch.entry(thing, key))
        elif isinstance(thing, list):
            self.watch.items(thing)
            self.containers.append((thing, list(thing)))
            for each in thing:
                self._reach(each)
        elif isinstance(thing, tuple | set | frozenset):
            if isinstance(thing, set):
                self.watch.members(thing)
                self.containers.append((thing, set(thing)))
            for each in thing if isinstance(thing, tuple) else sorted(thing, key=repr):
                self._reach(each)

    def _instance(self, thing: Any) -> None:
        kind = type(thing)
        if callable(thing) and (not kind.__flags__ & _HEAP_TYPE or kind.__name__.startswith("cython")):
            self._builtin(thing)
        if kind.__flags__ & _HEAP_TYPE:
            self._reach(kind, "class")
            if id(thing) != self._root:  # which the watch must not keep alive
                self.watch.class_of(thing)
        for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType and hasattr(thing, name):
                    self._reach(self.watch.attribute(thing, name), name)
        if kind is _CACHED_FUNCTION:
            self.cached_functions.append((thing, thing.cache_info().misses))
        if kind.__dictoffset__ and kind is not OrderedDict and type(table := _dict_of(thing)) is dict:
            if isinstance(thing, Converted):  # whose own code is not followed
                self._add_names((*(name for name in table if not name.startswith("_")), *thing._also_reads))
            self._attributes(table)

    def _tensor(self, tensor: Tensor) -> None:
        if is_key(tensor):
            return
        self.watch.class_of(tensor)
        if type(tensor) is PackedWeight:  # whose form is its matrix's, which a trace follows by itself
            self._notes.append((tensor.dtype, tensor.shape))
            self._reach(self.watch.entry(_dict_of(tensor), "key"))
        elif not tensor.is_nested and not nn.parameter.is_lazy(tensor):
            self._notes.append((tensor.dtype, tensor.device, tensor.layout, tensor.shape, tensor.is_neg()))
            self.watch.form(tensor)
            if vars(tensor):
                self._attributes(vars(tensor))

    def _add_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                self._pending += self._by_name.pop(name, ())

    def _builtin(self, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        self._notes.append(
            getattr(function, "__qualname__", None)
            or (repr(function) if type(function).__module__ == "operator" else getattr(function, "__name__", ""))
        )
        if "numpy.random" in f"{type(owner).__module__} {getattr(function, '__module__', '')}":
            raise Untraceable("it may draw NumPy's random numbers")
        if type(function) is BuiltinFunctionType and isinstance(owner, dict | list | set):
            self._reach(owner)

    def _attributes(self, table: dict[str, Any], is_sized: bool = True, owner: type | None = None) -> None:
        if is_sized:
            self.watch.size(table)  # which sees to an attribute that was asked for and missing
        self.containers.append((owner or table, dict(table)))
        for name, value in list(table.items()):
            if name in self.names or (owner and type(value) is FunctionType and name.startswith("__")):
                self._attribute(table, name)
            elif self._is_open:
                self._by_name[name].append(functools.partial(self._attribute, table, name))

    def _attribute(self, table: dict[str, Any], name: str) -> None:
        self._reach(self.watch.entry(table, name), name)

    def _class(self, kind: type) -> None:
        self._notes += kind.__module__, kind.__qualname__
        if kind.__flags__ & _HEAP_TYPE:
            [table] = gc.get_referents(vars(kind))  # the dict behind the proxy
            self._attributes(table, owner=kind)
            for base in kind.__bases__:
                self._reach(base)

    def _function(self, function: Any) -> None:
        self._notes += function.__module__, function.__qualname__
        if (key := key_of(function.__code__)) in self.ran:
            self._code_of(function)
        elif self._is_open:
            self._by_code[key].append(functools.partial(self._code_of, function))
        self._reach(vars(function).get("__wrapped__"))

    def _code_of(self, function: Any) -> None:
        code = self.watch.attribute(function, "__code__")
        self.codes.update(codes_in(code))
        self._notes.append((reads := reads_of(code)).digest)
        for name in "__defaults__", "__kwdefaults__":
            self._reach(self.watch.attribute(function, name))
        for cell in filter(_is_filled, function.__closure__ or ()):
            self.containers.append((cell, cell.cell_contents))
            self._reach(self.watch.attribute(cell, "cell_contents"))
        self._globals(function.__globals__)
        for name, *attributes in reads.globals:
            thing = self._global(function.__globals__, name)
            while attributes and isinstance(thing, ModuleType) and attributes[0] in vars(thing):
                self._globals(vars(thing))
                thing = self._global(vars(thing), attributes.pop(0))
            self._reach(None if attributes and isinstance(thing, ModuleType) else thing, name)
        for name, level in reads.imports:
            module = sys.modules.get(
                resolve_name("." * level + name, function.__globals__.get("__package__")) if level else name
            )
            for each in sorted(reads.names) if module else ():
                if not isinstance(
                    thing := self._global(vars(module), each) if each in vars(module) else None, ModuleType
                ):
                    self._reach(thing)

    def _globals(self, table: dict[str, Any]) -> None:
        if id(table) not in self._modules:
            self._modules.add(id(table))
            self.containers.append((table, dict(table)))

    def _global(self, table: dict[str, Any], name: str) -> Any:
        if (id(table), name) not in self._read:
            self._read.add((id(table), name))
            return self.watch.entry(table, name)
        return table.get(name)


def _dict_of(thing: Any) -> Any:
    return object.__getattribute__(thing, "__dict__")


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
