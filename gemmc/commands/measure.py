"""Times a compiled layer beside its peers, after checking everyone's numbers."""

import statistics
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from .. import Graph, Layer, compile, ops
from ..arrays import Array, aligned_empty, as_array
from ..dtypes import dtype_name
from ..passes.support.errors import Error
from .accuracy import TOLERANCES, relative_error, summation_error
from .peers import Problem, Run, peers

_BURST_SECONDS = 0.04
_SETTLE_SECONDS = 0.1  # until the previous contender's idle threads have stopped spinning


@dataclass(frozen=True)
class Measurement:
    error: float  # gemmc's, relative to float64's result rounded to the dtype
    seconds: dict[str, float]  # for one call, by contender
    left_out: dict[str, float]  # the peers that were wrong, with their errors

    @property
    def speedup(self) -> float:
        """The fastest peer's time over gemmc's."""
        return min(time for name, time in self.seconds.items() if name != "gemmc") / self.seconds["gemmc"]


def random_array(shape: tuple[int, ...], dtype: np.dtype[np.generic], scale: float = 1, seed: int = 0) -> Array:
    array = aligned_empty(shape, dtype)
    array[...] = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
    return array


def compile_linear(w: Array, bias: Array | None, target: str, threads: int) -> Layer:
    """With default options and M left dynamic, as a server would have it."""
    graph = Graph()
    graph.output(ops.linear(graph.input("x", ("M", w.shape[1]), w.dtype), w, bias))
    return compile(graph, target, threads)


def measure(layer: Layer, problem: Problem, threads: int, rounds: int = 3) -> Measurement:
    x, w, bias = problem
    exact = x.astype(np.float64) @ w.astype(np.float64).T + (0 if bias is None else bias.astype(np.float64))
    runs: dict[str, Run] = {"gemmc": partial(layer, x, out=aligned_empty(exact.shape, x.dtype))}
    runs.update(peers(problem, threads))
    with np.errstate(over="ignore"):  # what the dtype cannot hold is nobody's error
        expected = exact.astype(x.dtype)
        errors = {name: relative_error(as_array(run(), name).astype(x.dtype), expected) for name, run in runs.items()}
    tolerance = max(TOLERANCES[dtype_name(x.dtype)], summation_error("f32", x.shape[1]))
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    if "gemmc" in wrong or len(wrong) == len(runs) - 1:
        found = ", ".join(f"{name} {error:.1e}" for name, error in wrong.items())
        raise Error(f"the numbers are wrong: relative errors of {found}, over {tolerance:.0e}")
    return Measurement(
        errors["gemmc"], race({name: run for name, run in runs.items() if name not in wrong}, rounds), wrong
    )


def race(runs: dict[str, Run], rounds: int) -> dict[str, float]:
    """The contenders take turns, a short burst each. A contender's time is the median of its best burst."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(_SETTLE_SECONDS)
            run()
            stamps = [time.perf_counter()]
            while len(stamps) < 2 or stamps[-1] - stamps[0] < _BURST_SECONDS:
                run()
                stamps.append(time.perf_counter())
            best[name] = min(best[name], statistics.median(np.diff(stamps).tolist()))
    return best
