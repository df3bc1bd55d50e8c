"""Whole graphs in f32: feed-forward blocks beside PyTorch and ONNX Runtime, and attention's products beside PyTorch.

python -m benchmarks.graphs [--threads 1 2]

Every contender allocates its result. BERT's block has its biases, GELU and residual. Attention's products have 12 heads
of 64 and a dynamic length S, and are read in place in either layout.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from torch.nn import functional

import gemmc
from gemmc import ops
from gemmc.arrays.accuracy import TOLERANCES, relative_error
from gemmc.arrays.conversion import Array, as_array
from gemmc.arrays.dtypes import numpy_dtype
from gemmc.commands.measure import race
from gemmc.commands.onnx_peers import bound_session
from gemmc.commands.timed_linear import TimedCall, random_array
from gemmc.machine.host import host

from . import counted, markdown, without_cache

ROWS, LENGTHS, HEADS, HEAD_SIZE = (1, 32, 384), (128, 512), 12, 64
F32 = numpy_dtype("f32")
_node = onnx.helper.make_node


class Block(NamedTuple):
    width: int
    constants: dict[str, Array]
    formula: Callable[..., Any]  # of `ops` or `torch.nn.functional`, x, and the constants by name
    nodes: list[Any]  # the same for ONNX, as PyTorch exports it


def _weights(n: int, k: int, seed: int) -> Array:
    return random_array((n, k), F32, k**-0.5, seed)


def swiglu() -> Block:
    def formula(f: Any, x: Any, gate: Any, up: Any, down: Any) -> Any:
        return f.linear(f.silu(f.linear(x, gate)) * f.linear(x, up), down)

    nodes = [
        _node("Gemm", ["x", "gate"], ["a"], transB=1),
        _node("Gemm", ["x", "up"], ["b"], transB=1),
        _node("Sigmoid", ["a"], ["s"]),
        _node("Mul", ["a", "s"], ["silu"]),
        _node("Mul", ["silu", "b"], ["h"]),
        _node("Gemm", ["h", "down"], ["y"], transB=1),
    ]
    constants = {"gate": _weights(1536, 576, 1), "up": _weights(1536, 576, 2), "down": _weights(576, 1536, 3)}
    return Block(576, constants, formula, nodes)


def bert() -> Block:
    """Up to the layer norm."""

    def formula(f: Any, x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        return f.linear(f.gelu(f.linear(x, w1, b1)), w2, b2) + x

    nodes = [
        _node("Gemm", ["x", "w1", "b1"], ["a"], transB=1),
        _node("Gelu", ["a"], ["h"], domain="com.microsoft"),
        _node("Gemm", ["h", "w2", "b2"], ["b"], transB=1),
        _node("Add", ["b", "x"], ["y"]),
    ]
    constants = {"w1": _weights(3072, 768, 1), "w2": _weights(768, 3072, 2)}
    return Block(768, constants | {"b1": random_array((3072,), F32), "b2": random_array((768,), F32)}, formula, nodes)


def _timed(
    graph: gemmc.Graph, layer: gemmc.Layer, inputs: list[Array], peers: dict[str, TimedCall], rounds: int
) -> list[float]:
    """gemmc's seconds, then each peer's. Like PyTorch, gemmc allocates its result."""
    runs: dict[str, TimedCall] = {"gemmc": partial(layer, *inputs), **peers}
    exact = gemmc.reference(graph, *inputs)
    for name, run in runs.items():
        if not (error := relative_error(as_array(run(), name), exact)) <= TOLERANCES["f32"]:
            raise SystemExit(f"{name} is wrong, with a relative error of {error:.1e}")
    return list(race(runs, rounds).values())


def feed_forward(threads: int, rounds: int) -> Iterator[tuple[str, list[float]]]:
    for name, block in {"SwiGLU, 576 to 1536": swiglu(), "BERT, 768 to 3072": bert()}.items():
        graph = gemmc.Graph()
        graph.output(block.formula(ops, graph.input("x", ("M", block.width)), **block.constants))
        layer = gemmc.compile(graph, threads=threads)
        tensors = {key: torch.tensor(array) for key, array in block.constants.items()}
        for m in ROWS:
            x = random_array((m, block.width), F32)
            peers: dict[str, TimedCall] = {
                "torch": partial(block.formula, functional, torch.tensor(x), **tensors),
                "onnxruntime": bound_session(block.nodes, block.constants, x, block.width, threads),
            }
            yield f"{name}, M = {m}", _timed(graph, layer, [x], peers, rounds)


def attention(threads: int, rounds: int) -> Iterator[tuple[str, list[float]]]:
    """With the batch and the length dynamic, and the heads either apart or as a projection leaves them."""
    for layout, order in {"[B, H, S, D]": (0, 1, 2, 3), "[B, S, H, D]": (0, 2, 1, 3)}.items():
        heads = tuple(("B", HEADS, "S", HEAD_SIZE)[axis] for axis in order)
        turned = (*order[:2], order[3], order[2])
        for name, left, left_order, right_order in (
            ("Q Kᵀ", heads, order, turned),
            ("P V", ("B", HEADS, "S", "S"), (0, 1, 2, 3), order),
        ):
            graph = gemmc.Graph()
            a, b = graph.input("a", left), graph.input("b", heads)
            graph.output(ops.transpose(a, left_order) @ ops.transpose(b, right_order))
            layer = gemmc.compile(graph, threads=threads)
            for length in LENGTHS:
                shapes = (
                    tuple({"B": 1, "S": length}.get(str(size)) or int(str(size)) for size in v.shape) for v in (a, b)
                )
                inputs = [random_array(shape, F32, seed=seed) for seed, shape in enumerate(shapes)]
                views = (
                    torch.tensor(array).permute(axes)
                    for array, axes in zip(inputs, (left_order, right_order), strict=True)
                )
                times = _timed(graph, layer, inputs, {"torch": partial(torch.matmul, *views)}, rounds)
                yield f"{name}, {layout}, S = {length}", times


def table(title: str, peers: list[str], results: list[tuple[str, list[float]]]) -> str:
    def speedups(ours: float, *theirs: float) -> list[float]:
        return [time / ours for time in (*theirs, *[min(theirs)] * (len(theirs) > 1))]

    header = [title, "gemmc, µs", *peers, *["the faster"] * (len(peers) > 1)]
    means = map(statistics.geometric_mean, zip(*(speedups(*times) for _, times in results), strict=True))
    rows = [
        *([name, f"{1e6 * times[0]:.0f}", *(f"{each:.2f}" for each in speedups(*times))] for name, times in results),
        ["**geometric mean**", "", *(f"**{mean:.2f}**" for mean in means)],
    ]
    return markdown(header, rows)


def main() -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{host().model}. Under each peer is its time over gemmc's.")
    with torch.inference_mode():
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            title = counted(threads)
            for benchmark, peers in (feed_forward, ["PyTorch", "ONNX Runtime"]), (attention, ["`torch.matmul`"]):
                print(f"\n{table(title, peers, list(benchmark(threads, arguments.rounds)))}", flush=True)


if __name__ == "__main__":
    main()
