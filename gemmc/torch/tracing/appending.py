"""Runs a trace that does no more to a sealed argument than add rows to its tensors, without opening the seal."""

from operator import is_
from typing import Any

from ..programs.program import Appends, Program
from ..programs.segment import PITCH, Sizes
from .arguments import Arguments
from .scripts import Script
from .seals import Backlog


class Appending:
    def __init__(self, program: Program, appends: Appends, script: Script, places: list[tuple[int, str]]) -> None:
        """`places` are each sealed tensor's holder and attribute."""
        self._program, self._count, self._places = program, appends.count, places
        self.script = script._replace(replaced=[each for each in script.replaced if each[:2] not in places])

    def run(self, arguments: Arguments, own: list[Any], sizes: Sizes) -> list[Any]:
        """Returns the program's outputs. `own` are the inputs that follow the arguments."""
        seal, count = arguments.seal, self._count(sizes)
        assert seal is not None
        if not (seal.backlog and seal.backlog.rooms.have_room_for(count)):
            arguments.open_seal()
            places = [(arguments.holders[number], name) for number, name in self._places]
            seal.backlog = Backlog(arguments.sealed, places, count)
        rooms = seal.backlog.rooms
        inputs = arguments.tensors[: -len(rooms.buffers)] + rooms.buffers + own
        outputs = self._program.run(inputs, sizes | {PITCH: rooms.pitch})
        seal.backlog.add(count)
        return outputs


def appending_of(program: Program, script: Script, arguments: Arguments) -> Appending | None:
    """Returns None unless each sealed tensor is put back where it was, longer, and is used for nothing else."""
    if not arguments.seal or not (appends := program.appends):
        return None
    positions = range(len(arguments.tensors) - len(arguments.sealed.tensors), len(arguments.tensors))
    holders = range(len(arguments.holders) - len(arguments.sealed.holders), len(arguments.holders))
    stores = [(output, (number, name)) for number, name, output in script.replaced if number in holders]
    if appends.outputs.keys() != set(positions) or sorted(dict(stores)) != sorted(appends.outputs.values()):
        return None
    if len(stores) != len(positions) or not script.only_stores(appends.outputs.values(), holders):
        return None
    places = list(map(dict(stores).__getitem__, map(appends.outputs.__getitem__, positions)))
    olds = (vars(arguments.holders[number])[name] for number, name in places)
    return Appending(program, appends, script, places) if all(map(is_, olds, arguments.sealed.tensors)) else None
