import os

import numpy as np
import pytest
from helpers import DTYPES
from hypothesis import HealthCheck, Phase, settings
from machines import BF16_DOTS, FLOAT_TARGETS, INTEGER_TARGETS, NATIVE, RUN_HERE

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
    """A target that adds only a bf16 instruction repeats an earlier one in f32 and f16."""

    def is_repeat(item):
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        return chosen.get("target") in BF16_DOTS and chosen.get("dtype") in ("f32", "f16")

    if not os.environ.get("GEMMC_TEST_EVERYTHING"):
        config.hook.pytest_deselected(items=list(filter(is_repeat, items)))
        items[:] = [item for item in items if not is_repeat(item)]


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


@pytest.fixture(params=RUN_HERE)
def any_target(request):
    return request.param


@pytest.fixture(params=INTEGER_TARGETS)
def integer_target(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param
