"""What a traced call does to its arguments and returns, as a script that each later call plays."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..calls import Untraceable
from .arguments import STATE, is_rebuildable, tables_of
from .sizes import TracedSize
from .survey import PLAIN_DATA


class Result(NamedTuple):
    """Something that a trace returns or stores, and that is made anew for each call."""

    how: str  # "output", "holder", "state", "tuple" or "literal"
    what: Any

    def made(self, holders: list[Any], outputs: Sequence[Any], state: Sequence[Any]) -> Any:
        how, what = self
        if how == "tuple":
            kind, parts = what[0], [each.made(holders, outputs, state) for each in what[1]]
            return kind(parts) if kind.__module__.startswith("torch") else tuple.__new__(kind, parts)
        return (
            what if how == "literal" else (outputs if how == "output" else holders if how == "holder" else state)[what]
        )

    def outputs(self) -> list[int]:
        if self.how == "tuple":
            return [output for each in self.what[1] for output in each.outputs()]
        return [self.what] * (self.how == "output")


class Change(NamedTuple):
    holder: int
    table: int  # of its `tables_of`
    key: Any  # None for all of a list
    value: Result | None  # None to delete it


class Script(NamedTuple):
    """The objects that a call makes, what it stores in those and in its arguments, and what it returns."""

    new: list[type]
    replaced: list[tuple[int, str, int]]  # as a cache's tensors are: a holder, its attribute, and the output for that
    changes: list[Change]
    result: Result

    def only_stores(self, outputs: Collection[int], holders: range) -> bool:
        """Whether it does no more with those outputs, or to those holders, than store each of the one in the other."""
        results = self.result, *(each.value for each in self.changes if each.value)
        return (
            [number in holders for number, *_ in self.replaced] == [output in outputs for *_, output in self.replaced]
            and not any(each.holder in holders for each in self.changes)
            and not any(output in outputs for each in results for output in each.outputs())
        )

    def play(self, holders: list[Any], outputs: Sequence[Any], state: Any) -> Any:
        holders = holders + [_base_of(kind).__new__(kind) for kind in self.new]
        for number, name, output in self.replaced:
            holders[number].__dict__[name] = outputs[output]
        for number, position, key, value in self.changes:
            holder, made = holders[number], value and value.made(holders, outputs, state)
            table = vars(holder) if position or not isinstance(holder, (list, dict)) else holder
            if isinstance(table, list):
                table[:] = made  # type: ignore[assignment]
            elif value is None:
                _base_of(type(table)).__delitem__(table, key)
            else:
                _base_of(type(table)).__setitem__(table, key, made)
        return self.result.made(holders, outputs, state)


class ScriptWriter:
    def __init__(self, holders: Sequence[Any], state_numbers: dict[int, int], output_for: Callable[[Any], int]) -> None:
        self._numbers, self._kept = {id(each): at for at, each in enumerate(holders)}, list(holders)
        self._state_numbers, self._output_for = state_numbers, output_for
        self.replaced: list[tuple[int, str, int]] = []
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
                if key in old and old[key] is value:
                    continue
                if key in old and table is not holder and issubclass(type(value), Tensor):
                    self.replaced.append((number, key, self._output_for(value)))
                else:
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
        if not is_rebuildable(kind) or issubclass(kind, STATE):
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
