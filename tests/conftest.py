import os

import numpy as np
import pytest
from helpers import DTYPES, RUNNABLE
from hypothesis import HealthCheck, Phase, settings
from quantized import INTEGER_TARGETS

# Seeded, so that a run is repeatable. GEMMC_TEST_EXAMPLES=1000 searches for longer.
settings.register_profile(
    "gemmc",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("GEMMC_TEST_EXAMPLES", "50")),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("gemmc")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=RUNNABLE)
def target(request):
    return request.param


@pytest.fixture(params=INTEGER_TARGETS)
def integer_target(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param
