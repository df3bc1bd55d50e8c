import gc
import os
import sys
import tempfile
from pathlib import Path

# NumPy and PyTorch read these as they load. Their idle threads would spin, on cores that other tests are using.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import numpy as np
import pytest
from helpers import DTYPES
from hypothesis import HealthCheck, Phase, settings
from matrix import COLLECTED, FIRST_CHOICE, IS_WHOLE_MATRIX, KEPT, TARGET_FIXTURES, kept_by_default

from gemmc.runtime.native import native_symbols

# The user's own cache and tuning results are neither read nor written. The workers of one run share theirs.
_cache = tempfile.TemporaryDirectory(prefix="gemmc-tests-")
os.environ["GEMMC_CACHE_DIR"] = os.environ.setdefault("GEMMC_TEST_CACHE_DIR", _cache.name)
os.environ.pop("GEMMC_CACHE", None)
# `make gpu-tools` puts an OpenCL device there. It too has a cache.
if (_vendors := Path(sys.prefix, "pocl/etc/OpenCL/vendors")).exists():
    os.environ.setdefault("OCL_ICD_VENDORS", str(_vendors))
os.environ["POCL_CACHE_DIR"] = os.path.join(_cache.name, "pocl")

# Seeded, so that a run is repeatable. GEMMC_TEST_EXAMPLES=100 searches for longer.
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


@pytest.hookimpl(tryfirst=True)  # so that it sees the cases before `-k` has chosen among them
def pytest_collection_modifyitems(config, items):
    """Applies the rule in `shared/matrix.py`."""
    config.stash[COLLECTED] = list(items)
    config.stash[KEPT] = kept_by_default(items)
    if not IS_WHOLE_MATRIX:
        config.hook.pytest_deselected(items=list(set(items) - set(config.stash[KEPT])))
        items[:] = config.stash[KEPT]


def pytest_collection_finish():
    gc.freeze()  # what is loaded by now stays, PyTorch included, so no collection need walk it
    # A compile pauses the collector only in a process of one thread, and a worker of xdist has two.
    gc.set_threshold(100_000)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """Its folder."""
    native_symbols()  # which is compiled once a process, and would be an entry in only the first test
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("gemmc.storage.cache._in_memory", {})
    monkeypatch.setattr("gemmc.storage.folders._has_warned", False)
    return tmp_path / "cache"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=TARGET_FIXTURES["target"])
def target(request):
    return request.param


@pytest.fixture(params=[FIRST_CHOICE["target"]])
def native_target(request):
    """For what is the Python runtime's doing, and so the same on every target."""
    return request.param


@pytest.fixture(params=TARGET_FIXTURES["any_target"])
def any_target(request):
    return request.param


@pytest.fixture(params=TARGET_FIXTURES["integer_target"])
def integer_target(request):
    return request.param


@pytest.fixture(params=TARGET_FIXTURES["runnable_target"])
def runnable_target(request):
    return request.param


@pytest.fixture(params=TARGET_FIXTURES["gpu"])
def gpu(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param
