"""Attention, softmax and the norms beside PyTorch's, and what each adds to a linear layer.

python -m benchmarks.layers [prompt token streaming rows fused] [--threads 2]

Every contender allocates its result, and gemmc's lengths are dynamic. PyTorch's attention has `enable_gqa=True`.
"streaming" takes turns among caches that fill 512 MiB, as a model's layers do, beside a plain read of the same bytes.
"""

import argparse
import itertools
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import gemmc
from gemmc import ops
from gemmc.arrays.accuracy import TOLERANCES, relative_error
from gemmc.arrays.conversion import Array, aligned_empty
from gemmc.arrays.dtypes import numpy_dtype
from gemmc.commands.measure import race
from gemmc.commands.timed_linear import random_array
from gemmc.machine.host import host

from . import markdown

HEADS = (9, 3, 64), (32, 8, 64), (32, 8, 128)  # of queries, of keys, and their size: SmolLM2's, Llama 1B's and 8B's
WIDTH = 2048
_STREAMED_BYTES = 512 << 20
Row = tuple[str, float, float]  # a name, gemmc's seconds, and those that it is measured against


def _random(*shape: int, dtype: str = "f32", seed: int = 0) -> Array:
    array = aligned_empty(shape, numpy_dtype(dtype))
    array[...] = random_array(shape, numpy_dtype(dtype), seed=seed)
    return array


def _compiled(formula: Callable[..., Any], threads: int, *inputs: tuple[tuple[Any, ...], str]) -> gemmc.Layer:
    graph = gemmc.Graph()
    graph.output(formula(*(graph.input(f"x{number}", *each) for number, each in enumerate(inputs))))
    return gemmc.compile(graph, threads=threads)


def _attention(heads: int, shared: int, size: int, threads: int, dtype: str = "f32") -> gemmc.Layer:
    cache = ("B", shared, "L", size), dtype
    return _compiled(partial(ops.attention, causal=True), threads, (("B", heads, "S", size), "f32"), cache, cache)


def _beside_pytorch(name: str, layer: gemmc.Layer, peer: Callable[..., Any], arrays: list[Array], rounds: int) -> Row:
    runs = {"gemmc": partial(layer, *arrays), "torch": partial(peer, *map(torch.from_numpy, arrays))}
    if not (error := relative_error(runs["gemmc"](), runs["torch"]().numpy())) <= TOLERANCES["f32"]:
        raise SystemExit(f"{name} differs from PyTorch by {error:.1e}")
    ours, theirs = race(runs, rounds).values()
    return name, ours, theirs


def attention(lengths: tuple[int, ...], is_prompt: bool, threads: int, rounds: int) -> Iterator[Row]:
    peer = partial(functional.scaled_dot_product_attention, is_causal=is_prompt, enable_gqa=True)
    for heads, shared, size in HEADS:
        layer = _attention(heads, shared, size, threads)
        for length in lengths:
            arrays = [
                _random(1, heads, length if is_prompt else 1, size),
                *(_random(1, shared, length, size, seed=n) for n in (1, 2)),
            ]
            yield _beside_pytorch(f"{heads} heads on {shared}, of {size}; {length} keys", layer, peer, arrays, rounds)


