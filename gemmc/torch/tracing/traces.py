"""Traces one call of a module. Nothing that the code does while it is traced lasts."""

import gc
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ...passes.core.sizes import Shape, Size
from ..calls import Untraceable
from ..programs.nodes import Node
from .arguments import Arguments, tables_of
from .observer import Observer
from .recorder import PAST, Recorder
from .scripts import Script, ScriptWriter
from .sizes import TracedFacts, TracedSize
from .survey import Survey
from .undoing import undo, undo_all


@dataclass
class Trace:
    """What a module does for arguments of one structure. It holds nothing of the module's, and can be pickled."""

    nodes: list[Node]  # first, so that a pickle never goes deep
    outputs: list[Any]  # nodes and sizes
    effects: list[Node]
    writes: list[tuple[int, int]]  # an argument's position, and that of the output to copy into it
    script: Script
    facts: TracedFacts
    shapes: list[Shape]  # of the arguments
    counters: dict[int, Size]  # what is in some of those
    ints: list[Size]
    names: list[str]  # these two are what its survey takes
    ran: list[tuple[str, int]]
    fingerprint: bytes
    tensors: list[int]  # the module's own that are inputs, by their numbers in that survey
    objects: list[int]  # and the objects that the script takes


def survey_of(module: nn.Module, arguments: Arguments, names: Iterable[str] = (), ran: Iterable[Any] = ()) -> Survey:
    return Survey([module, *arguments.roots, *dict.fromkeys(map(type, arguments.holders))], names, ran)


def traced(
    module: nn.Module, args: list[Any], kwargs: dict[str, Any], varying: Collection[int]
) -> tuple[Trace, Survey]:
    """Traces a call. `varying` are the positions of those of its ints that other calls have given other values."""
    import_module("torch._dynamo")  # PyTorch would do it midway, and it patches functions that the survey watches
    while True:
        args, kwargs = list(args), dict(kwargs)
        attempt = _Attempt(module, args, kwargs, varying)
        try:
            if (found := attempt.run()) is not None:
                return found
        except Untraceable as failure:
            failure.watch = attempt.survey.watch
            raise
        varying = {*varying, *attempt.counted}


