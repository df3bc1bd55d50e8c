import os
from collections import defaultdict

import numpy as np
import pytest
from helpers import DTYPES
from hypothesis import HealthCheck, Phase, settings
from machines import BF16_DOTS, FLOAT_TARGETS, INTEGER_TARGETS, NATIVE

from gemmc.cpus import TARGETS

# Seeded, so that a run is repeatable. Most run on each target; GEMMC_TEST_EXAMPLES=100 searches for longer.
settings.register_profile(
    "gemmc",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("GEMMC_TEST_EXAMPLES", "6")),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("gemmc")


def pytest_collection_modifyitems(config, items):
    """Thins out targets times variants, to keep a run short. GEMMC_TEST_EVERYTHING=1 keeps them all."""
    variants, kept, dropped = defaultdict(dict), [], []
    for item in items:
        chosen = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        fixture = next((name for name in ("target", "integer_target") if name in chosen), None)
        if fixture is None or os.environ.get("GEMMC_TEST_EVERYTHING") or _names_its_own(item, fixture):
            kept.append(item)
            continue
        target, seen = chosen.pop(fixture), variants[item.path, item.originalname]
        turn = (FLOAT_TARGETS if fixture == "target" else INTEGER_TARGETS).index(target)
        number = seen.setdefault(repr(chosen), len(seen))
        if target in BF16_DOTS and "dtype" in chosen and fixture == "target" and chosen["dtype"] in DTYPES:
            is_kept = chosen["dtype"] == "bf16"  # in the others it repeats an earlier target
        else:
            # Known faults are tried everywhere. Elsewhere each target takes every other variant.
            is_kept = item.path.name.startswith("test_known") or not chosen or (number + turn) % 2 == 0
        (kept if is_kept else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _names_its_own(item, fixture):
    return any(fixture in mark.args[0] for mark in item.iter_markers("parametrize"))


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
