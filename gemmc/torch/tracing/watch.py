"""Tells whether anything that a survey looked at has changed. It runs at each call, so its loops are all in C."""

from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np
from torch import Tensor

from .versions import CLASS, DICT_VERSION, Forms, Words, dicts_have_versions, fields_of

_form_of = attrgetter("shape", "dtype", "is_cpu")


class _Table:
    """What was read from one dict."""

    __slots__ = "keys", "length", "table", "values"

    def __init__(self, table: dict[Any, Any]) -> None:
        self.table, self.keys, self.values = table, list[Any](), list[Any]()
        self.length: int | None = None

    def has_changed(self) -> bool:
        found = (dict.get(self.table, key) for key in self.keys)
        return self.length not in (None, len(self.table)) or not all(map(is_, found, self.values))


class Watch:
    def __init__(self) -> None:
        self._tables: dict[int, _Table] = {}
        # For each other way to read: what is read, by which keys, and what was found.
        self._reads: dict[Any, tuple[list[Any], list[Any], list[Any]]] = {
            how: ([], [], []) for how in (getitem, object.__getattribute__)
        }
        self._lists, self._lengths = list[list[Any]](), list[int]()
        self._sets, self._members = list[set[Any]](), list[set[Any]]()
        self._objects, self._classes = list[Any](), list[type]()
        self._tensors, self._forms = list[Tensor](), list[Any]()
        self._variables, self._contents = list[Any](), list[Any]()
        self._words: tuple[list[_Table], Words, Words] | None = None
        self._versions: bytes | None = None  # at which the dicts were last found the same
        self._fields: bytes | None = None  # and the objects
        self._words_of_forms: Forms | None = None
        self._can_follow_forms = True

    def entry(self, table: dict[Any, Any], key: Any) -> Any:
        known = self._table(table)
        known.keys.append(key)
        known.values.append(value := dict.get(table, key))
        return value

    def attribute(self, holder: Any, name: str) -> Any:
        return self._read(object.__getattribute__, holder, name)

    def size(self, table: dict[Any, Any]) -> None:
        self._table(table).length = len(table)

    def items(self, items: list[Any]) -> None:
        self._lists.append(items)
        self._lengths.append(len(items))
        for at in range(len(items)):
            self._read(getitem, items, at)

    def members(self, container: set[Any]) -> None:
        self._sets.append(container)
        self._members.append(set(container))

    def class_of(self, thing: object) -> None:
        self._objects.append(thing)
        self._classes.append(type(thing))

    def form(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)
        self._forms.append(_form_of(tensor))
        self._can_follow_forms &= Forms.can_follow(tensor)

    def variable(self, variable: Any) -> Any:
        """Reads a context variable. One that is unset and one that is empty count as the same."""
        self._variables.append(variable)
        self._contents.append(content := _content_of(variable))
        return content

    def has_changed(self) -> bool:
        """Compares everything with what was found. Nothing may be added to the watch afterwards."""
        if self._words is None:
            self._words = self._words_to_read()
        tables, of_dicts, of_objects = self._words
        versions, fields = of_dicts.read().tobytes() if dicts_have_versions() else None, of_objects.read().tobytes()
        if (versions is None or versions != self._versions) and self._has_a_table_changed(tables, versions):
            return True
        if fields != self._fields and self._has_an_object_changed():
            return True
        self._versions, self._fields = versions, fields
        if list(map(len, self._lists)) != self._lengths or self._sets != self._members or self._differs(getitem):
            return True
        return not all(map(is_, map(_content_of, self._variables), self._contents)) or self._has_a_form_changed()

    def _has_a_table_changed(self, tables: list[_Table], versions: bytes | None) -> bool:
        if versions and self._versions:
            now, before = (np.frombuffer(each, np.uint64) for each in (versions, self._versions))
            tables = [tables[at] for at in (now != before).nonzero()[0]]
        return any(map(_Table.has_changed, tables))

    def _has_a_form_changed(self) -> bool:
        if self._words_of_forms and self._words_of_forms.are_untouched():
            return False
        words = Forms(self._tensors) if self._can_follow_forms else None
        if list(map(_form_of, self._tensors)) != self._forms:
            return True
        self._words_of_forms = words
        return False

    def _words_to_read(self) -> tuple[list[_Table], Words, Words]:
        """Returns the dicts and their versions, and the objects' fields. In order of address they are read sooner."""
        tables = [self._tables[address] for address in sorted(self._tables)]
        holders, _, _ = self._reads[object.__getattribute__]
        fields = {id(each) + CLASS for each in self._objects}
        fields |= {id(each) + offset for each in holders for offset in fields_of(each)}
        return tables, Words([id(each.table) + DICT_VERSION for each in tables]), Words(sorted(fields))

    def _has_an_object_changed(self) -> bool:
        try:
            return list(map(type, self._objects)) != self._classes or self._differs(object.__getattribute__)
        except (AttributeError, ValueError):  # a slot or a cell has been emptied
            return True

    def _differs(self, how: Any) -> bool:
        holders, keys, values = self._reads[how]
        return not all(map(is_, map(how, holders, keys), values))

    def _table(self, table: dict[Any, Any]) -> _Table:
        if (known := self._tables.get(id(table))) is None:
            known = self._tables[id(table)] = _Table(table)
        return known

    def _read(self, how: Any, holder: Any, key: Any) -> Any:
        holders, keys, values = self._reads[how]
        values.append(value := how(holder, key))
        holders.append(holder)
        keys.append(key)
        return value


def _content_of(variable: Any) -> Any:
    return None if type(content := variable.get(None)) is dict and not content else content
