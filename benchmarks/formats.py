"""One token through each format of weights. GGUF's are beside llama.cpp and ik_llama.cpp on the same blocks.

    GGML_LIB=.../libggml-cpu.so IK_GGML_LIB=.../libggml.so python -m benchmarks.formats [TYPE ...] [--rows 1]

A call goes through many matrices, which together are far larger than any cache. Each peer counts with the better of its
plain and its repacked weights.
"""

import argparse
import copy
import os
from contextlib import ExitStack
from functools import partial

import gguf
import numpy as np

import gemmc
from gemmc import ops
from gemmc.arrays.accuracy import relative_error
from gemmc.arrays.conversion import Array
from gemmc.commands.measure import race
from gemmc.commands.timed_linear import TimedCall
from gemmc.files.contents import Mapped
from gemmc.files.gguf_blocks import BLOCKS
from gemmc.machine.host import host
from gemmc.profiling import limits

from .llama import ik_products, llama_products

_SHAPES = (8192, 2048), (2048, 8192)
_PEERS = {"llama.cpp": ("GGML_LIB", llama_products), "ik_llama.cpp": ("IK_GGML_LIB", ik_products)}
# The kernels of the formats that are not GGUF's blocks: bits, the group, and whether there are zero points.
_OTHERS: dict[str, tuple[int | str, int | None, bool]] = {
    **{f"u{bits}/128": (bits, 128, True) for bits in (2, 3, 4, 8)},
    **{f"s4/{group}": (4, group, False) for group in (32, 128)},
    **{name: (name, 32, False) for name in ("iq1", "iq2", "iq3")},
    "s8": (8, None, False),
    "fp8": ("fp8", None, False),
    "fp8/128": ("fp8", 128, False),
    "nf4/64": ("nf4", 64, False),
    "fp4/16": ("fp4", 16, False),
    "s2/256": (2, 256, False),
}


def random_blocks(kind: str, n: int, k: int, rng: np.random.Generator) -> Array:
    """Returns `[N, blocks, bytes]`. Each byte is small, which as the upper half of an f16 scale is a normal number."""
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0x10, 0x20, (n, k // count, size), np.uint8)
    blocks[..., 0] += 0x60 * (kind == "MXFP4")  # an exponent
    return blocks


def time_type(kind: str, rows: int, count: int, threads: int, rounds: int) -> str:
    rng, graph = np.random.default_rng(0), gemmc.Graph()
    shapes = [_SHAPES[at % len(_SHAPES)] for at in range(count)]
    blocks = [random_blocks(kind, *shape, rng) for shape in shapes if kind in BLOCKS]
    inputs = [rng.standard_normal((rows, k), np.float32) for _, k in shapes]
    weights = [BLOCKS[kind].weights(Mapped(each, lambda: None)) for each in blocks]
    if kind in _OTHERS:
        bits, group, has_zero_points = _OTHERS[kind]
        floats = (rng.standard_normal(shape, np.float32) / 64 for shape in _SHAPES)
        rounded = [gemmc.quantize_weight(each, bits, group, symmetric=not has_zero_points) for each in floats]
        weights = [copy.deepcopy(rounded[at % len(rounded)]) for at in range(count)]
    activations = None if kind.startswith(("fp8", "nf4")) else "int8-block"
    xs = (graph.input(f"x{at}", ("M", k)) for at, (_, k) in enumerate(shapes))
    graph.output(*(ops.linear(x, w, activations=activations) for x, w in zip(xs, weights, strict=True)))
    layer, exact = gemmc.compile(graph, threads=threads), inputs[-1] @ weights[-1].dequantize().T
    ours = partial(layer, *inputs, out=layer(*inputs))
    runs: dict[str, TimedCall] = {"gemmc": lambda: ours()[-1]}
    with ExitStack() as cleanup:
        for name, (variable, products) in _PEERS.items():
            for repacks in (False, True) if variable in os.environ and blocks else ():
                number = gguf.GGMLQuantizationType[kind]
                runs[name + "+" * repacks] = products(
                    os.environ[variable], number, blocks, inputs, threads, repacks, cleanup
                )
        for name, run in runs.items():
            if not (error := relative_error(run(), exact)) < 0.05:
                raise SystemExit(f"{name} is off by {error:.1%} on {kind}")
        reading = limits.memory(size := sum(w.nbytes for w in weights), threads)
        seconds = race(runs | {"reading": reading.run}, rounds)
    best = {name: min(seconds[name], seconds[name + "+"]) for name in _PEERS if name in seconds}
    ratios = "".join(f", {time / seconds['gemmc']:.2f} of {name}'s speed" for name, time in best.items())
    elements, share = sum(n * k for n, k in shapes), size / reading.amount * seconds["reading"] / seconds["gemmc"]
    rate = f"{share:.0%} of the bandwidth, {2 * rows * elements / seconds['gemmc'] / 1e9:.0f} Gop/s"
    return f"{kind:8}{8 * size / elements:5.2f} bits, {1e3 * seconds['gemmc']:6.2f} ms, {rate}{ratios}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=[*BLOCKS, *_OTHERS])
    for option, default in {"rows": 1, "matrices": 32, "threads": 2, "rounds": 7}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    args = parser.parse_args()
    print(f"{host().model}, {args.threads} threads, {args.matrices} matrices of 2048 x 8192, M = {args.rows}")
    for kind in args.types:
        print(time_type(kind, args.rows, args.matrices, args.threads, args.rounds), flush=True)


if __name__ == "__main__":
    main()
