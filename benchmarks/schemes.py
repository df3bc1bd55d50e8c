"""The figures of the table in docs/quantization.md: each scheme's error, and its speed beside gemmc's own f32.

python -m benchmarks.schemes
"""

from functools import partial

import numpy as np

import gemmc
from gemmc.arrays.accuracy import relative_error
from gemmc.arrays.dtypes import numpy_dtype
from gemmc.commands.measure import race
from gemmc.commands.modes import MODES, float_weights, problem_for
from gemmc.commands.timed_linear import TimedLinear, random_array
from gemmc.machine.host import host

from . import without_cache

N, K = 14336, 4096
ROWS = (1, 128)


def main() -> None:
    without_cache()
    problems = {name: problem_for(mode, f"{ROWS[-1]}x{N}x{K}") for name, mode in MODES.items()}
    layers = {name: gemmc.compile(problem.graph(), threads=2) for name, problem in problems.items()}
    exact = TimedLinear(random_array((ROWS[-1], K), numpy_dtype("f32")), float_weights(N, K), None).exact()
    times = []
    for m in ROWS:
        inputs = {name: problem.x[:m] for name, problem in problems.items()}
        runs = {name: partial(layers[name], x, out=np.empty_like(layers[name](x))) for name, x in inputs.items()}
        times.append(race(dict(runs), rounds=9))
    print(f"{host().model}, 2 threads, N = {N}, K = {K}; speeds are for M = {' and '.join(map(str, ROWS))}")
    for name, problem in problems.items():
        speeds = ", ".join(f"{each['f32'] / each[name]:.1f}x" for each in times)
        error = relative_error(layers[name](problem.x), exact)
        print(f"{MODES[name].title:28}{8 * problem.w.nbytes / (N * K):5.2f} bits, error {error:.2%}, {speeds}")


if __name__ == "__main__":
    main()
