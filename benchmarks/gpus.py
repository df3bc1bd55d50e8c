"""A GPU target beside PyTorch on that GPU: its BLAS (cuBLAS or hipBLAS) in f16, and its int4 op.

python -m benchmarks.gpus sm_90 [--tune]

It needs a build of PyTorch for the GPU. Each contender is captured in a graph and replayed, so that the times are the
kernels' and not Python's. For few rows, the calls of a replay go through copies of the weights that no cache holds.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import torch

import gemmc
from gemmc import ops
from gemmc.commands.check_gpu import replay_in_pytorch
from gemmc.commands.measure import race
from gemmc.machine.targets import GPU_TARGETS

from . import markdown

SQUARE, INT4_SHAPES, GROUP = 4096, ((1, 4096, 4096), (1, 11008, 4096), (8, 4096, 11008)), 128
_COPIES = 32
_TOLERANCE = 1e-2  # between two results that each round the weights and the sums to bf16

Calls = Sequence[Callable[[], torch.Tensor]]
Compile = Callable[[gemmc.Graph], gemmc.Layer]


def dense(compile: Compile) -> tuple[Calls, Calls]:
    x, w = (torch.randn(SQUARE, SQUARE).half() / 8 for _ in range(2))
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", x.shape, "f16"), w))
    x = x.cuda()
    return [partial(compile(graph), x)], [partial(torch.nn.functional.linear, x, w.cuda())]


def int4(compile: Compile, m: int, n: int, k: int) -> tuple[Calls, Calls]:
    codes = torch.randint(0, 16, (n, k), dtype=torch.uint8)
    scale, offset = ((torch.rand(n, k // GROUP) / 64).bfloat16() for _ in range(2))
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", (m, k), "bf16"), gemmc.QuantizedWeight(codes, scale, 8, offset, bits=4)))
    x = torch.randn(m, k).bfloat16().cuda()
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).cuda(), 8)
    both = torch.stack([scale.T, offset.T], dim=2).contiguous().cuda()
    ours = [partial(compile(graph), x) for _ in range(_COPIES)]
    return ours, [partial(torch._weight_int4pack_mm, x, packed.clone(), GROUP, both.clone()) for _ in range(_COPIES)]


def compared(name: str, ours: Calls, theirs: Calls, rounds: int) -> list[str]:
    result, expected = (calls[0]().double() for calls in (ours, theirs))
    if not (error := float((result - expected).norm() / expected.norm())) <= _TOLERANCE:
        raise SystemExit(f"{name}: the results differ, with a relative error of {error:.1e}")
    ours, theirs = ([*calls] * (_COPIES // len(calls)) for calls in (ours, theirs))
    seconds = race({"gemmc": replay_in_pytorch(ours), "peer": replay_in_pytorch(theirs)}, rounds)
    return [name, f"{1e6 * seconds['gemmc'] / _COPIES:.1f}", f"{seconds['peer'] / seconds['gemmc']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=[each for each in GPU_TARGETS if each != "opencl"])
    parser.add_argument("--tune", action="store_true", help="time instances first, in place of taking the model's")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this PyTorch has no GPU")
    torch.manual_seed(0)
    os.environ["GEMMC_CACHE_DIR"] = (cache := tempfile.TemporaryDirectory()).name  # with none of this user's tuning
    compile = partial(gemmc.compile, target=arguments.target, tune=arguments.tune)
    rows = [compared(f"f16, {SQUARE} cubed", *dense(compile), arguments.rounds)]
    for shape in INT4_SHAPES:
        rows.append(compared(f"int4, {'x'.join(map(str, shape))}", *int4(compile, *shape), arguments.rounds))
    print(f"{torch.cuda.get_device_name()}\n")
    print(markdown(["M x N x K", "gemmc, us", "PyTorch's time over gemmc's"], rows))
    cache.cleanup()


if __name__ == "__main__":
    main()
