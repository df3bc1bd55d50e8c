"""Tuning results, as one JSON file for each problem and machine."""

import hashlib
import json
import math
import os
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from ..machine.host import host
from ..machine.options import Options, Settings
from ..passes.core.errors import Error
from ..passes.machine import blocking
from ..passes.machine.choices import Schedule
from ..storage.folders import cache_folder, is_caching, write_privately
from ..storage.stored import FORMAT, NewerFormat, State, reading
from .problem import Problem

_MOST_BYTES = 16 << 20

# A tuned layer's pickle in format 1 names the class `Grid` by this module.
sys.modules["gemmc.passes.support.blocking"] = blocking


class Subject(NamedTuple):
    """The problem, machine and options that a tuning result is valid for."""

    problem: str
    cpu: str  # or the GPU
    features: list[str]
    threads: int
    blocking: Settings

    @classmethod
    def of(cls, problem: Problem, options: Options) -> Self:
        return cls(str(problem), host().model, list(options.target.features), options.target.threads, options.settings)

    @property
    def path(self) -> Path:
        return tuning_folder() / f"{hashlib.sha256(json.dumps(self, sort_keys=True).encode()).hexdigest()}.json"


class Timing(NamedTuple):
    m: int
    from_memory: bool  # over rotating copies of the weights
    seconds: float
    default_seconds: float


class Trial(NamedTuple):
    scope: str  # the values of M that it was for
    candidate: str
    verdict: str
    timings: list[Timing]

    def __str__(self) -> str:
        shown = {timing.m: timing for timing in reversed(self.timings)}
        times = (
            f"{1e6 * ours:.1f} us for {1e6 * theirs:.1f} at M = {m}" for m, _, ours, theirs in sorted(shown.values())
        )
        return f"{self.scope}, {self.candidate}: {self.verdict}" + f" ({', '.join(times)})" * bool(shown)


@dataclass
class Record:
    subject: Subject
    schedule: Schedule = field(default_factory=Schedule)
    trials: list[Trial] = field(default_factory=list)
    seconds: float = 0  # spent on it so far
    is_complete: bool = False  # whether nothing is left to try

    def to_state(self) -> State:
        trials = [trial._asdict() | {"timings": [each._asdict() for each in trial.timings]} for trial in self.trials]
        progress = {"seconds": self.seconds, "complete": self.is_complete}
        return {
            "format": FORMAT,
            **self.subject._asdict(),
            "schedule": self.schedule.to_fields(),
            **progress,
            "trials": trials,
        }

    @classmethod
    def from_state(cls, state: State, what: str = "a tuning result") -> Self:
        with reading(state, what):
            trials = [
                Trial(
                    str(each["scope"]),
                    str(each["candidate"]),
                    str(each["verdict"]),
                    list(map(_timing, each["timings"])),
                )
                for each in state["trials"]
            ]
            subject, schedule = (
                Subject(*map(state.__getitem__, Subject._fields)),
                Schedule.from_fields(state["schedule"]),
            )
            if not 0 <= state["seconds"] < math.inf or not isinstance(state["complete"], bool):
                raise Error("it needs a number of seconds, and true or false for whether it is complete")
            return cls(subject, schedule, trials, float(state["seconds"]), state["complete"])


def _timing(state: State) -> Timing:
    return Timing(int(state["m"]), bool(state["from_memory"]), float(state["seconds"]), float(state["default_seconds"]))


def tuning_folder() -> Path:
    return cache_folder() / "tuning"


def read(path: Path) -> Record:
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise Error(f"the tuning result {path} is not a file of up to {_MOST_BYTES} bytes")
        return Record.from_state(json.loads(path.read_bytes()), f"the tuning result {path}")
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"the tuning result {path} cannot be read as JSON: {error}") from None


def load(subject: Subject) -> Record | None:
    """Returns the stored result, if any. One that cannot be used gives a warning, and never fails the compile."""
    if not is_caching() or not os.path.exists(subject.path):
        return None
    try:
        if (record := read(subject.path)).subject != subject:
            raise Error(f"the tuning result {subject.path} is for another problem or machine than its name says")
    except Error as error:
        warnings.warn(f"{error}. It is ignored.", stacklevel=2)
        return None
    return record


def save(record: Record) -> None:
    if is_caching() and not _is_newer(record.subject.path):
        write_privately(record.subject.path, json.dumps(record.to_state(), indent=1).encode())


def _is_newer(path: Path) -> bool:
    try:
        read(path)
    except Error as error:
        return isinstance(error, NewerFormat)
    return False
