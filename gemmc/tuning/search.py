"""The search: the best few candidates of each kind, one after another, each raced against the best so far."""

import statistics
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic

from ..passes.core.errors import Error
from ..passes.machine.choices import Choice, Schedule
from ..process.progress import progress_bar
from . import records
from .candidates import spell, with_choice
from .problem import FEW_ROWS, P, RowRange
from .records import Record, Timing, Trial
from .space import Sample, Space

_BEST_FEW = 4
_FOR_KERNELS, _FOR_SEARCH = 0.35, 0.8  # of the time, at most; the rest is for racing the winners again
# A candidate gets a few rounds to show promise. Only fresh ones count after that, or luck would be selected for.
_FIRST_ROUNDS, _ROUNDS = 5, 15
# Of the time of the best so far.
_PROMISING, _CLEARLY_FASTER, _NO_SLOWER = 0.98, 0.96, 1.01


class _OutOfTime(Exception):
    pass


def tune_all(unfinished: Sequence[tuple[P, str, Record]], space: Space[P], seconds_each: float) -> bool:
    """Brings each record up to date, and saves it as it goes. False if Ctrl-C ended that early."""
    total = sum(seconds_each - record.seconds for *_, record in unfinished)
    shape = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f} of at most {total:.0f} s{postfix}"
    try:
        with progress_bar(total=total, bar_format=shape) as progress:
            for problem, probe, record in unfinished:
                progress.set_description_str(f"tuning {problem}")
                _Search(problem, space, record, progress).run(probe, seconds_each)
    except KeyboardInterrupt:
        print("gemmc: tuning was interrupted; what it had found is kept", file=sys.stderr)
        return False
    except MemoryError as error:
        raise Error(f"there is not enough memory to tune {problem}: {error}") from None
    return True


def _alone(kernel: Schedule, choice: Choice) -> Schedule:
    """Returns a schedule with only this choice. That compiles faster, and may be compiled already for another class."""
    return replace(kernel, classes=((1, choice),) if choice != Choice() else ())


