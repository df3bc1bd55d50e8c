"""Finds the tuning results for a graph's GEMMs, and has those tuned that lack them, if that is asked for."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, Self

from ..graph.source import Source
from ..passes.core.errors import Error
from ..passes.core.remarks import Remark
from ..passes.machine.choices import Schedule
from ..storage.cache import cached
from ..storage.folders import is_caching
from . import records
from .candidates import describe
from .problem import P, Tunable
from .records import Record
from .space import Space

_SECONDS_EACH = 30.0  # for each problem, with `tune=True`
_LEAST_SECONDS = 2.0  # less would all go into compiling the default


class Budget(NamedTuple):
    total: float | None  # seconds for the whole graph

    @classmethod
    def checked(cls, tune: Any) -> Self | None:
        if isinstance(tune, bool):
            return cls(None) if tune else None
        if not isinstance(tune, Real) or not 0 < tune < 1e9:  # type: ignore[operator]
            raise Error(f"tune must be True, False or a positive number of seconds, not {tune!r:.60}")
        return cls(float(tune))

    def shares(self, problems: int) -> tuple[int, float]:
        """Returns how many of the problems to tune, and the seconds for each."""
        if self.total is None:
            return problems, _SECONDS_EACH
        count = max(min(problems, int(self.total / _LEAST_SECONDS)), 1)
        return count, self.total / count


@dataclass
class Tuning:
    found: list[tuple[tuple[int, ...], Tunable | None, Record | None]] = field(default_factory=list)  # for each group
    was_interrupted: bool = False

    @property
    def records(self) -> list[Record]:
        return list({id(record): record for *_, record in self.found if record}.values())

    @property
    def schedules(self) -> dict[int, Schedule]:
        tuned = ((gemms, record.schedule) for gemms, _, record in self.found if record)
        return {gemm: schedule for gemms, schedule in tuned if schedule != Schedule() for gemm in gemms}

    def remarks(self) -> Iterator[Remark]:
        for (gemm, *_), problem, record in self.found:
            if problem is None or record is None:
                yield Remark(gemm, "tuning", "none: only a plain product with no dynamic size but M is timed")
                continue
            unfinished = "" if record.is_complete else ", with more left to try"
            summary = f"tried {len(record.trials)} in {record.seconds:.0f} s{unfinished}; each time, then the default's"
            lines = [f"kept {describe(problem, record.schedule)}", summary, *map(str, record.trials)]
            yield Remark(gemm, "tuning", "\n".join(lines))


def results_for(
    graph: Source, key: object, space: Space[P], budget: Budget | None, carried: Sequence[Record]
) -> Tuning:
    """Looks up a graph's tuning results and, given a budget, tunes it. `key` stands for the graph in the cache."""
    if budget and space.refusal:
        raise Error(f"tuning times the code, but {space.refusal}; leave tune at False")
    if not (budget or carried or (is_caching() and os.path.isdir(records.tuning_folder()))) or space.refusal:
        return Tuning()

    sites = cached(("sites", key, *space.key), lambda: space.sites(graph))
    distinct = {str(site.problem): (site.problem, site.probe) for site in sites if site.problem}
    known = {name: _known(problem, space, carried) for name, (problem, _) in distinct.items()}
    tuning = Tuning()
    if budget and distinct:
        count, each = budget.shares(len(distinct))
        largest = sorted(distinct, key=lambda name: -distinct[name][0].weights)[:count]
        known = {name: known[name] or Record(space.subject(problem)) for name, (problem, _) in distinct.items()}
        unfinished = [
            (*distinct[name], record)
            for name, record in known.items()
            if name in largest and record and not record.is_complete and record.seconds < each
        ]
        if unfinished:
            from .search import tune_all

            tuning.was_interrupted = not tune_all(unfinished, space, each)
    for gemms, problem, _ in sites:
        if (record := known.get(str(problem))) or budget:
            tuning.found.append((gemms, problem, record))
    return tuning


def _known(problem: P, space: Space[P], carried: Sequence[Record]) -> Record | None:
    subject = space.subject(problem)
    record = next((each for each in carried if each.subject == subject), None) or records.load(subject)
    if record and not space.is_legal(problem, record.schedule):
        warnings.warn(f"the tuning result {subject.path} cannot run on this target. It is ignored.", stacklevel=2)
        return None
    return record
