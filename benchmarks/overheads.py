"""What gemmc costs besides arithmetic: a cold compile, a call on a tiny layer, a fused epilogue, packing.

python -m benchmarks.overheads
"""

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import gemmc
from gemmc import ops
from gemmc.arrays import Array
from gemmc.commands.measure import race
from gemmc.commands.problem import Problem, random_array
from gemmc.dtypes import numpy_dtype
from gemmc.graph import constant_array
from gemmc.host import host
from gemmc.runtime.preparation import prepare

F32 = numpy_dtype("f32")

# In a new process, so the time includes importing gemmc, MLIR and LLVM, and building the thread pool.
COLD_COMPILE = """
import time
import numpy as np
w, bias = np.ones((3072, 768), np.float32), np.ones(3072, np.float32)
start = time.perf_counter()
import gemmc
from gemmc import ops
for _ in range(2):
    graph = gemmc.Graph()
    graph.output(ops.gelu(ops.linear(graph.input("x", ("M", 768), "f32"), w, bias)))
    gemmc.compile(graph)
    print(time.perf_counter() - start)
    start = time.perf_counter()
"""


def compile_times() -> None:
    runs = [subprocess.check_output([sys.executable, "-c", COLD_COMPILE]).split() for _ in range(7)]
    first, second = (statistics.median(map(float, times)) for times in zip(*runs, strict=True))
    print(f"compile of linear + bias + GELU, dynamic M: {first:.2f} s with all imports, {second:.2f} s after that")


def call_times() -> None:
    x, w, y = random_array((1, 64), F32), random_array((64, 64), F32), np.empty((1, 64), F32)
    layer = gemmc.compile(Problem(x, w, None).graph(), threads=1)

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
    print("call on 1x64x64:", ", ".join(f"{name} {1e3 * time:.2f} us" for name, time in times.items()))


def epilogue_cost() -> None:
    x, w, y = random_array((384, 768), F32), random_array((3072, 768), F32, 768**-0.5), np.empty((384, 3072), F32)
    graph = gemmc.Graph()
    graph.output(ops.gelu(ops.linear(graph.input("x", ("M", 768)), w, random_array((3072,), F32))))
    layers = {"plain": gemmc.compile(Problem(x, w, None).graph(), threads=1), "fused": gemmc.compile(graph, threads=1)}
    times = race({name: partial(layer, x, out=y) for name, layer in layers.items()}, rounds=15)
    print(f"bias + GELU fused into 384x3072x768, f32, one thread: {times['fused'] / times['plain'] - 1:+.1%}")


def packing_cost() -> None:
    """The time is all that loading a layer does with its weights: unpacking the codes and running `layer_prepare`."""
    w = gemmc.quantize_weight(random_array((4096, 4096), F32), 4, 32)
    for activations in None, "int8", "int8-block":
        graph = Problem(random_array((1, 4096), F32), w, None, activations).graph()
        layer = gemmc.compile(graph)

        def pack(layer: gemmc.Layer = layer, graph: gemmc.Graph = graph) -> list[Array]:
            constants = [array for array in map(constant_array, graph._schedule()) if array is not None]
            assert layer._program.prepare is not None
            return prepare(layer._executable._library, layer._program.prepare, constants)

        seconds, held = statistics.median(timeit.repeat(pack, number=1)), sum(array.nbytes for array in pack())
        print(
            f"int4 4096x4096, activations={activations}: packs in {seconds:.3f} s to {held / w.nbytes:.3f} of its size"
        )


if __name__ == "__main__":
    print(host().model)
    compile_times()
    call_times()
    epilogue_cost()
    packing_cost()
