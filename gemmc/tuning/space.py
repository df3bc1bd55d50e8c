"""What the search needs of a kind of target. `cpu_space.py` has it for CPUs, and `gpu/tuning.py` for GPUs."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..graph.source import Source
from ..passes.machine.choices import Choice, Schedule
from .problem import P, RowRange, Site
from .records import Subject


class Sample(NamedTuple):
    m: int
    from_memory: bool  # whether each call gets another copy of the weights


class Proposer(Protocol):
    def kernels(self) -> list[Schedule]:
        """Returns the candidates that change every class of M at once, the most hopeful first."""

    def for_class(self, best: Schedule, rows: RowRange) -> list[list[Choice]]:
        """Returns lists of candidates for one class of M, each with the most hopeful first."""


class Timer(Protocol):
    def contender(self, schedule: Schedule) -> Any:
        """Compiles the problem with that schedule."""

    def keep_weights_of(self, contenders: Sequence[Any]) -> None: ...

    def error_of(self, contender: Any, m: int) -> float:
        """Returns how far a contender's result is from the default's, or 0 if rounding explains the difference."""

    def seconds(self, contender: Any, sample: Sample) -> float: ...


class Space(Protocol[P]):
    @property
    def key(self) -> tuple[object, ...]:
        """The options that a graph's sites depend on."""

    @property
    def refusal(self) -> str | None:
        """Why nothing can be timed, if that is so."""

    def sites(self, graph: Source) -> list[Site[P]]: ...

    def subject(self, problem: P) -> Subject: ...

    def is_legal(self, problem: P, schedule: Schedule) -> bool: ...

    def candidates(self, problem: P) -> Proposer: ...

    def bench(self, problem: P, probe: str) -> Timer: ...
