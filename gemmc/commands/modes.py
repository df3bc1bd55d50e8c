"""The kinds of linear layer that `gemmc check` and the benchmarks time, each on random weights."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .. import Layer, QuantizedWeight, compile, quantize_weight
from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..profiling import limits
from .measure import Measurement, measure
from .timed_linear import TimedCall, TimedLinear, random_array


class Mode(NamedTuple):
    title: str
    dtype: str  # of the activations
    operands: tuple[str, str]  # the formats that are multiplied, which decide the instruction
    bits: int | str | None = None
    group_size: int | None = None
    activations: str | None = None


MODES = {
    "f32": Mode("f32", "f32", ("f32", "f32")),
    "bf16": Mode("bf16", "bf16", ("bf16", "bf16")),
    "f16": Mode("f16", "f16", ("f16", "f16")),
    "int8": Mode("static int8", "u8", ("u8", "s8"), 8),
    "w8": Mode("int8 weights, bf16", "bf16", ("bf16", "s8"), 8),
    "w4": Mode("int4 weights, bf16", "bf16", ("bf16", "s4"), 4, 32),
    "w4a8": Mode("int4 weights, int8 blocks", "f32", ("s8", "u4"), 4, 32, "int8-block"),
    "w8a8": Mode("int8 weights, int8 rows", "f32", ("u8", "s8"), 8, None, "int8"),
    "fp8": Mode("fp8 weights, bf16", "bf16", ("bf16", "fp8"), "fp8"),
}


def float_weights(n: int, k: int) -> Array:
    return random_array((n, k), numpy_dtype("f32"), k**-0.5, seed=1)


@functools.lru_cache(1)
def _weights(mode: Mode, n: int, k: int) -> Array | QuantizedWeight:
    w = float_weights(n, k)
    return quantize_weight(w, mode.bits, mode.group_size) if mode.bits else w.astype(numpy_dtype(mode.dtype))


def problem_for(mode: Mode, shape: str) -> TimedLinear:
    m, n, k = map(int, shape.split("x"))
    return TimedLinear(random_array((m, k), numpy_dtype(mode.dtype)), _weights(mode, n, k), None, mode.activations)


def run(
    mode: Mode,
    shape: str,
    threads: int,
    rounds: int,
    more: Mapping[str, TimedCall] = {},
    target: str = "host",
    alone: bool = False,
) -> Measurement:
    """Its `probes` are the least seconds that the arithmetic, and reading the weights, could each take.

    With `alone`, it also times a layer for one thread.
    """
    problem = problem_for(mode, shape)
    probes = {
        "arithmetic": limits.arithmetic(limits.instruction_for(*mode.operands, target), threads),
        "memory": limits.memory(problem.w.nbytes, threads),
    }
    needed = {"arithmetic": len(problem.x) * math.prod(problem.w.shape), "memory": problem.w.nbytes}
    layer, runs = _layer(mode, *problem.w.shape, target, threads), {name: probe.run for name, probe in probes.items()}
    runs |= {"alone": partial(_layer(mode, *problem.w.shape, target, 1), problem.x)} if alone else {}
    measured = measure(layer, problem, threads, rounds, more, runs)
    least = {name: measured.probes[name] * needed[name] / probe.amount for name, probe in probes.items()}
    return replace(measured, probes=least, alone=measured.probes.get("alone"))


def share_of_limit(measured: Measurement) -> float:
    return max(measured.probes.values()) / measured.seconds["gemmc"]


@functools.lru_cache(2)
def _layer(mode: Mode, n: int, k: int, target: str, threads: int) -> Layer:
    return compile(problem_for(mode, f"1x{n}x{k}").graph(), target, threads)
