"""What the tests share. References here are float64 NumPy, and use nothing of gemmc's."""

import ctypes
import importlib
import mmap
import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import gemmc
from gemmc import ops

DTYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}
ROUNDING = {"f32": 2.0**-24, "bf16": 2.0**-8, "f16": 2.0**-11}  # the most that one rounding changes a value


def random(rng, shape, dtype="f32", scale=1.0):
    return np.asarray(rng.standard_normal(shape) * scale).astype(DTYPES[dtype])


def linear_graph(w, bias=None, dtype="f32", rows="M"):
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", (rows, w.shape[1]), dtype), w, bias))
    return graph


def assert_is_product(y, x, w, dtype):
    """Each element within one rounding of `x @ w.T`, plus what summing in f32 can lose."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    exact = x @ w.T
    slack = 2.0**-22 * np.sqrt(x.shape[-1]) * np.sqrt(x**2 @ (w**2).T) + 2.0**-24
    assert y.shape == exact.shape and y.dtype == DTYPES[dtype]
    assert np.all(np.abs(y.astype(np.float64) - exact) <= ROUNDING[dtype] * np.abs(exact) + 2 * slack)


def assert_close(actual, expected, tolerance=None):
    """Within two roundings of the largest element, and a little more for f32's long sums."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    name = next(name for name, dtype in DTYPES.items() if dtype == actual.dtype)
    tolerance = tolerance or max(2 * ROUNDING[name], 1e-5)
    expected = expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance * scale)


def against_guard_page(array, side):
    """A copy that starts at the first byte after an unmapped page, or ends at the last byte before one."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in 0, pages - 1:
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE if side == "start" else (pages - 1) * mmap.PAGESIZE - array.nbytes
    guarded = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    guarded[...] = array
    return guarded


def run_python(script, *arguments, **options):
    """In a process of its own, for what could crash or needs a fresh start."""
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def optional(name):
    """A library that only an extra installs. CI has them all, and fails where it would skip."""
    return importlib.import_module(name) if os.environ.get("GEMMC_TEST_NO_SKIPS") else pytest.importorskip(name)


def installed_apart(name):
    """An optional library that `make peers` keeps off the path, since others would import it at every start."""
    if (folder := os.path.join(sys.prefix, "apart")) not in sys.path:
        sys.path.append(folder)
    return optional(name)


def kernels_of_a_call(layer, after):
    """The text of each kernel that `@layer` calls, once for each call, as that pass left it."""
    functions = dict(re.findall(r"^  func.func (?:private )?@(\w+)([^\n]*\{\n.*?)^  \}", layer.ir(after), re.M | re.S))
    return [functions[name] for name in re.findall(r"call @(\w+)", functions["layer"])]
