"""Which cases a run has. The whole matrix is every variant of every test on every target: `make test-all`.

A default run keeps less, by one rule. A test that takes one of `TARGET_FIXTURES` runs

1. all of its variants on the best target that this CPU has, or among GPUs on `sm_80`, and
2. on another target only where a mark names it: `@also_on("avx2", "neon")` for all of its variants, and
   `@also_on("amx", dtype="bf16")` for those with these parameters.

Any other test always runs. One marked `@sampled` keeps only every third of the variants that no mark names. The few
that search further in the whole matrix ask `IS_WHOLE_MATRIX`.
"""

import itertools
import os
from collections import defaultdict

import pytest
from gpus import TESTED
from machines import FLOAT_TARGETS, INTEGER_TARGETS, NATIVE, best_here

from gemmc.machine.cpus import TARGETS

IS_WHOLE_MATRIX = bool(os.environ.get("GEMMC_TEST_EVERYTHING"))

TARGET_FIXTURES = {
    "target": FLOAT_TARGETS,
    "integer_target": INTEGER_TARGETS,
    "any_target": list(TARGETS),
    "runnable_target": NATIVE,
    "gpu": TESTED,
}
FIRST_CHOICE = {name: "sm_80" if name == "gpu" else best_here(targets) for name, targets in TARGET_FIXTURES.items()}

also_on, sampled = pytest.mark.also_on, pytest.mark.sampled

COLLECTED, KEPT = pytest.StashKey[list](), pytest.StashKey[list]()


def target_fixture(case):
    """The name of the one that the case takes, if any. A test that lists targets of its own takes none."""
    listed = set()
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0]
        listed.update(names.replace(",", " ").split() if isinstance(names, str) else names)
    return next((name for name in TARGET_FIXTURES if name in case.fixturenames and name not in listed), None)


def is_named_by(mark, case):
    parameters = case.callspec.params
    is_the_variant = all(parameters[name] == value for name, value in mark.kwargs.items())
    return is_the_variant and parameters[target_fixture(case)] in mark.args


def runs_by_default(case):
    fixture = target_fixture(case)
    if fixture is None or case.callspec.params[fixture] == FIRST_CHOICE[fixture]:
        return True
    return any(is_named_by(mark, case) for mark in case.iter_markers("also_on"))


def kept_by_default(cases):
    counts = defaultdict(itertools.count)

    def is_in_the_sample(case):
        if not case.get_closest_marker("sampled") or any(is_named_by(m, case) for m in case.iter_markers("also_on")):
            return True
        return next(counts[case.function]) % 3 == 0

    return [case for case in cases if runs_by_default(case) and is_in_the_sample(case)]
