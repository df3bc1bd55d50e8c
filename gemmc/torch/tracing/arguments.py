"""A call's arguments, as a structure and the tensors and ints in it."""

from collections import OrderedDict
from itertools import chain
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn, strided

from ..calls import PLAIN, Untraceable
from .seals import Seal
from .survey import PLAIN_DATA

_MOST_PARTS = 100_000
_LITERALS = frozenset(PLAIN_DATA) - {int}
STATE = type, FunctionType, BuiltinFunctionType, MethodType, nn.Module  # what is known by its identity
_HEAP_TYPE = 1 << 9
_place_of, _shape_of, _dtype_of = attrgetter("is_cpu", "layout", "is_nested"), attrgetter("shape"), attrgetter("dtype")
_PLAIN_PLACE = {(True, strided, False)}


class Arguments:
    """It is made for each call, so it takes as few steps as it can, and asks all the tensors each question at once."""

    sealed: "Arguments"  # the contents of its seal, if it has one

    def __init__(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.ints: list[tuple[Any, Any]] = []  # each one's holder and key
        self.holders: list[Any] = []  # the lists, dicts and objects
        self.roots: list[Any] = []  # classes, functions and modules
        self.seal: Seal | None = None  # the last, whose contents come after all else
        parts, tensors = self._walk(args, kwargs), self.tensors
        is_dense = _PLAIN_PLACE.issuperset(map(_place_of, tensors))
        if not is_dense or any(map(Tensor.is_neg, tensors)) or any(map(Tensor.is_conj, tensors)):
            raise Untraceable("an argument is not a plain tensor on the CPU")
        shapes = list(map(_shape_of, tensors))
        self.extents = list(chain.from_iterable(shapes))  # of all the tensors
        ranks = [len(shape) if all(shape) else shape for shape in shapes] if 0 in self.extents else map(len, shapes)
        self.structure = (*parts, *map(_dtype_of, tensors), *ranks)
        if self.seal:
            self.sealed = self.seal.backlog.arguments if self.seal.backlog else Arguments([self.seal.open()], {})
            self._take_in(self.sealed)

    def open_seal(self) -> None:
        """Gives the sealed tensors all their rows, for whatever is to look at them."""
        if self.seal and self.seal.backlog:
            self.seal.open()
            self.tensors[-len(self.sealed.tensors) :] = self.sealed.tensors

    def _take_in(self, other: "Arguments") -> None:
        self.tensors += other.tensors
        self.ints += other.ints
        self.holders += other.holders
        self.roots += other.roots
        self.extents += other.extents
        self.structure += other.structure

    def _walk(self, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Finds everything in the arguments, level by level, and returns what describes it."""
        parts, numbers, records = list[Any](), dict[int, int](), set[type]()  # classes that are only their attributes
        pending: list[tuple[Any, Any]] = [(args, enumerate(args)), (kwargs, kwargs.items())]
        for holder, items in pending:
            for key, part in items:
                if (kind := type(part)) in _LITERALS:
                    parts += key, kind, part
                elif kind is int:
                    parts += (key, part) if holder is None else (key, int)
                    self.ints += [] if holder is None else [(holder, key)]
                elif (identity := id(part)) in numbers:
                    parts += key, "the same as", numbers[identity]
                elif kind in PLAIN:
                    parts += key, Tensor
                    numbers[identity] = len(numbers)
                    self.tensors.append(part)
                elif kind not in records and issubclass(kind, tuple):
                    parts += key, kind
                    pending.append((None, enumerate(part)))
                elif kind not in records and issubclass(kind, STATE):
                    parts += key, kind, part
                    self.roots.append(part)
                else:
                    parts += key, kind
                    numbers[identity] = len(numbers)
                    self.holders.append(part)
                    if kind in records:
                        pending.append((table := part.__dict__, table.items()))
                    elif kind is Seal:
                        pending += [([held := self.seal.open()], [(0, held)])] if self.seal else []
                        self.seal = part
                    else:
                        pending += _contents_of(part)
                        records |= set() if issubclass(kind, (list, dict)) else {kind}
            parts.append(None)
            if len(parts) > _MOST_PARTS:
                raise Untraceable(f"its arguments have more than {_MOST_PARTS} parts")
        return parts


def _contents_of(holder: Any) -> list[tuple[Any, Any]]:
    """Returns each of an object's tables, with its keys and values."""
    if not is_rebuildable(type(holder)):
        raise Untraceable(f"an argument is a {type(holder).__name__}")
    if isinstance(holder, dict) and not all(type(key) in PLAIN_DATA for key in holder):
        raise Untraceable("an argument has keys that are not plain data")
    return [(each, enumerate(each) if isinstance(each, list) else each.items()) for each in tables_of(holder)]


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