class _Attempt:
    def __init__(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any], varying: Collection[int]) -> None:
        self.module, self.args, self.kwargs, self.varying = module, args, kwargs, varying
        self.arguments, self.facts = Arguments(args, kwargs), TracedFacts()
        self.survey = survey_of(module, self.arguments)
        self.recorder = Recorder(self.facts, self.survey.numbers)
        stacks = (each for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
        self.observer = Observer(
            self.survey, {id(block) for stack in stacks for block in stack}, self.recorder.next_part
        )
        self.counted: list[int] = []  # ints that the code changes, and that so will vary
        self.outputs: dict[object, Any] = {}

    def run(self) -> tuple[Trace, Survey] | None:
        tables = [table for holder in (self.args, self.kwargs, *self.arguments.holders) for table in tables_of(holder)]
        untouched = list(map(_copy, tables))
        try:
            with self.facts.in_use():
                parts = self._declared()
                script, objects, writes = self._script()
        finally:
            self.survey.close()
            for table, before in zip(tables, untouched, strict=True):
                undo(table, before)
            changed = undo_all(self.survey.containers, set(map(id, tables)))
            is_kept = self._is_any_kept()
        if changed or is_kept:
            raise Untraceable(f"it changes {changed}" if changed else "it keeps a tensor where gemmc cannot see it")
        if self.counted:
            return None
        for code in self.observer.followed - self.survey.codes:
            raise Untraceable(f"it runs {code.co_qualname}, which gemmc cannot watch")
        names, ran = sorted(self.survey.names), sorted(self.survey.ran)
        survey = survey_of(self.module, self.arguments, names, ran)  # in the order in which any process would make it
        own = self.recorder.inputs[len(self.arguments.tensors) :]
        numbers = ([survey.numbers[id(each)] for each in things] for things in (own, objects))
        self.facts.forget_values()
        recorded = self.recorder.nodes, list(self.outputs.values()), self.recorder.effects, writes, script, self.facts
        return Trace(*recorded, *parts, names, ran, survey.fingerprint(), *numbers), survey

    def _declared(self) -> tuple[list[Shape], dict[int, Size], list[Size]]:
        """Gives the arguments' sizes names. Those of the call's own tensors come first, so that the others yield."""
        given = {id(each): f"x{at}" for at, each in enumerate(self.args)}
        given |= {
            id(each): key if key.isascii() and key.isidentifier() else f"k{at}"
            for at, (key, each) in enumerate(self.kwargs.items())
        }
        shapes, alike = dict[int, Shape](), dict[object, Shape]()
        for at, tensor in sorted(enumerate(self.arguments.tensors), key=lambda each: id(each[1]) not in given):
            stem = given.get(id(tensor)) or f"held{len(alike)}"
            # The layers of a cache are alike, and so their kernels can be.
            if (key := tuple(tensor.shape) if tensor.ndim == 4 and id(tensor) not in given else at) not in alike:
                names = [f"{stem}_{axis}" for axis in range(tensor.ndim)]
                names[2:3] = [PAST] if key != at and PAST not in self.facts.hints else names[2:3]
                sizes = zip(names, tensor.shape, strict=True)
                alike[key] = tuple(self.facts.with_hint(name, size) if tensor.numel() else size for name, size in sizes)
            shapes[at] = alike[key]
        counters = dict[int, Size]()
        for at, tensor in enumerate(self.arguments.tensors):
            if (
                not tensor.ndim
                and tensor.dtype is torch.int64
                and id(tensor) not in given
                and (count := tensor.item()) >= 0
            ):
                counters[at] = self._for_number("count", count)
            self.recorder.add_argument(tensor, shapes[at], counters.get(at))
        ints = [holder[key] for holder, key in self.arguments.ints]
        for at, (holder, key) in enumerate(self.arguments.ints):
            if at in self.varying and ints[at] >= 0:
                ints[at] = self._for_number("number", ints[at])
                holder[key] = TracedSize(ints[at])
        return [shapes[at] for at in range(len(shapes))], counters, ints

    def _for_number(self, stem: str, number: int) -> Size:
        """Returns a size for a number. Equal numbers share one, since those of a cache's layers move together."""
        earlier = [name for name in self.facts.hints if name.startswith(stem) and name.removeprefix(stem).isdigit()]
        name = next((name for name in earlier if self.facts.hints[name] == number), f"{stem}{len(earlier)}")
        return self.facts.with_hint(name, number)

    def _script(self) -> tuple[Script, list[Any], list[tuple[int, int]]]:
        holders, ints = self.arguments.holders, [holder[key] for holder, key in self.arguments.ints]
        before = [list(map(_copy, tables_of(each))) for each in holders]
        try:
            with self.recorder, self.observer.following():
                result = self.module.forward(*self.args, **self.kwargs)
        except Exception as error:
            raise Untraceable(f"it raises {type(error).__name__} when it is traced: {error!s:.200}") from None
        if failure := self.recorder.failure or self.observer.failure:
            raise failure
        for at, (holder, key) in enumerate(self.arguments.ints):
            if (
                isinstance(holder, dict)
                and at not in self.varying
                and ints[at] >= 0
                and holder.get(key) is not ints[at]
            ):
                self.counted.append(at)
        writer = ScriptWriter(holders, self.survey.numbers, self._output_for)
        for holder, tables in zip(holders, before, strict=True):
            writer.note_changes(holder, tables)
        returned, writes = writer.result_for(result), []
        for argument, cell in self.recorder.written.items():
            if cell.node.name != "write_cache":
                number = self.recorder.number_in(cell.node)
                writes.append((argument.args[0], self._output(cell.node if number is None else number)))
        return Script(writer.new, writer.replaced, writer.changes, returned), writer.state, writes

    def _output_for(self, thing: Tensor | TracedSize) -> int:
        return self._output(thing.size if type(thing) is TracedSize else self.recorder.node_of(thing))

    def _output(self, output: Node | Size) -> int:
        self.outputs.setdefault(output, output)
        return list(self.outputs).index(output)

    def _is_any_kept(self) -> bool:
        """Whether a cached function has kept a tensor that has no data. If so it is made to forget."""
        made = self.recorder.release()
        filled = [
            function
            for function, misses in self.survey.cached_functions
            if function.cache_info().misses != misses
            or getattr(function.__wrapped__, "__code__", None) in self.observer.followed
        ]
        if filled and any(each() is not None for each in made):
            gc.collect()
            if any(each() is not None for each in made):
                for function in filled:
                    function.cache_clear()
                return True
        return False


def _copy(table: Any) -> Any:
    return list(table) if isinstance(table, list) else dict(dict.items(table))
