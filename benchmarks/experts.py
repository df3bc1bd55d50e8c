"""A mixture of experts beside the same work in dense layers: as many feed-forward blocks as a row has choices.

python -m benchmarks.experts

A call goes through several layers, so that one token's weights come from memory, as they do in a model.
"""

import itertools
from functools import partial

import numpy as np

import gemmc
from gemmc import ops
from gemmc.commands.measure import race
from gemmc.machine.host import host

EXPERTS, CHOSEN, WIDTH, HIDDEN, LAYERS = 64, 8, 2048, 768, 6


def random_weight(rng: np.random.Generator, *shape: int) -> gemmc.QuantizedWeight:
    scale = np.full((*shape[:-1], shape[-1] // 32), 2.0**-8, np.float16)
    return gemmc.QuantizedWeight(rng.integers(-8, 8, shape, np.int8), scale, bits=4)


def layers(rng: np.random.Generator) -> tuple[gemmc.Layer, gemmc.Layer]:
    mixed, dense = gemmc.Graph(), gemmc.Graph()
    x, y = (graph.input("x", ("M", WIDTH)) for graph in (mixed, dense))
    choices, shares = mixed.input("choices", ("M", CHOSEN), "s64"), mixed.input("shares", ("M", CHOSEN))
    linear = partial(ops.linear, activations="int8-block")
    for _ in range(LAYERS):
        up, down, gate = (
            random_weight(rng, EXPERTS, *shape) for shape in ((HIDDEN, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH))
        )
        x += ops.experts(ops.rms_norm(x, None), choices, shares, up, down, gate, activations="int8-block")
        wide = CHOSEN * HIDDEN
        up, down, gate = (random_weight(rng, *shape) for shape in ((wide, WIDTH), (WIDTH, wide), (wide, WIDTH)))
        normed = ops.rms_norm(y, None)
        y += linear(ops.silu(linear(normed, gate)) * linear(normed, up), down)
    mixed.output(x)
    dense.output(y)
    return gemmc.compile(mixed, threads=2), gemmc.compile(dense, threads=2)


def main() -> None:
    mixed, dense = layers(rng := np.random.default_rng(0))
    print(f"{host().model}, 2 threads, int4: {CHOSEN} of {EXPERTS} experts of {WIDTH} x {HIDDEN}, {LAYERS} layers")
    for rows, skew in (1, 0), *itertools.product((32, 512), (0, 1)):
        x, shares = rng.standard_normal((rows, WIDTH), np.float32), np.full((rows, CHOSEN), 1 / CHOSEN, np.float32)
        popularity = np.arange(1.0, EXPERTS + 1) ** -skew
        choices = np.stack([rng.choice(EXPERTS, CHOSEN, False, popularity / popularity.sum()) for _ in range(rows)])
        seconds = race({"experts": partial(mixed, x, choices, shares), "dense": partial(dense, x)}, rounds=9)
        times = ", ".join(f"{name} {1e3 * each / LAYERS:.2f} ms" for name, each in seconds.items())
        ratio = seconds["experts"] / seconds["dense"]
        print(f"M = {rows:3}, {'uneven' if skew else 'even':6} loads: {ratio:.2f} times as long ({times})")


if __name__ == "__main__":
    main()
