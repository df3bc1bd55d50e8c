"""What gemmc costs besides arithmetic: a cold and a warm compile, a call on a tiny layer, a fused epilogue, packing.

python -m benchmarks.overheads

These are times, not ratios, and nearly double on a busy machine. A first bf16 layer also imports `ml_dtypes`, which
takes about 0.7 s in its version 0.7.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import gemmc
from gemmc import ops
from gemmc.arrays.conversion import Array
from gemmc.arrays.dtypes import numpy_dtype
from gemmc.commands.measure import race
from gemmc.commands.timed_linear import TimedLinear, random_array
from gemmc.graph.values import constant_array
from gemmc.machine.host import host
from gemmc.runtime.executable import Executable
from gemmc.runtime.preparation import prepare

from . import markdown, without_cache

F32 = numpy_dtype("f32")
Rows = Iterator[tuple[str, str]]

# In a new process, so the first time includes importing MLIR and building the thread pool.
COLD_COMPILE = """
import time
import numpy as np
w, bias = np.ones((3072, 768), np.float32), np.ones(3072, np.float32)
import gemmc
from gemmc import ops
start = time.perf_counter()
for _ in range(2):
    graph = gemmc.Graph()
    graph.output(ops.gelu(ops.linear(graph.input("x", ("M", 768), "f32"), w, bias)))
    gemmc.compile(graph)
    print(time.perf_counter() - start)
    start = time.perf_counter()
"""

WARM_COMPILE = """
import time
import numpy as np
start = time.perf_counter()
import gemmc
print(time.perf_counter() - start)
graph = gemmc.Graph()
graph.output(gemmc.ops.linear(graph.input("x", ("M", 768), "f32"), np.ones((768, 768), np.float32)))
start = time.perf_counter()
gemmc.compile(graph)
print(time.perf_counter() - start)
"""


def _medians(script: str, **variables: str) -> list[float]:
    """Of each time that it prints. The first run fills any cache, Python's own too."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    runs = [subprocess.check_output([sys.executable, "-c", script], env=environment).split() for _ in range(10)]
    return [statistics.median(map(float, times)) for times in zip(*runs[1:], strict=True)]


def compile_times() -> Rows:
    first, second = _medians(COLD_COMPILE)
    yield (
        "Compiling linear + bias + GELU (3072 x 768, dynamic M) in a new process, which imports MLIR",
        f"{first:.2f} s",
    )
    yield "The same again in that process, with the cache off", f"{second:.2f} s"
    with tempfile.TemporaryDirectory() as folder:
        importing, compiling = _medians(WARM_COMPILE, GEMMC_CACHE="1", GEMMC_CACHE_DIR=folder)
    taken = f"{1e3 * compiling:.0f} ms, after {1e3 * importing:.0f} ms to import gemmc"
    yield "Compiling 768 x 768 in a new process, from the cache", taken


def call_times() -> Rows:
    x, w, y = random_array((1, 64), F32), random_array((64, 64), F32), np.empty((1, 64), F32)
    layer = gemmc.compile(TimedLinear(x, w, None).graph(), threads=1)

    def thousand(call: Callable[[], object]) -> None:
        for _ in range(1000):
            call()

    calls = {
        "layer(x)": partial(layer, x),
        "layer(x, out=y)": partial(layer, x, out=y),
        "np.matmul(x, w)": partial(np.matmul, x, w),
        "np.matmul(x, w, out=y)": partial(np.matmul, x, w, out=y),
    }
    times = race({name: partial(thousand, call) for name, call in calls.items()}, rounds=7)
    yield from ((f"`{name}` on 1x64x64", f"{1e3 * time:.2f} µs") for name, time in times.items())


def epilogue_cost() -> Rows:
    x, w, y = random_array((384, 768), F32), random_array((3072, 768), F32, 768**-0.5), np.empty((384, 3072), F32)
    graph = gemmc.Graph()
    graph.output(ops.gelu(ops.linear(graph.input("x", ("M", 768)), w, random_array((3072,), F32))))
    layers = {
        "plain": gemmc.compile(TimedLinear(x, w, None).graph(), threads=1),
        "fused": gemmc.compile(graph, threads=1),
    }
    times = race({name: partial(layer, x, out=y) for name, layer in layers.items()}, rounds=15)
    yield "Fusing the bias and GELU into 384x3072x768 (f32, one thread)", f"{times['fused'] / times['plain'] - 1:+.1%}"


def packing_cost() -> Rows:
    """The time is all that loading a layer does with its weights: unpacking the codes and running `layer_prepare`."""
    w = gemmc.quantize_weight(random_array((4096, 4096), F32), 4, 32)
    for activations in None, "int8", "int8-block":
        graph = TimedLinear(random_array((1, 4096), F32), w, None, activations).graph()
        layer = gemmc.compile(graph)

        def pack(layer: gemmc.Layer = layer, graph: gemmc.Graph = graph) -> list[Array]:
            constants = [partial(constant_array, each) for each in graph._constants()]
            assert isinstance(layer._executable, Executable)
            return prepare(layer._executable._library, layer._program, constants)

        seconds, held = statistics.median(timeit.repeat(pack, number=1)), sum(array.nbytes for array in pack())
        taken = f"{seconds:.3f} s, to {held / w.nbytes:.3f} times their `nbytes`"
        yield f"Packing 4096 x 4096 int4 weights in groups of 32, for `activations={activations!r}`", taken


if __name__ == "__main__":
    without_cache()
    rows = [*compile_times(), *call_times(), *epilogue_cost(), *packing_cost()]
    print(markdown([f"On {host().model}", "Time"], rows))
