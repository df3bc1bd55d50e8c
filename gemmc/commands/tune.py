"""`gemmc tune`: tunes shapes and models, and stores the results for later compiles."""

import argparse
from collections.abc import Iterator

from .. import compile
from ..passes.core.errors import Error
from ..storage.folders import is_caching
from ..tuning import records
from ..tuning.candidates import describe
from ..tuning.lookup import Tuning
from .subjects import cases_of

_MOST_ROWS_TIMED = 512


def tune(arguments: argparse.Namespace) -> int:
    if not is_caching():
        raise Error("GEMMC_CACHE=0 leaves nowhere to store the results; unset it")
    if arguments.seconds is not None and not 0 < arguments.seconds < 1e9:
        raise Error(f"--seconds must be a positive number, not {arguments.seconds}")
    for case in cases_of(arguments, [_MOST_ROWS_TIMED]):
        problem, _ = case.in_scheme(arguments)
        for rows in (case.m, "M") if case.m else ("M",):
            tuning = compile(
                problem.graph(rows), arguments.target, arguments.threads, arguments.seconds or True
            )._tuning
            print("\n".join(_report(tuning)), flush=True)
            if tuning.was_interrupted:
                return 130
            for unsaved in (each for each in tuning.records if records.load(each.subject) is None):
                raise Error(f"the result could not be stored as {unsaved.subject.path}")
    print(f"The results are in {records.tuning_folder()}.")
    return 0


def _report(tuning: Tuning) -> Iterator[str]:
    for _, problem, record in tuning.found:
        assert problem is not None and record is not None
        kept = describe(problem, record.schedule)
        yield f"{problem}: tried {len(record.trials)} in {record.seconds:.0f} s, and kept {kept}"
        yield from (f"  {trial}" for trial in record.trials if trial.verdict == "faster")
