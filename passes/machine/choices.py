"""What was chosen for a GEMM, as plain data. Whatever the autotuner leaves as None is left to the rules.

module attributes {gemmc.tuned = {"0" = {instruction = "vfmadd231ps.512", tile = [8, 48], classes = [
    {rows = 1, threads = [1, 1, 2]}, {rows = 2}, {rows = 65, mr = 6, cache = [96, 48, 768]}]}}}
"""

from dataclasses import dataclass
from typing import Any, Self

from ..core.errors import Error, require_count
from ..core.limits import MAX_DIMENSION, MAX_THREADS
from .blocking import Grid
from .instruction import Instruction, Tile
from .instructions import INSTRUCTIONS

TUNED = "gemmc.tuned"  # on the module: a `Schedule`, by the number of each GEMM


def _counts(fields: dict[str, Any], name: str, length: int) -> Any:
    given = fields.get(name)
    if given is not None and not (isinstance(given, tuple | list) and len(given) == length):
        raise Error(f"a tuned {name} must be {length} numbers, not {given!r:.60}")
    return given and tuple(require_count(f"a tuned {name}", each, MAX_DIMENSION) for each in given)


def _fields(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise Error(f"a tuned choice must be a dictionary, not {fields!r:.60}")
    return fields


@dataclass(frozen=True)
class Plan:
    """A GEMM's instruction and register tile."""

    instruction: Instruction
    tile: Tile

    def to_fields(self) -> dict[str, Any]:
        return {"instruction": self.instruction.name, "tile": self.tile}

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        match fields:
            case {"instruction": str(name), "tile": (int(rows), int(columns))} if (
                name in INSTRUCTIONS and 0 < rows <= 64 and columns > 0 and columns % INSTRUCTIONS[name].lanes == 0
            ):
                return cls(INSTRUCTIONS[name], (rows, columns))
        raise Error("a plan must name an instruction and one of its register tiles")


@dataclass(frozen=True)
class Choice:
    """What the tuner chose for one class of M."""

    mr: int | None = None
    threads: Grid | None = None
    cache: tuple[int, int, int] | None = None
    instance: str | None = None  # on a GPU, in place of the others
    streams: int | None = None  # in place of the target's `most_streams`
    run_ahead: int | None = None  # bytes that every tile prefetches ahead, with one stream

    def to_fields(self) -> dict[str, Any]:
        fields = vars(self) | {"threads": self.threads and tuple(self.threads)}  # a pickle must name no class of ours
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        if threads := _counts(_fields(fields), "threads", 3):
            require_count("a tuned number of threads", (threads := Grid(*threads)).threads, MAX_THREADS)
        if not isinstance(instance := fields.get("instance"), str | None):
            raise Error(f"a tuned instance must be its name, not {instance!r:.60}")
        mr, streams, run_ahead = (
            None if fields.get(name) is None else require_count(f"a tuned {name}", fields[name], most)
            for name, most in (("mr", 64), ("streams", 4), ("run_ahead", 1 << 20))
        )
        return cls(mr, threads, _counts(fields, "cache", 3), instance, streams, run_ahead)


@dataclass(frozen=True)
class Schedule:
    """The instruction and the width of the tile fix how the weights are packed, so every class shares them."""

    instruction: str | None = None
    tile: Tile | None = None
    classes: tuple[tuple[int, Choice], ...] = ()  # each from its least M on

    def choice_at(self, rows: int) -> Choice:
        return next((choice for least, choice in reversed(self.classes) if least <= rows), Choice())

    def to_fields(self) -> dict[str, Any]:
        classes = [{"rows": rows, **choice.to_fields()} for rows, choice in self.classes]
        return {name: value for name, value in (vars(self) | {"classes": classes}).items() if value}

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        instruction, listed = _fields(fields).get("instruction"), fields.get("classes", ())
        if not isinstance(instruction, str | None) or not isinstance(listed, tuple | list):
            raise Error("a tuned schedule has the name of an instruction, a tile, and a list of classes")
        what = "the rows of a tuned class"
        firsts = (require_count(what, _fields(each).get("rows"), MAX_DIMENSION) for each in listed)
        classes = dict(zip(firsts, map(Choice.from_fields, listed), strict=True))
        return cls(instruction, _counts(fields, "tile", 2), tuple(sorted(classes.items())))
