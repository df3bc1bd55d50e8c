"""How each mode's speed holds at ten times the size, and on two threads. Prints Markdown.

python -m benchmarks.scaling

Under 10 M, 10 N and 10 K is the time for each operation with that size ten times as large as in 256x1024x1024, over the
time there, on one thread. The speed-up on two threads is for 256x4096x4096.
"""

import math
from functools import partial

import gemmc
from gemmc.arrays.conversion import aligned_empty
from gemmc.commands.measure import race
from gemmc.commands.modes import MODES, Mode, problem_for
from gemmc.commands.timed_linear import TimedCall
from gemmc.machine.host import host
from gemmc.profiling import limits

from . import markdown, without_cache

_BASE, _LARGE = "256x1024x1024", "256x4096x4096"
_TENFOLD = {"M": "2560x1024x1024", "N": "256x10240x1024", "K": "256x1024x10240"}
_ROUNDS = 9


def _call(mode: Mode, shape: str, threads: int) -> TimedCall:
    problem = problem_for(mode, shape)
    layer = gemmc.compile(problem.graph(), threads=threads)
    result = layer(problem.x)
    return partial(layer, problem.x, out=aligned_empty(result.shape, result.dtype))


def row(mode: Mode) -> list[str]:
    times = race({shape: _call(mode, shape, 1) for shape in (_BASE, *_TENFOLD.values())}, _ROUNDS)
    each = {shape: time / math.prod(map(int, shape.split("x"))) for shape, time in times.items()}
    probes = {threads: limits.arithmetic(limits.instruction_for(*mode.operands), threads) for threads in (1, 2)}
    runs = {f"gemmc {threads}": _call(mode, _LARGE, threads) for threads in probes}
    times = race(runs | {f"limit {threads}": probe.run for threads, probe in probes.items()}, _ROUNDS)
    most = times["limit 1"] / times["limit 2"] * probes[2].amount / probes[1].amount
    ratios = (*(each[shape] / each[_BASE] for shape in _TENFOLD.values()), times["gemmc 1"] / times["gemmc 2"], most)
    return [f"{ratio:.2f}" for ratio in ratios]


if __name__ == "__main__":
    without_cache()
    header = [host().model, *(f"10 {axis}" for axis in _TENFOLD), "two threads", "the instruction alone, on two"]
    print(markdown(header, ([name, *row(mode)] for name, mode in MODES.items())))
