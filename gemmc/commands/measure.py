"""Times a compiled layer beside its peers, after checking everyone's numbers."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from .. import Layer, QuantizedWeight, reference
from ..arrays.accuracy import TOLERANCES, relative_error, summation_error
from ..arrays.conversion import Array, aligned_empty, as_array
from ..arrays.dtypes import dtype_name, numpy_dtype
from ..passes.core.errors import Error
from .peers import peers
from .timed_linear import TimedCall, TimedLinear

_BURST_SECONDS = 0.04
_SETTLE_SECONDS = 0.1  # until the previous contender's idle threads have stopped spinning
_QUANTIZED_PEERS = 3e-2  # they round scales to 16 bits, and some quantize all the activations with one scale


@dataclass(frozen=True)
class Measurement:
    result: Array  # gemmc's
    error: float  # of that, relative to float64's result rounded to the dtype
    seconds: dict[str, float]  # for one call, by contender
    left_out: dict[str, float]  # the peers that were wrong, with their errors
    probes: dict[str, float]  # seconds for each of those that took turns with the contenders
    alone: float | None = None  # gemmc's seconds on one thread

    @property
    def speedup(self) -> float:
        """The fastest peer's time over gemmc's."""
        return min(time for name, time in self.seconds.items() if name != "gemmc") / self.seconds["gemmc"]


def measure(
    layer: Layer,
    problem: TimedLinear,
    threads: int,
    rounds: int = 3,
    more: Mapping[str, TimedCall] = {},
    probes: Mapping[str, TimedCall] = {},
) -> Measurement:
    """Checks and times a layer against the installed peers and those in `more`. `probes` are only timed."""
    dtype = numpy_dtype("f32") if problem.is_static else problem.x.dtype
    exact = problem.exact()
    runs: dict[str, TimedCall] = {"gemmc": partial(layer, problem.x, out=aligned_empty(exact.shape, dtype))}
    runs |= dict(peers(problem, threads)) | dict(more)
    with np.errstate(over="ignore"):  # what the dtype cannot hold is nobody's error
        results = {name: as_array(run(), name).astype(dtype) for name, run in runs.items()}
        expected = exact.astype(dtype)
        errors = {name: relative_error(result, expected) for name, result in results.items()}
    tolerance = max(TOLERANCES[dtype_name(dtype)], summation_error("f32", problem.x.shape[1]))
    if problem.activations:  # gemmc's rounding of them is specified, and each peer has its own
        errors["gemmc"] = relative_error(results["gemmc"], reference(problem.graph(), problem.x))
    is_loose = isinstance(problem.w, QuantizedWeight) and not problem.is_static
    allowed = dict.fromkeys(runs, max(tolerance, _QUANTIZED_PEERS * is_loose)) | {"gemmc": tolerance}
    wrong = {name: error for name, error in errors.items() if not error <= allowed[name]}
    if "gemmc" in wrong or len(wrong) == len(runs) - 1:
        found = ", ".join(f"{name} {error:.1e}" for name, error in wrong.items())
        raise Error(f"the numbers are wrong: relative errors of {found}, over {tolerance:.0e}")
    seconds = race({name: run for name, run in runs.items() if name not in wrong} | dict(probes), rounds)
    probed = {name: seconds.pop(name) for name in probes}
    return Measurement(results["gemmc"], errors["gemmc"], seconds, wrong, probed)


def race(runs: Mapping[str, TimedCall], rounds: int) -> dict[str, float]:
    """Times the contenders in turns, a short burst each. Returns for each the median time of its best burst."""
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
