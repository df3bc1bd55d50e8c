"""The kinds of layer that the benchmarks time, each on random weights."""

import functools
from typing import NamedTuple

import gemmc
from gemmc.arrays import Array
from gemmc.commands.measure import Measurement, measure
from gemmc.commands.problem import Problem, random_array
from gemmc.dtypes import numpy_dtype

from .llama import llama_peers


class Mode(NamedTuple):
    title: str
    dtype: str  # of the activations
    bits: int | str | None = None
    group_size: int | None = None
    activations: str | None = None


MODES = {
    "f32": Mode("f32", "f32"),
    "bf16": Mode("bf16", "bf16"),
    "f16": Mode("f16", "f16"),
    "int8": Mode("static int8", "u8", 8),
    "w8": Mode("int8 weights, bf16", "bf16", 8),
    "w4": Mode("int4 weights, bf16", "bf16", 4, 32),
    "w4a8": Mode("int4 weights, int8 blocks", "f32", 4, 32, "int8-block"),
    "w8a8": Mode("int8 weights, int8 rows", "f32", 8, None, "int8"),
    "fp8": Mode("fp8 weights, bf16", "bf16", "fp8"),
}


def float_weights(n: int, k: int) -> Array:
    return random_array((n, k), numpy_dtype("f32"), k**-0.5, seed=1)


@functools.lru_cache(1)
def _weights(mode: Mode, n: int, k: int) -> Array | gemmc.QuantizedWeight:
    w = float_weights(n, k)
    return gemmc.quantize_weight(w, mode.bits, mode.group_size) if mode.bits else w.astype(numpy_dtype(mode.dtype))


def problem_for(mode: Mode, shape: str) -> Problem:
    m, n, k = map(int, shape.split("x"))
    return Problem(random_array((m, k), numpy_dtype(mode.dtype)), _weights(mode, n, k), None, mode.activations)


def run(mode: Mode, shape: str, threads: int, rounds: int) -> Measurement:
    problem = problem_for(mode, shape)
    with llama_peers(problem, threads) as more:
        return measure(gemmc.compile(problem.graph(), threads=threads), problem, threads, rounds, more)
