"""The part of `gemmc check` that times a GPU."""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

from .. import Graph, ops
from ..gpu.compiler import executable_for
from ..gpu.options import GpuOptions
from ..gpu.problem import GpuProblem
from ..gpu.timing import GpuBench
from ..passes.core.errors import Error
from ..passes.gpu.machine.instances import Workload
from ..passes.machine.formats import FORMATS
from ..tuning.lookup import Tuning
from ..tuning.space import Sample

_SHAPES = (1, 14336, 4096), (16, 4096, 4096), (256, 4096, 4096), (2048, 4096, 4096)
_ROUNDS, _BURST = 5, 128


def device_of(target: str, threads: int | None) -> tuple[str, str]:
    """Returns the device's name and the dtype that it multiplies, or says what is missing."""
    options, graph = GpuOptions.checked(target, None, False, threads=threads), Graph()
    graph.output(ops.relu(graph.input("x", (1,))))
    executable = executable_for(graph, options, Tuning())
    if executable.refusal:
        raise Error(executable.refusal)
    return executable.device.name, options.gpu.dtypes[0]


def time_gpu(target: str) -> list[str]:
    """Times products whose operands stay on the device. Returns the rows that failed."""
    options, failed = GpuOptions.checked(target, None, False), []
    dtype, gpu = options.gpu.dtypes[0], options.gpu
    print("\nSpeed, with the operands on the device. A ratio is PyTorch's time, on floats, over gemmc's.")
    print(f"  {'weights':8}{'MxNxK':>16}{'µs':>10}{'TFLOP/s':>9}{'GB/s':>7}{'of the copy':>13}  PyTorch", flush=True)
    for weights in dtype, "s8", "s4":
        for m, n, k in _SHAPES:
            print(f"  {weights:8}{f'{m}x{n}x{k}':>16}", end="", flush=True)
            workload = Workload(1, (m, n, k), (m, n, k), dtype, weights, weights != dtype, "rc", (8, 8, 8))
            try:
                bench = GpuBench(GpuProblem(workload), options)
                seconds = min(bench.seconds(bench.default, Sample(m, True)) for _ in range(_ROUNDS))
                bandwidth = bench.copy_rate()
            except Error as fault:
                print("  FAILED:", fault, flush=True)
                failed.append(f"{weights} {m}x{n}x{k}")
                continue
            rate = n * k * FORMATS[weights].bits / 8 / seconds
            peer = None if gpu.family == "opencl" else _pytorch_seconds(m, n, k)
            figures = (
                f"{1e6 * seconds:10.1f}{2e-12 * m * n * k / seconds:9.2f}{rate / 1e9:7.0f}{rate / bandwidth:13.0%}"
            )
            print(figures, f" {peer / seconds:.2f}" if peer else " -", flush=True)
    return failed


def _pytorch_seconds(m: int, n: int, k: int) -> float | None:
    """Times cuBLAS or hipBLAS in f16, if PyTorch has one. Each call of a burst has weights of its own."""
    if not find_spec("torch"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    x, copies = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in ((m, k), (8, n, k)))
    calls = [partial(torch.nn.functional.linear, x, copies[turn % len(copies)]) for turn in range(_BURST)]
    return min(timeit.repeat(replay_in_pytorch(calls), number=1, repeat=_ROUNDS)) / _BURST


def replay_in_pytorch(calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
    """Captures the calls in a graph of PyTorch's, and returns a function that replays it and waits."""
    import torch

    calls[0]()  # which makes a library's handle, as a capture may not
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        for call in calls:
            call()

    def replay() -> None:
        captured.replay()
        torch.cuda.synchronize()

    return replay