def streaming(threads: int, rounds: int) -> Iterator[Row]:
    for (heads, shared, size), dtype in itertools.product(HEADS, ("f32", "bf16", "f16")):
        layer, q, pair = (
            _attention(heads, shared, size, threads, dtype),
            _random(1, heads, 1, size),
            _random(2, 1, shared, 4096, size, dtype=dtype),
        )
        caches = aligned_empty((_STREAMED_BYTES // pair.nbytes, *pair.shape), pair.dtype)
        caches[...] = pair
        words = caches.view(np.int32).reshape(len(caches), 4 * threads, -1)
        read = _compiled(lambda x: ops.max(x, 1), threads, (words.shape[1:], "s32"))
        runs = {"gemmc": partial(_each, partial(layer, q), caches), "read": partial(_each, read, words[:, None])}
        ours, theirs = (seconds / len(caches) for seconds in race(runs, rounds).values())
        yield f"{heads} heads on {shared}, of {size}; {dtype}", ours, theirs


def _each(layer: Callable[..., Any], arguments: Array) -> None:
    for each in arguments:
        layer(*each)


def _over_rows(width: int) -> dict[str, tuple[Callable[..., Any], Callable[..., Any]]]:
    w, b = _random(width, seed=1), _random(width, seed=2)
    weight, bias = map(torch.from_numpy, (w, b))
    return {
        "softmax": (ops.softmax, partial(functional.softmax, dim=-1)),
        "log_softmax": (ops.log_softmax, partial(functional.log_softmax, dim=-1)),
        "layer_norm": (lambda x: ops.layer_norm(x, w, b), lambda x: functional.layer_norm(x, (width,), weight, bias)),
        "rms_norm": (lambda x: ops.rms_norm(x, w), lambda x: functional.rms_norm(x, (width,), weight, 1e-6)),
    }


def rows(threads: int, rounds: int) -> Iterator[Row]:
    for width, heights in (128, (4096,)), (768, (1, 512)), (49152, (16,)):
        for name, (formula, peer) in _over_rows(width).items():
            layer = _compiled(formula, threads, (("M", width), "f32"))
            for height in heights:
                yield _beside_pytorch(f"{name}, {height} x {width}", layer, peer, [_random(height, width)], rounds)


def fused(threads: int, rounds: int) -> Iterator[Row]:
    formulas, w = _over_rows(WIDTH), _random(WIDTH, WIDTH) / 45
    int4 = partial(ops.linear, w=gemmc.quantize_weight(w, 4, 32), activations="int8-block")
    for scheme, linear in ("f32", partial(ops.linear, w=w)), ("int4", int4):
        steps: dict[str, list[Any]] = {name: [formulas[name][0], linear] for name in ("layer_norm", "rms_norm")}
        steps |= {"softmax": [linear, ops.softmax], "alone": [linear]}
        layers = {
            name: _compiled(partial(_in_order, each), threads, (("M", WIDTH), "f32")) for name, each in steps.items()
        }
        for height in 1, 256:
            times = _in_turns(layers, _random(height, WIDTH), rounds)
            alone = times.pop("alone")
            for name, own in times.items():
                yield f"{name} with {scheme}, {height} rows", np.median(own), np.median(own) * np.median(alone / own)


def _in_order(steps: list[Callable[..., Any]], x: Any) -> Any:
    return reduce(lambda value, step: step(value), steps, x)


def _in_turns(layers: dict[str, gemmc.Layer], x: Array, seconds: float) -> dict[str, Array]:
    """Times a few calls of each, again and again. Neighbouring turns share the machine's noise."""
    times, stop = {name: list[float]() for name in layers}, time.perf_counter() + seconds
    while time.perf_counter() < stop:
        for name, layer in layers.items():
            times[name].append(np.median(timeit.repeat(partial(layer, x), number=1, repeat=2 + 10 // len(x))[1:]))
    return {name: np.array(each) for name, each in times.items()}


PARTS: dict[str, tuple[str, Callable[[int, int], Iterator[Row]]]] = {
    "prompt": ("PyTorch", partial(attention, (512, 2048, 4096), True)),
    "token": ("PyTorch", partial(attention, (2048, 8192, 32768), False)),
    "streaming": ("A plain read", streaming),
    "rows": ("PyTorch", rows),
    "fused": ("The linear layer alone", fused),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []], default=[])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print(f"{host().model}. The last column is its time over gemmc's.")
    with torch.inference_mode():
        for part in arguments.parts or PARTS:
            against, benchmark = PARTS[part]
            timed = benchmark(arguments.threads, arguments.rounds)
            cells = [[name, f"{1e6 * ours:.1f}", f"{theirs / ours:.3g}"] for name, ours, theirs in timed]
            print(f"\n{markdown([part, 'gemmc, µs', against], cells)}", flush=True)


if __name__ == "__main__":
    main()
