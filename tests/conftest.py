import itertools
import os
import sys
import tempfile
from collections import defaultdict
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
from helpers import DTYPES
from hypothesis import HealthCheck, Phase, settings
from machines import BF16_DOTS, FLOAT_TARGETS, IN_PLAIN_CODE, INTEGER_TARGETS, NATIVE

from gemmc.cpus import TARGETS
from gemmc.runtime.native import native_symbols

# The user's own cache and tuning results are neither read nor written. The workers of one run share theirs.
_cache = tempfile.TemporaryDirectory(prefix="gemmc-tests-")
os.environ["GEMMC_CACHE_DIR"] = os.environ.setdefault("GEMMC_TEST_CACHE_DIR", _cache.name)
os.environ.pop("GEMMC_CACHE", None)
# `make gpu-tools` puts an OpenCL device there. It too has a cache.
if (_vendors := Path(sys.prefix, "pocl/etc/OpenCL/vendors")).exists():
    os.environ.setdefault("OCL_ICD_VENDORS", str(_vendors))
os.environ["POCL_CACHE_DIR"] = os.path.join(_cache.name, "pocl")

# Seeded, so that a run is repeatable. Most run on each target; GEMMC_TEST_EXAMPLES=100 searches for longer.
settings.register_profile(
    "gemmc",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("GEMMC_TEST_EXAMPLES", "3")),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("gemmc")

_TARGET_FIXTURES = {"target": FLOAT_TARGETS, "integer_target": INTEGER_TARGETS, "any_target": list(TARGETS)}


def pytest_collection_modifyitems(config, items):
    """Thins out targets times variants, to keep a run short. GEMMC_TEST_EVERYTHING=1 keeps them all."""
    variants, cases, dropped, covered = defaultdict(list), [], {}, set()
    for item in () if os.environ.get("GEMMC_TEST_EVERYTHING") else items:
        chosen = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        fixture = next((name for name in _TARGET_FIXTURES if name in chosen), None)
        if fixture and item.path.name != "test_code.py" and not _names_its_own(item, fixture):
            target, seen = chosen.pop(fixture), variants[item.path, item.originalname]
            seen += [repr(chosen)] * (repr(chosen) not in seen)
            cases.append((item, fixture, target, chosen, seen))
    for item, fixture, target, chosen, seen in cases:
        turn = _TARGET_FIXTURES[fixture].index(target) + seen.index(repr(chosen)) + len(item.originalname)
        if target in BF16_DOTS and fixture == "target" and chosen.get("dtype") in DTYPES:
            is_kept = chosen["dtype"] == "bf16"  # in the others it repeats an earlier target
        else:
            is_kept = turn % _period(item, fixture, target, len(seen)) == 0
        if is_kept:
            covered.add((item.path, item.originalname))
        else:
            dropped[item] = turn % 8
    for item in sorted(dropped, key=dropped.get):  # no test goes without a run
        if (item.path, item.originalname) not in covered:
            covered.add((item.path, item.originalname))
            del dropped[item]
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def _simplest_example_once(request, monkeypatch):
    """Hypothesis always starts with the same least input, which one target is enough for."""
    test, chosen = getattr(request.node.obj, "hypothesis", None), getattr(request.node, "callspec", None)
    targets = [chosen.params[name] for name in _TARGET_FIXTURES if chosen and name in chosen.params]
    if test and targets and targets[0] not in NATIVE[-1:]:
        inner, calls = test.inner_test, itertools.count()
        monkeypatch.setattr(test, "inner_test", wraps(inner)(lambda *a, **k: inner(*a, **k) if next(calls) else None))


def _period(item, fixture, target, variants):
    """One case in so many runs. Most often: the best target here, then the others with instructions of their own."""
    best = [name for name in _TARGET_FIXTURES[fixture] if name in NATIVE and name not in BF16_DOTS][-1]
    is_property = hasattr(item.obj, "hypothesis")
    if target == best and (is_property or item.path.name.startswith("test_known")):
        return min(variants, 3)
    return 2 * min(variants, 3) if is_property and target not in IN_PLAIN_CODE else 12


def _names_its_own(item, fixture):
    return any(fixture in mark.args[0] for mark in item.iter_markers("parametrize"))


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """Its folder."""
    native_symbols()  # which is compiled once a process, and would be an entry in only the first test
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("gemmc.cache._in_memory", {})
    monkeypatch.setattr("gemmc.folders._has_warned", False)
    return tmp_path / "cache"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=FLOAT_TARGETS)
def target(request):
    return request.param


@pytest.fixture(params=[name for name in FLOAT_TARGETS if name in NATIVE][-1:])
def native_target(request):
    """For what is the Python runtime's doing, and so the same on every target."""
    return request.param


@pytest.fixture(params=TARGETS)
def any_target(request):
    return request.param


@pytest.fixture(params=INTEGER_TARGETS)
def integer_target(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param