class _Search(Generic[P]):
    def __init__(self, problem: P, space: Space[P], record: Record, progress: Any) -> None:
        self.problem, self.space, self.record, self.progress = problem, space, record, progress
        self.candidates = space.candidates(problem)
        self.tried = {(trial.scope, trial.candidate) for trial in record.trials}
        self.clock = time.perf_counter()

    def run(self, probe: str, seconds: float) -> None:
        try:
            self.bench, self.limit = self.space.bench(self.problem, probe), seconds * _FOR_KERNELS
            has_all_kernels = self._try_all(self._kernels())
            self.limit = seconds * _FOR_SEARCH
            has_all_blocks = self._try_all(self._blocks())
            if has_all_blocks and not has_all_kernels:  # a kernel that wins now starts the blocks afresh
                has_all_kernels = self._try_all(self._kernels())
                has_all_blocks = has_all_kernels and self._try_all(self._blocks())
            self.limit = seconds
            self.record.is_complete = self._review() and has_all_kernels and has_all_blocks
        finally:
            self._save()

    def _review(self) -> bool:
        """Races each winner again, on weights that lie elsewhere, since a machine's noise can outlast one race."""
        kernel = replace(self.record.schedule, classes=())
        winners: list[tuple[RowRange | None, Choice]] = [(None, Choice())] if kernel != Schedule() else []
        chosen = ((rows, self.record.schedule.choice_at(rows.least)) for rows in self.problem.classes)
        winners += [(rows, choice) for rows, choice in chosen if choice != Choice()]
        try:
            for rows, choice in winners:
                scope, name = self._scope(rows), f"{spell(kernel, choice)}, again"
                if (scope, name) in self.tried:
                    continue
                self.bench.keep_weights_of([])
                verdict, timings = self._judge(kernel, choice, rows, kernel if rows else Schedule())
                if verdict != "faster":
                    best = self.record.schedule
                    self.record.schedule = with_choice(self.problem, best, rows, Choice()) if rows else Schedule()
                self._note(Trial(scope, name, verdict, timings))
                if verdict != "faster" and not rows:  # the blocks were chosen for that kernel
                    return False
        except _OutOfTime:
            return False
        return True

    def _kernels(self) -> Iterator[tuple[RowRange | None, Schedule, Choice]]:
        return ((None, kernel, Choice()) for kernel in self.candidates.kernels()[:_BEST_FEW])

    def _blocks(self) -> Iterator[tuple[RowRange | None, Schedule, Choice]]:
        """Yields the candidates for each class of M.

        Every class gets its most hopeful ones before any gets its next.
        """
        kinds = len(self.candidates.for_class(self.record.schedule, self.problem.classes[0]))
        for rank in range(_BEST_FEW):
            for rows in self.problem.classes:
                for kind in range(kinds):
                    for choice in self.candidates.for_class(self.record.schedule, rows)[kind][rank:][:1]:
                        yield rows, replace(self.record.schedule, classes=()), choice

    def _try_all(self, candidates: Iterator[tuple[RowRange | None, Schedule, Choice]]) -> bool:
        """Races each candidate that has not been tried. Returns False if the time ran out."""
        try:
            for rows, kernel, choice in candidates:
                if (scope := self._scope(rows), name := spell(kernel, choice)) not in self.tried:
                    self._check_time()
                    self._conclude(scope, name, rows, kernel, choice)
        except _OutOfTime:
            return False
        return True

    def _conclude(self, scope: str, name: str, rows: RowRange | None, kernel: Schedule, choice: Choice) -> None:
        best = self.record.schedule
        verdict, timings = self._judge(kernel, choice, rows, _alone(best, best.choice_at(rows.least)) if rows else best)
        if verdict == "faster":
            self.record.schedule = with_choice(self.problem, best, rows, choice) if rows else kernel
        self._note(Trial(scope, name, verdict, timings))

    def _scope(self, rows: RowRange | None) -> str:
        return str(rows or (self.problem.classes[0] if self.problem.m else "every M"))

    def _note(self, trial: Trial) -> None:
        self.record.trials.append(trial)
        self.tried.add((trial.scope, trial.candidate))
        self._save()

    def _judge(
        self, kernel: Schedule, choice: Choice, rows: RowRange | None, incumbent: Schedule
    ) -> tuple[str, list[Timing]]:
        """Returns a candidate's verdict and timings.

        To win, it must be clearly faster overall, and slower at no sample.
        """
        challenger, classes = _alone(kernel, choice), self.problem.classes
        typical = rows.samples[:1] if rows else tuple(each.samples[0] for each in classes)
        others = rows.samples[1:] if rows else tuple(each.samples[-1] for each in classes if len(each.samples) > 1)
        try:
            contenders = [self.bench.contender(each) for each in (challenger, incumbent, Schedule())]
        except Error as error:
            warnings.warn(f"a candidate for {self.problem} does not compile: {error}", stacklevel=2)
            return "does not compile", []
        self.bench.keep_weights_of(contenders)
        timings: dict[Sample, Timing] = {}
        for sizes, rounds, needed in (
            (typical, _FIRST_ROUNDS, _PROMISING),
            ((*typical, *others), _ROUNDS, _CLEARLY_FASTER),
        ):
            ratios = []
            for m in sizes:
                is_few = m <= FEW_ROWS and self.problem.has_constant_weights
                if Sample(m, is_few) not in timings and (wrong := self.bench.error_of(contenders[0], m)):
                    warnings.warn(f"a candidate for {self.problem} is wrong; this is a bug in gemmc", stacklevel=2)
                    return f"wrong at M = {m}, by {wrong:.1e}", []
                # What wins from memory must not lose where the weights do stay in cache.
                for sample in dict.fromkeys([Sample(m, is_few), Sample(m, is_few and rounds == _FIRST_ROUNDS)]):
                    ratio, worst, timings[sample] = self._race(contenders, sample, rounds)
                    ratios += [ratio] * (sample.from_memory == is_few)
                    if worst > (_NO_SLOWER if rounds == _ROUNDS else 2 * _NO_SLOWER - _PROMISING):
                        return "slower" if worst > 1 / _CLEARLY_FASTER else "not clearly faster", list(timings.values())
            if statistics.geometric_mean(ratios) > needed:
                return "not clearly faster", list(timings.values())
        return "faster", list(timings.values())

    def _race(self, contenders: list[Any], sample: Sample, rounds: int) -> tuple[float, float, Timing]:
        """Times the challenger, the incumbent and the default in turns.

        Returns the challenger's time over the incumbent's, its time over the quicker of the two others, and the timing.
        """
        times: dict[Any, list[float]] = {each: [] for each in contenders}
        for turn in range(rounds):
            self._check_time()
            for each in list(times)[:: -1 if turn % 2 else 1]:
                times[each].append(self.bench.seconds(each, sample))
        ours, *theirs = (times[each] for each in contenders)
        ratios = [statistics.median(a / b for a, b in zip(ours, other, strict=True)) for other in theirs]
        return ratios[0], max(ratios), Timing(*sample, statistics.median(ours), statistics.median(theirs[-1]))

    def _tick(self) -> None:
        elapsed = (now := time.perf_counter()) - self.clock
        self.clock, self.record.seconds = now, self.record.seconds + elapsed
        self.progress.update(min(elapsed, max(self.progress.total - self.progress.n, 0)))

    def _check_time(self) -> None:
        self._tick()
        if self.record.seconds >= self.limit:
            raise _OutOfTime

    def _save(self) -> None:
        self._tick()
        faster = sum(trial.verdict == "faster" for trial in self.record.trials)
        self.progress.set_postfix_str(f"{len(self.record.trials)} tried, {faster} faster", refresh=False)
        records.save(self.record)
