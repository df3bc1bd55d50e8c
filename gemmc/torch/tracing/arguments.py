"""A call's arguments, as a structure and the tensors and ints in it; and what a trace does to them and returns."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn, strided

from ..calls import PLAIN, Untraceable
from .sizes import TracedSize
from .survey import PLAIN_DATA

_MOST_PARTS = 100_000
_LITERALS = frozenset(PLAIN_DATA) - {int}
_STATE = type, FunctionType, BuiltinFunctionType, MethodType, nn.Module  # what is known by its identity
_HEAP_TYPE = 1 << 9


class Arguments:
    """It is made for each call, so it takes as few steps as it can."""

    def __init__(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.ints: list[tuple[Any, Any]] = []  # each one's holder and key
        self.holders: list[Any] = []  # the lists, dicts and objects
        self.roots: list[Any] = []  # classes, functions and modules
        self._parts: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._add_all(args, enumerate(args))
        self._add_all(kwargs, kwargs.items())
        self.structure = tuple(self._parts)

    def _add_all(self, holder: Any, items: Any) -> None:
        parts, numbers = self._parts, self._numbers
        for key, part in items:
            if (kind := type(part)) in _LITERALS:
                parts += key, kind, part
            elif kind is int:
                parts += (key, part) if holder is None else (key, int)
                self.ints += [] if holder is None else [(holder, key)]
            elif (number := numbers.get(id(part))) is not None:
                parts += key, "the same as", number
            elif kind in PLAIN:
                if not part.is_cpu or part.layout is not strided or part.is_nested or part.is_neg() or part.is_conj():
                    raise Untraceable("an argument is not a plain tensor on the CPU")
                numbers[id(part)] = len(numbers)
                parts += key, part.dtype, part.ndim if part.numel() else part.shape
                self.tensors.append(part)
            else:
                parts += key, kind
                self._add(part, kind)
        parts.append(None)

    def _add(self, part: Any, kind: type) -> None:
        if len(self._parts) > _MOST_PARTS:
            raise Untraceable(f"its arguments have more than {_MOST_PARTS} parts")
        if issubclass(kind, tuple):
            return self._add_all(None, enumerate(part))
        if issubclass(kind, _STATE):
            self._parts.append(part)
            return self.roots.append(part)
        if not is_rebuildable(kind):
            raise Untraceable(f"an argument is a {kind.__name__}")
        self._numbers[id(part)] = len(self._numbers)
        self.holders.append(part)
        if issubclass(kind, list | dict):
            if issubclass(kind, dict) and not all(type(key) in PLAIN_DATA for key in part):
                raise Untraceable("an argument has keys that are not plain data")
            self._add_all(part, enumerate(part) if issubclass(kind, list) else part.items())
        if kind not in (list, dict, OrderedDict):
            self._add_all(table := vars(part), table.items())
        return None


def is_rebuildable(kind: type) -> bool:
    """Whether an object of that class is no more than its items and attributes."""
    if (known := _rebuildable.get(kind)) is None:
        bases = [each for each in kind.__mro__ if each not in (object, list, dict, OrderedDict)]
        is_python = all(
            each.__flags__ & _HEAP_TYPE and not vars(each).get("__slots__") and "__new__" not in vars(each)
            for each in bases
        )
        known = _rebuildable[kind] = is_python and (not bases or bool(kind.__dictoffset__)) and kind is not object
    return known


_rebuildable: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def tables_of(holder: Any) -> list[Any]:
    """Returns the containers that make up an object: itself if it is one, and its attributes."""
    return [holder] * isinstance(holder, list | dict) + (
        [] if type(holder) in (list, dict, OrderedDict) else [vars(holder)]
    )


class Result(NamedTuple):
    """Something that a trace returns or stores, and that is made anew for each call."""

    how: str  # "output", "holder", "state", "tuple" or "literal"
    what: Any


class Change(NamedTuple):
    holder: int
    table: int  # of its `tables_of`
    key: Any  # None for all of a list
    value: Result | None  # None to delete it


class Script(NamedTuple):
    """The objects that a call makes, what it stores in those and in its arguments, and what it returns."""

    new: list[type]
    changes: list[Change]
    result: Result

    def play(self, holders: list[Any], outputs: Sequence[Any], state: Any) -> Any:
        holders = holders + [_base_of(kind).__new__(kind) for kind in self.new]

        def made(result: Result) -> Any:
            how, what = result
            if how == "tuple":
                parts = list(map(made, what[1]))
                return what[0](parts) if what[0].__module__.startswith("torch") else tuple.__new__(what[0], parts)
            return (
                outputs[what]
                if how == "output"
                else what
                if how == "literal"
                else holders[what]
                if how == "holder"
                else state[what]
            )

        for number, position, key, value in self.changes:
            holder = holders[number]
            table = vars(holder) if position or not isinstance(holder, (list, dict)) else holder
            if type(table) is dict and value and value.how == "output":  # as most are
                table[key] = outputs[value.what]
            elif isinstance(table, list):
                table[:] = made(value)  # type: ignore[arg-type]
            elif value is None:
                _base_of(type(table)).__delitem__(table, key)
            else:
                _base_of(type(table)).__setitem__(table, key, made(value))
        return made(self.result)


class ScriptWriter:
    def __init__(self, holders: Sequence[Any], state_numbers: dict[int, int], output_for: Callable[[Any], int]) -> None:
        self._numbers, self._kept = {id(each): at for at, each in enumerate(holders)}, list(holders)
        self._state_numbers, self._output_for = state_numbers, output_for
        self.new, self.changes, self.state = list[type](), list[Change](), list[Any]()

    def note_changes(self, holder: Any, before: Sequence[Any] = ()) -> None:
        """Notes how an object differs from copies of its tables, or from an empty one."""
        number = self._numbers[id(holder)]
        for position, table in enumerate(tables_of(holder)):
            old = before[position] if before else [] if isinstance(table, list) else {}
            if isinstance(table, list):
                if len(table) != len(old) or any(a is not b for a, b in zip(table, old, strict=True)):
                    self.changes.append(Change(number, position, None, self.result_for(tuple(table))))
                continue
            self.changes += [Change(number, position, key, None) for key in old if key not in table]
            for key, value in _base_of(type(table)).items(table):
                if type(key) not in PLAIN_DATA:
                    raise Untraceable(f"it makes a dict whose keys are {type(key).__name__}")
                if key not in old or old[key] is not value:
                    self.changes.append(Change(number, position, key, self.result_for(value)))

    def result_for(self, thing: Any) -> Result:
        if (kind := type(thing)) in PLAIN_DATA:
            return Result("literal", thing)
        if kind is TracedSize or issubclass(kind, Tensor):
            return Result("output", self._output_for(thing))
        if issubclass(kind, tuple):
            return Result("tuple", (kind, [self.result_for(each) for each in thing]))
        if id(thing) in self._numbers:
            return Result("holder", self._numbers[id(thing)])
        if id(thing) in self._state_numbers:
            self.state.append(thing)
            return Result("state", len(self.state) - 1)
        if kind is type or issubclass(kind, type):
            return Result("literal", thing)
        if not is_rebuildable(kind) or issubclass(kind, _STATE):
            raise Untraceable(f"it makes a {kind.__name__}")
        self._numbers[id(thing)] = number = len(self._kept)
        self._kept.append(thing)
        self.new.append(kind)
        self.note_changes(thing)
        return Result("holder", number)


def _base_of(kind: type) -> Any:
    return (
        OrderedDict
        if issubclass(kind, OrderedDict)
        else dict
        if issubclass(kind, dict)
        else list
        if issubclass(kind, list)
        else object
    )
