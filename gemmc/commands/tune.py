"""`gemmc tune`: tunes shapes and models, and stores the results for later compiles."""

import argparse
from collections.abc import Iterator

from .. import Graph, compile
from ..passes.core.errors import Error
from ..storage.folders import is_caching
from ..tuning import records
from ..tuning.candidates import describe
from ..tuning.lookup import Tuning
from .subjects import cases_of
from .whole_models import whole_graphs

_MOST_ROWS_TIMED = 512


def tune(arguments: argparse.Namespace) -> int:
    if not is_caching():
        raise Error("GEMMC_CACHE=0 leaves nowhere to store the results; unset it")
    if arguments.seconds is not None and not 0 < arguments.seconds < 1e9:
        raise Error(f"--seconds must be a positive number, not {arguments.seconds}")
    for graph in _graphs_of(arguments):
        tuning = compile(graph, arguments.target, arguments.threads, arguments.seconds or True)._tuning
        print("\n".join(_report(tuning)), flush=True)
        if tuning.was_interrupted:
            return 130
        for unsaved in (each for each in tuning.records if each.seconds and records.load(each.subject) is None):
            raise Error(f"the result could not be stored as {unsaved.subject.path}")
    print(f"The results are in {records.tuning_folder()}.")
    return 0


def _graphs_of(arguments: argparse.Namespace) -> Iterator[Graph]:
    whole = whole_graphs(arguments)
    others = argparse.Namespace(
        **vars(arguments) | {"subjects": [each for each in arguments.subjects if each not in whole]}
    )
    cases = cases_of(others, [_MOST_ROWS_TIMED], whole)
    yield from whole.values()
    for case in cases:
        problem, _ = case.in_scheme(arguments)
        if case.m:
            yield problem.graph(case.m)
        yield problem.graph("M")


def _report(tuning: Tuning) -> Iterator[str]:
    for problem, record in {problem: record for _, problem, record in tuning.found}.items():
        if problem is None or record is None:
            continue
        kept = describe(problem, record.schedule)
        yield f"{problem}: tried {len(record.trials)} in {record.seconds:.0f} s, and kept {kept}"
        yield from (f"  {trial}" for trial in record.trials if trial.verdict == "faster")
